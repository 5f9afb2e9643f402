"""Fetching from and sending to an https URL, as a proxy's owner."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import BinaryIO

import h11

from gass.http import CHUNK_BYTES, STREAM_HEADER, Conversation, header
from gram.contacts import host_and_port
from gram.locations import Url
from gsi.channel import Channel
from gsi.credential import Credential
from gsi.errors import BrokenConnection, GsiError
from gsi.hostname import check_host
from gsi.trust import TrustFolder

STALL_SECONDS = 300.0


class TransferError(OSError):
    """The server said no, or is not who it should be."""


class Exchange:
    """One request and its response."""

    def __init__(self, channel: Channel) -> None:
        self._http = Conversation(channel, h11.CLIENT)

    def start(self, request: h11.Request) -> None:
        self._http.send(request)

    def write(self, data: bytes) -> None:
        self._send(h11.Data(data))

    def finish(self) -> h11.Response:
        """End the request, and wait until the server says that it has it all."""
        self._send(h11.EndOfMessage())
        return self._response()

    def body(self) -> Iterator[bytes]:
        return self._http.body()

    def _send(self, event: h11.Event) -> None:
        try:
            self._http.send(event)
        except (BrokenPipeError, ConnectionResetError):
            with suppress(ConnectionError):
                self._response()  # it may have said why before it hung up
            raise

    def _response(self) -> h11.Response:
        while isinstance(response := self._http.next_event(), h11.InformationalResponse):
            pass
        if not isinstance(response, h11.Response):
            raise BrokenConnection("the server hung up without an answer")
        if response.status_code >= 300:
            reason = ascii(response.reason.decode("latin-1"))[1:-1][:200]
            raise TransferError(f"the server answered {response.status_code} {reason}")
        return response


@dataclass(frozen=True)
class Client:
    """It trusts a server that has our own identity, or else the certificate of the URL's host."""

    credential: Credential
    identity: str
    trust: TrustFolder

    def download(self, url: Url) -> Iterator[bytes]:
        with self.exchange("GET", url, {}) as exchange:
            exchange.finish()
            yield from exchange.body()

    def upload(self, file: BinaryIO, url: Url) -> None:
        # Stock servers hang up on a length of zero.
        size = os.fstat(file.fileno()).st_size
        framing = {"Content-Length": str(size)} if size else {"Transfer-Encoding": "chunked"}
        with self.exchange("PUT", url, framing) as exchange:
            while chunk := file.read(CHUNK_BYTES):
                exchange.write(chunk)
            exchange.finish()

    def shown_so_far(self, url: Url, stream: str) -> int | None:
        """How much of a stream a console has had. Only our own servers can say."""
        with (
            suppress(OSError, ValueError),
            self.exchange("HEAD", url, {STREAM_HEADER: stream}) as e,
        ):
            return abs(int(header(e.finish(), "content-length") or ""))
        return None

    @contextmanager
    def exchange(
        self, method: str, url: Url, headers: Mapping[str, str], *, patient: bool = False
    ) -> Iterator[Exchange]:
        """A `patient` exchange waits on a stalled server for as long as it stays connected."""
        usual = {"Host": host_and_port(url.host, url.port), "Connection": "close"}
        with self._connect(url) as channel:
            channel.socket.settimeout(None if patient else STALL_SECONDS)
            exchange = Exchange(channel)
            fields = [*usual.items(), *headers.items()]
            exchange.start(h11.Request(method=method, target=url.target, headers=fields))
            yield exchange

    def _connect(self, url: Url) -> Channel:
        if self.credential.seconds_left <= 0:
            raise TransferError("the job's proxy has expired; renew it with globusrun -y")
        channel = None
        try:
            channel = Channel.connect(url.host, url.port, self.credential, self.trust)
            if channel.peer.identity != self.identity:
                check_host(channel.peer, url.host)
        except GsiError as error:
            if channel:
                channel.close()
            raise TransferError(f"the server is neither yours nor trusted: {error}") from None
        return channel
