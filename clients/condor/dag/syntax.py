"""The statements of a DAG's files, with their includes and inline submit descriptions."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from clients.lines import SourceLine, statements_of
from gram.errors import Code, GramError
from rsl.errors import RslError, did_you_mean, printable, quoted
from rsl.source import SourceText

MAX_BYTES = 64 << 20
MAX_FILES = 20_000
MAX_DEPTH = 32

PATH = r"""(?:"[^"]+"|'[^']+'|[^\s"']\S*)"""
VARIABLE = r'\s*(\+?[\w.]+)\s*=\s*"((?:[^"\\]|\\.)*+)"'

_NUMBER = r"[-+]?\d{1,9}"
# Without `?a`, a dotted capital I would match the I of DIR.
_NODE = rf"(\S+)\s+({PATH})((?:\s+(?:(?a:DIR)\s+{PATH}|NOOP|DONE))*+)"
_NODE_USAGE = "NAME FILE [DIR FOLDER] [NOOP]"
_FILE = rf"({PATH})", "FILE"
_INLINE = re.compile(r"(\S+?)\s*(\{|@=\s*\w+)")
# For each keyword, the pattern of its arguments and the usage text for error messages.
FORMS = {
    "JOB": (_NODE, f"{_NODE_USAGE} [DONE]"),
    "SUBDAG": (rf"EXTERNAL\s+{_NODE}", f"EXTERNAL {_NODE_USAGE} [DONE]"),
    "FINAL": (_NODE, _NODE_USAGE),
    "SERVICE": (_NODE, _NODE_USAGE),
    "SPLICE": (rf"(\S+)\s+({PATH})(?:\s+DIR\s+({PATH}))?", "NAME FILE [DIR FOLDER]"),
    "SUBMIT-DESCRIPTION": (r"(\S+) \{", "NAME {, then its commands, and then } on its own line"),
    "INCLUDE": _FILE,
    "PARENT": (r"(\S.*?)\sCHILD\s(.+)", "NAME... CHILD NAME..."),
    "SCRIPT": (
        rf"(?:DEFER\s+({_NUMBER})\s+(\d{{1,9}})\s+|DEBUG\s+({PATH})\s+(STDOUT|STDERR|ALL)\s+){{,2}}"
        rf"(PRE|POST|HOLD)\s+(\S+)\s+({PATH})(\s.*)?",
        "[DEFER STATUS SECONDS] [DEBUG FILE STDOUT|STDERR|ALL] PRE|POST NAME PROGRAM [ARG...]",
    ),
    "PRE_SKIP": (rf"(\S+)\s+({_NUMBER})", "NAME STATUS"),
    "RETRY": (
        rf"(\S+)\s+(\d{{1,9}})(?:\s+UNLESS-EXIT\s+({_NUMBER}))?",
        "NAME N [UNLESS-EXIT STATUS]",
    ),
    "VARS": (
        r"(\S+)(?:\s+(APPEND|PREPEND)(?=\s+[^\s=]))?"
        r'((?:\s*\+?[\w.]+\s*=\s*"(?:[^"\\]|\\.)*+")++)',
        'NAME [APPEND] macro="value"...',
    ),
    "PRIORITY": (rf"(\S+)\s+({_NUMBER})", "NAME NUMBER"),
    "DONE": (r"(\S+)", "NAME"),
    "ABORT-DAG-ON": (
        rf"(\S+)\s+({_NUMBER})(?:\s+RETURN\s+(25[0-5]|2[0-4]\d|1?\d?\d))?",
        "NAME STATUS [RETURN 0-255]",
    ),
    "CATEGORY": (r"(\S+)\s+(\S+)", "NAME CATEGORY"),
    "MAXJOBS": (r"(\S+)\s+([1-9]\d{,8})", "CATEGORY N"),
    "DOT": (rf"({PATH})(?:\s+(?:DONT-UPDATE|UPDATE|OVERWRITE))*", "FILE"),
    "NODE_STATUS_FILE": (
        rf"({PATH})(?:\s+(\d{{1,9}}))?(?:\s+(ALWAYS-UPDATE))?",
        "FILE [SECONDS] [ALWAYS-UPDATE]",
    ),
    "CONFIG": _FILE,
    "ENV": (r"(GET|SET)\s+(.+)", "SET NAME=VALUE;... or ENV GET NAME..."),
    "SET_JOB_ATTR": (r"[\w.]+\s*=.*", "NAME = VALUE"),
    "JOBSTATE_LOG": _FILE,
    "SAVE_POINT_FILE": (rf"\S+(?:\s+{PATH})?", "NAME [FILE]"),
}
NODE_KEYWORDS = ("JOB", "SUBDAG", "FINAL", "SERVICE", "SPLICE")
_INLINE_KEYWORDS = ("JOB", "FINAL", "SERVICE", "SUBMIT-DESCRIPTION")
# Each value is the hint for a keyword that is not supported.
REFUSED = {
    "PROVISIONER": "make it a JOB that is a parent of the other nodes",
    **dict.fromkeys(["CONNECT", "PIN_IN", "PIN_OUT"], "link the splices with PARENT and CHILD"),
    "DATA": "list the files in a job's transfer_input_files",
    "WEAK": "give the parent a POST script that always succeeds",
    "TOLERANCE": "give each job its own node",
}

OnFault = Callable[[GramError], object]


class LimitExceeded(GramError):
    """A DAG is too large or too deep, so the rest of it is not read."""

    def __init__(self, line: SourceLine, message: str) -> None:
        super().__init__(Code.BAD_RSL, line.locate(message))


class DagStatement(NamedTuple):
    keyword: str
    line: SourceLine
    arguments: tuple[str, ...]
    description: SourceText | None  # the inline submit description that follows the line
    file_number: int  # Files are numbered in the order in which they are opened.
    files_opened: int  # the number of the last file that was opened before this line


def raise_fault(error: GramError) -> None:
    raise error


def unquoted(path: str) -> str:
    return path[1:-1] if path.startswith(('"', "'")) else path


def read_named_file(line: SourceLine, path: Path, *limit: int) -> SourceText:
    """Read a file that a statement names. Raises `GramError`, which names the statement's line."""
    name = os.path.relpath(path)
    try:
        return SourceText.read(f"./{name}" if name == "-" else name, *limit)
    except RslError as error:
        raise line.error(printable(str(error))) from None


class DagReader:
    """The reader of the files of one DAG, which refuses cycles among them and limits their size."""

    def __init__(self, source: SourceText, folder: Path, on_fault: OnFault) -> None:
        self._on_fault = on_fault
        self._open_files = [(os.path.realpath(source.name), os.path.realpath(folder))]
        self._file_count, self._size = 1, len(source.text)
        self.faulty_names: set[str] = set()  # of the nodes and splices whose line has a fault

    @contextmanager
    def noting_faults(self) -> Iterator[None]:
        """Pass a `GramError` of the block to `on_fault`, unless it ends the reading."""
        try:
            yield
        except LimitExceeded:
            raise
        except GramError as error:
            self._on_fault(error)

    @contextmanager
    def nested(self, line: SourceLine, file: str, folder: Path) -> Iterator[SourceText]:
        """Open a file that is included or spliced. Its relative paths start at `folder`."""
        path = folder / unquoted(file)
        key = os.path.realpath(path), os.path.realpath(folder)
        if key in self._open_files:
            raise line.error(f"{quoted(unquoted(file))} would contain itself; remove this line")
        if len(self._open_files) > MAX_DEPTH:
            message = f"includes and splices nest at most {MAX_DEPTH} deep; flatten them"
            raise LimitExceeded(line, message)
        source = read_named_file(line, path, MAX_BYTES)
        self._file_count += 1
        self._size += len(source.text)
        if self._file_count > MAX_FILES or self._size > MAX_BYTES:
            limits = f"{MAX_BYTES >> 20} MiB in {MAX_FILES:,} files"
            message = f"a DAG with its includes and splices has at most {limits}; use sub-DAGs"
            raise LimitExceeded(line, message)
        self._open_files.append(key)
        try:
            yield source
        finally:
            self._open_files.pop()

    def statements(self, source: SourceText, folder: Path) -> list[DagStatement]:
        """Return a file's statements, with those of an included file in place of its INCLUDE."""
        statements: list[DagStatement] = []
        lines, file_number = statements_of(source), self._file_count
        for line in lines:
            with self.noting_faults():
                statement = self._statement(line, lines, file_number)
                if statement.keyword == "INCLUDE":
                    with self.nested(line, statement.arguments[0], folder) as included:
                        statements += self.statements(included, folder)
                else:
                    statements.append(statement)
        return statements

    def _statement(
        self, line: SourceLine, lines: Iterator[SourceLine], file_number: int
    ) -> DagStatement:
        word, text = (*line.text.split(maxsplit=1), "")[:2]
        keyword, description = _keyword(line, word), None
        if keyword in _INLINE_KEYWORDS and (inline := _INLINE.fullmatch(text)):
            description, options = _read_description(line, inline[2], lines)
            text = f"{inline[1]} {{ {options}".strip()
        pattern, usage = FORMS[keyword]
        if not (match := re.fullmatch(pattern, text, re.IGNORECASE)):
            if keyword in NODE_KEYWORDS:
                self.faulty_names.update(text.split()[: 2 if keyword == "SUBDAG" else 1])
            raise line.error(
                f"{quoted(line.text)} is invalid or not supported; write {keyword} {usage}"
            )
        return DagStatement(
            keyword, line, match.groups(""), description, file_number, self._file_count
        )


def _keyword(line: SourceLine, word: str) -> str:
    keyword = {"NODE": "JOB", "SUBMIT_DESCRIPTION": "SUBMIT-DESCRIPTION"}.get(
        word.upper(), word.upper()
    )
    if keyword == "REJECT":
        raise line.error("REJECT forbids running this DAG; remove it if the DAG should run")
    if keyword in REFUSED:
        raise line.error(f"{keyword} is not supported; {REFUSED[keyword]}")
    if keyword not in FORMS:
        hint = did_you_mean(keyword, FORMS) or f"; use {', '.join(FORMS)}"
        raise line.error(f"unknown keyword {quoted(word)}{hint}")
    return keyword


def _read_description(
    start: SourceLine, opening: str, lines: Iterator[SourceLine]
) -> tuple[SourceText, str]:
    """Consume an inline submit description. Return it, and the text after its closing mark."""
    end = "}" if opening == "{" else f"@{opening[2:].strip()}"
    texts: list[str] = []
    for line in lines:
        word = line.text.split(maxsplit=1)[0]
        if word.lower() == end.lower():
            return SourceText(start.file, "\n".join(texts), start.number), line.text[len(word) :]
        # Empty lines keep the line numbers of the DAG file.
        texts += [""] * (line.number - start.number - len(texts))
        texts.append(line.text)
    raise start.error(f"this submit description is not closed; add a line with only {end}")
