"""The fields of GRAM's messages. Stock Globus's fields keep their order; extensions come last."""

import re
from typing import NamedTuple, Self

from gram.contacts import JobContact
from gram.envelope import COMMAND, Fields, Unquoted, number
from gram.errors import Code, FailedTransfer, GramError, NotSubmitted, meaning
from gram.states import ALL_STATES_MASK, Hold, State, hold_named
from gram.usage import Usage
from rsl.errors import is_plain_text

EXPLANATION = "gt3-failure-message"

# Stock clients hang on a message that does not fit in one TLS record of 16 kB.
MAX_EXPLANATION = 1600
MAX_DETAIL = 400
MAX_HISTORY = 100

# Commands that only a gramway site knows.
OUTPUT = "gramway-output"
CLEAN = "gramway-clean"
HOLD = "gramway-hold"
RELEASE = "gramway-release"

_SUBMISSION_ID = "gramway-submission-id"
_NOT_SUBMITTED = "gramway-not-submitted"

_DETAIL_NAMES = ("gt3-failure-type", "gt3-failure-source", "gt3-failure-destination")
_SIZE_NAMES = ("gramway-stdout-size", "gramway-stderr-size")
_VERSION: Fields = {"protocol-version": 2}


def check_version(fields: Fields) -> None:
    if number(fields, "protocol-version") != 2:
        raise GramError(Code.VERSION_MISMATCH)


def command(text: str) -> Fields:
    """Return the fields of a request to a job contact."""
    return {**_VERSION, COMMAND: text}


def explanation(text: object) -> Fields:
    return {EXPLANATION: str(text)[:MAX_EXPLANATION]} if text else {}


def _plain_text(fields: Fields, name: str) -> str:
    """Return a field's text on one line, without characters that could control a terminal."""
    text = str(fields.get(name, "")).strip()
    return "".join(char if is_plain_text(char) else " " for char in text)


def refusal(code: int, fields: Fields) -> GramError:
    """Return the error that a site's refusal describes."""
    offset = number(fields, "gramway-offset") if "gramway-offset" in fields else None
    kind = NotSubmitted if _NOT_SUBMITTED in fields else GramError
    return kind(code, _plain_text(fields, EXPLANATION), offset)


class JobRequest(NamedTuple):
    """A request for a new job. For a repeated `submission_id`, gramway returns the earlier job."""

    rsl: str
    callback: str = ""
    mask: int = ALL_STATES_MASK
    submission_id: str | None = None

    def to_fields(self) -> Fields:
        return {
            **_VERSION,
            "job-state-mask": self.mask,
            "callback-url": Unquoted(self.callback) or "",
            "rsl": self.rsl,
            **({_SUBMISSION_ID: self.submission_id} if self.submission_id else {}),
        }

    @classmethod
    def from_fields(cls, fields: Fields) -> Self:
        check_version(fields)
        if "rsl" not in fields:
            raise GramError(Code.BAD_MESSAGE, "the job request has no rsl line")
        callback = str(fields.get("callback-url", ""))
        submission_id = str(fields.get(_SUBMISSION_ID, ""))
        if not re.fullmatch(r"[!-~]{0,128}", submission_id):
            raise GramError(Code.BAD_MESSAGE, "a submission id is up to 128 ASCII characters")
        mask = number(fields, "job-state-mask") & ALL_STATES_MASK
        return cls(str(fields["rsl"]), callback, mask, submission_id or None)


class Acceptance(NamedTuple):
    """The gatekeeper's reply when it accepts a job request."""

    contact: JobContact
    awaits_commit: bool

    def to_fields(self) -> Fields:
        code = Code.AWAITING_COMMIT if self.awaits_commit else 0
        return {**_VERSION, "status": code, "job-manager-url": Unquoted(self.contact)}

    @classmethod
    def from_fields(cls, fields: Fields) -> Self:
        """Parse the reply. Raise `GramError` if the job was refused."""
        code = number(fields, "status")  # In this message it is an error code, not a state.
        if code not in (0, Code.AWAITING_COMMIT):
            raise refusal(code, fields)
        return cls(JobContact.parse(str(fields.get("job-manager-url", ""))), code != 0)


def job_refused(error: GramError) -> Fields:
    extensions = {} if error.offset is None else {"gramway-offset": error.offset}
    if isinstance(error, NotSubmitted):
        extensions[_NOT_SUBMITTED] = 1
    return {**_VERSION, "status": error.code, **explanation(error), **extensions}


def command_refused(error: GramError) -> Fields:
    # Send no "version" field. With one, stock `globusrun -status` reports an unknown job as DONE.
    codes = {"status": 0, "failure-code": error.code, "job-failure-code": 0}
    return {**_VERSION, **codes, **explanation(error)}


def command_accepted() -> Fields:
    """Return the reply that accepts a command, before a proxy renewal or a job's output follows."""
    return {**_VERSION, "status": 0, "failure-code": 0, "job-failure-code": 0}


def check_command_reply(fields: Fields) -> None:
    if code := number(fields, "failure-code"):
        raise refusal(code, fields)


def versions(version: str) -> Fields:
    return {**_VERSION, "status": 0, "version": version, "toolkit-version": f"gramway {version}"}


class OutputRequest(NamedTuple):
    """A request for a stream that the site keeps, from `offset` or for its last `lines`.

    After the site's reply, the output follows as tokens. The last token is empty.
    """

    stream: str
    offset: int = 0
    lines: int | None = None
    follow: bool = False

    def to_fields(self) -> Fields:
        start = {"offset": self.offset} if self.lines is None else {"lines": self.lines}
        return {**command(OUTPUT), "stream": self.stream, **start, "follow": self.follow}

    @classmethod
    def from_fields(cls, fields: Fields) -> Self:
        if fields.get("stream") not in ("stdout", "stderr"):
            raise GramError(Code.BAD_MESSAGE, "the stream must be stdout or stderr")
        start = {key: abs(number(fields, key)) for key in ("offset", "lines") if key in fields}
        follow = bool(number(fields, "follow"))
        return cls(str(fields["stream"]), start.get("offset", 0), start.get("lines"), follow)


class Status(NamedTuple):
    """The status of a job, as its owner sees it.

    `reason` says why the job failed or what it waits for. A DONE job has a reason only if its
    output could not be delivered.
    """

    state: State
    failure_code: int = 0
    reason: str = ""
    exit_code: int | None = None
    history: tuple[tuple[State, float], ...] = ()
    held_before: Hold | None = None
    detail: FailedTransfer | None = None
    stream_sizes: tuple[int, int] | None = None  # of stdout and stderr, after the job has ended
    scheduler_id: str | None = None
    usage: Usage = Usage()

    @property
    def has_run(self) -> bool:
        return self.state is State.DONE or self.usage.wall_seconds is not None

    def to_reply(self) -> Fields:
        codes = {"status": self.state, "failure-code": 0, "job-failure-code": self.failure_code}
        return {**_VERSION, **codes, **self._extensions()}

    def to_update(self, contact: str) -> Fields:
        codes = {"status": self.state, "failure-code": self.failure_code}
        return {**_VERSION, "job-manager-url": Unquoted(contact), **codes, **self._extensions()}

    def _extensions(self) -> Fields:
        steps = (f"{state.name}@{time:.3f}" for state, time in self.history[-MAX_HISTORY:])
        texts = {
            **explanation(self.reason),
            "exit-code": "" if self.exit_code is None else str(self.exit_code),
            "gramway-history": " ".join(steps),
            "gramway-held-before": self.held_before.word if self.held_before else "",
            **dict(zip(_SIZE_NAMES, map(str, self.stream_sizes or ()), strict=False)),
            "gramway-scheduler-id": self.scheduler_id,
            "gramway-usage": str(self.usage),
        }
        extensions = {name: text for name, text in texts.items() if text}
        details = zip(_DETAIL_NAMES, self.detail or (), strict=False)
        return extensions | {name: text[:MAX_DETAIL] for name, text in details}

    @classmethod
    def from_reply(cls, fields: Fields) -> Self:
        """Parse a reply. Raise `GramError` if the command was refused."""
        check_command_reply(fields)
        return cls._parse(fields, number(fields, "job-failure-code"))

    @classmethod
    def from_update(cls, fields: Fields) -> Self:
        return cls._parse(fields, number(fields, "failure-code"))

    @classmethod
    def _parse(cls, fields: Fields, code: int) -> Self:
        try:
            state = State(number(fields, "status"))
            steps = (step.split("@") for step in str(fields.get("gramway-history", "")).split())
            history = tuple((State[name], _parse_time(time)) for name, time in steps)
        except (KeyError, ValueError):
            raise GramError(Code.BAD_MESSAGE, "the site reported an unknown state") from None
        detail = FailedTransfer(*(str(fields.get(name, "")) for name in _DETAIL_NAMES))
        sizes = [number(fields, name) for name in _SIZE_NAMES if name in fields]
        return cls(
            state,
            code,
            _plain_text(fields, EXPLANATION) or (meaning(code) if state is State.FAILED else ""),
            number(fields, "exit-code") if "exit-code" in fields else None,
            history,
            hold_named(str(fields.get("gramway-held-before", ""))),
            detail if detail.kind else None,
            (sizes[0], sizes[1]) if len(sizes) == 2 else None,
            _plain_text(fields, "gramway-scheduler-id") or None,
            Usage.parse(_plain_text(fields, "gramway-usage")),
        )


def _parse_time(text: str) -> float:
    if not 0 <= (seconds := float(text)) < 1e11:
        raise ValueError(text)
    return seconds
