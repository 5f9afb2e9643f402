"""Cutting a stream of bytes into GSI's units, with no I/O.

A `take_*` function removes one unit from the front of a buffer and returns it, or returns
None and leaves the buffer alone if the unit has not all arrived. Blocking and asynchronous
connections both read by trying such a function after each arrival.
"""

from gsi.errors import BrokenConnection

MAX_TOKEN_BYTES = 128 << 10

_TLS_RECORD_TYPES = range(20, 24)


def take_byte(buffer: bytearray) -> bytes | None:
    return _take(buffer, 0, 1)


def take_all(buffer: bytearray) -> bytes | None:
    unit = bytes(buffer)
    buffer.clear()
    return unit or None


def token(data: bytes) -> bytes:
    return len(data).to_bytes(4) + data


def take_token(buffer: bytearray, limit: int = MAX_TOKEN_BYTES) -> bytes | None:
    """What stands behind a four-byte length."""
    if len(buffer) < 4:
        return None
    return _take(buffer, 4, 4 + _checked(int.from_bytes(buffer[:4]), limit))


def take_der(buffer: bytearray) -> bytes | None:
    """One DER sequence, such as a certificate or a request for one."""
    if len(buffer) < 2:
        return None
    if buffer[0] != 0x30:
        raise BrokenConnection("the peer sent something else where a certificate was due")
    if buffer[1] < 0x80:
        return _take(buffer, 0, 2 + buffer[1])
    head = 2 + (buffer[1] & 0x7F)
    if len(buffer) < head:
        return None
    return _take(buffer, 0, _checked(head + int.from_bytes(buffer[2:head])))


def is_framed(buffer: bytearray) -> bool:
    """Whether the buffer starts with a token's length, not with a TLS record."""
    return bool(buffer) and buffer[0] not in _TLS_RECORD_TYPES


def take_records(buffer: bytearray) -> bytes | None:
    """A bare TLS record or a token of them: the C client mixes the two on one connection."""
    if is_framed(buffer):
        return take_token(buffer)
    return _take(buffer, 0, 5 + int.from_bytes(buffer[3:5])) if len(buffer) >= 5 else None


def _checked(size: int, limit: int = MAX_TOKEN_BYTES) -> int:
    if size > limit:
        raise BrokenConnection("the peer does not speak GSI")
    return size


def _take(buffer: bytearray, start: int, end: int) -> bytes | None:
    if len(buffer) < end:
        return None
    unit = bytes(buffer[start:end])
    del buffer[:end]
    return unit
