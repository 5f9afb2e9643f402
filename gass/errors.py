"""The errors of a transfer, which say whether a retry may help."""

from collections.abc import Iterator
from contextlib import contextmanager

from gsi.errors import connection_error


class TransferError(OSError):
    """A permanent error, which a retry would not fix. See also `TEMPORARY_ERRORS`."""


class CannotResume(TransferError):
    """The server refuses to continue a file from the middle, so the copy must start again."""


class TryLater(ConnectionError):
    """The server has said how long to wait before the next try."""

    def __init__(self, message: str, seconds: float) -> None:
        super().__init__(message)
        self.seconds = seconds


TEMPORARY_ERRORS = (ConnectionError, TimeoutError)


@contextmanager
def as_connection_errors() -> Iterator[None]:
    """Turn a socket's errors, such as "no route to host", into temporary `ConnectionError`s.

    Use this only around code that touches nothing but a socket.
    """
    try:
        yield
    except (*TEMPORARY_ERRORS, TransferError):
        raise
    except OSError as error:
        raise connection_error(f"the connection broke ({error.strerror or error})") from None
