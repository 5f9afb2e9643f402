"""A job's status, with what only the running gatekeeper knows: its delays and its live progress."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gatekeeper.managers.pool import Managers
from gatekeeper.polling.polls import Polls
from gatekeeper.polling.progress_poller import ProgressPoller
from gatekeeper.scheduling.withheld_jobs import WithheldJobs
from gatekeeper.store.job_rows import NoSuchJob
from gatekeeper.store.status import json_of, status_of
from gatekeeper.store.store import Store
from gram.arrays import task_folder
from gram.contacts import JobContact
from gram.errors import Code
from gram.job_json import Json, format_iso_time
from gram.locations import is_fresh_directory
from gram.messages import MAX_HISTORY, Status
from gram.states import State
from gram.tasks import TASK_CANCELLED, TaskState, TaskStatus
from jobmanager.model.job import Job

_HAS_RUN = (TaskState.RUNNING, TaskState.DONE, TaskState.FAILED)


@dataclass(frozen=True)
class JobViews:
    store: Store
    managers: Managers
    polls: Polls
    progress: ProgressPoller
    withheld: WithheldJobs

    def status(self, job: Job) -> Status:
        return status_of(job, self.store.history(job.id, MAX_HISTORY), self.delay(job))

    def as_json(self, job: Job) -> Json:
        steps = self.store.history(job.id, MAX_HISTORY)
        while steps and steps[-1].state is not job.state:  # The job has changed since it was read.
            steps.pop()
        fields = json_of(job, steps, self.delay(job))
        for entry, step in zip(fields["history"], steps, strict=True):
            entry |= {"step": step.number, "notable": step.is_notable}
        hosts = job.status.hosts if job.has_checked_in or job.status.is_released else None
        barrier = {"hosts": hosts, "released": job.control.world is not None}
        return fields | {
            "barrier": barrier if job.spec.has_barrier else None,
            "subjobs": [
                {"label": terms.label, "job": contact} for terms, _, contact in job.subjobs
            ],
            "priority": job.control.priority,
            "interactive": job.spec.is_interactive,
            "two_phase": bool(job.control.final_commit_seconds),
            "detached": job.control.is_detached,
            "cursor": job.sequence,
        }

    def task_as_json(self, job: Job, task: TaskStatus) -> Json:
        """Return a task's status in the form of a job's. Its history is that of the array."""
        fields, contact = self.as_json(job), JobContact.parse(job.spec.contact).of_task(task.index)
        state, has_run = _state_of(job, task), task.state in _HAS_RUN
        code = Code.USER_CANCELLED if task.reason == TASK_CANCELLED else Code.SYSTEM_CANCELLED
        reason = task.reason if task.has_ended or job.has_run else fields["reason"]
        if task.state is TaskState.NEVER_STARTED:
            reason = f"the task never started: {reason}"
        last = ("STAGE_OUT", "DONE", "FAILED", *([] if has_run else ["ACTIVE", "SUSPENDED"]))
        directory = fields["results"]["directory"]
        if directory and is_fresh_directory(Path(directory), job.id):
            directory = f"{directory}/{task_folder(task.index)}"
        return fields | {
            "id": contact.full_id,
            "job": str(contact),
            "state": state.name,
            "exit_code": task.exit_code,
            "error_code": (job.status.failure_code or code) if state is State.FAILED else None,
            "reason": reason or None,
            "usage": {},
            "results": fields["results"]
            | {"waiting": [], "passed_over": False, "directory": directory},
            "staged_in": None,
            "staged_out": None,
            "tasks": None,
            "task": vars(task),
            "stdout_size": task.stdout_size if task.has_ended else None,
            "stderr_size": task.stderr_size if task.has_ended else None,
            "history": [step for step in fields["history"] if step["state"] not in last],
        }

    async def for_admin(self, jobs: Sequence[Job]) -> dict[int, Json]:
        """Return each job's present status, by its id. A job that has just expired is left out."""
        times, statuses = await self.progress.refresh_jobs(jobs), {}
        for job in jobs:
            read_at = {
                "progress_read_at": format_iso_time(times[job.id]) if job.id in times else None
            }
            with suppress(NoSuchJob):
                statuses[job.id] = self.as_json(self.store.job(job.id)) | read_at
        return statuses

    def delay(self, job: Job) -> str:
        """Return a reason for waiting that is not stored, or ""."""
        if job.state.is_final:
            return ""
        if job.id in self.managers.unreachable_jobs:
            return "the job's account or folder is unavailable; tell the site's admin"
        if error := self.polls.error_for_job(job):
            return f"the job's scheduler cannot be queried at the moment: {error}"
        return self.withheld.reason_for(job) or self.managers.delays.get(job.id, "")


def _state_of(job: Job, task: TaskStatus) -> State:
    """Return the state that a task would have as a job, which is DONE with any exit code."""
    if task.has_ended:
        return State.FAILED if task.exit_code is None else State.DONE
    if task.state is TaskState.RUNNING:
        return State.SUSPENDED if job.state is State.SUSPENDED else State.ACTIVE
    return State.PENDING if job.has_run else job.state
