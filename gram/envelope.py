"""The encoding of GRAM messages: the headers and the `name: value` lines. There is no I/O here.

The format only looks like HTTP. Stock peers need exactly these headers, in this order and case.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from gram.errors import Code, GramError
from rsl.errors import too_long_message

MAX_HEAD_BYTES = 8 << 10
MAX_BODY_BYTES = 64 << 10  # enough for every message except a job request

COMMAND = ""  # the key for the line without a name, in a request to a job contact

_HEADERS = "Content-Type: application/x-globus-gram\r\nContent-Length: %d\r\n\r\n"
# These are compiled at their first use, which a command that speaks HTTPS never reaches.
_REQUEST_LINE = rb"POST ([!-~][ -~]*) HTTP/1\.[01]\r\n"
_STATUS_LINE = rb"HTTP/1\.[01] (\d{3})\b"
_LENGTH = rb"(?i)\r\ncontent-length:[ \t]*(\d{1,18})[ \t]*\r\n"
_LINE = rb"""(?xs)
    (?: (?P<name>[\w-]++) : [ ]*+ )?
    (?: "(?P<quoted>(?:[^"\\]++|\\.)*+)" | (?P<bare>(?:[^\r\n\\]++|\\.)*+) )
    (?: (?:\r?\n)++ | \Z )"""


class Unquoted(str):
    """A value that is sent without quotes. JGlobus needs contacts in this form."""


Fields = Mapping[str, str | int]

_NO_FIELDS: Fields = {}


class GramRequest(NamedTuple):
    target: str
    fields: Fields = _NO_FIELDS

    def encode(self, host: str) -> bytes:
        return _encode(f"POST {self.target} HTTP/1.1\r\nHost: {host}\r\n", self.fields)


class GramReply(NamedTuple):
    fields: Fields = _NO_FIELDS
    status: int = 200

    def encode(self) -> bytes:
        from http import HTTPStatus  # It is slow to import, and most commands send no reply.

        return _encode(f"HTTP/1.1 {self.status} {HTTPStatus(self.status).phrase}\r\n", self.fields)


def take_request(buffer: bytearray, limit: int = MAX_BODY_BYTES) -> GramRequest | None:
    """Remove a request from the buffer and return it, or return None if it is not complete."""
    taken = _take(buffer, _REQUEST_LINE, limit)
    return GramRequest(taken[0], _decode_fields(taken[1])) if taken else None


def take_reply(buffer: bytearray) -> GramReply | None:
    taken = _take(buffer, _STATUS_LINE, MAX_BODY_BYTES)
    return GramReply(_decode_fields(taken[1]), int(taken[0])) if taken else None


def number(fields: Fields, name: str) -> int:
    """Return a field as an integer, or raise `GramError`."""
    text = str(fields.get(name, "")).strip()
    if not re.fullmatch(r"-?[0-9]{1,18}", text):
        raise GramError(Code.BAD_MESSAGE, f"a GRAM message lacks a number for {name}")
    return int(text)


def _take(buffer: bytearray, first_line: bytes, limit: int) -> tuple[str, bytes] | None:
    blank_line = buffer.find(b"\r\n\r\n", 0, MAX_HEAD_BYTES)
    if blank_line < 0 and len(buffer) < MAX_HEAD_BYTES:
        return None
    head = bytes(buffer[: blank_line + 4])
    start = re.match(first_line, head)
    if blank_line < 0 or not start:
        raise GramError(Code.BAD_HTTP, "the peer does not speak GRAM; check the host and port")
    length = int(match[1]) if (match := re.search(_LENGTH, head)) else 0
    if length > limit:
        raise GramError(Code.TOO_LONG, too_long_message(limit))
    if len(buffer) < len(head) + length:
        return None
    body = bytes(buffer[len(head) : len(head) + length])
    del buffer[: len(head) + length]
    return start[1].decode(), body


def _encode(start: str, fields: Fields) -> bytes:
    lines = "".join(_encode_line(name, value) for name, value in fields.items())
    body = lines.encode(errors="surrogateescape") + b"\0" if lines else b""
    return (start + _HEADERS % len(body)).encode() + body


def _encode_line(name: str, value: str | int) -> str:
    if isinstance(value, int):
        text = str(int(value))
    elif isinstance(value, Unquoted):
        text = value
    else:
        text = '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'
    return f"{name}: {text}\r\n" if name != COMMAND else f"{text}\r\n"


def _decode_fields(body: bytes) -> dict[str, str]:
    body = body.rstrip(b"\0")  # C peers end with a NUL, and JGlobus with an empty line.
    fields: dict[str, str] = {}
    position = 0
    while position < len(body):
        if not (line := re.compile(_LINE).match(body, position)):
            raise GramError(Code.BAD_MESSAGE)
        value = line["bare"] if line["quoted"] is None else line["quoted"]
        value = re.sub(rb"(?s)\\(.)", rb"\1", value)  # A backslash escapes a byte, not a character.
        name = line["name"].decode() if line["name"] else COMMAND
        fields[name] = value.decode(errors="surrogateescape")
        position = line.end()
    return fields
