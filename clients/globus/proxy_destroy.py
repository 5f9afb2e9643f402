"""grid-proxy-destroy: overwrite and remove proxies."""

import os
import stat
from contextlib import suppress
from pathlib import Path

from clients.terminal.command import Flags, complain, program
from gsi.credential import MAX_FILE_BYTES, default_proxy_path
from gsi.proxy import is_proxy_file


def main(arguments: list[str]) -> int:
    flags = Flags("Remove your proxy, or the files that you name.", "grid-proxy-destroy")
    flags.add_argument(
        "files", nargs="*", metavar="FILE", type=Path, help="by default your usual proxy"
    )
    flags.switch("-dryrun", does="only say what would be removed")
    flags.switch("-default", does="your usual proxy as well as the named files")
    flags.switch("-all", does="-default, and the proxies that were delegated to you in /tmp")
    flags.switch("-debug", does="say what is removed")
    given = flags.parse(arguments)
    paths = list(given.files)
    if given.default or given.all or not paths:
        paths.append(default_proxy_path())
    if given.all:
        paths += filter(_is_ours, Path("/tmp").glob("x509up_p*"))
    status = 0
    for path in filter(os.path.lexists, paths):
        if not _may_destroy(path):
            complain(
                f"{program()}: {path} is not a proxy, so it has been left as it is; "
                "check X509_USER_PROXY, or remove the file with rm"
            )
            status = 1
            continue
        if given.dryrun or given.debug:
            print(f"{'Would remove' if given.dryrun else 'Removing'} {path}")
        if not given.dryrun:
            _destroy(path)
    return status


def _may_destroy(path: Path) -> bool:
    """Return True for a proxy, and for what holds no data: an empty file or a link."""
    if not stat.S_ISREG(mode := path.lstat().st_mode):
        return stat.S_ISLNK(mode)
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES)
    return not data.strip(b"\0") or is_proxy_file(data)


def _is_ours(path: Path) -> bool:
    with suppress(OSError):
        return path.lstat().st_uid == os.getuid()
    return False


def _destroy(path: Path) -> None:
    # Never through a link: in /tmp, anybody could have pointed it at another file of ours.
    status = path.lstat()
    if stat.S_ISREG(status.st_mode) and status.st_nlink == 1:
        with suppress(OSError), open(os.open(path, os.O_WRONLY | os.O_NOFOLLOW), "wb") as file:
            file.write(bytes(min(status.st_size, MAX_FILE_BYTES)))
            file.flush()
            os.fsync(file.fileno())
    path.unlink(missing_ok=True)
