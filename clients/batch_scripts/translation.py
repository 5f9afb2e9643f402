"""The attributes and options that a reader collects from the directives of one script."""

import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NoReturn

from gram.arrays import Indices
from gram.batch_script import SchedulerOption, problem_with
from gram.errors import Code, GramError
from gram.script_outputs import with_field
from rsl.errors import printable, quoted
from rsl.tree import Relation, Value, assignment, sequence

_MAIL_EVENTS = ("execution", "termination", "abort")
_UNITS = "bkmgt"
_NO_INDEX = {"gridengine": "undefined"}  # what the index gives in the name of another job's file


class Translation:
    """The result so far. A later directive replaces an earlier one, as in the schedulers."""

    def __init__(self, system: str, warn: Callable[[str, int | None], object]) -> None:
        self.system, self._warn = system, warn
        self.offset: int | None = None  # the position of the directive that is being read
        self.interpreter = ""  # a shell that a directive names, in place of the script's `#!` line
        self.megabytes_per_cpu: int | None = None
        self._array_limit = 0
        self._values: dict[str, tuple[list[Value | str], int | None]] = {}

    def get(self, name: str) -> str | None:
        return str(self._values[name][0][0]) if name in self._values else None

    def set(self, name: str, *values: Value | str | int) -> None:
        texts = [str(value) if isinstance(value, int) else value for value in values]
        self._values[name] = texts, self.offset

    def set_default(self, name: str, value: str) -> None:
        self._values.setdefault(name, ([value], None))

    def unset(self, *names: str) -> None:
        for name in names:
            self._values.pop(name, None)

    def extend(self, name: str, value: Value | str) -> None:
        self._values.setdefault(name, ([], self.offset))[0].append(value)

    def pass_on(self, name: str, value: str | None = None) -> None:
        """Give the scheduler an option that has no attribute."""
        if problem := problem_with(SchedulerOption(name, value), self.system):
            self.refuse(name, problem)
        self.extend("scheduler_options", sequence(name, *([] if value is None else [value])))

    def pass_items(self, flag: str, items: Mapping[str, str | None]) -> None:
        for name, value in items.items():
            self.pass_on(f"{flag} {name}", value)

    def refuse(self, option: str, problem: str) -> NoReturn:
        raise GramError(Code.BAD_OTHER_ATTRIBUTE, printable(f"{option} {problem}"), self.offset)

    def set_array(self, option: str, text: str | None) -> None:
        """Set the indices, and the limit if the text has one after `%`."""
        indices, has_limit, limit = (text or "").partition("%")
        try:
            Indices.parse(indices)
        except ValueError as error:
            self.refuse(option, str(error))
        self.set("array", indices)
        if has_limit:
            self.set_array_limit(option, limit)

    def set_array_limit(self, option: str, text: str | None) -> None:
        self._array_limit = self.number(option, text or "", minimum=0)

    def finish_array(self, *, by_flag: bool) -> None:
        """Complete the array and the names of the output files. A flag may make it an array."""
        indices = self.get("array")
        if indices and self._array_limit:
            self._values["array"][0][0] = f"{indices}%{self._array_limit}"
        for name in filter(self.get, ("batch_stdout", "batch_stderr")):
            rename = _name_in_array if indices or by_flag else _name_outside_array
            self._values[name][0][0] = rename(self.get(name) or "", self.system)

    def refuse_waiting(self, option: str) -> NoReturn:
        self.refuse(option, "makes the submit command wait; remove it, and use gramway run")

    def warn(self, message: str) -> None:
        self._warn(printable(message), self.offset)

    def leave_out(self, option: str, reason: str) -> None:
        self.warn(f"{option} is left out, because {reason}")

    def relations(self) -> list[Relation]:
        return [
            Relation(relation.attribute, relation.operator, relation.values, offset=offset)
            for name, (values, offset) in self._values.items()
            for relation in [assignment(name, *values)]
        ]

    # Values that several schedulers write alike

    def number(self, option: str, text: str, minimum: int = 1) -> int:
        if not re.fullmatch(r"[-+]?[0-9]{1,9}", text) or int(text) < minimum:
            self.refuse(option, f"is {quoted(text)}; give a whole number of {minimum} or more")
        return int(text)

    def megabytes(self, option: str, text: str, default_unit: str, kilo: int = 1024) -> int:
        if not (match := re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?)([kmgt]?)(i?b)?", text.lower())):
            self.refuse(option, f"is {quoted(text)}; give a size such as 500M or 16G")
        unit = match[2] or ("b" if match[3] else default_unit)
        return math.ceil(float(match[1]) * math.pow(kilo, _UNITS.index(unit)) / (1 << 20))

    def set_clock_time(self, option: str, text: str) -> None:
        """Set the wall time from `[[HOURS:]MINUTES:]SECONDS`."""
        if not re.fullmatch(r"(?:[0-9]{0,9}:){0,2}[0-9]{0,9}", text) or not text.strip(":"):
            self.refuse(option, f"is {quoted(text)}; write HOURS:MINUTES:SECONDS")
        parts = reversed(text.split(":"))
        self.set_seconds(sum(int(part or 0) * 60**power for power, part in enumerate(parts)))

    def set_seconds(self, seconds: int) -> None:
        self.set("max_wall_time", f"{seconds / 60:f}".rstrip("0").rstrip("."))

    def set_mail(self, events: Iterable[str]) -> None:
        events = set(events)
        self.unset(*(f"email_on_{event}" for event in (*_MAIL_EVENTS, "suspend")))
        for event in sorted(events):
            self.set(f"email_on_{event}", "yes")

    def finish_mail(self) -> None:
        """An address alone sends no mail in a script, although it does in a request."""
        if "email_address" in self._values and not any("email_on" in key for key in self._values):
            self.set("email_on_abort", "no")

    def set_variables(self, option: str, items: Iterable[str]) -> None:
        """Set the job's variables. An item is `NAME=VALUE`, or `NAME` for the local value."""
        for name, equals, value in (item.strip().partition("=") for item in items):
            if name and not name.isidentifier():
                problem = f"has the name {quoted(name)}; if a value has a comma, set it with -e"
                self.refuse(option, problem)
            if equals or name in os.environ:
                self.extend("environment", sequence(name, value if equals else os.environ[name]))
            else:
                self.leave_out(f"{option} {name}", "that variable is not set on this machine")

    def set_directory(self, option: str, path: str) -> None:
        """A script's submit folder is the job's folder, so `.` changes nothing."""
        path = re.sub(r"^\$(HOME\b|\{HOME\})", "~", path)
        if path.startswith(("/", "~/")) or path == "~":
            self.set("directory", path)
        elif os.path.normpath(path) != ".":
            self.refuse(option, "has a relative path; give a full one, or use cd in the script")


def _name_in_array(pattern: str, system: str) -> str:
    """Give a default name the task's index. Only in Slurm does `%j` differ between the tasks."""
    if system == "slurm":
        return "slurm-%A_%a.out" if pattern == "slurm-%j.out" else pattern
    return with_field(re.sub(r"%x\.[oe]%j$", r"\g<0>.%a", pattern), "j", "%A")


def _name_outside_array(pattern: str, system: str) -> str:
    return pattern if system == "slurm" else with_field(pattern, "a", _NO_INDEX.get(system, "0"))


def flags_in(
    words: list[str], arities: Mapping[str, int], translation: Translation
) -> Iterator[tuple[str, list[str]]]:
    """Yield each flag with its values. One that `arities` lacks takes a value, if one follows."""
    words = list(words)
    while words:
        flag = words.pop(0)
        if not flag.startswith("-"):
            translation.refuse(
                quoted(flag), "is not an option; remove it, or put # before a comment"
            )
        has_value = bool(words) and not re.match(r"-\D", words[0])
        count = arities.get(flag, int(has_value))
        if len(words) < count:
            translation.refuse(flag, "needs a value; add one")
        yield flag, words[:count]
        del words[:count]


def items_in(text: str) -> dict[str, str | None]:
    """Parse a list such as `walltime=1:00:00,exclusive`."""
    parts = (item.strip().partition("=") for item in text.split(",") if item.strip())
    return {name: value if equals else None for name, equals, value in parts}
