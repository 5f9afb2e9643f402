"""The entry point of every command, which prints errors, and the parser of Globus-style flags."""

import argparse
import gc
import importlib
import os
import re
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import NoReturn

from gram import VERSION
from gram.errors import GramError
from gsi.errors import GsiError
from rsl.errors import RslError, quoted

_GC_THRESHOLD = 100_000  # The imports create fewer objects than this, and none is garbage.


class UsageError(Exception):
    """A command line is invalid."""


def program() -> str:
    return os.path.basename(sys.argv[0])


def print_error(message: object) -> None:
    with suppress(OSError):
        sys.stdout.flush()
    print(message, file=sys.stderr, flush=True)


def entry_point(name: str) -> Callable[[], NoReturn]:
    """Return a main function for `module:function`, which maps arguments to an exit status."""

    def main() -> NoReturn:
        gc.set_threshold(_GC_THRESHOLD)
        _prepare_streams()
        status = _run_command(name)
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(status)  # A normal exit is unsafe while listener threads may be inside OpenSSL.

    return main


def _prepare_streams() -> None:
    """Open /dev/null for a closed standard stream, so that no socket gets its descriptor."""
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
            setattr(sys, name, os.fdopen(descriptor, "w" if descriptor else "r"))
        getattr(sys, name).reconfigure(line_buffering=True, errors="surrogateescape")


def _run_command(name: str) -> int:
    module, _, function = name.partition(":")
    try:
        return int(getattr(importlib.import_module(module), function)(sys.argv[1:]))
    except UsageError as error:
        print_error(f"{program()}: {error}; see {program()} -help")
    except (GramError, GsiError, RslError) as error:
        print_error(f"{program()}: {error}")
    except UnicodeEncodeError as error:
        character = ascii(error.object[error.start : error.end])
        print_error(f"{program()}: this locale has no {character}; set LC_ALL=C.UTF-8")
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        print(f"{program()}: {place}{error.strerror or error}", file=sys.stderr)
    return 1


def interrupt_on_sigterm() -> None:
    if signal.getsignal(signal.SIGTERM) != signal.SIG_IGN:
        signal.signal(signal.SIGTERM, signal.default_int_handler)


def version() -> str:
    return f"{program()}: {VERSION} (gramway)"


class GlobusFlagParser(argparse.ArgumentParser):
    """A parser whose long flags take one dash, as in Globus, or two."""

    def __init__(self, description: str, example: str) -> None:
        super().__init__(
            description=description,
            epilog=f"example:\n  {example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            add_help=False,
            allow_abbrev=False,
        )
        self.add_argument("-help", "-usage", action="help", help="show this help text")
        self.add_argument("-version", "-versions", action="version", version=version())

    def switch(self, *names: str, help_text: str) -> None:
        self.add_argument(*names, action="store_true", dest=_destination(names), help=help_text)

    def option(
        self, *names: str, metavar: str, help_text: str, parse: Callable[[str], object] = str
    ) -> None:
        self.add_argument(
            *names, metavar=metavar, type=parse, dest=_destination(names), help=help_text
        )

    def parse(self, arguments: list[str]) -> argparse.Namespace:
        known = self._option_string_actions
        normalized = [arg[1:] if arg[:2] == "--" and arg[1:] in known else arg for arg in arguments]
        return self.parse_args(
            ["-help" if arg == "-h" and arg not in known else arg for arg in normalized]
        )

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def _destination(names: tuple[str, ...]) -> str:
    return max(names, key=len).lstrip("-").replace("-", "_")


def whole_number(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise argparse.ArgumentTypeError(f"{quoted(text)} is not a whole number")
    return int(text)


def hours_and_minutes(text: str) -> timedelta:
    if not (match := re.fullmatch(r"([0-9]{1,6})(?::([0-9]{1,6}))?", text)):
        raise argparse.ArgumentTypeError(f"{quoted(text)} is not a time such as 12:30")
    return timedelta(hours=int(match[1]), minutes=int(match[2] or 0))
