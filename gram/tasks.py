"""The states of an array's tasks, one by one and in total."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

TASK_CANCELLED = "the task was cancelled"


class TaskState(enum.StrEnum):
    """The states of a task. Only a task whose program has exited with 0 is done."""

    WAITING = "waiting"
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    NEVER_STARTED = "never_started"


@dataclass(frozen=True)
class TaskStatus:
    """What is known of one task."""

    index: int
    state: TaskState
    input: str = ""
    exit_code: int | None = None  # It is None unless the program has exited by itself.
    reason: str = ""
    stdout_size: int = 0
    stderr_size: int = 0

    @property
    def has_ended(self) -> bool:
        return self.state not in (TaskState.WAITING, TaskState.RUNNING)

    @property
    def was_killed(self) -> bool:
        """True if the ended task was stopped, or has the exit code that a signal gives."""
        return self.exit_code is None or 128 < self.exit_code < 160


@dataclass(frozen=True)
class TaskCounts:
    """How many of an array's tasks are in each state."""

    total: int
    done: int = 0
    failed: int = 0
    never_started: int = 0
    running: int = 0
    held_back: int = 0  # the waiting tasks for which the scheduler has no room yet

    @property
    def ended(self) -> int:
        return self.done + self.failed + self.never_started

    def at_end(self) -> "TaskCounts":
        """Return the counts for a job that has ended, in which no task can still run."""
        failed = self.failed + self.running
        return TaskCounts(self.total, self.done, failed, max(0, self.total - self.done - failed))

    def as_json(self) -> dict[str, int]:
        return {**vars(self), "waiting": max(0, self.total - self.ended - self.running)}

    @classmethod
    def from_json(cls, fields: dict[str, int]) -> Self:
        return cls(**{name: int(fields[name]) for name in cls.__dataclass_fields__})

    def __str__(self) -> str:
        others = {
            "failed": self.failed,
            "never started": self.never_started,
            "running": self.running,
        }
        parts = (f", {count:,} {word}" for word, count in others.items() if count)
        return f"{self.done:,} of {self.total:,} tasks done{''.join(parts)}"


def counts_in(fields: Mapping[str, Any]) -> TaskCounts | None:
    """Return the counts in the status of an array, or None for any other job."""
    return TaskCounts.from_json(fields["tasks"]) if fields.get("tasks") else None
