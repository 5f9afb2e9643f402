"""From a submit file's text to the macros of each job that it queues."""

import glob
import os
import re
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from clients.condor.macros import NAME, Macro, Macros, number_in, with_earlier_self
from clients.lines import Line, lines_of, statements_of
from rsl.errors import RslError, quoted
from rsl.source import Source

MAX_JOBS = 100_000

_QUEUE = re.compile(r"(?is)queue(?![\w.])(?!\s*@?=)\s*(.*)")
_BRANCH = re.compile(r"(?is)(if|elif|else|endif)(?![\w.])(?!\s*@?=)\s*(.*)")
_ASSIGNMENT = re.compile(rf"(?s)(\+?{NAME})\s*(@?)=\s*(.*)", re.ASCII)
_KEYWORD = re.compile(r"(?i)(?:^|[\s,])(in|from|matching)(?=$|[\s(\[])")
_SLICE = r"(?:\[\s*(-?\d{1,9})?\s*:\s*(-?\d{1,9})?\s*(?::\s*([1-9]\d{,8})?\s*)?\])?"


@dataclass(frozen=True)
class _Queue:
    line: Line
    text: str
    rows: tuple[str, ...] | None  # from the lines that follow it


@dataclass(frozen=True)
class _Branch:
    line: Line
    word: str
    condition: str


Statement = Macro | _Queue | _Branch


def read_statements(source: Source) -> list[Statement]:
    """Raises `GramError` for a fault of syntax."""
    statements: list[Statement] = []
    lines, open_ifs = statements_of(source), list[Line]()
    for line in lines:
        if found := _QUEUE.fullmatch(line.text):
            has_rows = found[1].count("(") > found[1].count(")") and _KEYWORD.search(found[1])
            statements.append(
                _Queue(line, found[1], _until(lines, ")", line) if has_rows else None)
            )
        elif found := _BRANCH.fullmatch(line.text):
            statements.append(_Branch(line, word := found[1].lower(), found[2]))
            if word != "if" and not open_ifs:
                raise line.fault(f"{word} has no if before it; remove it")
            open_ifs = (
                [*open_ifs, line] if word == "if" else open_ifs[: -1 if word == "endif" else None]
            )
        elif found := _ASSIGNMENT.fullmatch(line.text):
            text = "\n".join(_until(lines, f"@{found[3]}", line)) if found[2] else found[3]
            statements.append(Macro(re.sub(r"^\+", "MY.", found[1]), text, line))
        elif re.match(r"(?i)(include|use|error|warning)\b[\w ]*:", line.text):
            raise line.fault(
                f"{quoted(line.text)} cannot be honoured; write out what it stands for"
            )
        else:
            raise line.fault(f"{quoted(line.text)} is no command; write NAME = VALUE, or queue")
    if open_ifs:
        raise open_ifs[-1].fault("this if has no endif; add one")
    return statements


def _until(lines: Iterator[Line], end: str, start: Line) -> tuple[str, ...]:
    texts: list[str] = []
    for line in lines:
        if line.text.lower().startswith(end.lower()):
            return tuple(texts)
        texts.append(line.text)
    raise start.fault(f"this never ends; add a line that starts with {end}")


@dataclass(frozen=True, kw_only=True)
class Setting:
    """What a file is expanded with."""

    folder: Path  # that its relative paths start at
    cluster: int
    file: str
    before: Mapping[str, Macro]  # which its own definitions beat
    after: Mapping[str, Macro]  # which beat its own


def queued(
    statements: list[Statement], setting: Setting, used: set[str]
) -> Iterator[tuple[Line, Macros]]:
    """Use each before asking for the next, as later lines change its macros."""
    table, process = _predefined(setting.file) | dict(setting.before), 0
    common = dict.fromkeys(["cluster", "clusterid"], str(setting.cluster))
    branches: list[bool | None] = []  # None once no other arm can be taken
    for statement in statements:
        now = Macros(table, common, used)
        if isinstance(statement, _Branch):
            _branch(branches, statement, now)
        elif branches and not branches[-1]:
            continue
        elif isinstance(statement, Macro):
            key = statement.name.lower()
            table[key] = statement._replace(
                text=with_earlier_self(key, statement.text, table.get(key))
            )
        else:
            table |= setting.after
            count, items = _items(statement, now, setting.folder)
            if process + count * len(items) > MAX_JOBS:
                raise statement.line.fault(f"a file queues at most {MAX_JOBS:,} jobs; split it")
            for index, item in items:
                for step in range(count):
                    numbers = {"step": step, "row": index, "itemindex": index}
                    own = {name: str(each) for name, each in numbers.items() if name not in table}
                    own |= dict.fromkeys(["process", "procid"], str(process))
                    own["jobid"] = f"{setting.cluster}.{process}"
                    yield statement.line, Macros(table, common | own | item, used)
                    process += 1


def _predefined(file: str) -> dict[str, Macro]:
    """Those that HTCondor takes from the submitting host."""
    now, system = time.localtime(), os.uname()
    texts = {"submit_file": file.replace("$", "$(DOLLAR)"), "submit_time": str(int(time.time()))}
    texts |= {
        name: time.strftime(form, now)
        for name, form in [("year", "%Y"), ("month", "%m"), ("day", "%d")]
    }
    texts |= {"opsys": system.sysname.upper(), "arch": system.machine.replace("x86", "X86")}
    return {name: Macro(name, text, Line(file, 0, "")) for name, text in texts.items()}


def _branch(branches: list[bool | None], branch: _Branch, macros: Macros) -> None:
    if branch.word == "if":
        branches.append(False if not branches or branches[-1] else None)
    if branch.word == "endif":
        branches.pop()
    elif branches[-1] is False:
        branches[-1] = branch.word == "else" or _holds(branch, macros)
    else:
        branches[-1] = None


def _holds(branch: _Branch, macros: Macros) -> bool:
    text = macros.expand(branch.condition, branch.line).strip()
    if found := re.fullmatch(r"(?i)(!?)\s*(?:defined\b\s*(\S*)|(yes)|no|)", text):
        name = found[2] or ""
        is_set = bool(macros.get(name) if re.fullmatch(NAME, name) else name or found[3])
        return is_set != bool(found[1])
    try:
        return bool(number_in(text))
    except ValueError:
        raise branch.line.fault(
            f"{quoted(text)} cannot be decided; write defined NAME, or a constant expression"
        ) from None


def _items(
    queue: _Queue, macros: Macros, folder: Path
) -> tuple[int, list[tuple[int, dict[str, str]]]]:
    head, *rest = _KEYWORD.split(macros.expand(queue.text, queue.line), maxsplit=1)
    words = re.split(r"[\s,]+", head.strip())
    start = max(
        (
            n + 1
            for n, each in enumerate(words)
            if not (rest and re.fullmatch(r"[A-Za-z_][\w.]*|", each))
        ),
        default=0,
    )
    try:
        if (count := int(number_in(" ".join(words[:start]) or "1"))) < 0:
            raise ValueError
    except ValueError:
        cure = "write queue N, or queue NAME in, from or matching ..."
        raise queue.line.fault(f"{quoted(head.strip())} is no number of jobs; {cure}") from None
    if not rest:
        return count, [(0, {})]
    names = [each.lower() for each in words[start:] if each] or ["item"]
    for name in {"cluster", "clusterid", "process", "procid"}.intersection(names):
        raise queue.line.fault(f"{name} is counted for you; give the items another name")
    found = re.fullmatch(rf"(?is)\s*(?:(files|dirs)(?=$|[\s(\[]))?\s*{_SLICE}\s*(.*)", rest[1])
    assert found
    kind, text = (
        rest[0].lower(),
        found[5].strip() if rest[0].lower() == "matching" or not found[1] else rest[1].strip(),
    )
    rows = _rows(queue, kind, text, folder)
    if kind == "matching":
        rows = _matches(rows, (found[1] or "").lower(), folder)
    chosen = slice(*(int(each) if each else None for each in found.group(2, 3, 4)))
    return count, [(index, _fields(names, row)) for index, row in list(enumerate(rows))[chosen]]


def _rows(queue: _Queue, kind: str, text: str, folder: Path) -> list[str]:
    if text.startswith("("):
        rows = [
            text[1:] if queue.rows is not None else text[1:].removesuffix(")"),
            *(queue.rows or ()),
        ]
    elif kind != "from":
        rows = [text]
    elif text.endswith("|") or text in ("", "-"):
        raise queue.line.fault(
            "items cannot come from a command or from stdin; name a file of them"
        )
    else:
        try:
            rows = [line.text for line in lines_of(Source.read(str(folder / text)))]
        except RslError as error:
            raise queue.line.fault(str(error)) from None
    rows = rows if kind == "from" else re.split(r"[\s,]+", " ".join(rows))
    return list(filter(None, map(str.strip, rows)))


def _matches(patterns: list[str], kind: str, folder: Path) -> list[str]:
    names = (name for each in patterns for name in sorted(glob.glob(each, root_dir=folder)))
    marked = (name.rstrip("/") + "/" * os.path.isdir(folder / name) for name in names)
    unwanted = {"files": True, "dirs": False}.get(kind)
    return [name for name in dict.fromkeys(marked) if name.endswith("/") is not unwanted]


def _fields(names: list[str], row: str) -> dict[str, str]:
    """The last takes the rest of the row."""
    values = re.split(r"\s*,\s*|\s+", row, maxsplit=len(names) - 1) if len(names) > 1 else [row]
    return dict.fromkeys(names, "") | dict(zip(names, values, strict=False))
