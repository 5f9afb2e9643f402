"""The splitting of a byte stream into GSI's units, with no I/O.

A `take_*` function removes one unit from the front of a buffer and returns it. If the unit is
not complete yet, the function returns None and leaves the buffer unchanged. Both blocking and
asynchronous connections read by calling such a function whenever bytes arrive.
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
    """Take one token: a four-byte length and then the data. Return only the data."""
    if len(buffer) < 4:
        return None
    return _take(buffer, 4, 4 + _checked_size(int.from_bytes(buffer[:4]), limit))


def take_der(buffer: bytearray) -> bytes | None:
    """Take one DER sequence, such as a certificate or a certificate request."""
    if len(buffer) < 2:
        return None
    if buffer[0] != 0x30:
        raise BrokenConnection("the peer sent other data where a certificate was expected")
    if buffer[1] < 0x80:
        return _take(buffer, 0, 2 + buffer[1])
    head = 2 + (buffer[1] & 0x7F)
    if len(buffer) < head:
        return None
    return _take(buffer, 0, _checked_size(head + int.from_bytes(buffer[2:head])))


def is_framed(buffer: bytearray) -> bool:
    """True if the buffer starts with the length of a token, and not with a TLS record."""
    return bool(buffer) and buffer[0] not in _TLS_RECORD_TYPES


def take_records(buffer: bytearray) -> bytes | None:
    """Take a bare TLS record or a token of records. The C client mixes both on one connection."""
    if is_framed(buffer):
        return take_token(buffer)
    return _take(buffer, 0, 5 + int.from_bytes(buffer[3:5])) if len(buffer) >= 5 else None


def _checked_size(size: int, limit: int = MAX_TOKEN_BYTES) -> int:
    if size > limit:
        raise BrokenConnection("the peer does not speak GSI")
    return size


def _take(buffer: bytearray, start: int, end: int) -> bytes | None:
    if len(buffer) < end:
        return None
    unit = bytes(buffer[start:end])
    del buffer[:end]
    return unit
