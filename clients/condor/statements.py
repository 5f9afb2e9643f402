"""The statements of a submit file, and the macros of each job that they queue."""

import glob
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from clients.condor.macros import NAME, Macro, Macros, expand_self_reference, number_in
from clients.jobs.images import local_image_url
from clients.lines import SourceLine, lines_of, statements_of
from clients.terminal.progress import Notify
from gram.errors import GramError
from rsl.errors import RslError, quoted
from rsl.source import SourceText
from rsl.tree import Request, Text

MAX_JOBS = 100_000

_QUEUE = re.compile(r"(?is)queue(?![\w.])(?!\s*@?=)\s*(.*)")
_BRANCH = re.compile(r"(?is)(if|elif|else|endif)(?![\w.])(?!\s*@?=)\s*(.*)")
_ASSIGNMENT = re.compile(rf"(?s)(\+?{NAME})\s*(@?)=\s*(.*)", re.ASCII)
_KEYWORD = re.compile(r"(?i)(?:^|[\s,])(in|from|matching)(?=$|[\s(\[])")
_SLICE = r"(?:\[\s*(-?\d{1,9})?\s*:\s*(-?\d{1,9})?\s*(?::\s*([1-9]\d{,8})?\s*)?\])?"


@dataclass(frozen=True)
class _QueueStatement:
    line: SourceLine
    text: str
    rows: tuple[str, ...] | None  # the items, if they are on the lines that follow


@dataclass(frozen=True)
class _Branch:
    line: SourceLine
    word: str
    condition: str


@dataclass
class _NoMatch(Exception):
    """A `queue matching` has found nothing. That is an error unless the file queues other jobs."""

    error: GramError


Statement = Macro | _QueueStatement | _Branch


def read_statements(source: SourceText) -> list[Statement]:
    """Parse a submit file. Raises `GramError` for a syntax error."""
    statements: list[Statement] = []
    lines, open_ifs = statements_of(source), list[SourceLine]()
    for line in lines:
        if match := _QUEUE.fullmatch(line.text):
            has_rows = match[1].count("(") > match[1].count(")") and _KEYWORD.search(match[1])
            rows = _read_block(lines, ")", line) if has_rows else None
            statements.append(_QueueStatement(line, match[1], rows))
        elif match := _BRANCH.fullmatch(line.text):
            word = match[1].lower()
            statements.append(_Branch(line, word, match[2]))
            if word == "if":
                open_ifs.append(line)
            elif not open_ifs:
                raise line.error(f"{word} has no if before it; remove it")
            elif word == "endif":
                open_ifs.pop()
        elif match := _ASSIGNMENT.fullmatch(line.text):
            text = "\n".join(_read_block(lines, f"@{match[3]}", line)) if match[2] else match[3]
            statements.append(Macro(re.sub(r"^\+", "MY.", match[1]), text, line))
        elif re.match(r"(?i)(include|use|error|warning)\b[\w ]*:", line.text):
            raise line.error(f"{quoted(line.text)} is not supported; put its content here")
        else:
            raise line.error(f"{quoted(line.text)} is not a command; write NAME = VALUE, or queue")
    if open_ifs:
        raise open_ifs[-1].error("this if has no endif; add one")
    return statements


def _read_block(lines: Iterator[SourceLine], end: str, start: SourceLine) -> tuple[str, ...]:
    """Consume the lines up to one that starts with `end`, and return their texts."""
    texts: list[str] = []
    for line in lines:
        if line.text.lower().startswith(end.lower()):
            return tuple(texts)
        texts.append(line.text)
    raise start.error(f"this block is not closed; add a line that starts with {end}")


@dataclass(frozen=True, kw_only=True)
class SubmitContext:
    """The values from outside a submit file that its jobs depend on."""

    folder: Path  # where relative paths start
    cluster: int
    file: str
    before: Mapping[str, Macro]  # the file's own definitions override these
    after: Mapping[str, Macro]  # these override the file's own definitions
    checks_files: bool = True  # whether inputs must be readable, and outputs writable
    relations: tuple[Request, ...] = ()  # from the command line; these override the file's
    # An image's folder is looked through once for all of the file's jobs.
    image_url: Callable[[Path], Text] = field(default_factory=lambda: cache(local_image_url))


def queued_jobs(
    statements: list[Statement], context: SubmitContext, used: set[str], notify: Notify
) -> Iterator[tuple[SourceLine, Macros]]:
    """Yield the queue line and the macros of each job.

    Use each job's macros before taking the next job, because later lines change them.
    """
    table, process = _predefined(context.file) | dict(context.before), 0
    common = dict.fromkeys(["cluster", "clusterid"], str(context.cluster))
    # One for each open `if`: whether its current branch is taken, or None if no later one can be.
    branches: list[bool | None] = []
    unmatched: list[GramError] = []
    for statement in statements:
        macros = Macros(table, common, used)
        if isinstance(statement, _Branch):
            _apply_branch(branches, statement, macros)
        elif branches and not branches[-1]:
            continue
        elif isinstance(statement, Macro):
            key = statement.name.lower()
            text = expand_self_reference(key, statement.text, table.get(key))
            table[key] = statement._replace(text=text)
        else:
            table |= context.after
            try:
                count, items = _items(statement, macros, context.folder)
            except _NoMatch as no_match:
                unmatched.append(no_match.error)
                continue
            if process + count * len(items) > MAX_JOBS:
                raise statement.line.error(f"a file queues at most {MAX_JOBS:,} jobs; split it")
            for index, item in items:
                for step in range(count):
                    numbers = {"step": step, "row": index, "itemindex": index}
                    own = {name: str(value) for name, value in numbers.items() if name not in table}
                    own |= dict.fromkeys(["process", "procid"], str(process))
                    own["jobid"] = f"{context.cluster}.{process}"
                    yield statement.line, Macros(table, common | own | item, used)
                    process += 1
    if unmatched and not process:
        raise unmatched[0]
    for error in unmatched:
        notify(str(error))


def _predefined(file: str) -> dict[str, Macro]:
    """Return the macros that HTCondor takes from the submitting host."""
    now, system = time.localtime(), os.uname()
    texts = {"submit_file": file.replace("$", "$(DOLLAR)"), "submit_time": str(int(time.time()))}
    texts |= {"year": str(now.tm_year), "month": f"{now.tm_mon:02}", "day": f"{now.tm_mday:02}"}
    texts |= {"opsys": system.sysname.upper(), "arch": system.machine.replace("x86", "X86")}
    return {name: Macro(name, text, SourceLine(file, 0, "")) for name, text in texts.items()}


def _apply_branch(branches: list[bool | None], branch: _Branch, macros: Macros) -> None:
    if branch.word == "if":
        branches.append(False if not branches or branches[-1] else None)
    if branch.word == "endif":
        branches.pop()
    elif branches[-1] is False:
        branches[-1] = branch.word == "else" or _is_true(branch, macros)
    else:
        branches[-1] = None


def _is_true(branch: _Branch, macros: Macros) -> bool:
    """True if the condition of an `if` or `elif` is met."""
    text = macros.expand(branch.condition, branch.line).strip()
    if match := re.fullmatch(r"(?i)(!?)\s*(?:defined\b\s*(\S*)|(yes)|no|)", text):
        name = match[2] or ""
        is_set = bool(macros.get(name) if re.fullmatch(NAME, name) else name or match[3])
        return is_set != bool(match[1])
    try:
        return bool(number_in(text))
    except ValueError:
        raise branch.line.error(
            f"{quoted(text)} is an invalid condition; write defined NAME, or a constant expression"
        ) from None


def _items(
    queue: _QueueStatement, macros: Macros, folder: Path
) -> tuple[int, list[tuple[int, dict[str, str]]]]:
    """Return a queue statement's number of jobs for each item, and its numbered items."""
    head, *rest = _KEYWORD.split(macros.expand(queue.text, queue.line), maxsplit=1)
    words = re.split(r"[\s,]+", head.strip())
    # The words at the end name the variables, and those before them give the count.
    start = len(words)
    while rest and start and re.fullmatch(r"[A-Za-z_][\w.]*|", words[start - 1]):
        start -= 1
    try:
        if (count := int(number_in(" ".join(words[:start]) or "1"))) < 0:
            raise ValueError
    except ValueError:
        hint = "write queue N, or queue NAME in, from or matching ..."
        raise queue.line.error(f"{quoted(head.strip())} is not a number of jobs; {hint}") from None
    if not rest:
        return count, [(0, {})]
    names = [word.lower() for word in words[start:] if word] or ["item"]
    for name in {"cluster", "clusterid", "process", "procid"}.intersection(names):
        raise queue.line.error(f"{name} is set automatically; give the items another name")
    match = re.fullmatch(rf"(?is)\s*(?:(files|dirs)(?=$|[\s(\[]))?\s*{_SLICE}\s*(.*)", rest[1])
    assert match
    kind = rest[0].lower()
    text = match[5].strip() if kind == "matching" or not match[1] else rest[1].strip()
    rows = _rows(queue, kind, text, folder)
    if kind == "matching":
        patterns, wanted = quoted(" ".join(rows)), (match[1] or "").lower()
        try:
            rows = _matches(rows, wanted, folder)
        except RecursionError:
            raise queue.line.error(f"{patterns} has too many levels; shorten it") from None
        if not rows:
            what = {"files": "no file", "dirs": "no folder"}.get(wanted, "nothing")
            raise _NoMatch(queue.line.error(f"{what} matches {patterns}; correct the pattern"))
    chosen = slice(*(int(bound) if bound else None for bound in match.group(2, 3, 4)))
    return count, [(index, _fields(names, row)) for index, row in list(enumerate(rows))[chosen]]


def _rows(queue: _QueueStatement, kind: str, text: str, folder: Path) -> list[str]:
    if text.startswith("("):
        rows = [text[1:].removesuffix(")")] if queue.rows is None else [text[1:], *queue.rows]
    elif kind != "from":
        rows = [text]
    elif text.endswith("|") or text in ("", "-"):
        raise queue.line.error(
            "items cannot come from a command or from stdin; name a file of them"
        )
    else:
        try:
            rows = [line.text for line in lines_of(SourceText.read(str(folder / text)))]
        except RslError as error:
            raise queue.line.error(str(error)) from None
    rows = rows if kind == "from" else re.split(r"[\s,]+", " ".join(rows))
    return list(filter(None, map(str.strip, rows)))


def _matches(patterns: list[str], kind: str, folder: Path) -> list[str]:
    names = (name for pattern in patterns for name in sorted(glob.glob(pattern, root_dir=folder)))
    marked = (name.rstrip("/") + ("/" if os.path.isdir(folder / name) else "") for name in names)
    unwanted = {"files": True, "dirs": False}.get(kind)
    return [name for name in dict.fromkeys(marked) if name.endswith("/") is not unwanted]


def _fields(names: list[str], row: str) -> dict[str, str]:
    """Split a row into the named variables. The last variable takes the rest of the row."""
    values = re.split(r"\s*,\s*|\s+", row, maxsplit=len(names) - 1) if len(names) > 1 else [row]
    return dict.fromkeys(names, "") | dict(zip(names, values, strict=False))
