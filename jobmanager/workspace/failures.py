"""The conversion of an error with a file into the failure of a job."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from gass.copier import Transfer
from gass.relay import is_relayed
from gram.errors import Code, FailedTransfer, GramError
from gram.locations import CACHE_SCHEME
from gram.messages import MAX_DETAIL

_NAMED_CACHE_FILE = re.compile("^/.*/v1/named/[0-9a-f]{16}/")
_NAME_LENGTH = 300  # Two names of this length leave room for the cause.


def cause(error: OSError) -> str:
    return error.strerror or str(error)


@contextmanager
def failing_as(code: Code, action: str) -> Iterator[None]:
    """Turn an `OSError` into a `GramError` that has this code and starts with `action`."""
    try:
        yield
    except OSError as error:
        raise GramError(code, f"{action}: {cause(error)}") from None


def stage_out_failure(kind: str, failures: Sequence[tuple[Transfer, OSError]]) -> GramError:
    """Return the error for results that were not sent. It describes the first of them."""
    others = f" (and {len(failures) - 1} more)" if len(failures) > 1 else ""
    hint = "gramway fetch" + ("" if is_relayed(failures[0][0].destination) else " or gramway retry")
    suffix = f"{others}; the files stay at the site, for {hint}"
    return transfer_failure(Code.STAGING_OUT, kind, *failures[0], suffix=suffix)


def transfer_failure(
    code: Code, kind: str, transfer: Transfer, error: OSError, action: str = "", suffix: str = ""
) -> GramError:
    ends = transfer.source, transfer.destination
    urls = [_NAMED_CACHE_FILE.sub(f"{CACHE_SCHEME}://", str(url)) for url in ends]
    names = [url if len(url) < _NAME_LENGTH else f"...{url[-_NAME_LENGTH:]}" for url in urls]
    action = action or f"cannot copy {names[0]} to {names[1]}"
    detail = FailedTransfer(kind, *(url[:MAX_DETAIL] for url in urls))
    return GramError(code, f"{action}: {cause(error)}{suffix}", detail=detail)
