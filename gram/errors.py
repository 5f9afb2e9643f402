"""GRAM's error numbers. Stock clients print their own text for each, and exit with it."""

import copyreg
import enum
from typing import Any, NamedTuple, Self

MAX_MESSAGE = 1500


class Code(enum.IntEnum):
    """Each with the words to use when a site sends the number and nothing more."""

    meaning: str

    def __new__(cls, number: int, meaning: str = "") -> Self:
        code = int.__new__(cls, number)
        code._value_ = number
        code.meaning = meaning
        return code

    UNKNOWN_ATTRIBUTE = 1, "the request has an attribute that the site does not know"
    TOO_LONG = 2, "the request is too long"
    IO = 3, "the site could not read or write a file"
    NO_DIRECTORY = 4, "the job's directory does not exist"
    NO_EXECUTABLE = 5, "the executable does not exist"
    NOT_AUTHORIZED = 7, "the site refused you; ask its admin to map your identity"
    USER_CANCELLED = 8, "its owner cancelled it"
    SYSTEM_CANCELLED = 9, "the site ended it"
    CONNECTION_BROKE = 10, "the connection broke"
    NO_STDIN = 11, "the file for stdin does not exist"
    CANNOT_CONNECT = 12, "the gatekeeper cannot be reached"
    BAD_MAX_TIME = 13, "max_time is not a number"
    COUNT_NOT_A_NUMBER = 14, "count is not a whole number"
    NO_CONTACT_PORT = 16, "no port could be opened for the job"
    COULD_NOT_RUN = 17, "the job could not be run"
    BAD_JOB_TYPE = 19, "job_type is not valid"
    BAD_GRAM_MY_JOB = 20, "gram_my_job is not valid"
    UNSUPPORTED_JOB_TYPE = 26, "the service cannot run that job_type"
    NOT_IMPLEMENTED = 27, "the site cannot do that"
    NO_DELEGATION = 29, "no proxy was delegated with the request"
    CANCEL_FAILED = 31, "the job could not be cancelled"
    UNSUPPORTED_VALUE = 36, "the service cannot honour one of the attributes"
    BAD_QUEUE = 37, "queue is not valid"
    BAD_PROJECT = 38, "project is not valid"
    UNDEFINED_VARIABLE = 39, "the request uses an undefined variable, or has a malformed definition"
    DRY_RUN = 41, "the request was only checked"
    EMPTY_REQUEST = 42, "the request is empty"
    STAGING_EXECUTABLE = 43, "the executable could not be fetched"
    STAGING_STDIN = 44, "the file for stdin could not be fetched"
    SITE_FAULT = 47, "the site could not start a job manager; tell its admin"
    BAD_RSL = 48, "the request is not usable RSL"
    VERSION_MISMATCH = 49, "the two sides speak different versions of GRAM"
    BAD_ARGUMENTS = 50, "arguments is not valid"
    BAD_COUNT = 51, "count is not valid"
    BAD_DIRECTORY = 52, "directory is not valid"
    BAD_DRY_RUN = 53, "dry_run is not valid"
    BAD_ENVIRONMENT = 54, "environment is not valid"
    BAD_EXECUTABLE = 55, "executable is not valid"
    BAD_HOST_COUNT = 56, "host_count is not valid"
    MALFORMED_JOB_TYPE = 57, "job_type is not a single value"
    MALFORMED_GRAM_MY_JOB = 59, "gram_my_job is not a single value"
    BAD_STDERR = 63, "stderr is not valid"
    BAD_STDIN = 64, "stdin is not valid"
    BAD_STDOUT = 65, "stdout is not valid"
    NOT_EXECUTABLE = 72, "the executable lacks permission to run"
    OPENING_STDOUT = 73, "stdout could not be written"
    OPENING_STDERR = 74, "stderr could not be written"
    OUTPUT_NOT_KEPT = 75, "the job's output is not kept at the site"
    CACHE_UNUSABLE = 76, "the file cache is unusable"
    CALLBACK_REFUSED = 77, "the callback could not be registered"
    UNKNOWN_CALLBACK = 78, "that callback is not registered"
    JOB_UNREACHABLE = 79, "the job's contact cannot be reached"
    BAD_JOB_CONTACT = 80, "the job contact is malformed"
    EXECUTABLE_NOT_GIVEN = 81, "the request names no executable"
    BAD_MIN_MEMORY = 84, "min_memory is not valid"
    BAD_MAX_MEMORY = 85, "max_memory is not valid"
    BAD_HTTP = 89, "the peer does not speak GRAM"
    BAD_MESSAGE = 91, "a GRAM message is malformed"
    UNKNOWN_COMMAND = 92, "the site does not know that command"
    UNKNOWN_SERVICE = 93, "the site has no such service; check the contact"
    NOT_NOW = 94, "the job's state does not allow that"
    BAD_SERVICE_CONTACT = 96, "the contact is malformed"
    BAD_MAX_WALL_TIME = 101, "max_wall_time is not valid"
    BAD_MAX_CPU_TIME = 103, "max_cpu_time is not valid"
    SIGNAL_FAILED = 107, "the job could not be signalled"
    UNKNOWN_SIGNAL = 108, "the site does not know that signal"
    AWAITING_COMMIT = 110, "the job awaits its commit"
    COMMIT_OVERDUE = 111, "its commit did not come in time"
    BAD_SAVE_STATE = 112, "save_state is not a single value"
    BAD_RESTART = 113, "restart is not valid"
    BAD_TWO_PHASE = 114, "two_phase is not valid"
    BAD_STDOUT_POSITION = 116, "stdout_position is not valid"
    BAD_STDERR_POSITION = 118, "stderr_position is not valid"
    NOTHING_TO_RESTART = 121, "the site has no such job to restart"
    MAYBE_SUBMITTED = 126, "the site does not know whether the job was submitted"
    BAD_REMOTE_IO_URL = 127, "remote_io_url is not valid"
    SIZES_DIFFER = 129, "the output has another size"
    MANAGER_STOPPED = 130, "the site was told to stop managing it; the job runs on"
    PROXY_EXPIRING = 131, "the proxy is about to expire; run grid-proxy-init"
    NO_COMMIT_EXPECTED = 133, "the job does not await that commit"
    BAD_OTHER_ATTRIBUTE = 134, "an attribute has a value that the site does not allow"
    STAGING_IN = 135, "a file could not be staged in"
    NO_SCRATCH_DIRECTORY = 136, "the scratch directory could not be made"
    MALFORMED_GASS_CACHE = 137, "gass_cache is not a single value"
    NOT_FOR_SUBMIT = 138, "an attribute is not allowed in a new job"
    NOT_FOR_STDIO_UPDATE = 139, "an attribute is not allowed in an update of the streams"
    NOT_FOR_RESTART = 140, "an attribute is not allowed in a restart"
    BAD_FILE_STAGE_IN = 141, "file_stage_in is not valid"
    BAD_FILE_STAGE_IN_SHARED = 142, "file_stage_in_shared is not valid"
    BAD_FILE_STAGE_OUT = 143, "file_stage_out is not valid"
    BAD_GASS_CACHE = 144, "gass_cache is not valid"
    BAD_FILE_CLEAN_UP = 145, "file_clean_up is not valid"
    BAD_SCRATCH_DIR = 146, "scratch_dir is not valid"
    ATTRIBUTE_MISSING = 148, "a required attribute is missing"
    GASS_CACHE_UNUSABLE = 149, "the folder that gass_cache names cannot be used"
    SAVE_STATE_NOT_YES_OR_NO = 150, "save_state is neither yes nor no"
    BAD_PROXY_TIMEOUT = 153, "proxy_timeout is not valid"
    STAGING_OUT = 155, "a file could not be staged out"
    UNKNOWN_JOB = 156, "the site does not know that job, or has forgotten it"
    RENEWAL_FAILED = 157, "the new proxy was not accepted"
    STILL_STREAMING = 161, "the output is still on its way"
    NOT_THE_OWNER = 162, "the job belongs to someone else"
    BAD_USERNAME = 166, "username is not valid"
    WRONG_ACCOUNT = 167, "the job would not run under the account that username names"


_MEANINGS = {code.value: code.meaning for code in Code}


def meaning(code: int) -> str:
    return _MEANINGS.get(code, "the site reported an error")


class Detail(NamedTuple):
    """Which transfer failed. `kind` is the attribute's canonical name, such as `filestagein`."""

    kind: str
    source: str
    destination: str


class GramError(Exception):
    """A refusal or failure. The message reads after "failed because", and names the cure.

    `offset` is the place in the request's text to which it refers, if any.
    """

    def __init__(
        self, code: int, message: str = "", offset: int | None = None, detail: Detail | None = None
    ) -> None:
        super().__init__(_abridged(message) or meaning(code))
        self.code = int(code)
        self.offset = offset
        self.detail = detail

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle it without a call of `__init__`, whose arguments are not those in `args`."""
        return copyreg.__newobj__, (type(self), *self.args), vars(self)  # type: ignore[attr-defined]

    @property
    def name(self) -> str:
        return next((code.name for code in Code if code == self.code), "UNKNOWN")


class NotSubmitted(GramError):
    """A refusal that has surely left no job, although its code alone does not show that."""


def _abridged(message: str) -> str:
    """The cure is at the end, so a path of absurd length must not push it out."""
    half = MAX_MESSAGE // 2 - 2
    return message if len(message) <= MAX_MESSAGE else f"{message[:half]}...{message[-half:]}"
