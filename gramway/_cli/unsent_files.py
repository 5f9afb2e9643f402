"""The hint that `gramway run` gives when a failed job may have needed a file from this machine."""

import os
import shlex
from argparse import Namespace
from fnmatch import fnmatchcase
from pathlib import Path

from gramway._cli.job_request import command_line_of
from rsl.errors import printable


def unsent_file_hint(args: Namespace) -> str:
    """Return a hint about the first word of the command that names a local file but is not sent."""
    words = command_line_of(args)
    if args.dir or args.file or not words:
        return ""
    program, *arguments = words
    if args.inputs and _is_local(program) and not _is_program(program):
        return (
            f"{printable(program)} was taken for the program; "
            "if it is an input, give each file its own --in, or put a pattern in quotes"
        )
    for name in arguments:
        if _is_local(name) and not _is_named(name, [*args.inputs, *args.out]):
            top = Path(name).parts[0]  # Only with its folder does a file keep its path.
            flag = f"--in {printable(shlex.quote(top))}"
            return f"your file {printable(name)} was not sent; if the job needs it, add {flag}"
    return ""


def _is_local(word: str) -> bool:
    """True for the relative path of a readable file in this folder or below it."""
    is_inside = not os.path.isabs(word) and ".." not in Path(word).parts
    return is_inside and os.path.isfile(word) and os.access(word, os.R_OK)


def _is_program(name: str) -> bool:
    with open(name, "rb") as file:
        return name.startswith("./") or os.access(name, os.X_OK) or file.read(2) == b"#!"


def _is_named(name: str, patterns: list[str]) -> bool:
    """True if one of the patterns is for this file, or for a folder that holds it."""
    path = os.path.abspath(name)
    return any(
        fnmatchcase(path, top) or fnmatchcase(path, os.path.join(top, "*"))
        for top in map(os.path.abspath, patterns)
    )
