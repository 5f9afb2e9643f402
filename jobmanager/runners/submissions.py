"""The submission of a job to a scheduler, so that it runs once even if a reply is lost.

Each submission has a tag, and a folder of that name in which the script must leave its marker
before it does anything else. Removing that folder succeeds only while it is empty. So before
another submission, the last is either found, or known to have started, or made unable to start.
"""

import json
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from adapters.base import BatchJob
from adapters.errors import Refused, Unavailable
from adapters.scheduler import is_id
from adapters.tags import SubmittedJob, tag_of
from jobmanager.link import Link
from jobmanager.model.job import LOST_ID
from jobmanager.script import job_script
from jobmanager.workspace import checks
from jobmanager.workspace.exit_record import ExitRecord
from jobmanager.workspace.failures import cause
from jobmanager.workspace.layout import Workspace


class Submissions:
    """The submissions of one job. Their number and the last reply are in its folder."""

    def __init__(self, link: Link, workspace: Workspace, earlier: int = 0) -> None:
        """`earlier` is the number that were before a restart, or for other pieces of an array."""
        self._link, self._workspace, self._earlier = link, workspace, earlier
        self._counter = workspace.folder / "attempts"
        self._reply_file = workspace.folder / "submitted"

    def submit(self) -> str:
        """Submit the job and return its scheduler id. Raises `Refused` or `Unavailable`."""
        with suppress(Refused):
            return self.recover() or self._submit_once()
        # The errors of a scheduler that is down can look like refusals. So a refusal counts only
        # if it is repeated right after a query has succeeded.
        return self.recover() or self._submit_once()

    def recover(self) -> str | None:
        """Return the scheduler id of the last submission, or None if that can never run."""
        if self.count <= self._earlier:
            return None
        with suppress(Refused, Unavailable):
            return self._recorded_id()
        workspace, scheduler = self._workspace, self._workspace.host.scheduler
        scheduler_id = scheduler.find(self._job())
        if scheduler_id and not workspace.disk.entry(self._marker_folder) and self.prevent_start():
            with suppress(Refused):  # The job was listed only after its start had been prevented.
                scheduler.order("cancel", SubmittedJob(scheduler_id, workspace.run_folder))
            return None
        return scheduler_id or self.id_if_started()

    def abandon(self) -> str | None:
        """Like `recover`, but if the scheduler cannot be asked, keep the job from starting."""
        try:
            return self.recover()
        except (Unavailable, Refused):
            return self.id_if_started()

    def id_if_started(self) -> str | None:
        """Return the scheduler id if the last submission has started, or prevent its start."""
        if self.prevent_start():
            return None
        with suppress(OSError, IndexError):
            first_line = self._workspace.disk.first_chunk(self.markers()[0]).partition(b"\n")[0]
            if is_id(marked_id := first_line.decode("latin-1").strip()):
                return marked_id
        return LOST_ID

    def prevent_start(self) -> bool:
        """Make the last submission unable to start. Return False if it has started already."""
        if self._workspace.job.was_restarted and self.count <= self._earlier:
            return True
        try:
            return self._workspace.disk.remove_if_empty(self._marker_folder)
        except OSError as error:
            raise Unavailable(f"cannot use {self._workspace.run_folder}: {cause(error)}") from None

    def markers(self) -> list[Path]:
        """Return the script's markers: `started`, and `again` if it was run a second time."""
        names = self._workspace.disk.names_if_any(self._marker_folder)
        return [self._marker_folder / name for name in sorted(names, reverse=True)]

    @property
    def count(self) -> int:
        with suppress(FileNotFoundError):
            return self._counter.stat().st_size
        return 0

    @property
    def _marker_folder(self) -> Path:
        return self._workspace.run_folder / tag_of(self._workspace.job.id, self.count)

    def _job(self) -> BatchJob:
        workspace, tag = self._workspace, self._marker_folder.name
        return replace(workspace.batch_job, tag=tag, script=workspace.run_folder / f"{tag}.sh")

    def _submit_once(self) -> str:
        """Write the scripts for a new submission, make it, and return its scheduler id."""
        workspace = self._workspace
        self._write_scripts()
        if self.count > self._earlier:
            workspace.disk.remove(self._job().script)
        elif workspace.job.was_restarted:
            ExitRecord.remove(workspace)
        self._reply_file.unlink(missing_ok=True)
        self._increment_count()
        job = replace(self._job(), _after=self._unfinished_parents())
        self._write_batch_script(job)
        workspace.disk.make_folder(self._marker_folder)
        # A child submits, and holds the job's lock too. If this manager is killed, the next one
        # waits for the child and finds its reply. Many adapters have no other way to learn the id.
        if not (child := os.fork()):
            try:
                self._link.close()
                self._submit_and_record(job)
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        return self._recorded_id()

    def _write_scripts(self) -> None:
        checks.check_before_start(self._workspace)
        job_script.write_script(self._workspace)

    def _write_batch_script(self, job: BatchJob) -> None:
        workspace = self._workspace
        text = workspace.host.scheduler.batch_script(job, workspace.script, workspace.script_log)
        workspace.disk.write_text(job.script, text, 0o700)

    def _unfinished_parents(self) -> tuple[str, ...]:
        """Return the ids of the jobs to wait for. Some schedulers refuse the id of an ended job."""
        parents, disk = self._workspace.assignment.parents, self._workspace.disk
        return tuple(
            parent.scheduler_id
            for parent in parents
            if parent.scheduler_id and not disk.entry(Path(parent.folder, "exit"))
        )

    def _increment_count(self) -> None:
        """Count a submission on disk before it is made, so that a power cut cannot hide it."""
        with self._counter.open("ab", buffering=0) as counter:
            counter.write(b".")
            os.fsync(counter)
        os.fsync(folder := os.open(self._workspace.folder, os.O_RDONLY))
        os.close(folder)

    def _submit_and_record(self, job: BatchJob) -> None:
        try:
            reply = {"id": self._workspace.host.scheduler.submit(job)}
        except Refused as error:
            reply = {"refused": str(error)}
        except Unavailable as error:
            reply = {"unavailable": str(error)}
        self._reply_file.write_text(json.dumps(reply))

    def _recorded_id(self) -> str:
        reply = {"unavailable": "the submission was interrupted"}
        with suppress(OSError, ValueError):
            reply = json.loads(self._reply_file.read_text())
        if "id" in reply:
            return reply["id"]
        raise Refused(reply["refused"]) if "refused" in reply else Unavailable(reply["unavailable"])
