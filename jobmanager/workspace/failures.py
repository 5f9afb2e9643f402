"""From a file's fault to a job's."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from gass.copier import Transfer
from gass.relay import is_relayed
from gram.errors import Code, FailedTransfer, GramError
from gram.locations import CACHE_SCHEME
from gram.messages import MAX_DETAIL

_NAMED = re.compile("^/.*/v1/named/[0-9a-f]{16}/")
_NAME_LENGTH = 300  # so that two of them leave room for the cause


def cause(error: OSError) -> str:
    return error.strerror or str(error)


@contextmanager
def failing_as(code: Code, what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise GramError(code, f"{what}: {cause(error)}") from None


def unsent(kind: str, failures: Sequence[tuple[Transfer, OSError]]) -> GramError:
    others = f" (and {len(failures) - 1} more)" * (len(failures) > 1)
    ways = "gramway fetch" + " or gramway retry" * (not is_relayed(failures[0][0].destination))
    ending = f"{others}; the files stay at the site, for {ways}"
    return transfer_failure(Code.STAGING_OUT, kind, *failures[0], ending=ending)


def transfer_failure(
    code: Code, kind: str, transfer: Transfer, error: OSError, what: str = "", ending: str = ""
) -> GramError:
    ends = [
        _NAMED.sub(f"{CACHE_SCHEME}://", str(end))
        for end in (transfer.source, transfer.destination)
    ]
    source, destination = (
        end if len(end) < _NAME_LENGTH else f"...{end[-_NAME_LENGTH:]}" for end in ends
    )
    what = what or f"cannot copy {source} to {destination}"
    detail = FailedTransfer(kind, *(end[:MAX_DETAIL] for end in ends))
    return GramError(code, f"{what}: {cause(error)}{ending}", detail=detail)
