"""One HTTP request and its response, on a connection that may carry many."""

import json
from collections.abc import AsyncIterator, Mapping
from http import HTTPStatus

from gatekeeper.faces.rest.requests import END, RequestHead, RequestParser
from gatekeeper.net.connection import SecureConnection
from gram.errors import Code, GramError
from rsl.errors import size

_STATUS_LINES = {code.value: f"HTTP/1.1 {code.value} {code.phrase}\r\n" for code in HTTPStatus}
_NO_HEAD = RequestHead("", "", {}, is_http_1_0=False, keeps_alive=False)


class HttpExchange:
    """One request and its response. Headers are not escaped, so none may hold a user's text."""

    def __init__(self, connection: SecureConnection, parser: RequestParser, timeout: float) -> None:
        """The connection is aborted if the request's body stalls for `timeout` seconds."""
        self.connection, self._parser, self._timeout = connection, parser, timeout
        self.method = self.path = self.query = ""
        self.needs_response = True
        self.is_reusable = False  # whether the connection can take another request
        self._request = _NO_HEAD
        self._is_read = self._will_close = False

    async def begin(self) -> None:
        """Read the request line and the headers."""
        request = await self.connection.read(self._parser.take)
        assert isinstance(request, RequestHead)
        self._request, self.method = request, request.method
        self.path, _, self.query = request.target.partition("?")
        if self._parser.events and self._parser.events[0] == END:
            self._is_read = not self._parser.events.popleft()

    def header(self, name: str) -> str | None:
        value = self._request.headers.get(name.encode())
        return None if value is None else value.decode("latin-1")

    async def chunks(self) -> AsyncIterator[bytes]:
        """Yield the pieces of the request's body as they arrive."""
        if not self._is_read and (self.header("expect") or "").lower() == "100-continue":
            self.connection.send(_head(100, {}))
        while not self._is_read:
            self.connection.set_timeout(self._timeout)
            piece = await self.connection.read(self._parser.take)
            self.connection.set_timeout(None)
            assert isinstance(piece, bytes)
            self._is_read = piece == END
            if piece:
                yield piece

    async def body(self, limit: int) -> bytes:
        data, declared = bytearray(), int((self.header("content-length") or "").lstrip("0") or 0)
        if declared <= limit and not self._is_read:
            async for chunk in self.chunks():
                data += chunk
                if len(data) > limit:
                    break
        if max(declared, len(data)) > limit:
            raise GramError(Code.TOO_LONG, f"the body is longer than {size(limit)}; send less")
        return bytes(data)

    def respond(self, status: int, value: object = None, headers: Mapping[str, str] = {}) -> None:
        """Send a whole response, with `value` as JSON. If `value` is None, there is no body."""
        data = b"" if value is None else json.dumps(value).encode() + b"\n"
        framing = {"Content-Type": "application/json", "Content-Length": str(len(data))}
        head = self._head(status, {**(framing if data else {}), **headers})
        self.connection.send(head if self.method == "HEAD" else head + data)
        self.is_reusable = not self._will_close

    def start(self, content_type: str, headers: Mapping[str, str] = {}) -> None:
        """Start a response of unknown length. Continue it with `write` and `end`."""
        framing = {} if self._request.is_http_1_0 else {"Transfer-Encoding": "chunked"}
        self.connection.send(self._head(200, {"Content-Type": content_type, **framing, **headers}))

    async def write(self, data: bytes) -> None:
        if data:
            self._send_chunk(data)
        await self.connection.drain()

    def end(self) -> None:
        self._send_chunk(b"")
        self.is_reusable = not self._will_close

    def switch_to(self, protocol: str) -> None:
        self.needs_response = False
        self.connection.send(_head(101, {"Upgrade": protocol, "Connection": "Upgrade"}))

    def _send_chunk(self, data: bytes) -> None:
        chunk = data if self._request.is_http_1_0 else b"%x\r\n%s\r\n" % (len(data), data)
        self.connection.send(chunk)

    def _head(self, status: int, headers: Mapping[str, str]) -> bytes:
        # The unread rest of a body would be mistaken for the next request.
        self._will_close = not (self._is_read and self._request.keeps_alive)
        self.needs_response = False
        closing = {"Connection": "close"} if self._will_close else {}
        return _head(status, {"X-Content-Type-Options": "nosniff", **closing, **headers})


def _head(status: int, headers: Mapping[str, str]) -> bytes:
    lines = [f"{name}: {value}\r\n" for name, value in headers.items()]
    return f"{_STATUS_LINES[status]}{''.join(lines)}\r\n".encode()
