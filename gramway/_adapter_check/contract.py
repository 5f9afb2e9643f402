"""What every service must do, whatever its adapter. Each clause's docstring is its title."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

from adapters.base import Phase
from adapters.errors import Refused, Unavailable
from adapters.scheduler import Scheduler
from adapters.script import NO_SUCH_VERB, Script
from adapters.tags import SubmittedJob, tag_of
from clients.jobs.gram_job import RemoteJob
from gram.attributes import Attributes
from gram.description import describe
from gram.errors import Code, GramError
from gram.messages import Status
from gram.request_text import parse_request
from gram.states import Hold, Signal, State
from gramway._adapter_check.trial import PROLOGUE_VARIABLE, Fault, Trial, described
from rsl.tree import assignment, sequence

PASSED, FAILED, SKIPPED = "ok", "FAIL", "skip"

Clause = Callable[[Trial], None]

_HOSTILE = [
    *("two words", "", "it's", '"quoted"', "$(echo no) `echo no` $HOME ${x}", "a\\nb %j *"),
    *("\n#SBATCH --nodes=99\n#$ -q none\n#PBS -q none\n#BSUB -q none\nqueue 9\n\n", "; exit 9 #"),
]
_LIMIT_DELAY_SECONDS = 120  # some schedulers count in minutes, and look only twice in each
_LONG = "echo running; sleep 600"
_HOLD_MEMORY = "held=$(head -c 20000000 /dev/zero | tr '\\0' x); sleep {seconds}"


class Skip(Exception):
    """The service has no such feature, and says so."""


def verdicts(trial: Trial) -> Iterator[tuple[str, str, str]]:
    """Each clause's title and verdict, and what the adapter's author should know."""
    for clause in _ESSENTIAL:
        yield (verdict := _judge(clause, trial))
        if verdict[1] == FAILED:
            return
    # These are nearly all waiting, and can take minutes.
    pool = ThreadPoolExecutor()
    slow = [pool.submit(_judge, clause, trial.another()) for clause in (wall_limit, two_hosts)]
    pool.shutdown(wait=False)
    yield from (_judge(clause, trial) for clause in _OTHERS)
    yield from (each.result() for each in slow)


def _judge(clause: Clause, trial: Trial) -> tuple[str, str, str]:
    title = clause.__doc__ or clause.__name__
    try:
        clause(trial)
    except Skip as reason:
        return title, SKIPPED, str(reason)
    except (Fault, GramError, Refused, Unavailable) as fault:
        logged = [f"The site's log says: {line}" for line in trial.news_in_log()[-5:]]
        return title, FAILED, "\n".join([str(fault), *logged])
    finally:
        trial.clean()
        trial.news_in_log()
    return title, PASSED, ""


def answers(trial: Trial) -> None:
    """The adapter loads, and its scheduler answers a poll"""
    (scheduler := _scheduler_of(trial)).poll([])
    if isinstance(script := scheduler.adapter, Script):
        status = script._run(script._command("no-such-verb", job=None)).status
        if status != NO_SUCH_VERB:
            raise Fault(
                f"For a verb that it does not have, the script exits with {status}. Exit with "
                f"{NO_SUCH_VERB}, so that users are told what it cannot do."
            )


def describes(trial: Trial) -> None:
    """What it says of its queues, if anything, can be read"""
    _scheduler_of(trial).queues()


def runs(trial: Trial) -> None:
    """A job runs, and its output and its use of resources come back"""
    job = trial.submit("echo out; echo err >&2")
    _expect("exit code", trial.until_state(job, State.DONE).exit_code, 0)
    _expect("stdout", trial.output(job), "out\n")
    _expect("stderr", trial.output(job, "stderr"), "err\n")
    _expect("known wall time", job.status().usage.wall_seconds is not None, True)


def exit_codes(trial: Trial) -> None:
    """Exit codes come back as they are, 99 and 100 too"""
    jobs = {code: trial.submit(f"echo once; exit {code}") for code in (3, 99, 100, 255)}
    for code, job in jobs.items():
        _expect("exit code", trial.until_state(job, State.DONE).exit_code, code)
        _expect("stdout", trial.output(job), "once\n")


def quoting(trial: Trial) -> None:
    """Hostile arguments and variables arrive unchanged"""
    arguments = assignment("arguments", "-c", 'printf "<%s>" "$@" "$HOSTILE"', "sh", *_HOSTILE)
    variables = assignment("environment", sequence("HOSTILE", "".join(_HOSTILE)))
    job = trial.submit("true", "", arguments, variables)
    trial.until_state(job, State.DONE)
    expected = "".join(f"<{text}>" for text in [*_HOSTILE, "".join(_HOSTILE)])
    _expect("stdout", trial.output(job), expected)


def processes(trial: Trial) -> None:
    """count=3 runs three processes, each with its rank"""
    job = trial.submit(
        'echo "$GRAMWAY_RANK/$GRAMWAY_SIZE"; exit $((GRAMWAY_RANK * 2))', "(count=3)"
    )
    _expect("exit code", trial.until_state(job, State.DONE).exit_code, 2)
    _expect("stdout", sorted(trial.output(job).split()), ["0/3", "1/3", "2/3"])


def cancel_running(trial: Trial) -> None:
    """A running job is seen as Active, shows its output, and can be cancelled"""
    _cancel(trial, _running(trial))


def identity(trial: Trial) -> None:
    """A job is known by its tag, so an older job with the same id cannot cancel it"""
    scheduler, job = _scheduler_of(trial), _running(trial)
    ours = SubmittedJob(job.status().scheduler_id or "", Path(str(job.contact.second)))
    older = SubmittedJob(ours.id, Path("1"))
    if not (listed := scheduler.look_up(ours)):
        raise Fault(f"The job is running, but a query for its id {ours.id} does not find it.")
    _expect_no_false_find(scheduler)
    if listed.tag is None:
        raise Skip("The adapter's poll gives no tags. A script prints them as: ID tag=TAG STATE")
    if not ours.is_tagged_in(listed.tag):
        tag = tag_of(job.contact.second, 1)
        raise Fault(f"The job's tag is {tag}, but a poll gives {listed.tag!r}. Is it cut short?")
    seen = scheduler.poll([ours, older])
    _expect("phase in a poll", seen[ours].phase, Phase.RUNNING)
    _expect("phase under another tag", seen[older].phase, Phase.GONE)
    with suppress(Refused):
        scheduler.order("cancel", older)
        raise Fault("The cancel of an older job with the same id was sent to the scheduler.")


def killed(trial: Trial) -> None:
    """A job whose script is killed is Failed, and says so"""
    reason = trial.until_state(trial.submit("kill -s KILL 0"), State.FAILED).reason
    is_told = trial.scheduler and trial.scheduler.adapter._tells_kills_apart
    if "killed" not in reason or (is_told and "outcome is unknown" in reason):
        raise Fault(
            f"The scheduler should say that the job was killed, but the reason is: {reason}."
        )


def warning_signal(trial: Trial) -> None:
    """A program that catches a scheduler's warning signal can save its work and end"""
    job = trial.submit("trap 'echo saved' USR1; kill -s USR1 0; sleep 1; exit 3")
    _expect("exit code", trial.until_state(job, State.DONE).exit_code, 3)
    _expect("stdout", trial.output(job).split()[:1], ["saved"])
    if trial.scheduler:  # a program that dies of the warning has not ended well
        trial.until_state(trial.submit("kill -s USR1 0"), State.FAILED)


def memory(trial: Trial) -> None:
    """A job with a name and a limit of memory runs, and its peak memory is plausible"""
    for seconds in (1, 35):  # some schedulers measure only every 30 seconds
        job = trial.submit(_HOLD_MEMORY.format(seconds=seconds), "(name=all)(max_memory=200)")
        _expect("exit code", (status := trial.until_state(job, State.DONE)).exit_code, 0)
        if not (peak := status.usage.peak_megabytes) or 0.5 < peak < 2000:
            return
    raise Fault(f"The job used 20 to 100 MB, but its peak memory is given as {peak} MB.")


def cancel_early(trial: Trial) -> None:
    """A job can be cancelled before and during its submission"""
    for step in (Hold.STAGE_IN, Hold.START):
        job = trial.submit(_LONG, f"(hold_state={step.word})")
        trial.until(job, "held", lambda status: status.held_before)
        _cancel(trial, job)
    _cancel(trial, trial.submit(_LONG))


def queued(trial: Trial) -> None:
    """A queued job says why it waits, and can be held, released and cancelled"""
    tomorrow = datetime.now(UTC) + timedelta(days=1)
    job = _if_honoured(trial, _LONG, f"(start_time={tomorrow:%Y-%m-%dT%H:%MZ})")
    trial.until(job, "queued", lambda status: status.reason.startswith("it is waiting in"))
    _expect("hold", _if_allowed(lambda: job.hold(Hold.START)).held_before, Hold.START)
    _expect("state", job.release().state, State.PENDING)
    _cancel(trial, job)


def suspension(trial: Trial) -> None:
    """A job can be suspended and resumed, and cancelled while it is suspended"""
    job = _running(trial)
    _suspend_and_resume(trial, job)
    job.signal(Signal.SUSPEND)
    _cancel(trial, job)


def cpu_limit(trial: Trial) -> None:
    """A job that is killed at its limit of CPU time is Failed, and says so"""
    _expect_limit(trial, trial.submit("while :; do :; done", "(max_cpu_time=0.02)"))


def wall_limit(trial: Trial) -> None:
    """A job that is killed at its limit of wall time is Failed, and says so"""
    job = trial.submit("trap 'exit 0' TERM; sleep 600 & wait", "(max_wall_time=0.04)")
    trial.patience += _LIMIT_DELAY_SECONDS
    _expect_limit(trial, job)


def two_hosts(trial: Trial) -> None:
    """A job on two hosts has the prologue's variables, and keeps its output at its limit"""
    script, rsl = f'echo "${PROLOGUE_VARIABLE}"; sleep 600', "(count=2)(host_count=2)"
    try:
        trial.until_state(job := trial.submit(script, rsl), State.ACTIVE)
    except (Fault, GramError) as cause:
        raise Skip(f"It did not start on two hosts. {cause}") from None
    with suppress(Skip):
        _suspend_and_resume(trial, job)
    _cancel(trial, job)
    trial.patience += _LIMIT_DELAY_SECONDS
    _expect_limit(trial, job := trial.submit(script, f"{rsl}(max_wall_time=0.15)"))
    _expect("stdout at its time limit", trial.output(job), "set\nset\n")


def refusal(trial: Trial) -> None:
    """The scheduler's refusal of a queue that does not exist reaches the user"""
    job = _if_honoured(trial, "true", "(queue=gramway-no-such-queue)")
    if trial.until(job, "ended", lambda status: status.state.is_final).state is State.DONE:
        raise Skip("The job ran. If the scheduler has queues, the adapter does not pass this on.")
    _expect("reason's naming a refusal", "refused it: " in job.status().reason, True)


def dry_run(trial: Trial) -> None:
    """A dry run passes"""
    try:
        trial.submit("true", dry=True)
    except GramError as error:
        if error.code != Code.DRY_RUN:
            raise


_ESSENTIAL: list[Clause] = [answers, runs]
_OTHERS: list[Clause] = [
    *(exit_codes, quoting, processes, cancel_running, cancel_early, queued, suspension),
    *(identity, killed, warning_signal, memory, refusal, dry_run, describes, cpu_limit),
]


def _scheduler_of(trial: Trial) -> Scheduler:
    if trial.scheduler is None:
        raise Skip("Fork has no scheduler.")
    return trial.scheduler


def _expect_no_false_find(scheduler: Scheduler) -> None:
    folder, request = Path("/1"), Attributes(parse_request("&(executable=/bin/true)"))
    with suppress(Refused):  # the adapter may accept no job as plain as this
        never_submitted = scheduler.job(describe(request, folder, 1), folder, tag_of(1, 1))
        if found := scheduler.find(never_submitted):
            raise Fault(f"For a tag that no job has, find gives the id {found}. It must give none.")


def _expect(what: str, found: object, expected: object) -> None:
    if found != expected:
        raise Fault(f"The job's {what} should be {expected!r}, but is {found!r}.")


def _running(trial: Trial) -> RemoteJob:
    job = trial.submit(_LONG)
    try:
        trial.until_state(job, State.ACTIVE)
    except Fault as fault:
        advice = "A poll must list a running job, under the id that submit printed."
        raise Fault(f"{fault}\n{advice}") from None
    trial.until(job, "showing its output", lambda _: trial.output(job) == "running\n")
    return job


def _suspend_and_resume(trial: Trial, job: RemoteJob) -> None:
    for signal, state in [(Signal.SUSPEND, State.SUSPENDED), (Signal.RESUME, State.ACTIVE)]:
        with _patience_for(Code.SIGNAL_FAILED):
            _if_allowed(partial(job.signal, signal))
        trial.until_state(job, state)


@contextmanager
def _patience_for(code: Code) -> Iterator[None]:
    """Ignore the error with which a site says that an order is taking long."""
    try:
        yield
    except GramError as error:
        if error.code != code:
            raise


def _cancel(trial: Trial, job: RemoteJob) -> None:
    with _patience_for(Code.CANCEL_FAILED):
        job.cancel()
    try:
        status = trial.until_state(job, State.FAILED)
    except Fault as fault:
        advice = "cancel must end all of a job's processes, and a poll must then say so."
        raise Fault(f"{fault}\n{advice}") from None
    _expect("reason", status.reason, "its owner cancelled it")


def _expect_limit(trial: Trial, job: RemoteJob) -> None:
    if "limit" not in (status := trial.until_state(job, State.FAILED)).reason:
        raise Fault(f"The job's reason should name its limit, but it is {described(status)}")


def _if_honoured(trial: Trial, script: str, rsl: str) -> RemoteJob:
    """A site's own adapter, or its policy, refuses only once the job has begun."""
    unhonoured = (Code.BAD_OTHER_ATTRIBUTE, Code.BAD_QUEUE)
    try:
        job = trial.submit(script, rsl)
    except GramError as error:
        raise Skip(f"{error}.") if error.code in unhonoured else error from None
    status = trial.until(
        job, "submitted", lambda status: status.scheduler_id or status.state.is_final
    )
    if status.failure_code in unhonoured:
        raise Skip(f"{status.reason}.")
    return job


def _if_allowed(order: Callable[[], Status]) -> Status:
    try:
        return order()
    except GramError as error:
        raise Skip(f"{error}.") if " would not " in str(error) else error from None
