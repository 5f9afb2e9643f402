"""What an adapter for a scheduler is given, and what it must provide.

An adapter only translates. Time-outs, retries, submitting exactly once, polling in bulk and
reading the job's exit record are done for it. It runs as the job's account, in a process that
lives for moments, so it can remember nothing between calls.
"""

import enum
import logging
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NoReturn

from adapters import signals
from adapters.commands import Command, Reply, Unwanted, name_of
from adapters.errors import Refused, Unavailable
from adapters.tags import SubmittedJob
from gram.queues import Queue
from gram.resources import Resources
from gram.usage import Usage
from rsl.errors import quoted

log = logging.getLogger(__name__)

CLASSIC = frozenset({"host_count", "queue", "project", "min_memory"})
MAIL = frozenset({"email_address", "email_on_execution", "email_on_termination", "email_on_abort"})

NO_SUCH_ORDER = "this service's adapter cannot do that"
OVER_WALL_TIME = "it reached its limit of wall time; raise max_wall_time or max_time"
OVER_CPU_TIME = "it reached its limit of CPU time; raise max_cpu_time"
OVER_MEMORY = "it reached its limit of memory; raise max_memory"

_UNREACHABLE = re.compile(
    r"(cannot|can't|unable to|failed to|could not) (connect|contact)|connection (refused|reset)"
    r"|timed out|not responding|temporarily un|try again later",
    re.IGNORECASE,
)


class Phase(enum.StrEnum):
    """Where a scheduler says that a job is."""

    PENDING = "pending"
    RUNNING = "running"
    SUSPENDED = "suspended"
    ENDED = "ended"  # its script has exited, with any status
    FAILED = "failed"  # the scheduler has ended it, as at a limit
    STUCK = "stuck"  # it will never run on, and stays in the queue until it is cancelled
    GONE = "gone"  # as for a job that a poll leaves out
    UNCHANGED = "unchanged"

    @property
    def _is_over(self) -> bool:
        return self in (Phase.ENDED, Phase.FAILED, Phase.GONE)


@dataclass(frozen=True)
class Sighting:
    phase: Phase
    reason: str = ""  # why it waits or has failed
    usage: Usage = Usage()  # noqa: RUF009 - it is immutable
    #: A text of the scheduler's that holds the job's tag, such as its name. If the tag is not in
    #: it, the id belongs to another job by now. None means that the adapter cannot tell.
    tag: str | None = None


@dataclass(frozen=True, kw_only=True)
class BatchJob(Resources):
    """Paths are those of the host on which the scheduler's commands run."""

    tag: str  # unique to this submission, of letters, digits and hyphens
    script: Path  # the file to submit; it runs once, and starts all of the job's processes
    folder: Path  # the job's own
    directory: Path  # where the program runs; this is a user's text, so it needs quoting
    directives: tuple[str, ...]  # the site's


class Adapter:
    """Override `submit_command`, `poll` and `cancel`. The rest is optional."""

    title: ClassVar[str] = "the scheduler"
    #: Attributes that it passes on. Count, time and max_memory need no mention.
    honours: ClassVar[Collection[str]] = CLASSIC
    #: Those of max_wall_time and max_memory that the scheduler enforces. We enforce the rest.
    enforces: ClassVar[Collection[str]] = ()
    #: The names that the service's `options` may set, with their defaults.
    default_options: ClassVar[Mapping[str, str]] = {}
    directive_prefix: ClassVar[str] = "#"
    #: The variable in which a running job finds its id.
    id_variable: ClassVar[str] = ""
    #: A regular expression for complaints that mean "try later".
    busy: ClassVar[str] = ""

    _attributes: ClassVar[Collection[str]] = ()  # that only this adapter knows
    _ceilings: ClassVar[Mapping[str, int]] = {}  # that `check` keeps, for a broker to know
    _unwanted_variables: ClassVar[Unwanted] = Unwanted()
    _licenses_are_resources: ClassVar[bool] = False
    _option_choices: ClassVar[Mapping[str, Sequence[str]]] = {}
    _tells_kills_apart: ClassVar[bool] = False  # so that its ENDED is never a job that it killed
    _kill_notice: ClassVar[str] = ""  # a signal that it sends only to a job that it will kill
    _has_one_memory_figure: ClassVar[bool] = False  # for what is reserved and for the limit
    _wants_plain_words: ClassVar[bool] = False  # in the attributes that a site has added

    user: str
    options: Mapping[str, str]
    _run: Callable[[Command], Reply]
    _jobs_in_call: Mapping[str, SubmittedJob]  # those that a call is about, by their ids
    _site_directives: Sequence[str]  # as the settings have them
    _grace_seconds: float

    def run(self, *words: str | Path, stdin: str | Path = "", check: bool = True) -> Reply:
        """Raises `Unavailable` if it hangs; with `check`, also that or `Refused` if it fails."""
        command = Command(words, stdin)
        return self._checked(command) if check else self._run(command)

    def check(self, job: BatchJob) -> None:
        """Raise `Refused` if the job cannot run as described. Run no command here."""

    def submit_command(self, job: BatchJob) -> Command:
        raise NotImplementedError("the adapter has no submit_command")

    def submitted_id(self, reply: Reply) -> str | None:
        """By default, the last line that the command printed."""
        return reply.stdout.strip().rpartition("\n")[2].strip()

    def poll(self, ids: Collection[str]) -> Mapping[str, Sighting]:
        """A job that is left out is gone, so raise if the scheduler could not be asked.

        With no ids, this is a test of whether it can be.
        """
        raise NotImplementedError("the adapter has no poll")

    def cancel(self, job_id: str) -> None:
        """The job may have ended already. A `Refused` is logged, and the next poll decides."""
        raise NotImplementedError("the adapter has no cancel")

    def find(self, job: BatchJob) -> str | None:
        """The id of the job with this tag, if a submission whose answer was lost is queued."""
        self.poll([])
        return None

    def history(self, job_id: str) -> Sighting | None:
        """What the accounts say of a job that has ended."""
        return None

    def describe(self) -> Sequence[Queue]:
        """The queues that take jobs, with whatever is known of each."""
        return []

    def dry_run(self, job: BatchJob) -> None:
        """Raise `Refused` if the scheduler would refuse the job. `job.script` does not exist."""

    def launcher(self, job: BatchJob) -> str | None:
        """Shell code that runs `"$@"` once on each of the job's slots, and waits for them all.

        It starts in an empty folder that every node can see. With None, all of the processes
        start where the script runs.
        """
        return None

    def hold(self, job_id: str) -> None:
        raise Refused(NO_SUCH_ORDER)

    def release(self, job_id: str) -> None:
        raise Refused(NO_SUCH_ORDER)

    def suspend(self, job_id: str) -> None:
        raise Refused(NO_SUCH_ORDER)

    def resume(self, job_id: str) -> None:
        raise Refused(NO_SUCH_ORDER)

    def prioritize(self, job_id: str, priority: int) -> None:
        raise Refused(NO_SUCH_ORDER)

    # The rest is for gramway's own adapters.

    def _dialect(self) -> "type[Adapter]":
        return type(self)

    def _honoured(self) -> Collection[str]:
        return self.honours

    def _starts_each_process(self, job: BatchJob) -> bool:
        """Whether the scheduler itself runs the script once for each process."""
        return False

    def _directives_in_file(self, job: BatchJob) -> Sequence[str]:
        """Return the site's directives as they go into the file that is submitted."""
        return job.directives

    def _warning_signals(self) -> Collection[str]:
        """Return the names of the signals with which the scheduler warns a job."""
        return signals.WARNINGS.split()

    def _shell_word_for_id(self, job: BatchJob) -> str:
        """Return the shell word that gives a running job its id, as a submission gives it."""
        return f'"${{{self.id_variable}}}"' if self.id_variable else "''"

    def _script_body(self, job: BatchJob, start: str, logged: str) -> str:
        """`start` is the command that runs the job, and `logged` its redirections."""
        return f"exec {start} {logged}"

    def _submit(self, job: BatchJob) -> Reply:
        try:
            return self._checked(self.submit_command(job))
        except Unavailable as error:
            can_fit = True
            with suppress(Refused, Unavailable):
                can_fit = not self._can_never_fit(job, str(error))
            if can_fit:
                raise
            cure = "ask for less, or ask the cluster's admin about the limit"
            raise Refused(f"{error}; this job alone is over that limit, so {cure}") from None

    def _can_never_fit(self, job: BatchJob, complaint: str) -> bool:
        """Return True if the complaint names a limit that the end of no other job would lift."""
        return False

    def _look_up_by_id(self, ids: Collection[str]) -> Mapping[str, Sighting] | None:
        """Ask about these jobs by id, since a list of all jobs can be stale or cut short.

        The ids fit on one command line. An adapter whose poll asks by id gives None.
        """
        return None

    def _checked(self, command: Command) -> Reply:
        if (reply := self._run(command)).status:
            self._fail(reply, name_of(command))
        return reply

    def _fail(self, reply: Reply, name: str) -> NoReturn:
        said = reply.complaint
        if reply.status < 0:
            raise Unavailable(f"{name} died of signal {-reply.status} ({said})")
        if _UNREACHABLE.search(said) or (self.busy and re.search(self.busy, said)):
            raise Unavailable(said)
        raise Refused(said)

    def _sighting(self, phases: Mapping[str, Phase], state: str, reason: str = "") -> Sighting:
        if state not in phases:
            log.warning("%s gave the state %s, which we do not know", self.title, quoted(state))
        return Sighting(phases.get(state, Phase.UNCHANGED), reason)


def rubbish(name: str, text: str) -> Unavailable:
    """An answer that we cannot read must never pass for an empty queue."""
    return Unavailable(f"{name} printed {quoted(text.strip())}, which we cannot read")
