"""One job as a manager sees it: its description, and the places of its files.

The job's folder (layout 1) belongs to its account, and is the only channel to the job script:

    lock                 held by the job's one manager
    proxy                the job's credential
    needs-clean-up       there from stage-in until `file_clean_up` has been done
    kept-for-retry       there if clean-up has left all files, since the results were not sent
    has-remote-folder    there until the job's files on another host have been removed
    script, script.log   the job script, and what the shell itself had to say
    process, ranks/      what a launcher runs for each process, and how those ended
    environment          the script's variables, for those processes
    started              made by the script, so that it runs at most once
    attempts, submitted  how often it has been given to a scheduler, and the last answer
    TAG.sh, TAG/         the file that was submitted, and the place of its `started`
    heartbeat            rewritten by the script while it runs under a scheduler
    clock                rewritten by a manager, to learn the disk's time
    record, exit         the exit record, and the sign that all processes have ended
    stdout, stderr       streams that go to a URL, to several places, or are kept
    *.pipe               the pipes through which those get there
    input/, progress     a running job's stdin, and what it says of its progress
    arrived/, release    a subjob's barrier; and `world`, the host of each process of the request
    peer, post/          the command for messages between processes, and those messages
    synced               which versions of which files have been staged out as they changed
    transfers            which staged files have been begun and finished
    inputs               the size and time of each staged file, and the path of the program
    sent.*               how much of a stream each destination has had

An adapter may add files of its own. A job that runs over SSH has a second folder on that host,
with all that the script uses. Its streams are copied from there to the first.
"""

import fcntl
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from gass.cache import Cache
from gram.attributes import Attributes
from gram.description import Redirection, describe, describe_redirection
from gram.file_attributes import StageOut, is_safe_path
from gram.locations import CacheUrl, Location, Url
from jobmanager.model.protocol import Assignment
from jobmanager.workspace.disk import Disk
from jobmanager.workspace.host import Host
from rsl.parser import parse
from rsl.tree import relations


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
        copies = (
            each for each in destinations if not isinstance(each, CacheUrl) and each != self.file
        )
        is_kept = self.kept or any(isinstance(each, CacheUrl) for each in destinations)
        return replace(self, copies=tuple(copies), kept=is_kept)


class Workspace:
    def __init__(self, assignment: Assignment) -> None:
        self.assignment = assignment
        self.job_id = assignment.job.id
        self.home = Path(assignment.job.spec.home)
        self.request = parse(assignment.rsl, len(assignment.rsl))
        admitted = (relation.attribute for relation in relations(self.request))
        self.description = describe(Attributes(self.request, admitted), self.home, self.job_id)
        self.host = Host(assignment)
        self.is_remote = bool(assignment.job.spec.remote_folder)
        self.cache_root = self.description.cache or Path(assignment.job.spec.cache)
        megabytes = assignment.staging.cache_megabytes
        self.cache = Cache(self.cache_root, assignment.job.spec.identity, self.job_id, megabytes)

        self.folder = Path(assignment.job.spec.folder)
        self.needs_clean_up = self.folder / "needs-clean-up"
        self.kept_for_retry = self.folder / "kept-for-retry"
        self.journal = self.folder / "transfers"
        self.inputs = self.folder / "inputs"
        self.has_remote_folder = self.folder / "has-remote-folder"
        self.there = Path(
            assignment.job.spec.remote_folder or self.folder
        )  # the folder for the script
        self.proxy, self.remote_io_url = self.there / "proxy", self.there / "remote_io_url"
        self.script, self.script_log = self.there / "script", self.there / "script.log"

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

    @property
    def disk(self) -> Disk:
        return self.host.disk

    @property
    def own_directory(self) -> Path | None:
        """Return the job's directory if the site has made it for this job alone."""
        given = self.description
        return given.directory if given.is_fresh or given.directory == given.scratch else None

    @property
    def needs_named_cache(self) -> bool:
        """True if the request has `gass_cache`, and the job can see that folder or stages in."""
        given = self.description
        return bool(given.cache) and (given.stages_in or not self.is_remote)

    def as_seen_by_job(self, path: Path) -> Path:
        return self.there / path.name if path.parent == self.folder else path

    def lock(self) -> int:
        """Make the folder, and wait until any earlier manager has noticed that it must go.

        The lock lasts until the descriptor is closed.
        """
        self.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder.mkdir(mode=0o700, exist_ok=True)
        for folder in (self.folder.parent, self.folder):
            if folder.stat().st_uid != os.getuid():
                raise PermissionError(f"{folder} belongs to another account")
        descriptor = os.open(self.folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        return descriptor

    def is_spooled(self, stream: Stream) -> bool:
        return stream.file.parent == self.folder

    def stream_sizes(self) -> tuple[int, int]:
        """Once the job has ended. After this, the copies in our folder are whole."""
        self.fetch_streams()
        return self.size_there(self.stdout), self.size_there(self.stderr)

    def size_there(self, stream: Stream) -> int:
        return entry.size if (entry := self.disk.entry(self.as_seen_by_job(stream.file))) else 0

    def fetch_streams(self) -> None:
        """Several may do this at once, since each puts the same bytes in the same places."""
        spools = {each.file for each in self.streams if self.is_remote and self.is_spooled(each)}
        for spool in spools:
            with suppress(FileNotFoundError), spool.open("r+b", buffering=0) as copy:
                for chunk in self.disk.read(self.as_seen_by_job(spool), copy.seek(0, os.SEEK_END)):
                    copy.write(chunk)

    def _redirection(self) -> Redirection:
        if not (text := self.assignment.redirection):
            return Redirection()
        given = Attributes(parse(text, len(text)))
        return describe_redirection(given, self.home, self.description.directory)

    def is_fetched(self, source: Location) -> bool:
        """What the site keeps is read where it is, when the job starts, if it can be."""
        return isinstance(source, Url) or (isinstance(source, CacheUrl) and self.is_remote)

    def _input(self, slot: str, source: Location) -> Path:
        if isinstance(source, Path):
            return source
        if isinstance(source, CacheUrl) and not self.is_remote:
            return self.kept_file(source)
        entry = self.cache.entry(slot, source.name if isinstance(source, Url) else slot)
        return self.there / slot / entry.name if self.is_remote else entry

    def kept_file(self, url: CacheUrl) -> Path:
        if url.job_stream:
            job_id, stream = url.job_stream
            return self.folder.parent / str(job_id) / stream
        return self.cache.named(url.key if is_safe_path(url.key) else "?")

    def stream_named(self, url: CacheUrl) -> Stream | None:
        if url in self.description.stdout:
            return self.stdout
        return self.stderr if url in self.description.stderr else None

    @property
    def named_streams(self) -> list[StageOut]:
        """Those that other jobs are to find under a name of their owner's choosing."""
        return [
            StageOut(url, url)
            for url in (*self.description.stdout, *self.description.stderr)
            if isinstance(url, CacheUrl) and is_safe_path(url.key) and not url.job_stream
            if url.key not in ("stdout", "stderr")
        ]

    def _stream(self, name: str, destinations: tuple[Location, ...]) -> Stream:
        match destinations:
            case []:
                return Stream(name, Path(os.devnull))
            case [Path() as file]:
                return Stream(name, file)
        copies = tuple(each for each in destinations if not isinstance(each, CacheUrl))
        return Stream(name, self.folder / name, copies, kept=len(copies) < len(destinations))
