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
from functools import cache
from pathlib import Path

from clients.terminal.command import Flags, UsageError, complain, program, whole_number
from clients.terminal.progress import ProgressLine
from common.text import read_text
from gass.access import Access, Protection
from gass.batch import Batch
from gass.copier import Copier, Transfer
from gass.local import STDIN, STDOUT
from gass.retry_policy import Patience
from gass.rules import Rules
from gass.storage import Entry, TransferError
from gass.storages import Storages
from gram.checksums import DIGITS
from gram.errors import Code, GramError
from gram.locations import USUAL_PORTS, Url, as_folder, file_url, is_url, parent_of, parse_url
from gram.moved import in_words
from gsi.credential import default_proxy_path, read_proxy
from gsi.errors import GsiError
from gsi.names import one_line
from gsi.proxy import identity_of
from gsi.trust import TrustFolder
from rsl.errors import printable, quoted

MAX_LIST_BYTES = 64 << 20

_REDRAW_SECONDS = 0.5
_TUNING_SWITCHES = ("-b", "-binary", "-fast", "-pp", "-pipeline", "-notpt", "-g2", "-no-g2", "-dp")
_TUNING_OPTIONS = ("-p", "-parallel", "-tcp-bs", "-tcp-buffer-size", "-bs", "-block-size")


def _flags() -> Flags:
    flags = Flags(
        "Copy SOURCE to DESTINATION. Each is a path, - for stdin or stdout, or a URL of\n"
        f"{', '.join(USUAL_PORTS)} or file. A folder ends with /, and SOURCE may be a pattern.",
        "globus-url-copy -r -cd results/ gsiftp://store.example.org/data/run7/",
    )
    flags.add_argument("urls", nargs="*", metavar="SOURCE DESTINATION", help="unless -f or -list")
    flags.option("-f", takes="FILE", does="a source and a destination on each line")
    flags.option("-list", takes="URL", does="list a folder")
    flags.switch("-r", "-recurse", does="folders in folders too")
    flags.switch("-cd", "-create-dest", does="make the destination's folder")
    flags.switch("-c", "-continue-on-error", does="go on with the other files")
    flags.switch("-q", "-quiet", does="show no progress bar")
    flags.switch("-v", "-verbose", does="name each file")
    flags.switch("-vb", "-verbose-perf", does="and say how much has moved")
    flags.switch("-sync", does="skip the files that are there already")
    flags.option(
        "-sync-level", takes="N", does="by name 0, size 1, time 2, checksum 3", parse=whole_number
    )
    flags.switch("-verify-checksum", does="read each copy back")
    flags.option("-checksum-alg", takes="NAME", does=", ".join(DIGITS), parse=str.lower)
    flags.switch("-rst", "-restart", does="try again 5 times, not 2")
    flags.option("-rst-retries", takes="N", does="or so often; 0 is for ever", parse=whole_number)
    flags.option("-rst-interval", takes="SECONDS", does="between tries", parse=whole_number)
    flags.option("-rst-timeout", takes="SECONDS", does="for all tries", parse=whole_number)
    flags.option("-st", "-stall-timeout", takes="SECONDS", does="600", parse=whole_number)
    flags.option("-cc", "-concurrency", takes="N", does="files at once; 4", parse=whole_number)
    flags.option("-s", "-subject", takes="NAME", does="that both servers have")
    flags.option("-ss", "-source-subject", takes="NAME", does="that the source has")
    flags.option("-ds", "-dest-subject", takes="NAME", does="that the destination has")
    flags.option("-cred", takes="FILE", does="another proxy", parse=Path)
    flags.switch("-nodcau", does="leave GridFTP's data unprotected, and delegate nothing")
    flags.switch("-dcpriv", "-dcsafe", does="fail if GridFTP's data cannot be encrypted")
    flags.add_argument(*_TUNING_SWITCHES, "-ipv6", action="store_true", help="no effect")
    flags.add_argument(*_TUNING_OPTIONS, metavar="N", help="no effect")
    return flags


def main(arguments: list[str]) -> int:
    given = _flags().parse(arguments)
    if len(given.urls) != (0 if given.f or given.list else 2) or (given.f and given.list):
        raise UsageError("give a source and a destination, or -f, or -list")
    if given.checksum_alg not in (None, *DIGITS) or (given.sync_level or 0) > 3:
        raise UsageError(f"-checksum-alg takes {', '.join(DIGITS)}, and -sync-level 0 to 3")
    if given.list:
        pairs = [Transfer(folder := as_folder(_url(given.list, "")), folder)]
    else:
        pairs = list(_pairs_in(given.f)) if given.f else [_pair(*given.urls)]
    if given.verify_checksum and "-" in given.urls:
        raise UsageError("-verify-checksum cannot read - again; use a file")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no part is left
    with Storages(_access(given, pairs)) as storages:
        copier = Copier(storages, _patience(given, storages.access.rules))
        return _list(copier, pairs[0].source) if given.list else _Run(given, copier).copy_all(pairs)


def _url(text: str, dash: str) -> Url:
    if text == "-" and dash:
        return file_url(dash)
    try:
        found = parse_url(text) if is_url(text) else Path(text).absolute()
    except ValueError as error:
        raise UsageError(f"the command {error}") from None
    if isinstance(found, Path) and text:
        return (
            as_folder(file_url(found))
            if text.endswith(("/", "/.")) or text == "."
            else file_url(found)
        )
    if not isinstance(found, Url) or found.scheme not in USUAL_PORTS:
        raise UsageError(f"cannot use {quoted(text)}; give a path, or {', '.join(USUAL_PORTS)} URL")
    return found


def _pair(source: str, destination: str) -> Transfer:
    return Transfer(_url(source, STDIN), _url(destination, STDOUT))


def _pairs_in(name: str) -> Iterator[Transfer]:
    if os.path.getsize(name) > MAX_LIST_BYTES:
        raise UsageError(f"{name} is longer than {MAX_LIST_BYTES >> 20} MiB; split it")
    for number, line in enumerate(read_text(Path(name), "surrogateescape").split("\n"), start=1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        words = [a or b for a, b in re.findall(r'"([^"]*)"|(\S+)', line)]
        try:
            if len(words) != 2 or line.count('"') % 2:
                raise UsageError('write a source and a destination, each in " " if it has blanks')
            yield _pair(*words)
        except UsageError as error:
            raise GramError(Code.IO, f"{name}:{number}: {error}") from None


def _access(given: Namespace, pairs: list[Transfer]) -> Access:
    """Only grid servers need a proxy and trusted CAs."""
    path, proxy, trust = given.cred or default_proxy_path(), None, TrustFolder(Path(os.devnull))
    schemes = {url.scheme for pair in pairs for url in (pair.source, pair.destination)}
    if schemes & {"gsiftp", "https"}:
        if given.cred or "gsiftp" in schemes or path.exists():
            proxy = read_proxy(path)
        if "gsiftp" in schemes or os.environ.get("X509_CERT_DIR"):
            trust = TrustFolder.default()
        with suppress(GsiError):
            trust = TrustFolder.default()
    ends = ((pair.source, given.source_subject) for pair in pairs)
    named = [*ends, *((pair.destination, given.dest_subject) for pair in pairs)]
    wanted = Protection.NONE if given.nodcau else Protection.WANTED
    stall = 600 if given.stall_timeout is None else given.stall_timeout or 1e6
    return Access(
        credential=lambda: proxy,
        identity=one_line(identity_of(proxy.chain)) if proxy else "",
        trust=trust,
        writer=secrets.token_hex(),
        rules=Rules(transfers_at_once=min(given.concurrency or 4, 64), stall_seconds=stall),
        data_protection=Protection.REQUIRED if given.dcpriv else wanted,
        subjects={(url.host, url.port): own or given.subject for url, own in named},
    )


def _patience(given: Namespace, rules: Rules) -> Patience:
    usual = 5 if given.restart or given.rst_interval or given.rst_timeout else 2
    return Patience(
        seconds=given.rst_timeout or float("inf"),
        stall_seconds=rules.stall_seconds,
        retries=usual if given.rst_retries is None else given.rst_retries or float("inf"),
        pause_seconds=given.rst_interval or None,
    )


def _list(copier: Copier, folder: Url) -> int:
    try:
        entries = copier.ask(folder, lambda storage: storage.list(folder))
    except OSError as error:
        raise GramError(Code.IO, f"cannot list {folder}: {error.strerror or error}") from None
    print(folder)
    for name, entry in sorted(entries.items()):
        print(f"    {printable(name)}{'/' * entry.is_folder}")
    print()
    return 0


class _Run:
    def __init__(self, given: Namespace, copier: Copier) -> None:
        self._given, self._copier = given, copier
        self._line = ProgressLine(sys.stderr)
        self._algorithm = given.checksum_alg or "md5"
        self._make_folder = cache(copier.make_folder)
        self._is_piping = False

    def copy_all(self, pairs: list[Transfer]) -> int:
        given, copier, ended = self._given, self._copier, threading.Event()
        self._is_piping = any(pair.destination == file_url(STDOUT) for pair in pairs)
        batch = Batch(
            copier, self._copy, keeps_going=given.continue_on_error, recurses=given.recurse
        )
        threading.Thread(target=self._keep_drawing, args=[ended], daemon=True).start()
        try:
            with self._line:
                failures = batch.run(pairs)
        except KeyboardInterrupt:
            copier.patience.stop.set()
            for destination in copier.journal.unfinished():
                copier.abandon(destination)
            raise
        finally:
            ended.set()
        for failure in failures:
            complain(printable(f"{program()}: {failure}"))
        if given.verbose_perf:
            self._say(in_words(copier.meter.moved))
        return int(bool(failures))

    def _keep_drawing(self, ended: threading.Event) -> None:
        meter = self._copier.meter
        while self._line and not self._given.quiet and not ended.wait(_REDRAW_SECONDS):
            self._line.draw(self._line.transfer("copy", meter.moved, meter.trouble))

    def _say(self, text: str) -> None:
        self._line.draw("")
        (sys.stderr if self._is_piping else sys.stdout).write(printable(text) + "\n")

    def _copy(self, transfer: Transfer) -> None:
        given, copier = self._given, self._copier
        if (given.sync or given.sync_level is not None) and self._is_current(transfer):
            copier.meter.drop(transfer.destination)
            return
        if given.create_dest and not transfer.inside:
            self._make_folder(parent_of(transfer.destination))
        copier.copy(transfer)
        if given.verify_checksum and not self._have_one_checksum(transfer):
            raise TransferError(f"the copy has another {self._algorithm}; copy it again")
        if given.verbose or given.verbose_perf:
            self._say(f"{transfer.source} -> {transfer.destination}")

    def _is_current(self, transfer: Transfer) -> bool:
        level = 2 if self._given.sync_level is None else self._given.sync_level
        try:
            new, old = (self._stat(url) for url in (transfer.source, transfer.destination))
        except OSError:  # the copy will say what is wrong
            return False
        if new.is_folder or old.size is None or (level and new.size != old.size):
            return False
        if level == 2:
            return bool(old.modified and new.modified and int(old.modified) >= int(new.modified))
        return level < 2 or self._have_one_checksum(transfer)

    def _stat(self, url: Url) -> Entry:
        return self._copier.ask(url, lambda storage: storage.stat(url))

    def _have_one_checksum(self, transfer: Transfer) -> bool:
        ends = transfer.source, transfer.destination
        return len({self._copier.checksum(url, self._algorithm) for url in ends}) == 1
