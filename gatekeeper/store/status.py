"""A stored job as its owner sees it: as a GRAM status, or as the JSON of the REST face."""

from collections.abc import Sequence

from gatekeeper.store.job_rows import Step
from gram.job_json import BEING_STOPPED, TO_BE_SENT, Json, format_iso_time, to_json
from gram.messages import Status
from gram.results import Results
from gram.states import Hold, State
from jobmanager.model.job import LOST_ID, Job
from jobmanager.model.record import Files


def status_of(job: Job, steps: Sequence[Step] = (), delay: str = "") -> Status:
    """Return a job's status. `delay` is a reason for waiting that is not stored."""
    status, history = job.status, tuple((step.state, step.time) for step in steps)
    scheduler_id = status.scheduler_id if job.is_batch and status.scheduler_id != LOST_ID else None
    if not job.state.is_final:
        reason = _reason_for_waiting(job)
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
        "tasks": status.tasks and status.tasks.as_json(),
        "attempts": [attempt.as_json() for attempt in status.attempts],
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


def _reason_for_waiting(job: Job) -> str:
    """Return why an unfinished job does not go on, or ""."""
    status, control = job.status, job.control
    if job.is_failing:
        return f"{BEING_STOPPED}, because {status.reason}"
    if status.interruption:
        return f"the job's attempt is being stopped, because {status.interruption}"
    if job.held_before is Hold.START and status.rule_state and status.rule_state.hold_reason:
        reason = status.rule_state.hold_reason
        return f"the job is held, because {reason}; run `gramway release` to continue"
    if job.held_before:
        return f"the job is held before {job.held_before.word}; run `gramway release` to continue"
    if status.transfer_error:
        return f"retrying a file transfer: {status.transfer_error}"
    is_pending_group = job.is_group and job.state is State.PENDING
    is_being_sent = job.may_submit and not status.scheduler_id
    reasons = [
        (job.awaits_approval and job.is_batch, TO_BE_SENT),
        (
            job.awaits_other_jobs and not is_being_sent,
            "the job is waiting for its dependencies to end",
        ),
        (job.awaits_approval, "the job is waiting for one of the site's slots to be free"),
        (job.is_at_barrier, "the job is waiting at its barrier for the other subjobs"),
        (is_pending_group, "the job is waiting for its subjobs to reach their barrier"),
        (job.is_polled and not (job.is_array and job.has_run), status.phase_reason),
        (control.is_detached, "the job's manager was stopped; restart the job to get its output"),
        (control.commit_deadline is not None, "the job is waiting for its client's commit"),
    ]
    return next((reason for applies, reason in reasons if applies and reason), "")
