"""A stored job as its owner sees it."""

from gram.errors import Detail
from gram.messages import Status
from gram.states import State
from jobmanager.job import Job


def status_of(job: Job, history: tuple[tuple[State, float], ...] = ()) -> Status:
    if not job.state.is_final:
        return Status(job.state, 0, _waiting_for(job), None, history, job.held_before)
    detail = Detail(job.failed_kind, job.failed_source, job.failed_destination)
    return Status(
        job.state,
        job.failure_code,
        job.reason,
        job.exit_code,
        history,
        job.held_before,
        detail if detail.kind else None,
        (job.stdout_size, job.stderr_size),
    )


def _waiting_for(job: Job) -> str:
    if job.is_doomed:
        return f"it is being ended, because {job.reason}"
    if job.held_before:
        return f"it is held before {job.held_before.word}; `gramway release` lets it go on"
    if job.awaits_clearance:
        return "it is waiting for one of the site's slots"
    if job.is_detached:
        return "its client has stopped its manager; it sends no output until it is restarted"
    return "it is waiting for its client's commit" if job.commit_by is not None else ""
