"""GRAM's error codes. A stock client prints its own text for a code, and exits with the code."""

import copyreg
import enum
from typing import Any, NamedTuple, Self

MAX_MESSAGE = 1500


class Code(enum.IntEnum):
    """The error codes. `meaning` is the message to show when a site sends only the number."""

    meaning: str

    def __new__(cls, number: int, meaning: str = "") -> Self:
        code = int.__new__(cls, number)
        code._value_ = number
        code.meaning = meaning
        return code

    UNKNOWN_ATTRIBUTE = 1, "the request has an attribute that the site does not know"
    TOO_LONG = 2, "the request is too long"
    IO = 3, "the site could not read or write a file"
    NO_DIRECTORY = 4, "the job's directory was not found"
    NO_EXECUTABLE = 5, "the executable was not found"
    NOT_AUTHORIZED = 7, "permission denied; ask the site's admin to map your identity"
    USER_CANCELLED = 8, "the job's owner cancelled it"
    SYSTEM_CANCELLED = 9, "the site stopped the job"
    CONNECTION_BROKE = 10, "the connection was lost"
    NO_STDIN = 11, "the file for stdin was not found"
    CANNOT_CONNECT = 12, "the gatekeeper cannot be reached"
    BAD_MAX_TIME = 13, "max_time is not a number"
    COUNT_NOT_A_NUMBER = 14, "count is not a whole number"
    NO_CONTACT_PORT = 16, "no port could be opened for the job"
    COULD_NOT_RUN = 17, "the job could not be run"
    BAD_JOB_TYPE = 19, "job_type is invalid"
    BAD_GRAM_MY_JOB = 20, "gram_my_job is invalid"
    UNSUPPORTED_JOB_TYPE = 26, "the service cannot run that job_type"
    NOT_IMPLEMENTED = 27, "the site does not support this operation"
    NO_DELEGATION = 29, "no proxy was delegated with the request"
    CANCEL_FAILED = 31, "the job could not be cancelled"
    UNSUPPORTED_VALUE = 36, "the service does not support one of the attributes or its value"
    BAD_QUEUE = 37, "queue is invalid"
    BAD_PROJECT = 38, "project is invalid"
    UNDEFINED_VARIABLE = 39, "the request uses an undefined variable, or has a malformed definition"
    DRY_RUN = 41, "the request was only checked"
    EMPTY_REQUEST = 42, "the request is empty"
    STAGING_EXECUTABLE = 43, "the executable could not be fetched"
    STAGING_STDIN = 44, "the file for stdin could not be fetched"
    SITE_FAULT = 47, "the site could not start a job manager; tell its admin"
    BAD_RSL = 48, "the request is invalid RSL"
    VERSION_MISMATCH = 49, "the client and the site use different versions of GRAM"
    BAD_ARGUMENTS = 50, "arguments is invalid"
    BAD_COUNT = 51, "count is invalid"
    BAD_DIRECTORY = 52, "directory is invalid"
    BAD_DRY_RUN = 53, "dry_run is invalid"
    BAD_ENVIRONMENT = 54, "environment is invalid"
    BAD_EXECUTABLE = 55, "executable is invalid"
    BAD_HOST_COUNT = 56, "host_count is invalid"
    MALFORMED_JOB_TYPE = 57, "job_type is not a single value"
    MALFORMED_GRAM_MY_JOB = 59, "gram_my_job is not a single value"
    BAD_STDERR = 63, "stderr is invalid"
    BAD_STDIN = 64, "stdin is invalid"
    BAD_STDOUT = 65, "stdout is invalid"
    NOT_EXECUTABLE = 72, "the executable cannot be run (permission denied)"
    OPENING_STDOUT = 73, "stdout could not be written"
    OPENING_STDERR = 74, "stderr could not be written"
    OUTPUT_NOT_KEPT = 75, "the job's output is not kept at the site"
    CACHE_UNUSABLE = 76, "the file cache is unusable"
    CALLBACK_REFUSED = 77, "the callback could not be registered"
    UNKNOWN_CALLBACK = 78, "the callback is not registered"
    JOB_UNREACHABLE = 79, "the job's contact cannot be reached"
    BAD_JOB_CONTACT = 80, "the job contact is malformed"
    EXECUTABLE_NOT_GIVEN = 81, "the request names no executable"
    BAD_MIN_MEMORY = 84, "min_memory is invalid"
    BAD_MAX_MEMORY = 85, "max_memory is invalid"
    BAD_HTTP = 89, "the peer does not speak GRAM"
    BAD_MESSAGE = 91, "a GRAM message is malformed"
    UNKNOWN_COMMAND = 92, "the site does not know the command"
    UNKNOWN_SERVICE = 93, "the site has no such service; check the contact"
    NOT_NOW = 94, "the job's current state does not allow this operation"
    BAD_SERVICE_CONTACT = 96, "the contact is malformed"
    BAD_MAX_WALL_TIME = 101, "max_wall_time is invalid"
    BAD_MAX_CPU_TIME = 103, "max_cpu_time is invalid"
    SIGNAL_FAILED = 107, "the job could not be signalled"
    UNKNOWN_SIGNAL = 108, "the site does not know the signal"
    AWAITING_COMMIT = 110, "the job is waiting for the client's commit"
    COMMIT_OVERDUE = 111, "the job timed out waiting for the client's commit"
    BAD_SAVE_STATE = 112, "save_state is not a single value"
    BAD_RESTART = 113, "restart is invalid"
    BAD_TWO_PHASE = 114, "two_phase is invalid"
    BAD_STDOUT_POSITION = 116, "stdout_position is invalid"
    BAD_STDERR_POSITION = 118, "stderr_position is invalid"
    NOTHING_TO_RESTART = 121, "the site has no such job to restart"
    MAYBE_SUBMITTED = 126, "the site does not know whether the job was submitted"
    BAD_REMOTE_IO_URL = 127, "remote_io_url is invalid"
    SIZES_DIFFER = 129, "the size of the output differs from the size that the client gave"
    MANAGER_STOPPED = 130, "the site was told to stop managing the job, which keeps running"
    PROXY_EXPIRING = 131, "the proxy is about to expire; run grid-proxy-init"
    NO_COMMIT_EXPECTED = 133, "the job is not waiting for this commit"
    BAD_OTHER_ATTRIBUTE = 134, "an attribute has a value that the site does not allow"
    STAGING_IN = 135, "a file could not be staged in"
    NO_SCRATCH_DIRECTORY = 136, "the scratch directory could not be created"
    MALFORMED_GASS_CACHE = 137, "gass_cache is not a single value"
    NOT_FOR_SUBMIT = 138, "an attribute is not allowed in a new job"
    NOT_FOR_STDIO_UPDATE = 139, "an attribute is not allowed in an update of the streams"
    NOT_FOR_RESTART = 140, "an attribute is not allowed in a restart"
    BAD_FILE_STAGE_IN = 141, "file_stage_in is invalid"
    BAD_FILE_STAGE_IN_SHARED = 142, "file_stage_in_shared is invalid"
    BAD_FILE_STAGE_OUT = 143, "file_stage_out is invalid"
    BAD_GASS_CACHE = 144, "gass_cache is invalid"
    BAD_FILE_CLEAN_UP = 145, "file_clean_up is invalid"
    BAD_SCRATCH_DIR = 146, "scratch_dir is invalid"
    ATTRIBUTE_MISSING = 148, "a required attribute is missing"
    GASS_CACHE_UNUSABLE = 149, "the folder that gass_cache names cannot be used"
    SAVE_STATE_NOT_YES_OR_NO = 150, "save_state is neither yes nor no"
    BAD_PROXY_TIMEOUT = 153, "proxy_timeout is invalid"
    STAGING_OUT = 155, "a file could not be staged out"
    UNKNOWN_JOB = 156, "the job was not found at the site; it may have expired or been removed"
    RENEWAL_FAILED = 157, "the new proxy was not accepted"
    STILL_STREAMING = 161, "the output is still being sent"
    NOT_THE_OWNER = 162, "the job belongs to someone else (permission denied)"
    BAD_USERNAME = 166, "username is invalid"
    WRONG_ACCOUNT = 167, "the job would not run under the account that username names"


_MEANINGS = {code.value: code.meaning for code in Code}


# With these, a job's program may have run to its end, and only its results have not arrived.
SENDING_FAILED = Code.STAGING_OUT, Code.OPENING_STDOUT, Code.OPENING_STDERR


def meaning(code: int) -> str:
    return _MEANINGS.get(code, "the site reported an error")


class FailedTransfer(NamedTuple):
    """A transfer that failed. `kind` is the attribute's canonical name, such as `filestagein`."""

    kind: str
    source: str
    destination: str


class GramError(Exception):
    """A refusal or a failure. The message can follow "failed because", and ends with a hint.

    `offset` is the position in the request's text that the error refers to, if any.
    `attribute` is the name of the RSL attribute that it refers to, if any.
    """

    def __init__(
        self,
        code: int,
        message: str = "",
        offset: int | None = None,
        detail: FailedTransfer | None = None,
        attribute: str = "",
    ) -> None:
        super().__init__(_shortened(message) or meaning(code))
        self.code = int(code)
        self.offset = offset
        self.detail = detail
        self.attribute = attribute

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the error without calling `__init__`, whose arguments differ from `args`."""
        return copyreg.__newobj__, (type(self), *self.args), vars(self)  # type: ignore[attr-defined]

    @property
    def name(self) -> str:
        return next((code.name for code in Code if code == self.code), "UNKNOWN")


class NotSubmitted(GramError):
    """A refusal that certainly created no job, although its code alone does not show that."""


def _shortened(message: str) -> str:
    """Shorten a long message in the middle, so that a very long path cannot push out the hint."""
    half = MAX_MESSAGE // 2 - 2
    return message if len(message) <= MAX_MESSAGE else f"{message[:half]}...{message[-half:]}"
