"""The three parts of a job's record. Each field is a column of the store, of the same name."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from adapters.base import Phase
from duroc.request import SubjobTerms, Timing
from gram.attempts import Attempt
from gram.errors import FailedTransfer
from gram.moved import Moved
from gram.results import Results
from gram.states import Hold, State
from gram.subjob import World
from gram.tasks import TaskCounts
from gram.usage import Usage
from jobmanager.model.lifecycle import INITIAL

NO_RESULTS, _NO_HOLDS, NO_USAGE = Results(0), Hold(0), Usage()


class Files(enum.StrEnum):
    """What a job has on the site's disks."""

    IN_USE = "in use"
    KEPT = "kept"  # It is cleaned up, except for results that the owner may still want.
    GONE = "gone"


class GroupMember(NamedTuple):
    """A subjob of a multi-request that the site co-allocates."""

    terms: SubjobTerms
    id: int
    contact: str


class GroupPlan(NamedTuple):
    """The subjobs of a group, and the time limits for starting them."""

    timing: Timing
    members: tuple[GroupMember, ...]


class RuleStatus(enum.IntEnum):
    """The values of JobStatus in a job's rules, which are HTCondor's."""

    IDLE = 1
    RUNNING = 2
    HELD = 5
    SUSPENDED = 7


class HoldCode(enum.IntEnum):
    """The values of HoldReasonCode."""

    BY_OWNER = 1
    BY_RULE = 3
    AT_SUBMISSION = 15


@dataclass(frozen=True, kw_only=True)
class RuleState:
    """What a job's rules can know of its status and its holds."""

    status: int
    since: float
    holds: int = 0  # how often the job has been held
    hold_code: int = 0  # This and the next two are set while it is held.
    hold_subcode: int = 0
    hold_reason: str = ""  # It is empty if the owner has held the job.


@dataclass(frozen=True, kw_only=True)
class JobSpec:
    """What was requested, and where the site has placed it. It never changes.

    The paths are fixed too, so that a job does not lose its files when a setting changes.
    """

    contact: str
    identity: str
    account: str
    service: str
    adapter: str  # the signature of the service's adapter
    home: str
    folder: str
    remote_folder: str = ""  # the folder on the job's host, if that is reached by SSH
    cache: str
    submission_id: str | None = None
    title: str = ""
    command: str = ""  # the program and its arguments, shortened for lists
    directory: str = ""  # the fresh or scratch directory that the site makes, if any
    application: str = ""
    project: str = ""
    count: int = 1
    is_confined: bool = False
    is_interactive: bool = False
    is_helper: bool = False  # It reads output or cleans up for a stock Globus command.
    stages_in: bool = False
    streams_out: bool = False
    may_restart: bool = False  # It has retries, checkpoints, or rules that can start it again.
    has_rules: bool = False  # A manager applies its rules after each change.
    needs_site: bool = False  # Its restarts or rules would wait while the site is stopped.
    keeps_log: bool = False  # Its managers write each of its steps to a log for its owner.
    has_barrier: bool = False
    lease_seconds: int = 0
    parent: int = 0  # the id of its group, if the site co-allocates it with other subjobs
    # At an SSH site, this has the directory of each job that it depends on, by that job's id.
    parents: Mapping[str, str] = field(default_factory=dict)
    plan: GroupPlan | None = None  # Only a group has one.


@dataclass(frozen=True, kw_only=True)
class JobControl:
    """What the owner and the gatekeeper want now. A manager compares it with the status."""

    proxy_id: str | None = None  # the stored proxy that the job holds, if it has one
    storage_token_id: str | None = None  # the same for its token for storage
    priority: int = 0
    holds: Hold = _NO_HOLDS
    depends_on: tuple[int, ...] = ()  # the jobs that must succeed first, until they all have
    runs_after: tuple[int, ...] = ()  # the jobs that must end first, until they all have
    is_chained: bool = False  # It waits for those jobs in its scheduler, and not at the site.
    has_dependents: bool = False  # Its clean-up waits, since unfinished jobs may need its files.
    wants_suspension: bool = False
    is_detached: bool = False  # Its client has left, and will send a restart request.
    stages_out: bool = False
    redirections: int = 0  # how often its streams have been given new destinations
    amendments: int = 0  # the number of redirections and of renewals of its proxy or token
    commit_deadline: float | None = None  # It is set while the first or last commit is awaited.
    final_commit_seconds: int = 0  # how long the clean-up waits for the last commit
    approved_at: float | None = None  # It is stored before the submission, which may have happened.
    world: World | None = None  # It is set when the job may be released from its barrier.
    discard: bool = False  # None of its files are to be kept.
    expects_fetch: bool = False  # `gramway wait` fetches its files, and not only `gramway fetch`.


@dataclass(frozen=True, kw_only=True)
class JobStatus:
    """What has been observed, by managers, by polls and by the gatekeeper."""

    state: State = INITIAL
    accepted_at: float = 0
    started_at: float | None = None  # It is moved forward by the length of each suspension.
    ended_at: float | None = None
    exit_code: int | None = None
    failure_code: int = 0  # A job that has one and has not ended is failing: a manager stops it.
    reason: str = ""
    failure_detail: FailedTransfer | None = None
    usage: Usage = NO_USAGE
    progress: Mapping[str, str] = field(default_factory=dict)
    tasks: TaskCounts | None = None  # Only an array has them.
    amendments_applied: int = 0
    is_restored: bool = False  # It comes from a backup, so it may have done more than is stored.

    # Streams and staging
    stdout_size: int = 0
    stderr_size: int = 0
    flooded_stream: str = ""  # "stdout" or "stderr", if the job was stopped for filling the disk
    staged_in: Moved | None = None
    staged_out: Moved | None = None
    transfer_error: str = ""  # why a transfer is being retried

    # Results
    files: Files = Files.IN_USE
    keeps_directory: bool = False
    results: Results = NO_RESULTS  # those that the clean-up has kept for the owner
    collected: Results = NO_RESULTS  # those that the owner has fetched or read
    collected_at: float | None = None
    has_skipped_files: bool = False  # The owner has fetched only some of the job's files.
    removed: Results = NO_RESULTS  # those that the site has deleted before they were collected
    removed_at: float | None = None

    # Restarts
    attempts: tuple[Attempt, ...] = ()
    interruption: str = ""  # why the current attempt is being stopped
    earlier_attempts: int = 0  # This and the next two are as of the site's last restart of the job.
    earlier_submissions: int = 0
    earlier_usage: Usage = NO_USAGE
    rule_state: RuleState | None = None

    # The barrier
    hosts: str = ""  # the host of each process, once they have all arrived
    is_released: bool = False

    # What the scheduler has reported, and which orders it has been sent
    scheduler_id: str | None = None
    phase: Phase = Phase.UNCHANGED
    phase_since: float | None = None
    phase_reason: str = ""
    sent_hold: bool = False
    sent_suspend: bool = False
    sent_priority: int = 0
    sent_cancel_at: float | None = None
    order_error: str = ""  # why the scheduler refused the last order
