"""A stored job as its owner sees it: as a GRAM status, or as the JSON of the HTTPS face."""

from collections.abc import Sequence
from typing import NamedTuple

from gram.job_json import Json, format_iso_time, to_json
from gram.messages import Status
from gram.results import Results
from gram.states import State
from jobmanager.model.job import LOST_ID, Job
from jobmanager.model.record import Files


class Step(NamedTuple):
    """One entry of a job's history."""

    state: State
    time: float
    number: int
    is_notable: bool


def status_of(job: Job, steps: Sequence[Step] = (), delay: str = "") -> Status:
    """Return a job's status. `delay` is what the running gatekeeper knows to be in its way."""
    status, history = job.status, tuple((step.state, step.time) for step in steps)
    scheduler_id = status.scheduler_id if job.is_batch and status.scheduler_id != LOST_ID else None
    if not job.state.is_final:
        reason = _waiting_for(job)
        if delay:
            reason = f"{reason}; but {delay}" if job.is_failing else delay
        return Status(
            job.state, 0, reason, None, history, job.held_before, scheduler_id=scheduler_id
        )
    return Status(
        job.state,
        status.failure_code,
        "; ".join(filter(None, [status.reason, job.why_nothing_is_kept if status.removed else ""])),
        status.exit_code,
        history,
        job.held_before,
        status.failure_detail,
        (status.stdout_size, status.stderr_size),
        scheduler_id,
        status.usage,
    )


def json_of(job: Job, steps: Sequence[Step], delay: str = "") -> Json:
    """Return the fields that a job's owner and the site's admin both see."""
    spec, status = job.spec, job.status
    return {
        "id": str(job.id),
        "name": spec.title,
        "service": spec.service,
        **to_json(spec.contact, status_of(job, steps, delay)),
        "progress": status.progress,
        "staged_in": status.staged_in and vars(status.staged_in),
        "staged_out": status.staged_out and vars(status.staged_out),
        "command": spec.command or spec.title,
        "account": spec.account,
        "results": _results_json(job),
    }


def _results_json(job: Job) -> Json:
    directory, status = job.spec.directory, job.status
    has_directory = status.keeps_directory or status.files is Files.IN_USE
    is_kept = status.keeps_directory and bool(directory) and not job.control.discard
    return {
        "waiting": job.uncollected.words,
        "directory": directory if directory and has_directory else None,
        "passed_over": is_kept and Results.FILES not in status.results,
        "expects_fetch": job.control.expects_fetch,
        "unsent": job.has_unsent_files,
        "cleaned": job.control.discard,
        "removed": status.removed.words,
        "removed_at": format_iso_time(status.removed_at) if status.removed_at else None,
    }


def _waiting_for(job: Job) -> str:
    if job.is_failing:
        return f"it is being ended, because {job.status.reason}"
    if job.held_before:
        return f"it is held before {job.held_before.word}; `gramway release` lets it go on"
    if job.status.transfer_error:
        return f"it is trying again: {job.status.transfer_error}"
    if job.awaits_other_jobs:
        return "it is waiting for other jobs to end"
    if job.awaits_approval:
        turn = "its turn to be submitted" if job.is_batch else "one of the site's slots"
        return f"it is waiting for {turn}"
    if job.is_at_barrier:
        return "it is waiting at its barrier for the other subjobs"
    if job.is_group and job.state is State.PENDING:
        return "it is waiting for its subjobs to reach their barrier"
    if job.is_polled and job.status.phase_reason:
        return job.status.phase_reason
    if job.control.is_detached:
        return "its client has stopped its manager; it sends no output until it is restarted"
    return (
        "it is waiting for its client's commit" if job.control.commit_deadline is not None else ""
    )
