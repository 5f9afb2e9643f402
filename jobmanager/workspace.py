"""One job as a manager sees it: its description, and the places of its files.

The job's folder (layout 1) belongs to its account, and is the only channel to the job script:

    lock                 held by the job's one manager
    proxy                the job's credential
    needs-clean-up       there from stage-in until `file_clean_up` has been done
    script, script.log   the job script, and what the shell itself had to say
    started              made by the script, so that it runs at most once
    exit                 the exit record, renamed into place when all processes have ended
    stdout, stderr       streams that go to a URL, to several places, or are kept
    *.pipe               the pipes through which those get there
    sent.*               how much of a stream each destination has had

An adapter may add files of its own.
"""

import fcntl
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from adapters.base import Submission
from gass.cache import Cache
from gram.attributes import Attributes
from gram.description import Redirection, describe, describe_redirection
from gram.locations import Kept, Location, Url
from jobmanager.protocol import Assignment
from rsl.parser import parse


@dataclass(frozen=True)
class Stream:
    """The job appends to `file`, and the manager copies that to each of `copies`."""

    name: str
    file: Path
    copies: tuple[Path | Url, ...] = ()
    kept: bool = False

    def redirected(self, destinations: tuple[Location, ...] | None) -> Self:
        """The job may be running, so where it writes stays as it is."""
        if destinations is None:
            return self
        copies = (each for each in destinations if not isinstance(each, Kept) and each != self.file)
        is_kept = self.kept or any(isinstance(each, Kept) for each in destinations)
        return replace(self, copies=tuple(copies), kept=is_kept)


class Workspace:
    def __init__(self, assignment: Assignment) -> None:
        self.assignment = assignment
        self.job_id = assignment.job.id
        self.home = Path(assignment.job.home)
        self.request = parse(assignment.rsl, len(assignment.rsl))
        self.description = describe(Attributes(self.request), self.home, self.job_id)
        self.cache_root = self.description.cache or Path(assignment.job.cache)
        self.cache = Cache(self.cache_root, self.job_id)

        self.folder = Path(assignment.job.folder)
        self.proxy = self.folder / "proxy"
        self.needs_clean_up = self.folder / "needs-clean-up"
        self.remote_io_url = self.folder / "remote_io_url"
        script, log = self.folder / "script", self.folder / "script.log"
        marker = self.folder / "started"
        self.submission = Submission(
            self.job_id, self.description, self.folder, script, log, marker
        )

        self.executable = self._input("executable", self.description.executable)
        self.stdin = self._input("stdin", self.description.stdin)
        self.redirection = self._redirection()
        self.stdout = self._stream("stdout", self.description.stdout)
        self.stderr = self._stream("stderr", self.description.stderr)
        if self.description.stderr == self.description.stdout:
            # Two uploads to one file would overwrite each other.
            self.stderr = Stream("stderr", self.stdout.file, kept=self.stdout.kept)
        self.stdout = self.stdout.redirected(self.redirection.stdout)
        if self.stderr.file != self.stdout.file or self.redirection.stdout is None:
            self.stderr = self.stderr.redirected(self.redirection.stderr)
        self.streams = (self.stdout, self.stderr)

    def lock(self) -> None:
        """Make the folder, and wait until any earlier manager has noticed that it must go."""
        self.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder.mkdir(mode=0o700, exist_ok=True)
        for folder in (self.folder.parent, self.folder):
            if folder.stat().st_uid != os.getuid():
                raise PermissionError(f"{folder} belongs to another account")
        # Never closed: the lock ends with this process.
        fcntl.flock(os.open(self.folder / "lock", os.O_RDWR | os.O_CREAT, 0o600), fcntl.LOCK_EX)

    def is_spooled(self, stream: Stream) -> bool:
        return stream.file.parent == self.folder

    def stream_sizes(self) -> tuple[int, int]:
        return _size(self.stdout.file), _size(self.stderr.file)

    def _redirection(self) -> Redirection:
        if not (text := self.assignment.redirection):
            return Redirection()
        given = Attributes(parse(text, len(text)))
        return describe_redirection(given, self.home, self.description.directory)

    def _input(self, slot: str, source: Path | Url) -> Path:
        return source if isinstance(source, Path) else self.cache_entry(slot, source)

    def cache_entry(self, slot: str, source: Path | Url) -> Path:
        return self.cache.entry(slot, Path(source.path if isinstance(source, Url) else source).name)

    def _stream(self, name: str, destinations: tuple[Location, ...]) -> Stream:
        match destinations:
            case []:
                return Stream(name, Path(os.devnull))
            case [Path() as file]:
                return Stream(name, file)
        copies = tuple(each for each in destinations if not isinstance(each, Kept))
        return Stream(name, self.folder / name, copies, kept=len(copies) < len(destinations))


def _size(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_size
    return 0
