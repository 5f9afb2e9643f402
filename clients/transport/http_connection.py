"""A client's HTTP/1.1 connection to a site. Like the site, it parses with llhttp.

The transfers in `gass` use h11. This does not, since importing h11 would slow down every command.
"""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

import httptools

from gass.errors import as_connection_errors
from gram.errors import Code, GramError
from gsi.channel import TlsChannel
from gsi.errors import TruncatedMessage

_MAX_HEAD_BYTES = 64 << 10
_FRAMING_HEADERS = ("content-length", "transfer-encoding")
_END = b""


class ResponseHead(NamedTuple):
    status: int
    headers: dict[str, str]  # by lower-case name


class _ResponseParser:
    """A parser that turns the received bytes into events. llhttp calls its `on_` methods."""

    def __init__(self) -> None:
        self.events: deque[ResponseHead | bytes] = deque()  # Bytes are of a body, or its `_END`.
        self.stays_open, self.ends_with_connection = True, False
        self._llhttp = httptools.HttpResponseParser(self)
        self._headers: dict[str, str] = {}

    def feed(self, data: bytes) -> bytes:
        """Parse the data. Return what follows a change of protocol, if there is one."""
        try:
            self._llhttp.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            return data[upgrade.args[0] :]
        except httptools.HttpParserError:
            raise TruncatedMessage("the response is not HTTP") from None
        return b""

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.setdefault(name.decode("latin-1").lower(), value.decode("latin-1").strip())

    def on_headers_complete(self) -> None:
        self.events.append(ResponseHead(self._llhttp.get_status_code(), self._headers))
        self.ends_with_connection = self._headers.keys().isdisjoint(_FRAMING_HEADERS)
        self._headers, self.stays_open = {}, self._llhttp.should_keep_alive()

    def on_body(self, piece: bytes) -> None:
        if piece:
            self.events.append(piece)

    def on_message_complete(self) -> None:
        self.events.append(_END)
        self.ends_with_connection = False


class HttpConnection:
    """A connection that carries one request after another. Errors are `ConnectionError`s."""

    def __init__(self, channel: TlsChannel) -> None:
        self.channel = channel
        self.is_reusable = True  # The last request and its response are complete.
        self._parser = _ResponseParser()

    def request(
        self, method: str, target: str, headers: Mapping[str, str], body: bytes = b""
    ) -> ResponseHead:
        """Send a request, and return the head of its response."""
        self.is_reusable = False
        length = {"Content-Length": str(len(body))} if body else {}
        self._send(_encode_head(method, target, {**headers, **length}) + body)
        return self._read_head()

    def upload(
        self, method: str, target: str, headers: Mapping[str, str], chunks: Iterable[bytes]
    ) -> ResponseHead:
        """Like `request`, for a large body, which the site can refuse before it is sent."""
        framing = {"Transfer-Encoding": "chunked", "Expect": "100-continue"}
        if (head := self.request(method, target, {**headers, **framing})).status == 100:
            self._next_event()  # This is the end of that interim response.
            with suppress(BrokenPipeError, ConnectionResetError):  # The response may say why.
                for chunk in filter(None, chunks):
                    self._send(b"%x\r\n%s\r\n" % (len(chunk), chunk))
                self._send(b"0\r\n\r\n")
                return self._read_head()
            head = self._read_head()
        self._parser.stays_open = False  # The site has not got the whole request.
        return head

    def body(self) -> Iterator[bytes]:
        while isinstance(event := self._next_event(), bytes) and event != _END:
            yield event
        self.is_reusable = self._parser.stays_open and not self._parser.events

    def _send(self, data: bytes) -> None:
        with as_connection_errors():
            self.channel.send(data)

    def _read_head(self) -> ResponseHead:
        if not isinstance(head := self._next_event(), ResponseHead):
            raise TruncatedMessage("the response is not HTTP")
        return head

    def _next_event(self) -> ResponseHead | bytes:
        received = 0
        while not self._parser.events:
            if received > _MAX_HEAD_BYTES:
                raise TruncatedMessage("the response's headers are too long")
            with as_connection_errors():
                data = self.channel.receive()
            if not data and self._parser.ends_with_connection:
                return _END
            if not data:
                raise TruncatedMessage("the transfer was cut short")
            received += len(data)
            self.channel.session.inbox[:0] = self._parser.feed(data)
        return self._parser.events.popleft()


def _encode_head(method: str, target: str, headers: Mapping[str, str]) -> bytes:
    lines = [f"{method} {target} HTTP/1.1", *map(": ".join, headers.items())]
    if " " in target or not re.fullmatch("[ -~]*", "".join(lines)):
        raise GramError(Code.BAD_MESSAGE, "the request has a character that HTTP does not allow")
    return "\r\n".join([*lines, "", ""]).encode()
