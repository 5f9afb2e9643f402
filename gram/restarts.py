"""The attributes that say when a job is started again: its retries and its checkpoints."""

import os
import re
import signal
from dataclasses import dataclass
from typing import NamedTuple

from gram.attempts import MAX_ATTEMPTS
from gram.attributes import Attributes
from gram.file_attributes import is_safe_path
from gram.job_rules import JobRules, read_rules
from rsl.errors import quoted

DEFAULT_MAX_ATTEMPTS = 100
MAX_CHECKPOINT_FILES = 1000
_DEFAULT_RETRIES = 2  # as in HTCondor, for a job that only says when retries are to stop

#: With any of these attributes, a job's program may be started more than once.
RESTART_ATTRIBUTES = (
    *("max_retries", "retry_until", "success_exit_code", "checkpoint_exit_code"),
    *("on_exit_remove", "on_exit_hold", "periodic_hold"),
)


class WarningSignal(NamedTuple):
    """A signal that the program gets some seconds before its time limit."""

    name: str  # without SIG
    seconds: int

    @property
    def exit_code(self) -> int:
        """The exit code of a program that the signal has killed."""
        return 128 + signal.Signals[f"SIG{self.name}"]


@dataclass(frozen=True, kw_only=True)
class RestartPolicy:
    retries: int | None  # None if the job has not asked for retries
    success_code: int
    checkpoint_code: int | None
    checkpoint_files: tuple[str, ...]  # With none, the whole directory is the checkpoint.
    max_attempts: int
    warning: WarningSignal | None
    rules: JobRules

    @property
    def is_decided_by_site(self) -> bool:
        """True if the site may start the job again after its program has exited or is held."""
        return bool(self.retries or self.rules.may_restart)

    @property
    def may_restart(self) -> bool:
        return self.is_decided_by_site or self.checkpoint_code is not None


def read_restart_policy(attributes: Attributes, *, has_own_directory: bool) -> RestartPolicy:
    """Return the restart policy of a request, or raise `GramError`."""
    retries = _number(attributes, "max_retries", 0, MAX_ATTEMPTS - 1)
    if retries is None and ("retry_until" in attributes or "success_exit_code" in attributes):
        retries = _DEFAULT_RETRIES
    success_code = _number(attributes, "success_exit_code", 0, 255) or 0
    checkpoint_code = _number(attributes, "checkpoint_exit_code", 1, 255)
    if checkpoint_code == success_code:
        attributes.refuse("checkpoint_exit_code", "equals success_exit_code; change one of them")
    files = _checkpoint_files(attributes)
    if files and not checkpoint_code:
        attributes.refuse("checkpoint_files", "needs checkpoint_exit_code (--checkpoint-code)")
    if checkpoint_code and not (files or has_own_directory):
        attributes.refuse(
            "checkpoint_exit_code",
            "cannot save a whole directory that is not the job's own; "
            "name the checkpoint's files with checkpoint_files (--checkpoint-file)",
        )
    if attributes.flag("barrier"):
        for name in (name for name in RESTART_ATTRIBUTES if name in attributes):
            attributes.refuse(name, "cannot start one subjob of a multi-request again; remove it")
    max_attempts = _number(attributes, "max_attempts", 1, MAX_ATTEMPTS)
    return RestartPolicy(
        retries=retries,
        success_code=success_code,
        checkpoint_code=checkpoint_code,
        checkpoint_files=files,
        max_attempts=max_attempts or max(DEFAULT_MAX_ATTEMPTS, (retries or 0) + 1),
        warning=_warning(attributes),
        rules=read_rules(attributes),
    )


def _number(attributes: Attributes, name: str, lowest: int, highest: int) -> int | None:
    if (number := attributes.whole_number(name, lowest)) and number > highest:
        attributes.refuse(name, f"is {number}; give at most {highest}")
    return number


def _checkpoint_files(attributes: Attributes) -> tuple[str, ...]:
    name = "checkpoint_files"
    if len(texts := attributes.texts(name)) > MAX_CHECKPOINT_FILES:
        attributes.refuse(name, f"names more than {MAX_CHECKPOINT_FILES}; name their folder")
    for text in (text for text in texts if not is_safe_path(os.path.normpath(text))):
        attributes.refuse(name, f"cannot hold {quoted(text)}; name paths in the job's directory")
    return tuple(dict.fromkeys(map(os.path.normpath, texts)))


def _warning(attributes: Attributes) -> WarningSignal | None:
    if (text := attributes.text("warning_signal")) is None:
        return None
    match = re.fullmatch(r"(?:B:)?(?:SIG)?([A-Z0-9]+)(?:@(\d{1,7}))?", text.strip().upper())
    names = {number.name.removeprefix("SIG") for number in signal.Signals} - {"KILL", "STOP"}
    if not match or match[1] not in names:
        problem = f"is {quoted(text)}; give a signal that can be caught, and the seconds"
        attributes.refuse("warning_signal", f"{problem} before the time limit, as in USR1@60")
    return WarningSignal(match[1], int(match[2] or 60))
