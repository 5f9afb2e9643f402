"""A stored job as its owner sees it."""

from gram.errors import Detail
from gram.messages import Status
from gram.states import State
from gram.usage import Usage
from jobmanager.model.job import LOST_ID, Job


def status_of(job: Job, history: tuple[tuple[State, float], ...] = ()) -> Status:
    scheduler_id = job.scheduler_id if job.is_batch and job.scheduler_id != LOST_ID else None
    if not job.state.is_final:
        reason = _waiting_for(job)
        return Status(
            job.state, 0, reason, None, history, job.held_before, scheduler_id=scheduler_id
        )
    detail = Detail(job.failed_kind, job.failed_source, job.failed_destination)
    return Status(
        job.state,
        job.failure_code,
        "; ".join(filter(None, [job.reason, job.why_nothing_is_kept if job.removed else ""])),
        job.exit_code,
        history,
        job.held_before,
        detail if detail.kind else None,
        (job.stdout_size, job.stderr_size),
        scheduler_id,
        Usage.parse(job.usage),
    )


def _waiting_for(job: Job) -> str:
    if job.is_doomed:
        return f"it is being ended, because {job.reason}"
    if job.held_before:
        return f"it is held before {job.held_before.word}; `gramway release` lets it go on"
    if job.trouble:
        return f"it is trying again: {job.trouble}"
    if job.awaits_other_jobs:
        return "it is waiting for other jobs to end"
    if job.awaits_clearance:
        turn = "its turn to be submitted" if job.is_batch else "one of the site's slots"
        return f"it is waiting for {turn}"
    if job.is_at_barrier:
        return "it is waiting at its barrier for the other subjobs"
    if job.is_group and job.state is State.PENDING:
        return "it is waiting for its subjobs to reach their barrier"
    if job.is_polled and job.phase_reason:
        return job.phase_reason
    if job.is_detached:
        return "its client has stopped its manager; it sends no output until it is restarted"
    return "it is waiting for its client's commit" if job.commit_by is not None else ""
