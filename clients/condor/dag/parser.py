"""The parser of DAGMan files. Each error names its line."""

import glob
import re
from collections.abc import Iterable
from pathlib import Path

from clients.condor.dag.graph import AbortRule, DagNode, Graph, NodeScript, ParentLink
from clients.condor.macros import Macro
from clients.lines import SourceLine, statements_of
from gram.errors import Code, GramError
from rsl.errors import did_you_mean, quoted
from rsl.source import SourceText

MAX_NODES = 1_000_000
MAX_BYTES = 64 << 20

_ALL = "ALL_NODES"
_NUMBER = r"[-+]?\d{1,9}"
_VARIABLE = r'\s*(\+?[\w.]+)\s*=\s*"((?:[^"\\]|\\.)*+)"'
# For each keyword, the pattern of its arguments and the usage text for error messages.
_FORMS = {
    "JOB": (
        r"(\S+)\s+(\S+)((?:\s+(?:DIR\s+\S+|NOOP|DONE))*+)",
        "NAME FILE [DIR FOLDER] [NOOP] [DONE]",
    ),
    "PARENT": (r"(\S.*?)\sCHILD\s(.+)", "NAME... CHILD NAME..."),
    "SCRIPT": (r"(PRE|POST)\s+(\S+)\s+(.+)", "PRE|POST NAME PROGRAM [ARG...]"),
    "PRE_SKIP": (rf"(\S+)\s+({_NUMBER})", "NAME STATUS"),
    "RETRY": (
        rf"(\S+)\s+(\d{{1,9}})(?:\s+UNLESS-EXIT\s+({_NUMBER}))?",
        "NAME N [UNLESS-EXIT STATUS]",
    ),
    "VARS": (
        rf"(\S+)(?:\s+(APPEND|PREPEND)(?=\s+[^\s=]))?((?:{_VARIABLE})++)",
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
    "DOT": (r"(\S+)(?:\s+(?:DONT-UPDATE|UPDATE|OVERWRITE))*", "FILE"),
}
_UNSUPPORTED = (
    *("SPLICE", "SUBDAG", "INCLUDE", "FINAL", "PROVISIONER", "SERVICE", "SUBMIT-DESCRIPTION"),
    *("CONFIG", "ENV", "SET_JOB_ATTR", "NODE_STATUS_FILE", "JOBSTATE_LOG", "SAVE_POINT_FILE"),
    *("CONNECT", "PIN_IN", "PIN_OUT", "DATA", "REJECT"),
)


def read_graph(source: SourceText, folder: Path) -> Graph:
    """Parse a DAG. A statement may come before the JOB that it names. Raises `GramError`."""
    builder = _GraphBuilder(folder)
    statements = [(*_split(line), line) for line in statements_of(source)]
    for keyword, parts, line in sorted(statements, key=lambda statement: statement[0] != "JOB"):
        getattr(builder, keyword.lower().replace("-", "_"))(line, *parts)
    if not builder.graph.nodes:
        raise GramError(Code.EMPTY_REQUEST, f"{source.name} has no node; add JOB NAME FILE")
    builder.graph.check_acyclic()
    return builder.graph


def read_rescue_file(file: str) -> tuple[str, list[str]]:
    """Return the path of DAGMan's latest rescue file ("" if none), and the nodes it marks DONE."""
    if not (paths := sorted(glob.glob(f"{glob.escape(file)}.rescue[0-9][0-9][0-9]"))):
        return "", []
    rows = (line.text.split() for line in statements_of(SourceText.read(paths[-1], MAX_BYTES)))
    return paths[-1], [row[1] for row in rows if len(row) == 2 and row[0].upper() == "DONE"]


def _split(line: SourceLine) -> tuple[str, tuple[str, ...]]:
    word, *rest = line.text.split(maxsplit=1)
    keyword = {"NODE": "JOB"}.get(word.upper(), word.upper())
    if keyword in _UNSUPPORTED:
        raise line.error(f"{keyword} is not supported; remove it")
    if keyword not in _FORMS:
        hint = did_you_mean(keyword, _FORMS) or f"; use {', '.join(_FORMS)}"
        raise line.error(f"unknown keyword {quoted(word)}{hint}")
    if line.text.endswith("{"):
        raise line.error("an inline submit description is not supported; move it to a file")
    pattern, usage = _FORMS[keyword]
    if not (match := re.fullmatch(pattern, "".join(rest), re.IGNORECASE)):
        raise line.error(
            f"{quoted(line.text)} is invalid or not supported; write {keyword} {usage}"
        )
    return keyword, match.groups("")[:3]


class _GraphBuilder:
    """The builder of a graph, with one method for each keyword."""

    def __init__(self, folder: Path) -> None:
        self.graph, self._folder = Graph(), folder
        self._by_folded_name: dict[str, list[DagNode]] = {}

    def _node(self, line: SourceLine, name: str) -> DagNode:
        """Return the named node. Letter case is ignored if only one node then matches."""
        if node := self.graph.nodes.get(name):
            return node
        candidates = self._by_folded_name.get(name.casefold(), [])
        if len(candidates) == 1:
            return candidates[0]
        hint = did_you_mean(name, self.graph.nodes) or "; add a JOB line for it"
        raise line.error(f"there is no node {quoted(name)}{hint}")

    def _nodes(self, line: SourceLine, name: str) -> Iterable[DagNode]:
        return self.graph.nodes.values() if name.upper() == _ALL else [self._node(line, name)]

    def job(self, line: SourceLine, name: str, file: str, options: str) -> None:
        if earlier := self.graph.nodes.get(name):
            raise line.error(
                f"line {earlier.line.number} has a node {quoted(name)} too; rename one"
            )
        if name.upper() in (_ALL, "PARENT", "CHILD"):
            raise line.error(f"{name} is a keyword; give the node another name")
        if len(self.graph.nodes) >= MAX_NODES:
            raise line.error(f"a DAG has at most {MAX_NODES:,} nodes; split it")
        node = self.graph.nodes[name] = DagNode(name, file, line, self._folder)
        self._by_folded_name.setdefault(name.casefold(), []).append(node)
        words = iter(options.split())
        for word in map(str.upper, words):
            node.folder = self._folder / next(words) if word == "DIR" else node.folder
            node.is_noop |= word == "NOOP"
            node.is_done |= word == "DONE"

    def parent(self, line: SourceLine, *ends: str) -> None:
        parents, children = (
            [*dict.fromkeys(self._node(line, name) for name in end.split())] for end in ends
        )
        link = ParentLink(parents, children, line)
        self.graph.links.append(link)
        for node in parents:
            node.child_links.append(link)
        for node in children:
            node.parent_links.append(link)

    def script(self, line: SourceLine, when: str, name: str, command: str) -> None:
        for node in self._nodes(line, name):
            node.scripts[when.upper()] = NodeScript(tuple(command.split()), line)

    def pre_skip(self, line: SourceLine, name: str, status: str) -> None:
        for node in self._nodes(line, name):
            node.skip_on = int(status)

    def retry(self, line: SourceLine, name: str, count: str, unless: str) -> None:
        for node in self._nodes(line, name):
            node.retries, node.unless_exit = int(count), int(unless) if unless else None

    def vars(self, line: SourceLine, name: str, when: str, text: str) -> None:
        pairs = (
            (re.sub(r"^\+", "MY.", key), re.sub(r'\\(["\\])', r"\1", value))
            for key, value in re.findall(_VARIABLE, text)
        )
        macros = {key.lower(): Macro(key, value, line) for key, value in pairs}
        for node in self._nodes(line, name):
            (node.overrides if when.upper() == "APPEND" else node.variables).update(macros)

    def priority(self, line: SourceLine, name: str, number: str) -> None:
        for node in self._nodes(line, name):
            node.priority = int(number)

    def done(self, line: SourceLine, name: str) -> None:
        self._node(line, name).is_done = True

    def abort_dag_on(self, line: SourceLine, name: str, result: str, status: str) -> None:
        for node in self._nodes(line, name):
            node.abort = AbortRule(int(result), int(status) if status else int(result) % 256)

    def category(self, line: SourceLine, name: str, category: str) -> None:
        for node in self._nodes(line, name):
            node.category = category.casefold()

    def maxjobs(self, _line: SourceLine, category: str, count: str) -> None:
        self.graph.max_jobs[category.casefold()] = int(count)

    def dot(self, _line: SourceLine, file: str) -> None:
        self.graph.dot_file = file
