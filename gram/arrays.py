"""Arrays: jobs that run one program many times, once for each index or line."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, islice, pairwise
from typing import Self

from gram.attributes import Attributes
from gram.locations import encode_path
from rsl.errors import quoted

MAX_TASKS = 4_000_000
MAX_INTERLEAVED_TASKS = 100_000  # in ranges that overlap, which must be listed one by one
MAX_LINE_LENGTH = 32 << 10
MAX_TASK_TRANSFERS = 250_000  # the files and folders that are staged for single tasks

PLACEHOLDER, _ESCAPED = "{}", "{{}}"

TOO_MANY_TRANSFERS = (
    f"would stage more than {MAX_TASK_TRANSFERS:,} files; send one folder, or use fewer tasks"
)

_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9})(?::([0-9]{1,9}))?)?")
_EXAMPLE = "write indices as in 0-99, 1,5,7 or 0-99:2, and a limit as in 0-99%10"


class Indices:
    """A set of task indices, in ascending order. Its text has the form `1-9:2,12`."""

    def __init__(self, ranges: Iterable[range]) -> None:
        self.ranges = tuple(ranges)
        self._firsts = [part[0] for part in self.ranges]
        self._positions = [0, *accumulate(map(len, self.ranges))]

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse indices. The message of a `ValueError` is to follow the attribute's name."""
        ranges = sorted(map(_parse_range, "".join(text.split()).split(",")), key=lambda r: r[0])
        if (count := sum(map(len, ranges))) > MAX_TASKS:
            raise ValueError(f"has more than {MAX_TASKS:,} tasks; split it into several jobs")
        if all(earlier[-1] < later[0] for earlier, later in pairwise(ranges)):
            return cls(ranges)
        if count > MAX_INTERLEAVED_TASKS:
            raise ValueError("has large ranges that overlap; write each index only once")
        return cls.of(sorted(set(chain(*ranges))))

    @classmethod
    def of(cls, ascending: Iterable[int]) -> Self:
        spans: list[list[int]] = []
        for index in ascending:
            if spans and spans[-1][1] == index:
                spans[-1][1] += 1
            else:
                spans.append([index, index + 1])
        return cls(range(*span) for span in spans)

    def __len__(self) -> int:
        return self._positions[-1]

    def __iter__(self) -> Iterator[int]:
        return chain(*self.ranges)

    def __contains__(self, index: object) -> bool:
        if not isinstance(index, int) or not self.ranges:
            return False
        return index in self.ranges[max(0, bisect_right(self._firsts, index) - 1)]

    def __getitem__(self, position: int) -> int:
        position %= len(self)
        number = bisect_right(self._positions, position) - 1
        return self.ranges[number][position - self._positions[number]]

    def __str__(self) -> str:
        return ",".join(map(_format_range, self.ranges))

    def position_of(self, index: int) -> int:
        """Return how many of the indices are lower than `index`."""
        number = max(0, bisect_right(self._firsts, index) - 1)
        return self._positions[number] + bisect_left(self.ranges[number], index)

    def part(self, position: int, count: int) -> Iterator[int]:
        """Yield at most `count` indices, from the one that has this position in the set."""
        number = min(bisect_right(self._positions, position), len(self.ranges)) - 1
        first = self.ranges[number][position - self._positions[number] :]
        return islice(chain(first, *self.ranges[number + 1 :]), count)


def _parse_range(text: str) -> range:
    if not (match := _RANGE.fullmatch(text)):
        problem = f"cannot hold {quoted(text)}" if text else "lacks an index"
        if re.search("[0-9]{10}", text):
            problem = "has an index of more than 9 digits"
        raise ValueError(f"{problem}; {_EXAMPLE}")
    first, last, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
    if not step:
        raise ValueError(f"has the step 0 in {text}; give 1 or more")
    if last < first:
        raise ValueError(f"has the empty range {text}; go from a lower index to a higher one")
    return range(first, last + 1, step)


def _format_range(part: range) -> str:
    step = f":{part.step}" if part.step > 1 else ""
    return f"{part[0]}-{part[-1]}{step}" if len(part) > 1 else str(part[0])


@dataclass(frozen=True)
class Array:
    """The tasks of a job."""

    indices: Indices
    lines: Sequence[str] = ()  # by index, if the tasks are for lines
    limit: int | None = None  # how many tasks may run at once
    pack: int = 1  # how many tasks each scheduler job runs
    whole: Indices | None = None  # all indices of the sweep, if this array runs only some again

    def __len__(self) -> int:
        return len(self.indices)

    def input_of(self, index: int) -> str:
        """Return the text that `{}` stands for in a task."""
        return self.lines[index] if self.lines else str(index)


def read_array(attributes: Attributes) -> Array | None:
    """Return the array that a request describes, if any. Raises `GramError`."""
    if "array" not in attributes and "each" not in attributes:
        if "pack" in attributes:
            attributes.refuse("pack", "is for an array; add array or each, or remove it")
        return None
    lines = _read_lines(attributes)
    ranges, has_limit, limit = ",".join(attributes.texts("array")).partition("%")
    if has_limit and not re.fullmatch(r"\s*[0-9]{1,9}\s*", limit):
        attributes.refuse("array", f"has the limit {quoted(limit)}; {_EXAMPLE}")
    ranges, is_part, all_ranges = ranges.partition(" of ")
    try:
        whole = Indices.parse(all_ranges) if is_part else None
        indices = Indices.parse(ranges if ranges.strip() or not lines else f"0-{len(lines) - 1}")
    except ValueError as error:
        attributes.refuse("array", error)
    if lines and indices[-1] >= len(lines):
        problem = f"has the index {indices[-1]}, but the lines of each are 0 to {len(lines) - 1}"
        attributes.refuse("array", f"{problem}; name only those")
    pack = min(attributes.whole_number("pack", minimum=1) or 1, len(indices))
    return Array(indices, lines, int(limit.strip() or 0) or None, pack, whole)


def lines_in(text: str) -> list[str]:
    """Return the lines that are not blank, without the spaces around them."""
    return list(filter(None, map(str.strip, text.split("\n"))))


def _read_lines(attributes: Attributes) -> list[str]:
    lines = lines_in("\n".join(attributes.texts("each")))
    if "each" in attributes and not lines:
        attributes.refuse("each", "has no lines; give one for each task")
    if max(map(len, lines), default=0) > MAX_LINE_LENGTH:
        problem = f"has a line of more than {MAX_LINE_LENGTH:,} characters"
        attributes.refuse("each", f"{problem}; put large inputs in files")
    return lines


def around_placeholders(template: str) -> list[str]:
    """Split a text at each `{}`. `{{}}` is not split, and becomes `{}`."""
    escaped = (part.replace(PLACEHOLDER, "\0") for part in template.split(_ESCAPED))
    return PLACEHOLDER.join(escaped).split("\0")


def has_placeholder(template: str) -> bool:
    return len(around_placeholders(template)) > 1


def fill(template: str, task_input: str) -> str:
    return task_input.join(around_placeholders(template))


def with_braces(url: str) -> str:
    """Return a URL in which braces are not percent-encoded."""
    return re.sub("(?i)%7D", "}", re.sub("(?i)%7B", "{", url))


def fill_url(template: str, task_input: str) -> str:
    """Fill a URL. The input is encoded, so it cannot add a query."""
    filled = fill(with_braces(template), encode_path(task_input))
    return filled.replace("{", "%7B").replace("}", "%7D")


def task_folder(index: int) -> str:
    """Return the name of a task's own folder, at the site and among the fetched results."""
    return f"task-{index}"
