"""Reading the HTTP requests of one connection, with no I/O. llhttp does the parsing."""

from collections import deque
from dataclasses import dataclass

import httptools

from gram.errors import Code, GramError
from rsl.errors import size

MAX_HEAD_BYTES = 16 << 10


@dataclass(frozen=True)
class Head:
    method: str
    target: str
    headers: dict[bytes, bytes]  # the first of each name, which is in lower case
    is_old: bool  # HTTP/1.0
    keeps_alive: bool


END = b""

Event = Head | bytes  # those are a piece of the body, or else its `END`


class Requests:
    def __init__(self) -> None:
        self.events: deque[Event] = deque()
        self._parser = httptools.HttpRequestParser(self)
        self._fault = ""
        self._uneventful = 0  # bytes, all of which the parser may be holding
        self.on_message_begin()

    def take(self, buffer: bytearray) -> Event | None:
        """As the functions of `gsi.framing`. Raises `GramError`."""
        while not self.events and buffer and not self._fault:
            self._feed(buffer)
        if not self.events and self._fault:
            raise GramError(Code.BAD_HTTP, f"that is not good HTTP/1.1: {self._fault[:200]}")
        return self.events.popleft() if self.events else None

    def _feed(self, buffer: bytearray) -> None:
        piece = buffer[: MAX_HEAD_BYTES - self._uneventful]
        taken = len(piece)
        try:
            self._parser.feed_data(piece)
        except httptools.HttpParserUpgrade as upgrade:
            taken = upgrade.args[0]
        except httptools.HttpParserError as error:
            self._fault = str(error.__context__ or error)
        del buffer[:taken]
        self._uneventful = 0 if self.events else self._uneventful + taken
        if self._uneventful >= MAX_HEAD_BYTES:
            self._fault = f"its headers are longer than {size(MAX_HEAD_BYTES)}"

    # The parser calls these.

    def on_message_begin(self) -> None:
        self._target = b""
        self._headers: dict[bytes, bytes] = {}

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._target:  # else it is a trailer
            self._headers.setdefault(name.lower(), value.strip())

    def on_headers_complete(self) -> None:
        parser, headers = self._parser, self._headers
        has_body = b"transfer-encoding" in headers or headers.get(b"content-length", b"0") != b"0"
        if has_body and parser.should_upgrade():  # the parser would take that for a request
            raise ValueError("a request to upgrade cannot have a body")
        if headers.get(b"transfer-encoding", b"chunked").lower() != b"chunked":
            raise ValueError("the only transfer encoding is chunked")
        is_old = parser.get_http_version() != "1.1"
        method, target = parser.get_method().decode(), self._target.decode("latin-1")
        keeps_alive = parser.should_keep_alive() and not is_old
        self.events.append(Head(method, target, headers, is_old, keeps_alive))
        self._target = b""

    def on_body(self, piece: bytes) -> None:
        if piece:
            self.events.append(piece)

    def on_message_complete(self) -> None:
        self.events.append(END)
