"""The clauses that every service must keep. Each clause's docstring is its printed title."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

from adapters.base import KILLED, LIMIT, Phase
from adapters.errors import Refused, Unavailable
from adapters.scheduler import Scheduler
from adapters.script import NO_SUCH_VERB, ScriptAdapter
from adapters.tags import SubmittedJob, tag_of
from clients.jobs.gram_job import GramJob
from gram.attributes import Attributes
from gram.description import describe
from gram.errors import Code, GramError
from gram.messages import Status
from gram.request_text import parse_request
from gram.states import Hold, Signal, State
from gramway._adapter_check.harness import (
    PROLOGUE_VARIABLE,
    CheckFailed,
    SiteHarness,
    format_status,
)
from jobmanager.actions.scheduler_queries import WAITING_IN
from jobmanager.runners.scheduler import ORDER_REFUSED
from jobmanager.workspace.exit_record import OUTCOME_UNKNOWN
from rsl.tree import assignment, sequence

PASSED, FAILED, SKIPPED = "ok", "FAIL", "skip"

Clause = Callable[[SiteHarness], None]

_HOSTILE = [
    *("two words", "", "it's", '"quoted"', "$(echo no) `echo no` $HOME ${x}", "a\\nb %j *"),
    *("\n#SBATCH --nodes=99\n#$ -q none\n#PBS -q none\n#BSUB -q none\nqueue 9\n\n", "; exit 9 #"),
]
_LIMIT_DELAY_SECONDS = 120  # some schedulers count in minutes, and check only twice a minute
_LONG_SCRIPT = "echo running; sleep 600"
_HOLD_MEMORY = "held=$(head -c 20000000 /dev/zero | tr '\\0' x); sleep {seconds}"


class CheckSkipped(Exception):
    """The service does not have the clause's feature, and reports that properly."""


def run_clauses(harness: SiteHarness) -> Iterator[tuple[str, str, str]]:
    """Run the clauses, and yield the title, result and any explanation of each."""
    for clause in _ESSENTIAL:
        result = _run_clause(clause, harness)
        yield result
        if result[1] == FAILED:
            return
    # These two mostly wait, and can take minutes, so they run beside the others.
    pool = ThreadPoolExecutor()
    futures = [pool.submit(_run_clause, clause, harness.with_no_jobs()) for clause in _SLOW]
    pool.shutdown(wait=False)
    yield from (_run_clause(clause, harness) for clause in _OTHERS)
    yield from (future.result() for future in futures)


def _run_clause(clause: Clause, harness: SiteHarness) -> tuple[str, str, str]:
    title = clause.__doc__ or clause.__name__
    try:
        clause(harness)
    except CheckSkipped as reason:
        return title, SKIPPED, str(reason)
    except (CheckFailed, GramError, Refused, Unavailable) as error:
        logged = [f"The site's log says: {line}" for line in harness.new_log_lines()[-5:]]
        return title, FAILED, "\n".join([str(error), *logged])
    finally:
        harness.clean()
        harness.new_log_lines()
    return title, PASSED, ""


def answers(harness: SiteHarness) -> None:
    """The adapter loads, and its scheduler responds to a poll"""
    scheduler = _scheduler_of(harness)
    scheduler.poll([])
    if isinstance(scheduler.adapter, ScriptAdapter):
        status = scheduler.adapter._run(scheduler.adapter._command("no-such-verb", job=None)).status
        if status != NO_SUCH_VERB:
            raise CheckFailed(
                f"The script exits with {status} for an unknown verb. Exit with {NO_SUCH_VERB}, "
                "so that users learn which operations the script does not support."
            )


def describes(harness: SiteHarness) -> None:
    """The description of the queues, if there is one, can be parsed"""
    _scheduler_of(harness).queues()


def runs(harness: SiteHarness) -> None:
    """A job runs, and its output and resource usage are reported"""
    job = harness.submit("echo out; echo err >&2")
    _expect("exit code", harness.wait_for_state(job, State.DONE).exit_code, 0)
    _expect("stdout", harness.output(job), "out\n")
    _expect("stderr", harness.output(job, "stderr"), "err\n")
    _expect("known wall time", job.status().usage.wall_seconds is not None, True)


def exit_codes(harness: SiteHarness) -> None:
    """Exit codes are reported unchanged, including 99 and 100"""
    jobs = {code: harness.submit(f"echo once; exit {code}") for code in (3, 99, 100, 255)}
    for code, job in jobs.items():
        _expect("exit code", harness.wait_for_state(job, State.DONE).exit_code, code)
        _expect("stdout", harness.output(job), "once\n")


def quoting(harness: SiteHarness) -> None:
    """Arguments and variables with special characters arrive unchanged"""
    arguments = assignment("arguments", "-c", 'printf "<%s>" "$@" "$HOSTILE"', "sh", *_HOSTILE)
    variables = assignment("environment", sequence("HOSTILE", "".join(_HOSTILE)))
    job = harness.submit("true", "", arguments, variables)
    harness.wait_for_state(job, State.DONE)
    expected = "".join(f"<{text}>" for text in [*_HOSTILE, "".join(_HOSTILE)])
    _expect("stdout", harness.output(job), expected)


def processes(harness: SiteHarness) -> None:
    """count=3 runs three processes, each with its rank"""
    script = 'echo "$GRAMWAY_RANK/$GRAMWAY_SIZE"; exit $((GRAMWAY_RANK * 2))'
    job = harness.submit(script, "(count=3)")
    _expect("exit code", harness.wait_for_state(job, State.DONE).exit_code, 2)
    _expect("stdout", sorted(harness.output(job).split()), ["0/3", "1/3", "2/3"])


def cancel_running(harness: SiteHarness) -> None:
    """A running job is seen as Active, shows its output, and can be cancelled"""
    _cancel(harness, _start_long_job(harness))


def identity(harness: SiteHarness) -> None:
    """A job is known by its tag, so an older job with the same id cannot cancel it"""
    scheduler, job = _scheduler_of(harness), _start_long_job(harness)
    current = SubmittedJob(job.status().scheduler_id or "", Path(str(job.contact.job_id)))
    older = SubmittedJob(current.id, Path("1"))
    if not (listed := scheduler.look_up(current)):
        raise CheckFailed(f"The job is running, but a query for its id {current.id} finds nothing.")
    _expect_no_false_find(scheduler)
    if listed.tag is None:
        raise CheckSkipped("The poll gives no tags. A script prints them as: ID tag=TAG STATE")
    if not current.is_tagged_in(listed.tag):
        tag = tag_of(job.contact.job_id, 1)
        raise CheckFailed(f"The tag is {tag}, but a poll gives {listed.tag!r}. Is it truncated?")
    sightings = scheduler.poll([current, older])
    _expect("phase in a poll", sightings[current].phase, Phase.RUNNING)
    _expect("phase under another tag", sightings[older].phase, Phase.GONE)
    with suppress(Refused):
        scheduler.order("cancel", older)
        raise CheckFailed("The cancel of an older job with the same id was sent to the scheduler.")


def killed(harness: SiteHarness) -> None:
    """A job whose script is killed is Failed, with that reason"""
    reason = harness.wait_for_state(harness.submit("kill -s KILL 0"), State.FAILED).reason
    reports_kills = harness.scheduler and harness.scheduler.adapter._reports_kills
    if KILLED not in reason or (reports_kills and OUTCOME_UNKNOWN in reason):
        raise CheckFailed(f"The reason should say that the job was killed, but it is: {reason}.")


def warning_signal(harness: SiteHarness) -> None:
    """A program that catches a scheduler's warning signal can save its work and end"""
    job = harness.submit("trap 'echo saved' USR1; kill -s USR1 0; sleep 1; exit 3")
    _expect("exit code", harness.wait_for_state(job, State.DONE).exit_code, 3)
    _expect("stdout", harness.output(job).split()[:1], ["saved"])
    if harness.scheduler:  # a job whose program is killed by the warning must fail
        harness.wait_for_state(harness.submit("kill -s USR1 0"), State.FAILED)


def memory(harness: SiteHarness) -> None:
    """A job with a name and a limit of memory runs, and its peak memory is plausible"""
    for seconds in (1, 35):  # some schedulers measure only every 30 seconds
        job = harness.submit(_HOLD_MEMORY.format(seconds=seconds), "(name=all)(max_memory=200)")
        status = harness.wait_for_state(job, State.DONE)
        _expect("exit code", status.exit_code, 0)
        peak = status.usage.peak_megabytes
        if not peak or 0.5 < peak < 2000:
            return
    raise CheckFailed(f"The job used 20 to 100 MB, but its peak memory is reported as {peak} MB.")


def cancel_early(harness: SiteHarness) -> None:
    """A job can be cancelled before and during its submission"""
    for step in (Hold.STAGE_IN, Hold.START):
        job = harness.submit(_LONG_SCRIPT, f"(hold_state={step.word})")
        harness.wait_until(job, "held", lambda status: status.held_before)
        _cancel(harness, job)
    _cancel(harness, harness.submit(_LONG_SCRIPT))


def queued(harness: SiteHarness) -> None:
    """A queued job says why it waits, and can be held, released and cancelled"""
    tomorrow = datetime.now(UTC) + timedelta(days=1)
    job = _submit_or_skip(harness, _LONG_SCRIPT, f"(start_time={tomorrow:%Y-%m-%dT%H:%MZ})")
    harness.wait_until(job, "queued", lambda status: status.reason.startswith(WAITING_IN))
    _expect("hold", _order_or_skip(lambda: job.hold(Hold.START)).held_before, Hold.START)
    _expect("state", job.release().state, State.PENDING)
    _cancel(harness, job)


def suspension(harness: SiteHarness) -> None:
    """A job can be suspended and resumed, and cancelled while it is suspended"""
    job = _start_long_job(harness)
    _suspend_and_resume(harness, job)
    job.signal(Signal.SUSPEND)
    _cancel(harness, job)


def cpu_limit(harness: SiteHarness) -> None:
    """A job that is killed at its limit of CPU time is Failed, with that reason"""
    _expect_limit(harness, harness.submit("while :; do :; done", "(max_cpu_time=0.02)"))


def wall_limit(harness: SiteHarness) -> None:
    """A job that is killed at its limit of wall time is Failed, with that reason"""
    job = harness.submit("trap 'exit 0' TERM; sleep 600 & wait", "(max_wall_time=0.04)")
    harness.patience += _LIMIT_DELAY_SECONDS
    _expect_limit(harness, job)


def two_hosts(harness: SiteHarness) -> None:
    """A job on two hosts has the prologue's variables, and keeps its output at its limit"""
    script, rsl = f'echo "${PROLOGUE_VARIABLE}"; sleep 600', "(count=2)(host_count=2)"
    try:
        job = harness.submit(script, rsl)
        harness.wait_for_state(job, State.ACTIVE)
    except (CheckFailed, GramError) as cause:
        raise CheckSkipped(f"The job did not start on two hosts. {cause}") from None
    with suppress(CheckSkipped):
        _suspend_and_resume(harness, job)
    _cancel(harness, job)
    harness.patience += _LIMIT_DELAY_SECONDS
    job = harness.submit(script, f"{rsl}(max_wall_time=0.15)")
    _expect_limit(harness, job)
    _expect("stdout at its time limit", harness.output(job), "set\nset\n")


def refusal(harness: SiteHarness) -> None:
    """The scheduler's refusal of a queue that does not exist reaches the user"""
    job = _submit_or_skip(harness, "true", "(queue=gramway-no-such-queue)")
    status = harness.wait_until(job, "ended", lambda status: status.state.is_final)
    if status.state is State.DONE:
        raise CheckSkipped("The job ran. If the scheduler has queues, the adapter ignores `queue`.")
    if status.failure_code != Code.COULD_NOT_RUN or status.scheduler_id:
        raise CheckFailed(f"The job should be refused, but is {format_status(status)}")


def dry_run(harness: SiteHarness) -> None:
    """A dry run passes"""
    with _ignore_error(Code.DRY_RUN):
        harness.submit("true", dry=True)


_ESSENTIAL: list[Clause] = [answers, runs]
_SLOW: list[Clause] = [wall_limit, two_hosts]
_OTHERS: list[Clause] = [
    *(exit_codes, quoting, processes, cancel_running, cancel_early, queued, suspension),
    *(identity, killed, warning_signal, memory, refusal, dry_run, describes, cpu_limit),
]


def _scheduler_of(harness: SiteHarness) -> Scheduler:
    if harness.scheduler is None:
        raise CheckSkipped("Fork has no scheduler.")
    return harness.scheduler


def _expect_no_false_find(scheduler: Scheduler) -> None:
    folder, request = Path("/1"), Attributes(parse_request("&(executable=/bin/true)"))
    with suppress(Refused):  # the adapter may refuse a job as simple as this one
        never_submitted = scheduler.job(describe(request, folder, 1), folder, tag_of(1, 1))
        if job_id := scheduler.find(never_submitted):
            raise CheckFailed(f"For a tag that no job has, find gives the id {job_id}, not none.")


def _expect(what: str, actual: object, expected: object) -> None:
    if actual != expected:
        raise CheckFailed(f"The job's {what} should be {expected!r}, but is {actual!r}.")


def _start_long_job(harness: SiteHarness) -> GramJob:
    job = harness.submit(_LONG_SCRIPT)
    hint = "\nA poll must list a running job, under the id that submit printed."
    harness.wait_for_state(job, State.ACTIVE, hint)
    harness.wait_until(job, "showing its output", lambda _: harness.output(job) == "running\n")
    return job


def _suspend_and_resume(harness: SiteHarness, job: GramJob) -> None:
    for signal, state in [(Signal.SUSPEND, State.SUSPENDED), (Signal.RESUME, State.ACTIVE)]:
        with _ignore_error(Code.SIGNAL_FAILED):  # this only means that the order is slow
            _order_or_skip(partial(job.signal, signal))
        harness.wait_for_state(job, state)


@contextmanager
def _ignore_error(code: Code) -> Iterator[None]:
    """Ignore a `GramError` that has this code."""
    try:
        yield
    except GramError as error:
        if error.code != code:
            raise


def _cancel(harness: SiteHarness, job: GramJob) -> None:
    with _ignore_error(Code.CANCEL_FAILED):  # this only means that the order is slow
        job.cancel()
    hint = "\ncancel must stop all of a job's processes, and a poll must then show that."
    status = harness.wait_for_state(job, State.FAILED, hint)
    _expect("reason", status.reason, Code.USER_CANCELLED.meaning)


def _expect_limit(harness: SiteHarness, job: GramJob) -> None:
    status = harness.wait_for_state(job, State.FAILED)
    if LIMIT not in status.reason:
        raise CheckFailed(f"The reason should name a limit, but the job is {format_status(status)}")


def _submit_or_skip(harness: SiteHarness, script: str, rsl: str) -> GramJob:
    """Submit a job, and skip the clause if the service does not support its attributes.

    A site's own adapter, or its policy, refuses a job only after the site has accepted it.
    """
    unsupported = (Code.BAD_OTHER_ATTRIBUTE, Code.BAD_QUEUE)
    try:
        job = harness.submit(script, rsl)
    except GramError as error:
        raise CheckSkipped(f"{error}.") if error.code in unsupported else error from None
    status = harness.wait_until(
        job, "submitted", lambda status: status.scheduler_id or status.state.is_final
    )
    if status.failure_code in unsupported:
        raise CheckSkipped(f"{status.reason}.")
    return job


def _order_or_skip(order: Callable[[], Status]) -> Status:
    """Send an order, and skip the clause if the scheduler refuses it.

    A refusal has the same error code as a time-out, so only the message can tell them apart.
    """
    try:
        return order()
    except GramError as error:
        raise CheckSkipped(f"{error}.") if ORDER_REFUSED in str(error) else error from None
