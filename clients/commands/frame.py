"""What all commands share: flags in Globus's style, and an end without a traceback."""

import argparse
import os
import re
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import wraps
from typing import NoReturn

from gram import VERSION
from gram.errors import GramError
from gsi.errors import GsiError
from rsl.errors import RslError, quoted


class UsageError(Exception):
    pass


def program() -> str:
    return os.path.basename(sys.argv[0])


def complain(message: object) -> None:
    sys.stdout.flush()
    print(message, file=sys.stderr, flush=True)


def command(run: Callable[[list[str]], int]) -> Callable[[], NoReturn]:
    """Make an entry point of a function from arguments to an exit status."""

    @wraps(run)
    def main() -> NoReturn:
        for stream in (sys.stdout, sys.stderr):
            stream.reconfigure(line_buffering=True, errors="surrogateescape")  # type: ignore[union-attr]
        status = _status_of(run)
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(status)  # listeners' threads may still be inside OpenSSL

    return main


def _status_of(run: Callable[[list[str]], int]) -> int:
    try:
        return run(sys.argv[1:])
    except UsageError as error:
        complain(f"{program()}: {error}; see {program()} -help")
    except (GramError, GsiError, RslError) as error:
        complain(f"{program()}: {error}")
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        print(f"{program()}: {place}{error.strerror or error}", file=sys.stderr)
    return 1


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
