"""The attempts of a job that may be started again, as its history lists them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Self

from gram.job_json import Json, format_iso_time
from rsl.errors import printable

MAX_ATTEMPTS = 500  # So many fit in one message from a manager.
MAX_REASON_LENGTH = 200


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """One run of the job script. After a checkpoint, the program can go on in the same attempt."""

    started_at: float
    ended_at: float | None = None
    exit_code: int | None = None
    reason: str = ""  # why it was interrupted
    has_failed: bool = False  # It then uses up one of the retries.
    checkpoints: int = 0  # how many it has saved
    # All attempts add to the same two streams. These are the sizes of the streams at its start,
    # and at its last checkpoint or else again at its start.
    stdout_start: int = 0
    stderr_start: int = 0
    stdout_saved: int = 0
    stderr_saved: int = 0

    def as_json(self) -> Json:
        ended_at = self.ended_at and format_iso_time(self.ended_at)
        return vars(self) | {"started_at": format_iso_time(self.started_at), "ended_at": ended_at}

    @classmethod
    def from_json(cls, fields: Json) -> Self:
        values = {name: fields[name] for name in cls.__annotations__}
        for name in ("started_at", "ended_at"):
            values[name] = values[name] and datetime.fromisoformat(values[name]).timestamp()
        values["reason"] = printable(values["reason"])
        return cls(**values)


def attempts_in(job: Json) -> list[Attempt]:
    """Return the attempts in a job's status. A job that cannot be started again lists none."""
    return list(map(Attempt.from_json, job.get("attempts", ())))


def wall_seconds_of(attempts: Sequence[Attempt]) -> float:
    """Return the time of the attempts that have ended."""
    return float(sum(max(0, one.ended_at - one.started_at) for one in attempts if one.ended_at))


def output_of(attempts: Sequence[Attempt], number: int, stream: str) -> tuple[int, int | None]:
    """Return the start and the end of an attempt's part of a stream. The first attempt is 1."""
    end = getattr(attempts[number], f"{stream}_start") if number < len(attempts) else None
    return getattr(attempts[number - 1], f"{stream}_start"), end


def output_that_counts(
    attempts: Sequence[Attempt], stream: str
) -> Iterator[tuple[int, int | None]]:
    """Yield the parts of a stream that are left without the work that was done again later."""
    for attempt in (attempt for attempt in attempts[:-1] if attempt.checkpoints):
        yield getattr(attempt, f"{stream}_start"), getattr(attempt, f"{stream}_saved")
    yield output_of(attempts, len(attempts), stream) if attempts else (0, None)
