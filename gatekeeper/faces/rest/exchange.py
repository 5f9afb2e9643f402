"""One HTTP request and its answer, on a connection that may carry many."""

import json
from collections.abc import AsyncIterator, Mapping
from http import HTTPStatus

from gatekeeper.faces.rest.requests import END, Head, Requests
from gatekeeper.net.connection import SecureConnection
from gram.errors import Code, GramError
from rsl.errors import size

_STATUS_LINES = {each.value: f"HTTP/1.1 {each.value} {each.phrase}\r\n" for each in HTTPStatus}
_NO_HEAD = Head("", "", {}, is_old=False, keeps_alive=False)


class Exchange:
    """An answer's headers are written as they are, so none may hold a user's text."""

    def __init__(self, connection: SecureConnection, requests: Requests, stall: float) -> None:
        """A body that stalls for `stall` seconds costs the connection."""
        self.connection, self._requests, self._stall = connection, requests, stall
        self.method = self.path = self.query = ""
        self.is_unanswered = True
        self.is_reusable = False  # the connection, for another request
        self._request = _NO_HEAD
        self._is_read = self._will_close = False

    async def begin(self) -> None:
        request = await self.connection.read(self._requests.take)
        assert isinstance(request, Head)
        self._request, self.method = request, request.method
        self.path, _, self.query = request.target.partition("?")
        if self._requests.events and self._requests.events[0] == END:
            self._is_read = not self._requests.events.popleft()

    def header(self, name: str) -> str | None:
        value = self._request.headers.get(name.encode())
        return None if value is None else value.decode("latin-1")

    async def chunks(self) -> AsyncIterator[bytes]:
        if not self._is_read and (self.header("expect") or "").lower() == "100-continue":
            self.connection.send(_head(100, {}))
        while not self._is_read:
            self.connection.allow(self._stall)
            piece = await self.connection.read(self._requests.take)
            self.connection.allow(None)
            assert isinstance(piece, bytes)
            self._is_read = piece == END
            if piece:
                yield piece

    async def body(self, limit: int) -> bytes:
        data, stated = bytearray(), int((self.header("content-length") or "").lstrip("0") or 0)
        if stated <= limit and not self._is_read:
            async for chunk in self.chunks():
                data += chunk
                if len(data) > limit:
                    break
        if max(stated, len(data)) > limit:
            raise GramError(Code.TOO_LONG, f"the body is longer than {size(limit)}; send less")
        return bytes(data)

    def answer(self, status: int, value: object = None, headers: Mapping[str, str] = {}) -> None:
        """With JSON, or for 204 with no body."""
        data = b"" if value is None else json.dumps(value).encode() + b"\n"
        framing = {"Content-Type": "application/json", "Content-Length": str(len(data))}
        head = self._head(status, {**(framing if data else {}), **headers})
        self.connection.send(head if self.method == "HEAD" else head + data)
        self.is_reusable = not self._will_close

    def start(self, kind: str, headers: Mapping[str, str] = {}) -> None:
        """An answer whose length is not known. `write` and `end` follow."""
        framing = {} if self._request.is_old else {"Transfer-Encoding": "chunked"}
        self.connection.send(self._head(200, {"Content-Type": kind, **framing, **headers}))

    async def write(self, data: bytes) -> None:
        if data:
            self._send_chunk(data)
        await self.connection.drain()

    def end(self) -> None:
        self._send_chunk(b"")
        self.is_reusable = not self._will_close

    def switch_to(self, protocol: str) -> None:
        self.is_unanswered = False
        self.connection.send(_head(101, {"Upgrade": protocol, "Connection": "Upgrade"}))

    def _send_chunk(self, data: bytes) -> None:
        self.connection.send(data if self._request.is_old else b"%x\r\n%s\r\n" % (len(data), data))

    def _head(self, status: int, headers: Mapping[str, str]) -> bytes:
        # What is left of a body that we did not want would pass for the next request.
        self._will_close = not (self._is_read and self._request.keeps_alive)
        self.is_unanswered = False
        closing = {"Connection": "close"} if self._will_close else {}
        return _head(status, {"X-Content-Type-Options": "nosniff", **closing, **headers})


def _head(status: int, headers: Mapping[str, str]) -> bytes:
    lines = [f"{name}: {value}\r\n" for name, value in headers.items()]
    return f"{_STATUS_LINES[status]}{''.join(lines)}\r\n".encode()
