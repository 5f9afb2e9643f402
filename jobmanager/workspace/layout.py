"""The layout of a job's folder, and the `Workspace` that gives the paths of its files.

The job's folder (layout 1) belongs to its account, and is the only channel to the job script:

    lock                 held by the job's one manager
    proxy, token         the job's proxy, and its token for storage
    needs-clean-up       exists from stage-in until any `file_clean_up` has been done
    kept-for-retry       exists if clean-up has left all files, since the results were not sent
    has-remote-folder    exists until the job's files on another host have been removed
    script, script.log   the job script, and the shell's own error messages
    program, pid         the text of a request's `script`, and the process that runs a batch script
    process, ranks/      what a launcher runs for each process, and how those ended
    environment          the script's variables, for those processes
    started              made by the script, so that it runs at most once
    attempts, submitted  how often it has been submitted, and the scheduler's last reply
    attempt-log.N        the log of the attempts that follow the site's restart after attempt N
    inputs.saved         the job's own directory as it was before the first attempt
    checkpoint           the last checkpoint; this and the inputs are tar files
    uploads/             the files that the owner has put into the directory since either was saved
    restart-N/           on fork, the place of `started` after the site's Nth restart
    image                the path of the container's image, if that was fetched
    TAG.sh, TAG/         the file that was submitted, and the place of its `started`
    heartbeat            rewritten by the script while it runs under a scheduler
    clock                rewritten by a manager, to learn the disk's time
    record, exit         the exit record, and the sign that all processes have ended
    stdout, stderr       streams that go to a URL, to several places, or are kept
    *.pipe               the pipes through which those streams are written
    input/, progress     a running job's stdin, and the progress values that it writes
    arrived/, release    a subjob's barrier; and `world`, the host of each process of the request
    peer, post/          the command for messages between processes, and those messages
    synced               which versions of which files have been staged out as they changed
    transfers            which staged files have been begun and finished
    inputs               the size and time of each staged file, and the path of the program
    sent.*               how much of a stream each destination has received

An array has these too. Each of its workers has a folder TAG/NUMBER.work, laid out like the job's.

    ledger               the pieces that were submitted, and the outcome of each task
    TAG.tasks            the index and the input of each task of a piece
    TAG/NUMBER           a worker's record, with its output beside it
    worker, pool/        on fork, the workers' script, and the folder that takes the place of TAG/
    cancel/              a file for each task that has been cancelled
    *.new                output on its way from the workers' files to the job's streams

An adapter may add files of its own. A job that runs over SSH has a second folder on that host,
with all that the script uses. Its streams are copied from there to the first.
"""

import copy
import fcntl
import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from adapters.base import BatchJob
from adapters.tags import tag_of
from gass.cache import Cache
from gram.arrays import Array
from gram.attributes import Attributes
from gram.description import Redirection, describe, describe_redirection
from gram.errors import Code, GramError
from gram.file_attributes import StageOut, is_safe_path
from gram.locations import CacheUrl, Location, Url
from gram.resources import JobType
from gram.task_description import describe_task
from jobmanager.model.protocol import Assignment
from jobmanager.workspace.disk import Disk, LocalDisk
from jobmanager.workspace.host import JobHost
from rsl.parser import parse
from rsl.tree import relations


@dataclass(frozen=True)
class Stream:
    """A job's stdout or stderr. The job appends to `file`, which is copied to each of `copies`."""

    name: str
    file: Path
    copies: tuple[Path | Url, ...] = ()
    kept: bool = False

    def redirected(self, destinations: tuple[Location, ...] | None) -> Self:
        """Return the stream with new destinations. `file` stays, since the job may be running."""
        if destinations is None:
            return self
        copies = [place for place in destinations if not isinstance(place, CacheUrl)]
        is_kept = self.kept or len(copies) < len(destinations)
        return replace(self, copies=tuple(to for to in copies if to != self.file), kept=is_kept)


def open_lock(folder: Path) -> int:
    """Open the file that a manager locks to have a job's folder to itself."""
    for path in (folder.parent, folder):
        if path.stat().st_uid != os.getuid():
            raise PermissionError(f"{path} belongs to another account")
    return os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)


class Workspace:
    """A job's description, and the paths of its files.

    `folder` is the job's folder on this host. `run_folder` is the folder that the job script uses,
    which is a different one only for a job that runs over SSH.
    """

    def __init__(self, assignment: Assignment) -> None:
        self.assignment = assignment
        self.job = job = assignment.job  # as it was assigned; `Link.job` has later changes
        self.home = Path(job.spec.home)
        self.request = parse(assignment.rsl, len(assignment.rsl))
        admitted = (relation.attribute for relation in relations(self.request))
        self.description = describe(Attributes(self.request, admitted), self.home, job.id)
        self.resources = self.description.resources
        # The values of the fields in the names of a batch script's output files.
        self.output_fields = dict.fromkeys("jA", _number_in(job.status.scheduler_id or ""))
        self.is_mpi = self.resources.job_type is JobType.MPI
        self.host, self.local_disk = JobHost(assignment), LocalDisk(job.id)
        self.is_remote = bool(job.spec.remote_folder)
        self.cache_root = self.description.cache or Path(job.spec.cache)
        megabytes = assignment.staging.cache_megabytes
        self.cache = Cache(self.cache_root, job.spec.identity, job.id, megabytes)

        self.folder = Path(job.spec.folder)
        self.needs_clean_up = self.folder / "needs-clean-up"
        self.kept_for_retry = self.folder / "kept-for-retry"
        self.journal = self.folder / "transfers"
        self.inputs = self.folder / "inputs"
        self.ledger = self.folder / "ledger"
        self.has_remote_folder = self.folder / "has-remote-folder"
        self.run_folder = Path(job.spec.remote_folder or self.folder)
        self.proxy, self.storage_token = self.run_folder / "proxy", self.run_folder / "token"
        self.image_note = self.run_folder / "image"
        self.checkpoint, self.uploads = self.run_folder / "checkpoint", self.run_folder / "uploads"
        self.remote_io_url = self.run_folder / "remote_io_url"
        self.script, self.script_log = self.run_folder / "script", self.run_folder / "script.log"

        self.executable = self._input("executable", self.description.executable)
        if self.description.script:
            self.executable = self.run_folder / "program"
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
    def image(self) -> str | Path | None:
        """The container's image as the runtime gets it. A fetched one has a path once staged in."""
        if not isinstance(image := self.description.image, Url):
            return image
        is_staged = self.disk.entry(self.image_note)
        return os.fsdecode(self.disk.first_chunk(self.image_note)) if is_staged else image.name

    @property
    def array(self) -> Array:
        if not self.description.array:
            raise GramError(
                Code.UNKNOWN_JOB, f"job {self.job.id} is not an array, so it has no tasks"
            )
        return self.description.array

    def check_task(self, index: int) -> None:
        if index not in self.array.indices:
            raise GramError(Code.UNKNOWN_JOB, f"job {self.job.id} has no task {index}")

    def for_task(self, index: int, scheduler_id: str = "") -> Self:
        """Return a workspace whose directory and files are those of one task of the array."""
        self.check_task(index)
        task = copy.copy(self)
        task.description, task.inputs = describe_task(self.description, index), Path(os.devnull)
        task.output_fields = {"a": str(index), "A": _number_in(scheduler_id)}
        return task

    def task_list(self, tag: str) -> Path:
        return self.run_folder / f"{tag}.tasks"

    @property
    def own_streams(self) -> list[Stream]:
        """The streams that have a file of their own in the job's folder."""
        return [stream for stream in self.streams if stream.file == self.folder / stream.name]

    @cached_property
    def batch_job(self) -> BatchJob:
        """The job as its adapter gets it for the first submission. Raises `Refused`."""
        return self.host.scheduler.job(self.description, self.run_folder, tag_of(self.job.id, 1))

    @property
    def own_directory(self) -> Path | None:
        """The job's directory, if the site has made it for this job alone."""
        directory, scratch = self.description.directory, self.description.scratch
        return directory if self.description.is_fresh or directory == scratch else None

    @property
    def places_of_bare_name(self) -> list[Path]:
        """The paths at which a program with no folder in its name is sought before the PATH."""
        in_home = [self.home / self.executable.name] if self.description.is_fresh else []
        return [self.executable, *in_home]

    @property
    def needs_named_cache(self) -> bool:
        """True if the request has `gass_cache`, and the job can see that folder or stages in."""
        return bool(self.description.cache) and (self.description.stages_in or not self.is_remote)

    def as_seen_by_job(self, path: Path) -> Path:
        """Return the path that the job script uses for a file in the job's folder."""
        return self.run_folder / path.name if path.parent == self.folder else path

    def lock(self) -> int:
        """Make the folder, and wait until any earlier manager has exited.

        The lock lasts until the descriptor is closed.
        """
        self.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder.mkdir(mode=0o700, exist_ok=True)
        descriptor = open_lock(self.folder)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        return descriptor

    def is_spooled(self, stream: Stream) -> bool:
        """True if the job writes the stream to a file in its folder."""
        return stream.file.parent == self.folder

    def stream_sizes(self) -> tuple[int, int]:
        """Return the sizes of an ended job's streams, after completing the copies on this host."""
        self.fetch_streams()
        return self.written_size(self.stdout), self.written_size(self.stderr)

    def written_size(self, stream: Stream) -> int:
        if self.description.array:  # A manager writes its streams.
            return self.local_disk.size(stream.file)
        return self.disk.size(self.as_seen_by_job(stream.file))

    def fetch_streams(self) -> None:
        """Copy a remote job's new output to this host.

        Several processes may do this at once, since all put the same bytes in the same places.
        """
        is_written_there = self.is_remote and not self.description.array
        spooled = filter(self.is_spooled, self.streams if is_written_there else ())
        for path in {stream.file for stream in spooled}:
            with suppress(FileNotFoundError), path.open("r+b", buffering=0) as copy:
                for chunk in self.disk.read(self.as_seen_by_job(path), copy.seek(0, os.SEEK_END)):
                    copy.write(chunk)

    def _redirection(self) -> Redirection:
        if not (text := self.assignment.redirection):
            return Redirection()
        attributes = Attributes(parse(text, len(text)))
        return describe_redirection(attributes, self.home, self.description.directory)

    def is_fetched(self, source: Location) -> bool:
        """True if an input must be copied. A job on this host reads the site's cache in place."""
        return isinstance(source, Url) or (isinstance(source, CacheUrl) and self.is_remote)

    def _input(self, slot: str, source: Location) -> Path:
        """Return the path at which the job finds its executable or its stdin."""
        if isinstance(source, Path):
            return source
        if isinstance(source, CacheUrl) and not self.is_remote:
            return self.kept_file(source)
        entry = self.cache.entry(slot, source.name if isinstance(source, Url) else slot)
        return self.run_folder / slot / entry.name if self.is_remote else entry

    def kept_file(self, url: CacheUrl) -> Path:
        """Return the path on this host that a cache URL names."""
        if url.job_stream:
            job_id, stream = url.job_stream
            return self.folder.parent / str(job_id) / stream
        return self.cache.named(url.key if is_safe_path(url.key) else "?")

    def stream_named(self, location: Location) -> Stream | None:
        """Return the job's stream that a cache URL names, if any."""
        if not isinstance(location, CacheUrl):
            return None
        if location in self.description.stdout:
            return self.stdout
        return self.stderr if location in self.description.stderr else None

    @property
    def stage_out(self) -> list[StageOut]:
        """The job's stage-out transfers. They include streams that other jobs find by a name."""
        named_streams = [
            StageOut(url, url)
            for url in (*self.description.stdout, *self.description.stderr)
            if isinstance(url, CacheUrl) and is_safe_path(url.key) and not url.job_stream
            if url.key not in ("stdout", "stderr")
        ]
        return [*self.description.stage_out, *self.redirection.stage_out, *named_streams]

    def _stream(self, name: str, destinations: tuple[Location, ...]) -> Stream:
        if not destinations:
            return Stream(name, Path(os.devnull))
        is_array = bool(self.description.array)  # The output of its tasks is read from the stream.
        if len(destinations) == 1 and isinstance(destinations[0], Path) and not is_array:
            return Stream(name, destinations[0])
        copies = tuple(place for place in destinations if not isinstance(place, CacheUrl))
        return Stream(name, self.folder / name, copies, is_array or len(copies) < len(destinations))


def _number_in(scheduler_id: str) -> str:
    return re.split(r"[;.[]", scheduler_id)[0]
