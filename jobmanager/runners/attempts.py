"""Submitting a job to a scheduler so that it runs once, though any answer may be lost.

Each attempt has a tag, and a folder of that name in which the script must leave its marker
before it does anything else. Removing that folder succeeds only while it is empty. So before
another attempt, the last is either found, or known to have started, or made unable to start.
"""

import json
import os
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from adapters.base import BatchJob
from adapters.errors import Refused, Unavailable
from adapters.scheduler import is_id
from adapters.tags import SubmittedJob, tag_of
from jobmanager.link import Link
from jobmanager.model.job import LOST_ID
from jobmanager.script import job_script
from jobmanager.workspace import checks
from jobmanager.workspace.failures import cause
from jobmanager.workspace.layout import Workspace


def spread_for(space: Workspace, job: BatchJob) -> job_script.Spread:
    scheduler = space.host.scheduler
    is_by_scheduler = scheduler.adapter._starts_each_process(job)
    return job_script.Spread(
        launcher=None if is_by_scheduler else job_script.spread_by(space, scheduler.launcher(job)),
        is_by_scheduler=is_by_scheduler,
        limits_memory="max_memory" not in scheduler.adapter.enforces,
    )


class Attempts:
    def __init__(self, link: Link, space: Workspace) -> None:
        self._link, self._space = link, space
        self._counter, self._answer = space.folder / "attempts", space.folder / "submitted"

    def submit(self) -> str:
        """The job's id. Raises `Refused` or `Unavailable`."""
        with suppress(Refused):
            return self.recover() or self._attempt()
        # A scheduler that is down has many ways to say so. Its no counts only if it says it
        # again, right after it has answered a query.
        return self.recover() or self._attempt()

    def recover(self) -> str | None:
        """The id of the last attempt, or None once that can never run."""
        if not self._made:
            return None
        with suppress(Refused, Unavailable):
            return self._recorded_id()
        space, scheduler = self._space, self._space.host.scheduler
        found = scheduler.find(self._job())
        if found and not space.disk.entry(self._marker_folder) and self.forestall():
            with suppress(Refused):  # it was listed only after we had given it up
                scheduler.order("cancel", SubmittedJob(found, space.there))
            return None
        return found or self.id_if_started()

    def id_if_started(self) -> str | None:
        """If it has not started, it now never can."""
        if self.forestall():
            return None
        with suppress(OSError):
            marked = b"".join(self._space.disk.read(self.markers()[0])).decode("latin-1").strip()
            if is_id(marked):
                return marked
        return LOST_ID

    def forestall(self) -> bool:
        """Returns whether the last attempt has not started, and never will."""
        try:
            return self._space.disk.remove_if_empty(self._marker_folder)
        except OSError as error:
            raise Unavailable(f"cannot use {self._space.there}: {cause(error)}") from None

    def markers(self) -> list[Path]:
        """Those that the script has left: `started`, and `again` if it was run a second time."""
        with suppress(OSError):
            names = self._space.disk.names(self._marker_folder)
            return [self._marker_folder / name for name in sorted(names, reverse=True)]
        return []

    @cached_property
    def checked_job(self) -> BatchJob:
        space = self._space
        return space.host.scheduler.job(space.description, space.there, tag_of(space.job_id, 1))

    @property
    def _made(self) -> int:
        with suppress(FileNotFoundError):
            return self._counter.stat().st_size
        return 0

    @property
    def _marker_folder(self) -> Path:
        return self._space.there / tag_of(self._space.job_id, self._made)

    def _job(self) -> BatchJob:
        tag = self._marker_folder.name
        return replace(self.checked_job, tag=tag, script=self._space.there / f"{tag}.sh")

    def _attempt(self) -> str:
        space, scheduler = self._space, self._space.host.scheduler
        checks.check_before_start(space)
        job_script.write_script(space, spread_for(space, self.checked_job))
        space.disk.remove(self._job().script)
        self._answer.unlink(missing_ok=True)
        self._count_another()
        job = self._job()
        text = scheduler.batch_script(job, space.script, space.script_log)
        space.disk.write(job.script, [os.fsencode(text)], 0o700)
        space.disk.make_folder(self._marker_folder)
        # In a child that holds the job's lock too: if we are killed, the next manager waits for
        # it and finds its answer. Many adapters have no other way to learn the id.
        if not (child := os.fork()):
            try:
                self._link.close()
                self._submit_and_record(job)
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        return self._recorded_id()

    def _count_another(self) -> None:
        """On disk before the scheduler hears of it, so that a power cut cannot hide it."""
        with self._counter.open("ab", buffering=0) as counter:
            counter.write(b".")
            os.fsync(counter)
        os.fsync(folder := os.open(self._space.folder, os.O_RDONLY))
        os.close(folder)

    def _submit_and_record(self, job: BatchJob) -> None:
        try:
            answer = {"id": self._space.host.scheduler.submit(job)}
        except Refused as error:
            answer = {"refused": str(error)}
        except Unavailable as error:
            answer = {"unavailable": str(error)}
        self._answer.write_text(json.dumps(answer))

    def _recorded_id(self) -> str:
        answer = {"unavailable": "the submission was cut short"}
        with suppress(OSError, ValueError):
            answer = json.loads(self._answer.read_text())
        if "id" not in answer:
            raise (
                Refused(answer["refused"])
                if "refused" in answer
                else Unavailable(answer["unavailable"])
            )
        return answer["id"]
