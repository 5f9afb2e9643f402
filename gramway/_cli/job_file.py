"""The file that describes the job of `run` or `submit`: that of `-f`, or a batch script."""

import os
import re
from argparse import Namespace
from contextlib import suppress

from gram.directive_lines import directive_lines, system_named_by, systems_in
from gram.errors import Code, GramError
from gramway._cli.job_request import command_line_of
from gramway._cli.reporting import warn
from rsl.errors import quoted
from rsl.source import SourceText

_HEAD_BYTES = 256 << 10  # how much of a program is searched for directives
_OWN_FLAGS = ("--in", "--out", "--after", "--module", "--dir")  # `sbatch` has none of these.
# For each suffix of a file that describes jobs: how one of its lines starts, and how to submit it.
_JOB_FILES = {
    **dict.fromkeys([".sub", ".submit"], (r"queue\b", "put -f before its name")),
    ".rsl": ("[&+]", "put -f before its name"),
    ".dag": (r"job\s", "run it with gramway dag"),
}


def read_job_file(args: Namespace) -> SourceText:
    """Return the file, which is empty if there is none. A script's name leaves `args.command`."""
    if args.file is not None:
        return SourceText.read(args.file)
    program, *arguments = command_line_of(args) or [""]
    if not args.app:
        _check_is_no_job_file(program)
    is_sent_as_it_is = args.ignore_directives and program.startswith(("./", "../", "/"))
    if args.app or is_sent_as_it_is or not _is_batch_script(program):
        return SourceText("", "")
    if misplaced := next((word for word in arguments if word in _OWN_FLAGS), None):
        warn(f"{misplaced} is passed to the script; if it is for gramway, put it before {program}")
    args.command = ["--", *arguments]
    return SourceText.read(program)


def _check_is_no_job_file(program: str) -> None:
    """Refuse a local file in the place of the program, if it describes jobs."""
    suffix = os.path.splitext(program)[1].lower()
    if suffix not in _JOB_FILES or not os.path.isfile(program) or os.access(program, os.X_OK):
        return
    (start, advice), text = _JOB_FILES[suffix], SourceText.read(program).text
    if re.search(rf"(?im)^[ \t]*{start}", text) and not is_script(text):
        message = f"{quoted(program)} describes jobs, and is not a program; {advice}"
        raise GramError(Code.BAD_EXECUTABLE, message)


def is_script(text: str) -> bool:
    return text.startswith("#!") or bool(systems_in(text))


def _is_batch_script(path: str) -> bool:
    """True for a local batch script. Warn if a scheduler would ignore all of its directives."""
    head = b""
    with suppress(OSError, ValueError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                head = file.read(_HEAD_BYTES)
    if b"\0" in head[:1024] and not head.startswith((b"\xff\xfe", b"\xfe\xff")):
        return False
    source = SourceText.of(path, head)
    if systems_in(source.text) or (system_named_by(path) and source.text.startswith("#!")):
        return True
    if line := next(directive_lines(source.text), None):
        from clients.batch_scripts.reader import why_not_read

        warn(source.locate(why_not_read(line), line.offset))
    return False
