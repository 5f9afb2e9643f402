"""What all commands share: flags in Globus's style, and an end without a traceback."""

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

_YOUNG_OBJECTS = 100_000  # more than our imports make, none of which is garbage


class UsageError(Exception):
    pass


def program() -> str:
    return os.path.basename(sys.argv[0])


def complain(message: object) -> None:
    with suppress(OSError):
        sys.stdout.flush()
    print(message, file=sys.stderr, flush=True)


def entry_point(name: str) -> Callable[[], NoReturn]:
    """`name` is `module:function`, of a function from arguments to an exit status."""

    def main() -> NoReturn:
        gc.set_threshold(_YOUNG_OBJECTS)
        _prepare_streams()
        status = _status_of(name)
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(status)  # listeners' threads may still be inside OpenSSL

    return main


def _prepare_streams() -> None:
    """A closed one becomes /dev/null, lest a socket take its number and get our output."""
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
            setattr(sys, name, os.fdopen(descriptor, "w" if descriptor else "r"))
        getattr(sys, name).reconfigure(line_buffering=True, errors="surrogateescape")


def _status_of(name: str) -> int:
    module, _, function = name.partition(":")
    try:
        return int(getattr(importlib.import_module(module), function)(sys.argv[1:]))
    except UsageError as error:
        complain(f"{program()}: {error}; see {program()} -help")
    except (GramError, GsiError, RslError) as error:
        complain(f"{program()}: {error}")
    except UnicodeEncodeError as error:
        character = ascii(error.object[error.start : error.end])
        complain(f"{program()}: this locale has no {character}; set LC_ALL=C.UTF-8")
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


class Flags(argparse.ArgumentParser):
    """Long flags take one dash, as in Globus, or two."""

    def __init__(self, description: str, example: str) -> None:
        super().__init__(
            description=description,
            epilog=f"example:\n  {example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            add_help=False,
            allow_abbrev=False,
        )
        self.add_argument("-help", "-usage", action="help", help="show this text")
        self.add_argument("-version", "-versions", action="version", version=version())

    def switch(self, *names: str, does: str) -> None:
        self.add_argument(*names, action="store_true", dest=_destination(names), help=does)

    def option(
        self, *names: str, takes: str, does: str, parse: Callable[[str], object] = str
    ) -> None:
        self.add_argument(*names, metavar=takes, type=parse, dest=_destination(names), help=does)

    def parse(self, arguments: list[str]) -> argparse.Namespace:
        known = self._option_string_actions
        spelt = [each[1:] if each[:2] == "--" and each[1:] in known else each for each in arguments]
        return self.parse_args(
            ["-help" if each == "-h" and each not in known else each for each in spelt]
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
    if not (found := re.fullmatch(r"([0-9]{1,6})(?::([0-9]{1,6}))?", text)):
        raise argparse.ArgumentTypeError(f"{quoted(text)} is not a time such as 12:30")
    return timedelta(hours=int(found[1]), minutes=int(found[2] or 0))
