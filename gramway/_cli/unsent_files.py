"""The hint that `gramway run` gives when a failed job may have needed a file from this machine."""

import os
import shlex
from argparse import Namespace
from fnmatch import fnmatchcase

from gramway._cli.job_request import command_line_of
from rsl.errors import printable


def unsent_file_hint(args: Namespace) -> str:
    """Return a hint about the first word of the command that names a local file but is not sent."""
    words = command_line_of(args)
    if args.dir or args.file or not words:
        return ""
    program, *arguments = words
    is_data = not (program.startswith(("./", "../")) or os.access(program, os.X_OK))
    if args.inputs and is_data and _is_local(program):
        return (
            f"{printable(program)} was taken for the program; "
            "if it is an input, give each file its own --in, or put a pattern in quotes"
        )
    for name in arguments:
        if _is_local(name) and not _is_named(name, [*args.inputs, *args.out]):
            flag = f"--in {printable(shlex.quote(name))}"
            return f"your file {printable(name)} was not sent; if the job needs it, add {flag}"
    return ""


def _is_local(word: str) -> bool:
    """True for the relative path of a file here. An absolute path is meant for the site."""
    return not os.path.isabs(word) and os.path.isfile(word)


def _is_named(name: str, patterns: list[str]) -> bool:
    """True if one of the patterns is for this file, or for a folder that holds it."""
    path = os.path.abspath(name)
    return any(
        fnmatchcase(path, top) or fnmatchcase(path, os.path.join(top, "*"))
        for top in map(os.path.abspath, patterns)
    )
