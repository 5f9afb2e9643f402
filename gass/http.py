"""HTTP/1.1 on a secure channel, for both ends of a transfer."""

from collections.abc import Iterator

import h11

from gsi.channel import Channel
from gsi.errors import BrokenConnection

CHUNK_BYTES = 1 << 18

APPEND_PREFIX = "/globus-bins/GASSappend?"

# With these two, a console can tell which bytes it has shown when an upload starts again.
STREAM_HEADER = "gramway-stream"
OFFSET_HEADER = "gramway-offset"


class Conversation:
    def __init__(self, channel: Channel, role: type[h11.CLIENT] | type[h11.SERVER]) -> None:
        self.channel = channel
        self.machine = h11.Connection(role)

    def send(self, event: h11.Event) -> None:
        try:
            data = self.machine.send(event)
        except h11.LocalProtocolError:
            raise BrokenConnection("the file changed its size while it was being sent") from None
        if data:
            self.channel.send(data)

    def next_event(self) -> h11.Event:
        try:
            while not isinstance(event := self.machine.next_event(), h11.Event):
                self.machine.receive_data(self.channel.receive())
        except h11.RemoteProtocolError:
            raise BrokenConnection("the transfer was cut short") from None
        return event

    def body(self) -> Iterator[bytes]:
        while isinstance(event := self.next_event(), h11.Data):
            yield event.data


def header(message: h11.Request | h11.Response, name: str) -> str | None:
    found = (value for key, value in message.headers if key == name.encode())
    return next((value.decode("latin-1") for value in found), None)
