"""The parser of the HTTP requests on one connection. It uses llhttp, and does no I/O."""

from collections import deque
from dataclasses import dataclass

import httptools

from gram.errors import Code, GramError
from rsl.errors import size

MAX_HEAD_BYTES = 16 << 10


@dataclass(frozen=True)
class RequestHead:
    """The request line and the headers of a request."""

    method: str
    target: str
    headers: dict[bytes, bytes]  # the first value for each name; names are in lower case
    is_http_1_0: bool
    keeps_alive: bool


END = b""

Event = RequestHead | bytes  # Bytes are a piece of the body, or else `END`.


class RequestParser:
    """A parser that turns the received bytes into events."""

    def __init__(self) -> None:
        self.events: deque[Event] = deque()
        self._parser = httptools.HttpRequestParser(self)
        self._error = ""
        self._buffered = 0  # bytes since the last event, which llhttp may still hold
        self.on_message_begin()

    def take(self, buffer: bytearray) -> Event | None:
        """Parse from `buffer`, and return the next event, or None if more bytes are needed.

        Raises `GramError`.
        """
        while not self.events and buffer and not self._error:
            self._feed(buffer)
        if not self.events and self._error:
            raise GramError(Code.BAD_HTTP, f"the request is invalid HTTP/1.1: {self._error[:200]}")
        return self.events.popleft() if self.events else None

    def _feed(self, buffer: bytearray) -> None:
        piece = buffer[: MAX_HEAD_BYTES - self._buffered]
        taken = len(piece)
        try:
            self._parser.feed_data(piece)
        except httptools.HttpParserUpgrade as upgrade:
            taken = upgrade.args[0]
        except httptools.HttpParserError as error:
            self._error = str(error.__context__ or error)
        del buffer[:taken]
        self._buffered = 0 if self.events else self._buffered + taken
        if self._buffered >= MAX_HEAD_BYTES:
            self._error = f"its headers are longer than {size(MAX_HEAD_BYTES)}"

    # llhttp calls these methods.

    def on_message_begin(self) -> None:
        self._target = b""
        self._headers: dict[bytes, bytes] = {}

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._target:  # Otherwise it is a trailer, which is ignored.
            self._headers.setdefault(name.lower(), value.strip())

    def on_headers_complete(self) -> None:
        parser, headers = self._parser, self._headers
        has_body = b"transfer-encoding" in headers or headers.get(b"content-length", b"0") != b"0"
        if has_body and parser.should_upgrade():  # llhttp would parse the body as a request.
            raise ValueError("a request to upgrade cannot have a body")
        if headers.get(b"transfer-encoding", b"chunked").lower() != b"chunked":
            raise ValueError("the only transfer encoding is chunked")
        is_http_1_0 = parser.get_http_version() != "1.1"
        method, target = parser.get_method().decode(), self._target.decode("latin-1")
        keeps_alive = parser.should_keep_alive() and not is_http_1_0
        self.events.append(RequestHead(method, target, headers, is_http_1_0, keeps_alive))
        self._target = b""

    def on_body(self, piece: bytes) -> None:
        if piece:
            self.events.append(piece)

    def on_message_complete(self) -> None:
        self.events.append(END)
