"""Bringing home the outputs of a job that nobody stayed with.

Where they go is decided and kept here, and never by the site. Until they have been fetched,
a hold before clean-up keeps the job's directory.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from pathlib import Path, PurePosixPath

from clients import transfers
from clients.api_job import ApiJob, status_in
from clients.condor.user_log import log_end
from clients.patience import is_passing, patiently
from clients.requests import STREAMS
from gram.errors import Code, GramError
from gram.file_attributes import is_plain
from gram.messages import OutputRequest
from gram.states import Hold, State

_MOST_NAMED = 5


@dataclass(frozen=True, kw_only=True)
class Homecoming:
    directory: str
    stdout: str | None
    stderr: str | None
    log: str | None
    files: list[str] | None  # None for all that are new or changed, but not folders
    remaps: dict[str, str]
    inputs: dict[str, int | None]  # the names that were staged in, with their sizes
    cluster: int
    process: int
    is_listed: bool  # by the user, as opposed to being the site's choice of names
    submitted_at: float = field(default_factory=time.time)

    @property
    def has_files(self) -> bool:
        return self.files != []

    def fetch(self, job: ApiJob, spares: Callable[[str], object] | None = None) -> None:
        """Of a job that has ended. Fetches all that it can, and then raises `Unfetched`.

        With `spares`, which is told of it, a file that is newer than the job's end is not replaced.
        """
        patiently(lambda: _Fetch(self, job, spares).run())


class Unfetched(GramError):
    def __init__(self, failures: list[GramError], left: Homecoming) -> None:
        named = "; ".join(map(str, failures[:_MOST_NAMED]))
        more = f"; and {len(failures) - _MOST_NAMED} more" * (len(failures) > _MOST_NAMED)
        super().__init__(Code.STAGING_OUT, f"not all of its output has come: {named}{more}")
        self.left = left


class _Fetch:
    def __init__(
        self, plan: Homecoming, job: ApiJob, spares: Callable[[str], object] | None
    ) -> None:
        self._plan, self._job, self._spares = plan, job, spares
        self._status = status_in(job.facts)
        self._failures: list[GramError] = []
        (_, accepted), *_, (_, ended) = self._status.history
        self._ended_at = min(plan.submitted_at + ended - accepted, time.time())  # by our clock

    def run(self) -> None:
        plan = self._plan
        paths = filter(None, dict.fromkeys([plan.stdout, plan.stderr]))
        streams = [
            each
            for each in paths
            if self._status.has_run and self._fails(partial(self._stream, each))
        ]
        names: list[str] = []
        is_known = self._status.state is not State.DONE or not self._fails(
            lambda: names.extend(self._made() if plan.files is None else plan.files)
        )
        files = [name for name in names if self._fails(partial(self._file, name))]
        is_logged = not self._fails(partial(log_end, plan, self._job))
        if self._failures:
            left = replace(
                plan,
                stdout=plan.stdout if plan.stdout in streams else None,
                stderr=plan.stderr if plan.stderr in streams else None,
                log=None if is_logged else plan.log,
                files=files if is_known else plan.files,
            )
            raise Unfetched(self._failures, left)

    def _fails(self, work: Callable[[], object]) -> bool:
        try:
            work()
        except GramError as error:
            if is_passing(error):
                raise
            self._failures.append(error)
        except OSError as error:
            self._failures.append(
                GramError(Code.IO, f"cannot write {error.filename}: {error.strerror}")
            )
        else:
            return False
        return True

    def _stream(self, path: str) -> None:
        """Both may go to one file."""
        sizes = dict(zip(STREAMS, self._status.stream_sizes or (0, 0), strict=True))
        names = (name for name in STREAMS if getattr(self._plan, name) == path and sizes[name])
        chunks = (chunk for name in names for chunk in self._job.output(OutputRequest(name)))
        self._write(Path(path), lambda place: transfers.save(place, chunks))

    def _file(self, name: str) -> None:
        """Under its last name, unless it is a folder's contents or has been given another."""
        plan, last = self._plan, "" if name.endswith("/") else PurePosixPath(name).name
        place = Path(plan.directory, plan.remaps.get(name) or plan.remaps.get(last) or last)
        if not plan.is_listed and place.is_symlink():
            raise GramError(Code.IO, f"{place} is a link here; remove it, or list the outputs")
        self._write(place, partial(transfers.get_any, self._job, name))

    def _write(self, place: Path, write: Callable[[Path], None]) -> None:
        if self._spares and place.is_file() and place.stat().st_mtime > self._ended_at + 0.001:
            newer, place = place, Path(f"{place}.{self._plan.cluster}.{self._plan.process}")
            self._spares(f"{newer} is newer than the job's, which goes to {place.name}")
        write(place)
        if self._spares and place.is_file():  # so that the job that ended last has the last word
            os.utime(place, (time.time(), self._ended_at))

    def _made(self) -> Iterator[str]:
        plan, before = self._plan, (State.UNSUBMITTED, State.STAGE_IN)
        staged_at = next(time for state, time in self._status.history if state not in before)
        for entry in (each for each in self._job.list_folder(".") if each["leads_to"] == "file"):
            name = entry["name"]
            is_taken = os.path.join(plan.directory, name) in (plan.stdout, plan.stderr, plan.log)
            is_newer = datetime.fromisoformat(entry["modified"]).timestamp() > staged_at
            is_made = is_newer or plan.inputs.get(name, -1) not in (None, entry["size"])
            if is_made and is_plain(name) and "/" not in name and not is_taken:
                yield name


def let_go(job: ApiJob) -> None:
    """Have the site clean up, unless the job failed as it ran and its files may tell why."""
    status = status_in(job.facts)
    if status.held_before is Hold.CLEAN_UP and not status.has_left_files:
        with suppress(GramError):  # it does when the job expires
            job.release()
