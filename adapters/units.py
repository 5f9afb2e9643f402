"""Amounts, as schedulers want and print them."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T")

_IDS_IN_ONE_COMMAND = 2500

_CLOCK = re.compile(r"(?:(\d+)-)?(?:(?:(\d+):)?(\d+):)?(\d+(?:\.\d+)?)(?: ?s(?:econd\(s\))?)?")
_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?([kmgt]?)(?:b|bytes)?", re.IGNORECASE)


def minutes(seconds: float) -> int:
    return math.ceil(round(seconds / 60, 6))


def clock(seconds: float) -> str:
    """With all three fields, since "10:00" is minutes to some and hours to others."""
    whole = math.ceil(round(seconds, 6))
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}"


def seconds_in(text: str | None) -> float | None:
    """`1-02:03:04`, `03:04.5`, `12s` or `12 second(s)`."""
    if not (found := _CLOCK.fullmatch((text or "").strip())):
        return None
    parts = zip(found.groups(), (86400, 3600, 60, 1), strict=True)
    return sum(float(part or 0) * unit for part, unit in parts)


def whole_minutes_in(text: str | None) -> int | None:
    """Of a queue's limit. A word such as UNLIMITED gives None."""
    return None if (seconds := seconds_in(text)) is None else int(seconds // 60)


def megabytes_in(text: str | None) -> float | None:
    """`4528kb`, `12.5M` or `9.9 Gbytes`."""
    if not (found := _SIZE.fullmatch((text or "").strip())):
        return None
    return float(found[1]) * 1024.0 ** (" kmgt".index(found[2].lower() or " ") - 2)


def shares(count: int, hosts: int) -> list[tuple[int, int]]:
    """`count` spread evenly: pairs of a number of hosts, and what each of those gets."""
    each, more = divmod(count, hosts)
    return [pair for pair in [(more, each + 1), (hosts - more, each)] if pair[0]]


def fewest_hosts(count: int, sizes: Iterable[int]) -> int:
    """Return how many of the largest hosts are needed for `count` slots, or 1 if none is known."""
    return math.ceil(count / max(filter(None, sizes), default=count))


def share(total: int, parts: int) -> str:
    """Return one part of a total, rounded down so that the parts never add up to more."""
    return f"{total * 10**6 // parts / 10**6:.6f}".rstrip("0").rstrip(".")


def flags(options: Mapping[str, object]) -> list[str]:
    """Each flag that has a value, and that value."""
    return [word for flag, value in options.items() if value for word in (flag, str(value))]


def letters(events: frozenset[str], known: Mapping[str, str]) -> str:
    """For `qsub -m`."""
    return "".join(letter for event, letter in known.items() if event in events) or "n"


def batches(items: Sequence[T], size: int = _IDS_IN_ONE_COMMAND) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))
