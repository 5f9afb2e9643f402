"""globus-url-copy: copy files and folders between any two URLs."""

import os
import re
import secrets
import signal
import sys
import threading
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from clients.terminal.command import (
    GlobusFlagParser,
    UsageError,
    print_error,
    program,
    whole_number,
)
from clients.terminal.progress import ProgressLine
from common.text import read_text
from gass.access import Protection, StorageAccess
from gass.batch import Batch
from gass.copier import Copier, Transfer
from gass.errors import TransferError
from gass.retry_policy import RetryPolicy
from gass.rules import StagingRules
from gass.schemes.local import STDIN, STDOUT
from gass.storage_pool import StoragePool
from gram.checksums import DIGITS
from gram.errors import Code, GramError
from gram.locations import DEFAULT_PORTS, Url, as_folder, file_url, is_url, parent_of, parse_url
from gram.moved import format_moved
from gsi.credential import default_proxy_path, read_proxy
from gsi.errors import GsiError
from gsi.names import one_line
from gsi.proxy import identity_of
from gsi.trust import TrustFolder
from rsl.errors import printable, quoted

MAX_LIST_BYTES = 64 << 20

_REDRAW_SECONDS = 0.5
_IGNORED = "ignored; accepted for compatibility with Globus"
_TUNING_SWITCHES = ("-b", "-binary", "-fast", "-pp", "-pipeline", "-notpt", "-g2", "-no-g2", "-dp")
_TUNING_OPTIONS = ("-p", "-parallel", "-tcp-bs", "-tcp-buffer-size", "-bs", "-block-size")


def _flags() -> GlobusFlagParser:
    flags = GlobusFlagParser(
        "Copy SOURCE to DESTINATION. Each is a path, - for stdin or stdout, or a URL of\n"
        f"{', '.join(DEFAULT_PORTS)} or file. A folder ends with /, and SOURCE may be a pattern.",
        "globus-url-copy -r -cd results/ gsiftp://store.example.org/data/run7/",
    )
    number = partial(flags.option, metavar="N", parse=whole_number)
    flags.add_argument(
        "urls", nargs="*", metavar="SOURCE DESTINATION", help="the two URLs or paths"
    )
    flags.option(
        "-f", metavar="FILE", help_text="read a source and a destination from each line of FILE"
    )
    flags.option("-list", metavar="URL", help_text="list the folder at URL, and copy nothing")
    flags.switch("-r", "-recurse", help_text="copy subfolders too")
    flags.switch("-cd", "-create-dest", help_text="make the destination's folder if it is missing")
    flags.switch("-c", "-continue-on-error", help_text="copy the other files after one has failed")
    flags.switch("-q", "-quiet", help_text="show no progress bar")
    flags.switch("-v", "-verbose", help_text="print the name of each copied file")
    flags.switch(
        "-vb", "-verbose-perf", help_text="print each file's name, and the total amount copied"
    )
    flags.switch("-sync", help_text="skip files that are up to date at the destination")
    number(
        "-sync-level", help_text="compare by name (0), size (1), time (2, default) or checksum (3)"
    )
    flags.switch("-verify-checksum", help_text="read each copy back, and compare its checksum")
    flags.option(
        "-checksum-alg",
        metavar="NAME",
        help_text=f"use one of {', '.join(DIGITS)}",
        parse=str.lower,
    )
    flags.switch("-rst", "-restart", help_text="retry a failed transfer 5 times, instead of 2")
    number("-rst-retries", help_text="the number of retries; 0 means no limit")
    number("-rst-interval", metavar="SECONDS", help_text="the pause between retries")
    number(
        "-rst-timeout",
        metavar="SECONDS",
        help_text="stop retrying after this long without progress",
    )
    number(
        "-st",
        "-stall-timeout",
        metavar="SECONDS",
        help_text="the time-out for a stall (default: 600)",
    )
    number("-cc", "-concurrency", help_text="the number of files to copy at once (default: 4)")
    flags.option(
        "-s", "-subject", metavar="NAME", help_text="the certificate subject of both servers"
    )
    flags.option(
        "-ss", "-source-subject", metavar="NAME", help_text="the source's certificate subject"
    )
    flags.option(
        "-ds", "-dest-subject", metavar="NAME", help_text="the destination's certificate subject"
    )
    flags.option(
        "-cred", metavar="FILE", help_text="use this proxy file, not your default one", parse=Path
    )
    flags.switch("-nodcau", help_text="leave GridFTP's data unprotected, and delegate nothing")
    flags.switch("-dcpriv", "-dcsafe", help_text="fail if GridFTP's data cannot be encrypted")
    flags.add_argument(*_TUNING_SWITCHES, "-ipv6", action="store_true", help=_IGNORED)
    flags.add_argument(*_TUNING_OPTIONS, metavar="N", help=_IGNORED)
    return flags


def main(arguments: list[str]) -> int:
    args = _flags().parse(arguments)
    if len(args.urls) != (0 if args.f or args.list else 2) or (args.f and args.list):
        raise UsageError("give a source and a destination, or -f, or -list")
    if args.checksum_alg not in (None, *DIGITS) or (args.sync_level or 0) > 3:
        raise UsageError(f"-checksum-alg takes {', '.join(DIGITS)}, and -sync-level 0 to 3")
    if args.list:
        folder = as_folder(_url(args.list, ""))
        pairs = [Transfer(folder, folder)]
    else:
        pairs = list(_pairs_in(args.f)) if args.f else [_pair(*args.urls)]
    if args.verify_checksum and "-" in args.urls:
        raise UsageError("-verify-checksum cannot read stdin or stdout twice; use a file")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Remove partial files on SIGTERM.
    with StoragePool(_access(args, pairs)) as storages:
        copier = Copier(storages, _retry_policy(args, storages.access.rules))
        return (
            _list(copier, pairs[0].source) if args.list else _CopyRun(args, copier).copy_all(pairs)
        )


def _url(text: str, dash_path: str) -> Url:
    """Return the URL for an argument. "-" stands for `dash_path`, unless that is empty."""
    if text == "-" and dash_path:
        return file_url(dash_path)
    try:
        location = parse_url(text) if is_url(text) else Path(text).absolute()
    except ValueError as error:
        raise UsageError(f"the command {error}") from None
    if isinstance(location, Path) and text:
        is_folder = text.endswith(("/", "/.")) or text == "."
        return as_folder(file_url(location)) if is_folder else file_url(location)
    if not isinstance(location, Url) or location.scheme not in DEFAULT_PORTS:
        raise UsageError(
            f"cannot use {quoted(text)}; give a path, or {', '.join(DEFAULT_PORTS)} URL"
        )
    return location


def _pair(source: str, destination: str) -> Transfer:
    return Transfer(_url(source, STDIN), _url(destination, STDOUT))


def _pairs_in(name: str) -> Iterator[Transfer]:
    if os.path.getsize(name) > MAX_LIST_BYTES:
        raise UsageError(f"{name} is longer than {MAX_LIST_BYTES >> 20} MiB; split it")
    for number, line in enumerate(read_text(Path(name), "surrogateescape").split("\n"), start=1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        fields = [in_quotes or bare for in_quotes, bare in re.findall(r'"([^"]*)"|(\S+)', line)]
        try:
            if len(fields) != 2 or line.count('"') % 2:
                raise UsageError('write a source and a destination, each in " " if it has blanks')
            yield _pair(*fields)
        except UsageError as error:
            raise GramError(Code.IO, f"{name}:{number}: {error}") from None


def _access(args: Namespace, pairs: list[Transfer]) -> StorageAccess:
    """Return the access settings. Only grid servers need a proxy and trusted CAs."""
    path, proxy, trust = args.cred or default_proxy_path(), None, TrustFolder(Path(os.devnull))
    schemes = {url.scheme for pair in pairs for url in (pair.source, pair.destination)}
    if schemes & {"gsiftp", "https"}:
        if args.cred or "gsiftp" in schemes or path.exists():
            proxy = read_proxy(path)
        if "gsiftp" in schemes or os.environ.get("X509_CERT_DIR"):
            trust = TrustFolder.default()
        with suppress(GsiError):
            trust = TrustFolder.default()
    sources = ((pair.source, args.source_subject) for pair in pairs)
    subjects = [*sources, *((pair.destination, args.dest_subject) for pair in pairs)]
    protection = Protection.NONE if args.nodcau else Protection.WANTED
    stall_seconds = 600 if args.stall_timeout is None else args.stall_timeout or 1e6
    return StorageAccess(
        credential=lambda: proxy,
        identity=one_line(identity_of(proxy.chain)) if proxy else "",
        trust=trust,
        writer=secrets.token_hex(),
        rules=StagingRules(
            transfers_at_once=min(args.concurrency or 4, 64), stall_seconds=stall_seconds
        ),
        data_protection=Protection.REQUIRED if args.dcpriv else protection,
        subjects={(url.host, url.port): subject or args.subject for url, subject in subjects},
    )


def _retry_policy(args: Namespace, rules: StagingRules) -> RetryPolicy:
    default_retries = 5 if args.restart or args.rst_interval or args.rst_timeout else 2
    return RetryPolicy(
        seconds=args.rst_timeout or float("inf"),
        stall_seconds=rules.stall_seconds,
        retries=default_retries if args.rst_retries is None else args.rst_retries or float("inf"),
        pause_seconds=args.rst_interval or None,
    )


def _list(copier: Copier, folder: Url) -> int:
    try:
        entries = copier.call(folder, lambda storage: storage.list(folder))
    except OSError as error:
        raise GramError(Code.IO, f"cannot list {folder}: {error.strerror or error}") from None
    print(folder)
    for name, entry in sorted(entries.items()):
        print(f"    {printable(name)}{'/' if entry.is_folder else ''}")
    print()
    return 0


class _CopyRun:
    """One run of the command, with its progress bar."""

    def __init__(self, args: Namespace, copier: Copier) -> None:
        self._args, self._copier = args, copier
        self._progress = ProgressLine(sys.stderr)
        self._algorithm = args.checksum_alg or "md5"
        self._make_folder = cache(copier.make_folder)
        self._copies_to_stdout = False

    def copy_all(self, pairs: list[Transfer]) -> int:
        args, copier, ended = self._args, self._copier, threading.Event()
        self._copies_to_stdout = any(pair.destination == file_url(STDOUT) for pair in pairs)
        batch = Batch(copier, self._copy, keeps_going=args.continue_on_error, recurses=args.recurse)
        threading.Thread(target=self._keep_drawing, args=[ended], daemon=True).start()
        try:
            with self._progress:
                failures = batch.run(pairs)
        except KeyboardInterrupt:
            copier.retry_policy.stop.set()
            for destination in copier.journal.unfinished():
                copier.abandon(destination)
            raise
        finally:
            ended.set()
        for failure in failures:
            print_error(printable(f"{program()}: {failure}"))
        if args.verbose_perf:
            self._print(format_moved(copier.meter.moved))
        return int(bool(failures))

    def _keep_drawing(self, ended: threading.Event) -> None:
        meter = self._copier.meter
        while self._progress and not self._args.quiet and not ended.wait(_REDRAW_SECONDS):
            self._progress.draw(self._progress.transfer("copy", meter.moved, meter.retry_reason))

    def _print(self, text: str) -> None:
        self._progress.draw("")
        (sys.stderr if self._copies_to_stdout else sys.stdout).write(printable(text) + "\n")

    def _copy(self, transfer: Transfer) -> None:
        args, copier = self._args, self._copier
        if (args.sync or args.sync_level is not None) and self._is_current(transfer):
            copier.meter.remove(transfer.destination)
            return
        if args.create_dest and not transfer.inside:
            self._make_folder(parent_of(transfer.destination))
        copier.copy(transfer)
        if args.verify_checksum and not self._checksums_match(transfer):
            raise TransferError(f"the copy's {self._algorithm} checksum is wrong; copy it again")
        if args.verbose or args.verbose_perf:
            self._print(f"{transfer.source} -> {transfer.destination}")

    def _is_current(self, transfer: Transfer) -> bool:
        """True if the destination is up to date, as -sync-level defines that."""
        level = 2 if self._args.sync_level is None else self._args.sync_level
        try:
            new, old = map(self._copier.stat, (transfer.source, transfer.destination))
        except OSError:  # The copy will report the error.
            return False
        if new.is_folder or old.size is None or (level and new.size != old.size):
            return False
        if level == 2:
            return bool(old.modified and new.modified and int(old.modified) >= int(new.modified))
        return level < 2 or self._checksums_match(transfer)

    def _checksums_match(self, transfer: Transfer) -> bool:
        urls = transfer.source, transfer.destination
        return len({self._copier.checksum(url, self._algorithm) for url in urls}) == 1
