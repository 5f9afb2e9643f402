"""Helpers that write the options of schedulers' commands and parse the amounts in their output."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from gram.usage import Usage

T = TypeVar("T")

_IDS_PER_COMMAND = 2500

_DURATION = re.compile(r"(?:(\d+)-)?(?:(?:(\d+):)?(\d+):)?(\d+(?:\.\d+)?)(?: ?s(?:econd\(s\))?)?")
_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?([kmgt]?)(?:b|bytes)?", re.IGNORECASE)


def minutes(seconds: float) -> int:
    return math.ceil(round(seconds / 60, 6))


def clock(seconds: float) -> str:
    """Format as HH:MM:SS, because "10:00" is minutes to some schedulers and hours to others."""
    whole = math.ceil(round(seconds, 6))
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}"


def seconds_in(text: str | None) -> float | None:
    """Parse a duration such as `1-02:03:04`, `03:04.5`, `12s` or `12 second(s)`."""
    if not (match := _DURATION.fullmatch((text or "").strip())):
        return None
    parts = zip(match.groups(), (86400, 3600, 60, 1), strict=True)
    return sum(float(part or 0) * unit for part, unit in parts)


def whole_minutes_in(text: str | None) -> int | None:
    """Parse a queue's time limit. A word such as UNLIMITED gives None."""
    seconds = seconds_in(text)
    return None if seconds is None else int(seconds // 60)


def megabytes_in(text: str | None) -> float | None:
    """Parse a size such as `4528kb`, `12.5M` or `9.9 Gbytes`."""
    if not (match := _SIZE.fullmatch((text or "").strip())):
        return None
    return float(match[1]) * 1024.0 ** (" kmgt".index(match[2].lower() or " ") - 2)


def usage_in(wall: str | None, cpu: str | None, peak_megabytes: float | None) -> Usage:
    """Return a job's usage, given its wall time and CPU time as a scheduler prints them."""
    return Usage(
        wall_seconds=seconds_in(wall), cpu_seconds=seconds_in(cpu), peak_megabytes=peak_megabytes
    )


def shares(count: int, hosts: int) -> list[tuple[int, int]]:
    """Spread `count` slots evenly, and return pairs of (number of hosts, slots on each)."""
    per_host, remainder = divmod(count, hosts)
    return [pair for pair in [(remainder, per_host + 1), (hosts - remainder, per_host)] if pair[0]]


def fewest_hosts(count: int, sizes: Iterable[int]) -> int:
    """Return how many of the largest hosts are needed for `count` slots, or 1 if none is known."""
    return math.ceil(count / max(filter(None, sizes), default=count))


def share(total: int, parts: int) -> str:
    """Return one part of a total, rounded down so that the parts never add up to more."""
    return f"{total * 10**6 // parts / 10**6:.6f}".rstrip("0").rstrip(".")


def flags(options: Mapping[str, object]) -> list[str]:
    """Return each flag that has a value, followed by that value."""
    return [word for flag, value in options.items() if value for word in (flag, str(value))]


def letters(events: frozenset[str], letter_by_event: Mapping[str, str]) -> str:
    """Return the argument of `qsub -m` for these mail events."""
    return "".join(letter for event, letter in letter_by_event.items() if event in events) or "n"


def batches(items: Sequence[T], size: int = _IDS_PER_COMMAND) -> Iterator[Sequence[T]]:
    """Split `items` into slices of at most `size`."""
    return (items[start : start + size] for start in range(0, len(items), size))
