"""grid-proxy-destroy: overwrite and remove proxies."""

import os
import stat
from contextlib import suppress
from pathlib import Path

from clients.terminal.command import GlobusFlagParser, print_error, program
from gsi.credential import MAX_FILE_BYTES, default_proxy_path
from gsi.proxy import is_proxy_file


def main(arguments: list[str]) -> int:
    flags = GlobusFlagParser("Remove your proxy, or the files that you name.", "grid-proxy-destroy")
    flags.add_argument(
        "files", nargs="*", metavar="FILE", type=Path, help="the proxy files to remove"
    )
    flags.switch("-dryrun", help_text="print what would be removed, and remove nothing")
    flags.switch("-default", help_text="remove your default proxy as well as the named files")
    flags.switch(
        "-all", help_text="also remove your default proxy and your delegated proxies in /tmp"
    )
    flags.switch("-debug", help_text="print the name of each removed file")
    args = flags.parse(arguments)
    paths = list(args.files)
    if args.default or args.all or not paths:
        paths.append(default_proxy_path())
    if args.all:
        paths += filter(_is_owned_by_user, Path("/tmp").glob("x509up_p*"))
    status = 0
    for path in filter(os.path.lexists, paths):
        if not _may_destroy(path):
            print_error(
                f"{program()}: {path} is not a proxy, so it was not removed; "
                "check X509_USER_PROXY, or remove the file with rm"
            )
            status = 1
            continue
        if args.dryrun or args.debug:
            print(f"{'Would remove' if args.dryrun else 'Removing'} {path}")
        if not args.dryrun:
            _destroy(path)
    return status


def _may_destroy(path: Path) -> bool:
    """Return True for a proxy, an empty file or a symbolic link."""
    if not stat.S_ISREG(path.lstat().st_mode):
        return path.is_symlink()
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES)
    return not data.strip(b"\0") or is_proxy_file(data)


def _is_owned_by_user(path: Path) -> bool:
    with suppress(OSError):
        return path.lstat().st_uid == os.getuid()
    return False


def _destroy(path: Path) -> None:
    # Never write through a link: in /tmp, anybody could point one at another of the user's files.
    status = path.lstat()
    if stat.S_ISREG(status.st_mode) and status.st_nlink == 1:
        with suppress(OSError), open(os.open(path, os.O_WRONLY | os.O_NOFOLLOW), "wb") as file:
            file.write(bytes(min(status.st_size, MAX_FILE_BYTES)))
            file.flush()
            os.fsync(file.fileno())
    path.unlink(missing_ok=True)
