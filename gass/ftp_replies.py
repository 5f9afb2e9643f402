"""What the error replies of FTP servers mean. Their codes say too little, so their words decide."""

import errno
import re

from gass.storage import TransferError
from rsl.errors import printable

_LASTING = re.compile(
    "no space|quota|too large|not enough|insufficient|writing to local", re.IGNORECASE
)
_ABSENT = re.compile("no such file|not found|not exist|not a directory", re.IGNORECASE)
_FORBIDDEN = re.compile(
    "^502|denied|forbidden|not (permitted|allowed|supported|implemented)", re.IGNORECASE
)


def is_forbidden(reply: str) -> bool:
    return bool(_FORBIDDEN.search(reply)) and not _ABSENT.search(reply)


def words_of(reply: str) -> str:
    """Of GridFTP's many lines, the one with the cause."""
    lines = [line.strip() for line in re.split("[\r\n]+", reply) if line.strip()] or [""]
    causes = [line for line in lines if re.search("(?i)system error|-message:", line)]
    cause = f"{reply[:3]} {causes[-1].rpartition(': ')[2]}" if causes else " ".join(lines)
    return (
        f"the server answered {printable(cause.encode('latin-1').decode(errors='replace')[:300])}"
    )


def fault_in(reply: str, *, is_temporary: bool) -> OSError:
    """GridFTP says 500 of nearly everything, and others say 451 of a full disk."""
    if _ABSENT.search(reply):
        return FileNotFoundError(errno.ENOENT, f"it is not there ({words_of(reply)})")
    if "Transfer aborted. Input/output error" in reply:  # ProFTPD's words for a short write
        return TransferError(f"{words_of(reply)}; its disk may be full")
    has_broken = re.search(
        "(?i)broken pipe|connection (reset|refused)|timed out|end of file", reply
    )
    if (is_temporary or has_broken) and not _LASTING.search(reply):
        return ConnectionError(words_of(reply))
    return TransferError(words_of(reply))


def absence_in(reply: str) -> OSError:
    """550 is all that most servers say of a file that is not there."""
    if "denied" in reply.lower():
        return PermissionError(errno.EACCES, words_of(reply))
    if reply.startswith("550") and not _ABSENT.search(reply):
        message = f"it is not there, or you may not read it ({words_of(reply)})"
        return FileNotFoundError(errno.ENOENT, message)
    return fault_in(reply, is_temporary=False)
