"""The `Adapter` base class, and the types that an adapter receives and returns.

An adapter only translates. gramway handles time-outs, retries, submitting exactly once, polling in
bulk and reading the job's exit record. An adapter runs as the job's account, in a short-lived
process, so it cannot remember anything between calls.
"""

import enum
import logging
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from shlex import quote
from typing import ClassVar, NoReturn

from adapters import signals
from adapters.commands import Command, Reply, VariableFilter, name_of
from adapters.errors import Refused, Unavailable
from adapters.tags import SubmittedJob
from gram.batch_script import BatchScriptTerms, SchedulerOption
from gram.queues import Queue
from gram.resources import Resources
from gram.script_outputs import as_shell_word
from gram.usage import Usage
from rsl.errors import quoted

log = logging.getLogger(__name__)

CLASSIC = frozenset({"host_count", "queue", "project", "min_memory"})
MAIL = frozenset({"email_address", "email_on_execution", "email_on_termination", "email_on_abort"})

# The attributes that most batch systems support.
COMMON = CLASSIC.union(
    MAIL, {"name", "priority", "gpus", "licenses", "reservation", "start_time", "requeue"}
)
NOT_SUPPORTED = "this service's adapter does not support that operation"

# `gramway adapter check` requires these words in the reason of a job that was killed, or was
# killed at a limit. The error code is the same for every job that a scheduler has stopped.
KILLED, LIMIT = "killed", "limit"
OVER_WALL_TIME = f"the job reached its {LIMIT} of wall time; raise max_wall_time (-t) or max_time"
OVER_CPU_TIME = f"the job reached its {LIMIT} of CPU time; raise max_cpu_time"
OVER_MEMORY = f"the job reached its {LIMIT} of memory; raise max_memory"
KILLED_BY_SIGNAL = f"the job script was {KILLED} by signal"
HELD = "the job is held"

_MAX_QUEUED_JOBS = 1000  # for one array, where each of its packs is a job of its own

_UNREACHABLE = re.compile(
    r"(cannot|can't|unable to|failed to|could not) (connect|contact)|connection (refused|reset)"
    r"|timed out|not responding|temporarily un|try again later",
    re.IGNORECASE,
)


class Phase(enum.StrEnum):
    """The state of a job, as its scheduler reports it."""

    PENDING = "pending"
    RUNNING = "running"
    SUSPENDED = "suspended"
    ENDED = "ended"  # the job script has exited, with any status
    FAILED = "failed"  # the scheduler has stopped the job, for example at a limit
    STUCK = "stuck"  # the job cannot continue, and stays in the queue until it is cancelled
    GONE = "gone"  # the scheduler does not list the job
    UNCHANGED = "unchanged"

    @property
    def _is_over(self) -> bool:
        return self in (Phase.ENDED, Phase.FAILED, Phase.GONE)


@dataclass(frozen=True)
class Sighting:
    """What a scheduler reports about one job at one time."""

    phase: Phase
    reason: str = ""  # why the job waits or has failed
    usage: Usage = Usage()  # noqa: RUF009 - it is immutable
    #: A text from the scheduler that contains the job's tag, such as the job's name. If it lacks
    #: the tag, the id now belongs to another job. None means that the adapter cannot tell.
    tag: str | None = None
    #: True if a person has cancelled the job in the scheduler. It is then never started again.
    is_cancelled: bool = False


@dataclass(frozen=True, kw_only=True)
class BatchJob(Resources):
    """A job to submit. Its paths are on the host where the scheduler's commands run."""

    tag: str  # unique to this submission; has only letters, digits and hyphens
    script: Path  # the file to submit; it runs once, and starts all of the job's processes
    folder: Path  # the job's own folder
    directory: Path  # where the program runs; the user chose this text, so it needs quoting
    directives: tuple[str, ...]  # the site's directives, with the job's values filled in
    _keeps_environment: bool = False  # The job gets the variables of the submit command.
    _after: tuple[str, ...] = ()  # the ids of the jobs that must end before this one starts
    _packs: int = 0  # In a piece of an array, the script runs this many times, numbered from 1.
    _packs_at_once: int | None = None

    @property
    def _is_native_array(self) -> bool:
        return self._packs > 1

    @property
    def _pack_range(self) -> str:
        """The numbers of the packs and their limit, in the form that several schedulers take."""
        return f"1-{self._packs}" + (f"%{self._packs_at_once}" if self._packs_at_once else "")

    @property
    def _passed_options(self) -> tuple[SchedulerOption, ...]:
        """The options of a batch script that go to the scheduler as they are."""
        return self._script.options if self._script else ()

    def _passes(self, *names: str) -> bool:
        return any(option.name in names for option in self._passed_options)

    @property
    def _passed_words(self) -> list[str]:
        return [word for option in self._passed_options for word in option.words]

    @property
    def _megabytes(self) -> int | None:
        """The memory for each process, on a scheduler whose reservation is also its limit."""
        return self.max_megabytes or self.min_megabytes

    @property
    def _time_zone(self) -> dict[str, str]:
        """The variable that makes a submit command read the job's start time as UTC."""
        return {"TZ": "UTC0"} if self.start_time else {}


class Adapter:
    """The interface to one kind of scheduler.

    Override `submit_command`, `poll` and `cancel`. The rest is optional.
    """

    title: ClassVar[str] = "the scheduler"
    #: The attributes that the adapter passes on. Count, times and max_memory need not be listed.
    honours: ClassVar[Collection[str]] = CLASSIC
    #: Which of max_wall_time and max_memory the scheduler enforces. gramway enforces the others.
    enforces: ClassVar[Collection[str]] = ()
    #: The names that the service's `options` may set, with their defaults.
    default_options: ClassVar[Mapping[str, str]] = {}
    directive_prefix: ClassVar[str] = "#"
    #: The variable in which a running job finds its id.
    id_variable: ClassVar[str] = ""
    #: A regular expression for the scheduler's error messages that mean "try later".
    busy: ClassVar[str] = ""

    _attributes: ClassVar[Collection[str]] = ()  # attributes that only this adapter knows
    _ceilings: ClassVar[Mapping[str, int]] = {}  # maximums that `check` enforces, for brokers
    _unwanted_variables: ClassVar[VariableFilter] = VariableFilter()
    _users_defaults: ClassVar[tuple[str, ...]] = ()  # unwanted, except in the user's own login
    _batch_system: ClassVar[str] = ""  # the kind of batch script that the scheduler reads
    _submit_folder_variable: ClassVar[str] = ""  # where such a script finds the job's directory
    _order_commands: ClassVar[Mapping[str, str]] = {}  # by verb; the job's id is added to each
    _licenses_are_resources: ClassVar[bool] = False
    _option_choices: ClassVar[Mapping[str, Sequence[str]]] = {}
    _reports_kills: ClassVar[bool] = False  # if so, a killed job is never just ENDED
    _signal_before_kill: ClassVar[str] = ""  # a signal that is sent only just before a kill
    _has_one_memory_figure: ClassVar[bool] = False  # the reservation is also the limit
    _max_array_size: ClassVar[int] = 1  # the scheduler's default limit; 1 if it has no arrays
    _no_room: ClassVar[str] = "(?!)"  # matches the refusal of a large array, or of too many jobs
    _pack_number: ClassVar[str] = ""  # the shell word for the number of an array's element
    _chains_jobs: ClassVar[bool] = False  # It honours `BatchJob._after`.
    _requeue_command: ClassVar[str] = ""  # shell code with which a job returns itself to the queue
    _end_time_command: ClassVar[str] = ""  # It prints when the job reaches its limit, in Unix time.
    _needs_plain_words: ClassVar[bool] = False  # as values of attributes that a site has added

    user: str
    options: Mapping[str, str]
    _run: Callable[[Command], Reply]
    _jobs_in_call: Mapping[str, SubmittedJob]  # the jobs that the current call is about, by id
    _site_directives: Sequence[str]  # as written in the settings, with their placeholders
    _grace_seconds: float

    def run(self, *words: str | Path, stdin: str | Path = "", check: bool = True) -> Reply:
        """Run a command on the scheduler's host, and return its reply.

        Raises `Unavailable` if the command times out. With `check`, a command that fails raises
        `Refused` or `Unavailable`.
        """
        command = Command(words, stdin)
        return self._checked(command) if check else self._run(command)

    def check(self, job: BatchJob) -> None:
        """Raise `Refused` if the job cannot run as described. Run no command here."""

    def submit_command(self, job: BatchJob) -> Command:
        raise NotImplementedError("the adapter has no submit_command")

    def submitted_id(self, reply: Reply) -> str | None:
        """Return the job's id from the submit command's reply. By default it is the last line."""
        return reply.stdout.strip().rpartition("\n")[2].strip()

    def poll(self, ids: Collection[str]) -> Mapping[str, Sighting]:
        """Return a sighting for each of these jobs that the scheduler lists.

        A job that is left out counts as gone, so raise if the scheduler could not be asked. With no
        ids, the call tests whether the scheduler responds.
        """
        raise NotImplementedError("the adapter has no poll")

    def cancel(self, job_id: str) -> None:
        """Cancel a job, which may have ended already.

        A `Refused` is only logged, and the next poll decides the job's state.
        """
        raise NotImplementedError("the adapter has no cancel")

    def find(self, job: BatchJob) -> str | None:
        """Return the id of the queued job that has `job.tag`, if any.

        This is called when the reply to a submission was lost.
        """
        self.poll([])
        return None

    def history(self, job_id: str) -> Sighting | None:
        """Return what the scheduler's accounting records say about a job that has ended."""
        return None

    def describe(self) -> Sequence[Queue]:
        """Return the queues that accept jobs, with whatever is known about each."""
        return []

    def dry_run(self, job: BatchJob) -> None:
        """Raise `Refused` if the scheduler would refuse the job. `job.script` does not exist."""

    def launcher(self, job: BatchJob) -> str | None:
        """Return shell code that runs `"$@"` once on each of the job's slots, and waits for all.

        The code starts in an empty folder that every node can see. If this returns None, all of the
        processes start where the job script runs.
        """
        return None

    def hold(self, job_id: str) -> None:
        self._send_order("hold", job_id)

    def release(self, job_id: str) -> None:
        self._send_order("release", job_id)

    def suspend(self, job_id: str) -> None:
        self._send_order("suspend", job_id)

    def resume(self, job_id: str) -> None:
        self._send_order("resume", job_id)

    def prioritize(self, job_id: str, priority: int) -> None:
        self._send_order("prioritize", job_id, str(priority))

    # The rest is for gramway's own adapters.

    def _send_order(self, verb: str, job_id: str, *arguments: str) -> None:
        """Run the command that `_order_commands` has for the verb, or raise `Refused`."""
        if verb not in self._order_commands:
            raise Refused(NOT_SUPPORTED)
        self.run(*self._order_commands[verb].split(), *arguments, job_id)

    def _dialect(self) -> "type[Adapter]":
        """Return the adapter class for the variant of the scheduler that is installed."""
        return type(self)

    def _supported_attributes(self) -> Collection[str]:
        return self.honours

    def _room_for_packs(self, queued: int) -> int:
        """Return how many more packs the scheduler may get of an array that has `queued` there."""
        most = 10 * self._max_array_size if self._max_array_size > 1 else _MAX_QUEUED_JOBS
        return most - queued

    def _starts_each_process(self, job: BatchJob) -> bool:
        """True if the scheduler itself runs the script once for each process."""
        return False

    def _directives_in_file(self, job: BatchJob) -> Sequence[str]:
        """Return the site's directives as they go into the file that is submitted."""
        return job.directives

    def _warning_signals(self) -> Collection[str]:
        """Return the names of the signals with which the scheduler warns a job."""
        return signals.WARNINGS.split()

    def _shell_word_for_id(self, job: BatchJob) -> str:
        """Return the shell word that gives a running job its id, in the form that submit prints."""
        return f'"${{{self.id_variable}}}"' if self.id_variable else "''"

    def _shell_test_for_failure(self, job_id: str) -> str:
        """Return a command that is true if the scheduler has failed a job that exited with 0."""
        return ""

    def _open_script_outputs(self, job: BatchJob, terms: BatchScriptTerms) -> str:
        """Return shell code that opens a batch script's output files as descriptors 6 and 7."""
        number = f'"${{{self.id_variable}%%.*}}"'
        words = {
            "j": number,
            "x": quote(job.name or ""),
            "u": quote(self.user),
            "N": '"$(uname -n)"',
        }
        stdout, stderr = (
            pattern and as_shell_word(quote(f"{job.directory}/"), pattern, words)
            for pattern in (terms.stdout or os.devnull, terms.stderr)
        )
        mode = ">>" if terms.appends else ">"
        return f"exec 6{mode}{stdout} 7{f'{mode}{stderr}' if stderr else '>&6'}"

    def _script_body(self, job: BatchJob, start: str, redirects: str) -> str:
        """Return the batch script's commands. `start` runs the job, and `redirects` logs it."""
        return f"exec {start} {redirects}"

    def _submit(self, job: BatchJob) -> Reply:
        """Run the submit command. A job that can never fit a limit is refused, not retried."""
        try:
            return self._checked(self.submit_command(job))
        except Unavailable as error:
            can_fit = True
            with suppress(Refused, Unavailable):
                can_fit = not self._can_never_fit(job, str(error))
            if can_fit:
                raise
            raise Refused(
                f"{error}; this job alone is over that limit, so request less, "
                "or ask the cluster's admin about the limit"
            ) from None

    def _can_never_fit(self, job: BatchJob, message: str) -> bool:
        """True if `message` names a limit that the job would exceed even with no other jobs."""
        return False

    def _look_up_by_id(self, ids: Collection[str]) -> Mapping[str, Sighting] | None:
        """Query these jobs by id, because a list of all jobs can be stale or truncated.

        The ids fit on one command line. An adapter whose poll already queries by id returns None.
        """
        return None

    def _checked(self, command: Command) -> Reply:
        reply = self._run(command)
        if reply.status:
            self._fail(reply, name_of(command))
        return reply

    def _fail(self, reply: Reply, name: str) -> NoReturn:
        """Raise `Unavailable` if a command's failure looks temporary, or else `Refused`."""
        message = reply.complaint
        if reply.status < 0:
            raise Unavailable(f"{name} was killed by signal {-reply.status} ({message})")
        if _UNREACHABLE.search(message) or (self.busy and re.search(self.busy, message)):
            raise Unavailable(message)
        raise Refused(message)

    def _sighting(self, phases: Mapping[str, Phase], state: str, reason: str = "") -> Sighting:
        if state not in phases:
            log.warning("%s reported the unknown job state %s", self.title, quoted(state))
        return Sighting(phases.get(state, Phase.UNCHANGED), reason)


class BatchSystemAdapter(Adapter):
    """The base of the built-in adapters for batch systems, which enforce limits themselves."""

    enforces = ("max_wall_time", "max_memory")
    _reports_kills = True


_ARRAY_PRECEDENCE = [
    *(Phase.RUNNING, Phase.SUSPENDED, Phase.UNCHANGED, Phase.PENDING),
    *(Phase.STUCK, Phase.GONE, Phase.FAILED, Phase.ENDED),
]


def by_job(listed: Iterable[tuple[str, Sighting]]) -> dict[str, Sighting]:
    """Return one sighting for each id. An array is not over while any of its elements can run."""
    sightings: dict[str, Sighting] = {}
    for job_id, sighting in listed:
        both = sighting, sightings.get(job_id, sighting)
        sightings[job_id] = min(both, key=lambda one: _ARRAY_PRECEDENCE.index(one.phase))
    return sightings


def failed_query(name: str, reply: Reply) -> Unavailable:
    """Return the error for a query whose reply does not hold the expected list of jobs."""
    return Unavailable(reply.complaint) if reply.status else unparsable(name, reply.stdout)


def unparsable(name: str, text: str) -> Unavailable:
    """Return the error for output that cannot be parsed, so it is not taken for an empty queue."""
    return Unavailable(f"{name} printed {quoted(text.strip())}, which gramway cannot parse")
