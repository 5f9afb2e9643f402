"""What an owner's commands change in a stored job. A manager then makes it so."""

from gram.errors import Code, GramError
from gram.results import Results
from gram.states import Hold, State
from jobmanager.model.copying import replace
from jobmanager.model.job import Files, Job


def check_single(job: Job) -> None:
    if job.is_group:
        message = "the job only stands for its subjobs; name one of those, which its status lists"
        raise GramError(Code.NOT_NOW, message)


def check_ended(job: Job) -> None:
    if not job.state.is_final:
        message = f"the job is still {job.state.name}; `gramway wait` waits for it and fetches"
        raise GramError(Code.NOT_NOW, f"{message} its results")


def cancel(job: Job) -> Job:
    return job.doomed(Code.USER_CANCELLED, "its owner cancelled it")


def discard(job: Job) -> Job:
    return replace(cancel(job), discard=True, commit_by=None)


def clean(job: Job) -> Job:
    """Discard the job at its owner's wish. Lists no longer mention any removed results."""
    return replace(discard(job), collected=job.collected | job.removed)


def collect(kinds: Results, passes_over_files: bool, now: float, job: Job) -> Job:
    """Note that the owner has these results, so that the site may delete them."""
    check_ended(job)
    if Results.FILES in kinds:
        job = replace(job, passes_over_files=passes_over_files)
    if kinds in job.collected:
        return job
    return replace(job, collected=job.collected | kinds, collected_at=now)


def collect_some(job: Job) -> Job:
    """Note that the owner has the files that `gramway wait` brings. The others go on waiting."""
    return replace(job, expects_fetch=False)


def hold(step: Hold, job: Job) -> Job:
    if step not in job.holds and not _is_ahead(step, job):
        is_running = step is Hold.START and job.is_with_adapter
        cure = "; `gramway suspend` stops a running job" if is_running else ""
        message = f"the job is {job.state.name}, too late for a hold before {step.word}{cure}"
        raise GramError(Code.NOT_NOW, message)
    return replace(job, holds=job.holds | step, refusal="")


def release(job: Job) -> Job:
    """Lift the hold at which the job waits, or else the first that it would come to."""
    ahead = (step for step in job.holds if _is_ahead(step, job))
    if not (step := job.held_before or next(ahead, None)):
        cure = "; `gramway resume` continues a suspended job" if job.wants_suspension else ""
        cure += "; a hold that was made in the scheduler is lifted there" * _is_queued(job)
        raise GramError(Code.NOT_NOW, f"the job is not held{cure}")
    return replace(job, holds=job.holds & ~step, refusal="")


def suspend(job: Job) -> Job:
    """A job that has not started is kept from starting."""
    if job.is_with_adapter and not _is_queued(job):
        # A scheduler's admin may have undone what we told it.
        told = job.told_suspended and job.state is State.SUSPENDED
        return replace(job, wants_suspension=True, told_suspended=told, refusal="")
    if _is_ahead(Hold.START, job):
        return hold(Hold.START, job)
    raise GramError(Code.NOT_NOW, f"the job is {job.state.name}, so there is nothing to suspend")


def resume(job: Job) -> Job:
    if job.is_with_adapter and not _is_queued(job):
        told = job.is_batch and (job.told_suspended or job.state is State.SUSPENDED)
        return replace(job, wants_suspension=False, told_suspended=told, refusal="")
    if Hold.START in job.holds and _is_ahead(Hold.START, job):
        return replace(job, holds=job.holds & ~Hold.START, refusal="")
    if job.held_before or job.state.is_final:
        cure = "; `gramway release` lifts its hold" if job.held_before else ""
        raise GramError(Code.NOT_NOW, f"the job is {job.state.name}, not suspended{cure}")
    return job


def prioritize(priority: int, job: Job) -> Job:
    return replace(job, priority=priority, refusal="")


def add_output(job: Job) -> Job:
    if job.state.is_final or (job.state is State.STAGE_OUT and not job.held_before):
        message = f"the job is {job.state.name}, too late for more outputs; try `gramway get`"
        raise GramError(Code.NOT_NOW, message)
    return replace(job, stages_out=True)


def check_stream_sizes(job: Job, stdout: int, stderr: int = -1) -> None:
    """Compare a client's sizes with the streams'. A negative or missing size is not compared."""
    if not job.state.is_final:
        raise GramError(Code.STILL_STREAMING)
    pairs = (stdout, job.stdout_size), (stderr, job.stderr_size)
    if any(0 <= theirs != ours for theirs, ours in pairs):
        message = (
            f"stdout has {job.stdout_size} bytes and stderr {job.stderr_size}; fetch them again"
        )
        raise GramError(Code.SIZES_DIFFER, message)


def _is_queued(job: Job) -> bool:
    return job.is_batch and job.state is State.PENDING


def _is_ahead(step: Hold, job: Job) -> bool:
    """Whether no manager can have begun the step."""
    if job.state.is_final:
        return step is Hold.CLEAN_UP and job.files is Files.IN_USE and not job.needs_manager
    return {
        Hold.STAGE_IN: job.state is State.UNSUBMITTED,
        Hold.START: not job.is_cleared or _is_queued(job),
        Hold.STAGE_OUT: job.state is not State.STAGE_OUT,
        Hold.CLEAN_UP: True,
    }[step]
