"""The meaning of FTP error replies. Their codes say too little, so their text is matched."""

import errno
import ftplib
import re

from gass.errors import TransferError
from rsl.errors import printable

_PERMANENT = re.compile(
    "no space|quota|too large|not enough|insufficient|writing to local", re.IGNORECASE
)
_NOT_FOUND = re.compile("no such file|not found|not exist|not a directory", re.IGNORECASE)
_BROKEN = re.compile("broken pipe|connection (reset|refused)|timed out|end of file", re.IGNORECASE)
_FORBIDDEN = re.compile(
    "^502|denied|forbidden|not (permitted|allowed|supported|implemented)", re.IGNORECASE
)


def is_forbidden(reply: str) -> bool:
    return bool(_FORBIDDEN.search(reply)) and not _NOT_FOUND.search(reply)


def describe_reply(reply: str) -> str:
    """Return a message that quotes a reply. Of GridFTP's many lines, it quotes only the cause."""
    lines = [line.strip() for line in re.split("[\r\n]+", reply) if line.strip()] or [""]
    causes = [line for line in lines if re.search("(?i)system error|-message:", line)]
    cause = f"{reply[:3]} {causes[-1].rpartition(': ')[2]}" if causes else " ".join(lines)
    return "the server replied " + printable(cause.encode("latin-1").decode(errors="replace")[:300])


def reply_error(error: ftplib.Error) -> OSError:
    """Return the exception for an error reply.

    GridFTP replies 500 to nearly everything, and other servers reply 451 when their disk is full.
    """
    reply = str(error)
    if _NOT_FOUND.search(reply):
        return FileNotFoundError(errno.ENOENT, f"the path was not found ({describe_reply(reply)})")
    if "Transfer aborted. Input/output error" in reply:  # ProFTPD says this after a short write.
        return TransferError(f"{describe_reply(reply)}; its disk may be full")
    is_temporary = isinstance(error, ftplib.error_temp) or _BROKEN.search(reply)
    if is_temporary and not _PERMANENT.search(reply):
        return ConnectionError(describe_reply(reply))
    return TransferError(describe_reply(reply))


def lookup_error(error: ftplib.error_perm) -> OSError:
    """Return the exception for a failed look-up. Most servers report a missing file as just 550."""
    reply = str(error)
    if "denied" in reply.lower():
        return PermissionError(errno.EACCES, describe_reply(reply))
    if reply.startswith("550") and not _NOT_FOUND.search(reply):
        message = f"the path was not found, or you may not read it ({describe_reply(reply)})"
        return FileNotFoundError(errno.ENOENT, message)
    return reply_error(error)
