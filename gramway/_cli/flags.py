"""The way in which a command declares its flags, and the flags that several commands share."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from clients.terminal.command import whole_number
from gram.states import Hold, State, hold_named

Flag = Callable[[Any], object]  # adds a flag or a positional argument to a parser
Implementation = Callable[[Namespace], int | None]  # returns the exit status, or None for 0


class CommandSpec(NamedTuple):
    """A command's code, with what its parser needs."""

    function: Implementation
    example: str  # the arguments of the example in `--help`
    flags: tuple[Flag, ...]
    usage: str | None  # None lets argparse write the usage line


def command(
    example: str, *flags: Flag, usage: str | None = None
) -> Callable[[Implementation], CommandSpec]:
    """Return a decorator that makes a function a command with these flags."""
    return lambda function: CommandSpec(function, example, flags, usage)


def site_command(example: str, *flags: Flag) -> Callable[[Implementation], CommandSpec]:
    """Return a decorator like `command`, for a command whose first argument is a site's folder."""
    folder = flag("DIR", "the site's folder", dest="folder", type=Path)
    return command(f"~/site {example}".strip(), folder, *flags)


def flag(syntax: str, text: str, **options: Any) -> Flag:
    """Declare a flag or a positional argument, with its help text and `add_argument`'s options.

    `syntax` is as in a usage line: "-q --queue QUEUE", "FILE", or "[FILE]" for an optional value.
    The value's name in `args` is `dest`, the long name, or else the last word in lower case.
    """
    *names, value = syntax.split()
    if value.startswith("["):
        value, options["nargs"] = value[1:-1], "?"
    if "--" not in syntax:
        options.setdefault("dest", value.lower())
    return lambda parser: parser.add_argument(*names, metavar=value, help=text, **options)


def switch(names: str, text: str, **options: Any) -> Flag:
    """Declare a flag that takes no value."""
    options |= {"action": "store_true", "help": text}
    return lambda parser: parser.add_argument(*names.split(), **options)


def one_of(*flags: Flag) -> Flag:
    """Declare flags that exclude each other."""

    def add_group(parser: ArgumentParser) -> None:
        group = parser.add_mutually_exclusive_group()
        for add_flag in flags:
            add_flag(group)

    return add_group


def _positive(text: str) -> int:
    if not (number := whole_number(text)):
        raise ArgumentTypeError("give 1 or more")
    return number


def hold_step(text: str) -> Hold:
    """Parse the name of a step before which a job can be held."""
    if (step := hold_named(text)) is None:
        raise ArgumentTypeError(f"choose from {HOLD_STEPS}; before a program, write --hold start")
    return step


def _state(text: str) -> str:
    name = text.strip().upper().replace("-", "_")
    if name not in (*State.__members__, "RUNNING"):
        raise ArgumentTypeError(f"choose from {', '.join(State.__members__).lower()}")
    return "ACTIVE" if name == "RUNNING" else name


number_flag = partial(flag, type=whole_number)
repeatable = partial(flag, action="append", default=[])  # a flag whose values make a list

HOLD_STEPS = ", ".join(step.word for step in Hold)
JOB_HELP = "a job's contact, its name, or the first digits of its id"

SITE = flag("-r SITE", "the site's contact, name or ssh:// address (default: your default site)")
SITE_OR_PRIVATE = flag(
    "-r SITE",
    "the site's contact, name or ssh:// address "
    "(default: your default site, the index, or else a private site)",
)
JSON = switch("--json", "print the result as JSON")
JOB = flag("JOB", JOB_HELP)
JOBS = flag("JOB", JOB_HELP, dest="jobs", nargs="*")
INDEX = flag("--index FILE|URL", "a list of sites (default: $GRAMWAY_INDEX)")
EXPLAIN = switch("--explain", "print why each site of the index is chosen or rejected")
JOB_FILTERS = (
    repeatable("--state STATE", "list only jobs in this state; may be repeated", type=_state),
    switch("--failed", "list only jobs that are FAILED or exited with a non-zero code"),
    flag("--service SERVICE", "list only the jobs of this service", default=""),
    flag("--name NAME", "list only jobs with this name", default=""),
    flag(
        "-n N",
        "list only the newest N jobs (default: 50, or all with --json)",
        dest="limit",
        type=_positive,
    ),
)
