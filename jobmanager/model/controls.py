"""The changes that an owner's commands make in a stored job. A manager then carries them out."""

from dataclasses import replace

from gram.errors import Code, GramError
from gram.results import Results
from gram.states import Hold, State
from gram.subjob import World
from jobmanager.model.job import Job
from jobmanager.model.record import Files, HoldCode


def check_single(job: Job) -> None:
    """Raise `GramError` if the job is a group of subjobs."""
    if job.is_group:
        message = "the job is a group of subjobs; name one of the subjobs that its status lists"
        raise GramError(Code.NOT_NOW, message)


def check_ended(job: Job) -> None:
    if not job.state.is_final:
        message = f"the job is still {job.state.name}; `gramway wait` waits for it and fetches"
        raise GramError(Code.NOT_NOW, f"{message} its results")


def cancel(job: Job) -> Job:
    return job.with_failure(Code.USER_CANCELLED, Code.USER_CANCELLED.meaning)


def remove_results(now: float, job: Job) -> Job:
    """Discard a job, and record in its status which results its owner had not fetched."""
    removed = job.uncollected
    return discard(job).with_status(removed=removed, removed_at=now) if removed else discard(job)


def discard(job: Job) -> Job:
    return cancel(job).with_control(discard=True, commit_deadline=None)


def clean(job: Job) -> Job:
    """Discard the job at its owner's request. Lists no longer mention any removed results."""
    return discard(job).with_status(collected=job.status.collected | job.status.removed)


def collect(kinds: Results, skips_files: bool, now: float, job: Job) -> Job:
    """Note that the owner has these results, so that the site may delete them."""
    check_ended(job)
    if Results.FILES in kinds:
        job = job.with_status(has_skipped_files=skips_files)
    if kinds in job.status.collected:
        return job
    return job.with_status(collected=job.status.collected | kinds, collected_at=now)


def collect_some(job: Job) -> Job:
    """Note that the owner has fetched some tasks' results, which then leave the directory."""
    return job if job.control.has_dependents else job.with_status(has_skipped_files=True)


def hold(step: Hold, job: Job) -> Job:
    if step not in job.control.holds and not _is_before(step, job):
        is_running = step is Hold.START and job.is_with_adapter
        hint = "; `gramway suspend` stops a running job" if is_running else ""
        message = f"the job is {job.state.name}, too late for a hold before {step.word}{hint}"
        raise GramError(Code.NOT_NOW, message)
    if step is Hold.START and (state := job.status.rule_state) and state.hold_code:
        job = job.with_status(rule_state=replace(state, hold_code=HoldCode.BY_OWNER))
    return _for_order(job).with_control(holds=job.control.holds | step)


def release(job: Job) -> Job:
    """Remove the hold at which the job waits, or else the first hold that it would reach."""
    later_holds = (step for step in job.control.holds if _is_before(step, job))
    if not (step := job.held_before or next(later_holds, None)):
        is_suspended = job.control.wants_suspension
        hint = "; `gramway resume` continues a suspended job" if is_suspended else ""
        hint += "; release a scheduler's own hold in the scheduler" if _is_queued(job) else ""
        raise GramError(Code.NOT_NOW, f"the job is not held{hint}")
    return _for_order(job).with_control(holds=job.control.holds & ~step)


def suspend(job: Job) -> Job:
    """Suspend a running job, or hold a job that has not started."""
    if job.is_with_adapter and not _is_queued(job):
        # The scheduler's admin may have undone the last order, which must then be sent again.
        is_sent = job.status.sent_suspend and job.state is State.SUSPENDED
        return _for_order(job).with_control(wants_suspension=True).with_status(sent_suspend=is_sent)
    if _is_before(Hold.START, job):
        return hold(Hold.START, job)
    raise GramError(Code.NOT_NOW, f"the job is {job.state.name}, so there is nothing to suspend")


def resume(job: Job) -> Job:
    if job.is_with_adapter and not _is_queued(job):
        is_sent = job.is_batch and (job.status.sent_suspend or job.state is State.SUSPENDED)
        return (
            _for_order(job).with_control(wants_suspension=False).with_status(sent_suspend=is_sent)
        )
    if Hold.START in job.control.holds and _is_before(Hold.START, job):
        return _for_order(job).with_control(holds=job.control.holds & ~Hold.START)
    if job.held_before or job.state.is_final:
        hint = "; `gramway release` lifts its hold" if job.held_before else ""
        raise GramError(Code.NOT_NOW, f"the job is {job.state.name}, not suspended{hint}")
    return job


def prioritize(priority: int, job: Job) -> Job:
    return _for_order(job).with_control(priority=priority)


def add_output(job: Job) -> Job:
    if job.state.is_final or (job.state is State.STAGE_OUT and not job.held_before):
        message = f"the job is {job.state.name}, too late for more outputs; try `gramway get`"
        raise GramError(Code.NOT_NOW, message)
    return job.with_control(stages_out=True)


def release_barrier(world: World, job: Job) -> Job:
    """Let a subjob pass its barrier. Repeating this is harmless, since a reply may be lost."""
    if job.spec.parent or job.is_group or not (job.spec.has_barrier or job.spec.lease_seconds):
        raise GramError(Code.NOT_NOW, "the job has no barrier that a client may release")
    if job.control.world:
        return job
    if job.status.failure_code:
        raise GramError(Code.NOT_NOW, f"it is too late for a release, because {job.status.reason}")
    # A release is also the first commit. Only a co-allocator that stays will send the last one.
    if not world.is_relayed:
        job = job.with_control(final_commit_seconds=0)
    if not (world.is_relayed and job.state.is_final):
        job = job.with_control(commit_deadline=None)
    return job.with_control(world=world)


def check_stream_sizes(job: Job, stdout: int, stderr: int = -1) -> None:
    """Compare a client's sizes with the streams'. A negative or missing size is not compared."""
    if not job.state.is_final:
        raise GramError(Code.STILL_STREAMING)
    pairs = (stdout, job.status.stdout_size), (stderr, job.status.stderr_size)
    if any(0 <= claimed != actual for claimed, actual in pairs):
        sizes = f"stdout has {job.status.stdout_size} bytes and stderr {job.status.stderr_size}"
        raise GramError(Code.SIZES_DIFFER, f"{sizes}; fetch them again")


def _for_order(job: Job) -> Job:
    """Return the job ready for a new order, without the error of the last one."""
    return job.with_status(order_error="")


def _is_queued(job: Job) -> bool:
    return job.is_batch and job.state is State.PENDING


def _is_before(step: Hold, job: Job) -> bool:
    """True if no manager can have begun the step."""
    if job.state.is_final:
        return step is Hold.CLEAN_UP and job.status.files is Files.IN_USE and not job.needs_manager
    return {
        Hold.STAGE_IN: job.state is State.UNSUBMITTED,
        Hold.START: not job.may_submit or _is_queued(job),
        Hold.STAGE_OUT: job.state is not State.STAGE_OUT,
        Hold.CLEAN_UP: True,
    }[step]
