"""The parser of DAGMan files, which builds a graph from statements. Each error names its line."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from clients.condor.dag.config import read_config
from clients.condor.dag.graph import (
    AbortRule,
    DagNode,
    DagStatus,
    Graph,
    NodeKind,
    NodeScript,
    ParentLink,
    StatusFileRule,
)
from clients.condor.dag.syntax import (
    NODE_KEYWORDS,
    PATH,
    VARIABLE,
    DagReader,
    DagStatement,
    LimitExceeded,
    OnFault,
    raise_fault,
    read_named_file,
    unquoted,
)
from clients.condor.macros import Macro
from clients.lines import SourceLine
from gram.errors import Code, GramError
from gram.request_text import is_submit_file
from rsl.errors import did_you_mean, printable, quoted
from rsl.source import SourceText

MAX_NODES = 1_000_000

_ALL = "ALL_NODES"
_MAX_SUGGESTIONS = 20  # Each compares a name with those of all nodes.
_STATUS_SECONDS = 60
# Statements are applied in this order, so that a name may be used before it is defined.
_ORDER = {"CONFIG": 0, "SUBMIT-DESCRIPTION": 0, **dict.fromkeys(NODE_KEYWORDS, 1)}
_NOT_IN_SPLICES = ("CONFIG", "ENV", "DOT", "NODE_STATUS_FILE")
# Each value says why a statement can be ignored.
_IGNORED = {
    "SET_JOB_ATTR": "it describes DAGMan's own job, and there is none",
    "JOBSTATE_LOG": "that log is not written; NODE_STATUS_FILE shows the progress",
    "SAVE_POINT_FILE": "no save file is written; to repeat a part, use --fresh with DONE lines",
}


def read_graph(
    source: SourceText,
    folder: Path,
    on_fault: OnFault = raise_fault,
    owner: DagNode | None = None,
    other_nodes: int = 0,
) -> Graph:
    """Parse a DAG, and pass each fault to `on_fault`. Raises `LimitExceeded`.

    `owner` is the node of a sub-DAG, and `other_nodes` is the size of the rest of its workflow.
    """
    graph = Graph(source.name, folder, owner)
    graph.environment |= owner.graph.environment if owner else {}
    reader = DagReader(source, folder, on_fault)
    builder = _GraphBuilder(_Build(graph, reader, on_fault, MAX_NODES - other_nodes), folder, "")
    builder.add(source)
    graph.max_jobs = builder.max_jobs
    for node in graph.nodes.values():
        node.priority += owner.priority if owner else 0
        if sub_dag := graph.sub_dag_enclosing(node.name):
            message = f"this name is reserved for the nodes of {quoted(sub_dag.local_name)}"
            on_fault(node.line.error(f"{message}; rename the node"))
    # A script that writes a sub-DAG may have found nothing to do.
    if not (graph.nodes or owner or reader.faulty_names):
        on_fault(GramError(Code.EMPTY_REQUEST, f"{source.name} has no node; add JOB NAME FILE"))
    with reader.noting_faults():
        graph.check_acyclic()
    return graph


@dataclass
class _Build:
    """What the builders of a DAG and of its splices share."""

    graph: Graph
    reader: DagReader
    on_fault: OnFault
    max_nodes: int
    config_path: str = ""
    suggestions: int = 0
    ignored: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class _Splice:
    line: SourceLine
    first_nodes: list[DagNode]  # those without parents in the splice
    last_nodes: list[DagNode]  # those without children in the splice


class _GraphBuilder:
    """The builder of a DAG or of one splice, with one method for each keyword."""

    def __init__(self, build: _Build, folder: Path, scope: str) -> None:
        """`scope` has the names of the enclosing splices, each followed by a plus sign."""
        self._build, self._graph, self._folder, self._scope = build, build.graph, folder, scope
        self._named: dict[str, DagNode | _Splice] = {}
        self._by_folded_name: dict[str, list[DagNode | _Splice]] = {}
        self._descriptions: dict[str, SourceText] = {}
        self._file_numbers: dict[DagNode, int] = {}  # of the nodes that ALL_NODES can mean
        self._files_opened = 0  # before the statement that is being applied
        self.nodes: list[DagNode] = []  # including those of its splices
        self.max_jobs: dict[str, int] = {}

    def add(self, source: SourceText) -> None:
        statements = self._build.reader.statements(source, self._folder)
        for statement in sorted(statements, key=lambda each: _ORDER.get(each.keyword, 2)):
            with self._build.reader.noting_faults():
                self._apply(statement)

    def _apply(self, statement: DagStatement) -> None:
        keyword, line, arguments, description, _, self._files_opened = statement
        if keyword in _IGNORED:
            self._ignore(line, keyword, _IGNORED[keyword])
        elif self._scope and keyword in _NOT_IN_SPLICES:
            self._ignore(line, f"{keyword} in a splice", "it applies only to a whole DAG")
        elif keyword in NodeKind.__members__:
            self._add_node(statement)
        elif keyword == "SUBMIT-DESCRIPTION":
            self._add_description(line, arguments[0], description)
        else:
            getattr(self, keyword.lower().replace("-", "_"))(line, *arguments)

    def _ignore(self, line: SourceLine, what: str, reason: str) -> None:
        if what not in self._build.ignored:
            self._build.ignored.add(what)
            self._graph.notices.append(line.locate(f"{what} is ignored: {reason}"))

    def _find(self, line: SourceLine, name: str) -> DagNode | _Splice | None:
        """Return what has a name. Letter case is ignored if only one name then matches."""
        full_name = self._graph.prefix + self._scope + name
        if found := self._named.get(name) or self._graph.nodes.get(full_name):
            return found
        candidates = self._by_folded_name.get(name.casefold(), [])
        if len(candidates) == 1:
            return candidates[0]
        if name not in self._build.reader.faulty_names:
            self._build.suggestions += 1
            known = self._named if self._build.suggestions <= _MAX_SUGGESTIONS else {}
            hint = did_you_mean(name, known) or "; add a JOB line for it"
            self._build.on_fault(line.error(f"there is no node {quoted(name)}{hint}"))
        return None

    def _nodes(self, line: SourceLine, name: str, *refused: NodeKind) -> Iterable[DagNode]:
        """Return the nodes that a name stands for. A node of a `refused` kind is an error."""
        if name.upper() == _ALL:
            # As under DAGMan, it does not reach into a later INCLUDE.
            numbers = self._file_numbers.items()
            return (node for node, number in numbers if number <= self._files_opened)
        found = self._find(line, name)
        if isinstance(found, _Splice):
            raise line.error(
                f"{quoted(name)} is a splice, which only PARENT and CHILD can name; "
                "move this line into its file, or make it a SUBDAG"
            )
        if found and found.kind in refused:
            raise _special_node_error(line, found)
        return [found] if found else []

    def _define(self, name: str, new: DagNode | _Splice) -> None:
        full_name = self._graph.prefix + self._scope + name
        if earlier := self._named.get(name) or self._graph.nodes.get(full_name):
            file = "" if earlier.line.file == new.line.file else f" of {earlier.line.file}"
            place = printable(f"line {earlier.line.number}{file}")
            raise new.line.error(f"{place} has a node {quoted(name)} too; rename one")
        if name.upper() in (_ALL, "PARENT", "CHILD"):
            raise new.line.error(f"{name} is a keyword; give the node another name")
        self._named[name] = new
        self._by_folded_name.setdefault(name.casefold(), []).append(new)

    def _add_description(self, line: SourceLine, name: str, text: SourceText | None) -> None:
        if name in self._descriptions or text is None:
            raise line.error(f"another submit description is named {quoted(name)}; rename one")
        self._descriptions[name] = _with_queue(text)

    def _add_node(self, statement: DagStatement) -> None:
        keyword, line, (name, file, options), description, file_number, _ = statement
        graph, kind, file = self._graph, NodeKind[keyword], unquoted(file)
        if len(graph.nodes) >= self._build.max_nodes:
            raise LimitExceeded(line, f"a workflow has at most {MAX_NODES:,} nodes; split it")
        node = DagNode(graph.prefix + self._scope + name, file, line, self._folder, graph, kind)
        if kind is not NodeKind.SUBDAG:
            node.description = (
                _with_queue(description) if description else self._descriptions.get(file)
            )
        words = iter(re.findall(PATH, options))
        for word in map(str.upper, words):
            node.folder = self._folder / unquoted(next(words)) if word == "DIR" else node.folder
            node.is_noop |= word == "NOOP"
            node.is_done |= word == "DONE"
        self._define(name, node)
        graph.nodes[node.name] = node
        self.nodes.append(node)
        if node.is_ordinary:
            self._file_numbers[node] = file_number
        else:
            self._add_special_node(node)

    def _add_special_node(self, node: DagNode) -> None:
        if self._scope:
            message = f"a splice cannot have a {node.kind.name} node"
            raise node.line.error(f"{message}; move it to the outer DAG, or use SUBDAG")
        if node.is_done:
            raise node.line.error(f"a {node.kind.name} node cannot be DONE; use NOOP")
        if node.kind is NodeKind.FINAL:
            if self._graph.final:
                name = quoted(self._graph.final.local_name)
                raise node.line.error(f"{name} is the FINAL node already; remove one of them")
            self._graph.final = node

    def splice(self, line: SourceLine, name: str, file: str, subfolder: str) -> None:
        splice, folder = _Splice(line, [], []), self._folder / unquoted(subfolder)
        self._define(name, splice)
        inner = _GraphBuilder(self._build, folder, f"{self._scope}{name}+")
        with self._build.reader.nested(line, file, folder) as source:
            inner.add(source)
        splice.first_nodes.extend(node for node in inner.nodes if not node.parent_links)
        splice.last_nodes.extend(node for node in inner.nodes if not node.child_links)
        self.nodes += inner.nodes
        for category, count in inner.max_jobs.items():
            self.max_jobs.setdefault(category, count)

    def _linked(self, line: SourceLine, names: str, *, are_parents: bool) -> list[DagNode]:
        nodes: list[DagNode] = []
        for found in (self._find(line, name) for name in dict.fromkeys(names.split())):
            if isinstance(found, _Splice):
                nodes += found.last_nodes if are_parents else found.first_nodes
            elif found and not found.is_ordinary:
                raise _special_node_error(line, found)
            elif found:
                nodes.append(found)
        return list(dict.fromkeys(nodes))

    def parent(self, line: SourceLine, parent_names: str, child_names: str) -> None:
        parents = self._linked(line, parent_names, are_parents=True)
        children = self._linked(line, child_names, are_parents=False)
        if not (parents and children):
            return
        link = ParentLink(parents, children, line)
        self._graph.links.append(link)
        for node in parents:
            node.child_links.append(link)
        for node in children:
            node.parent_links.append(link)

    def script(self, line: SourceLine, *arguments: str) -> None:
        status, seconds, file, streams, when, name, program, args = arguments
        script = NodeScript(
            (unquoted(program), *args.split()),
            line,
            defer_on=int(status) if status else None,
            defer_seconds=int(seconds or 0),
            debug_file=unquoted(file),
            debug_streams=streams.upper(),
        )
        for node in self._nodes(line, name):
            if when.upper() == "HOLD":
                self._ignore(line, "SCRIPT HOLD", "gramway runs no script when a job is held")
            else:
                node.scripts[when.upper()] = script

    def pre_skip(self, line: SourceLine, name: str, status: str) -> None:
        for node in self._nodes(line, name):
            node.skip_on = int(status)

    def retry(self, line: SourceLine, name: str, count: str, unless: str) -> None:
        for node in self._nodes(line, name, NodeKind.FINAL):
            node.retries, node.unless_exit = int(count), int(unless) if unless else None

    def vars(self, line: SourceLine, name: str, when: str, text: str) -> None:
        pairs = (
            (re.sub(r"^\+", "MY.", key), re.sub(r'\\(["\\])', r"\1", value))
            for key, value in re.findall(VARIABLE, text)
        )
        macros = {key.lower(): Macro(key, value, line) for key, value in pairs}
        appends = when.upper() == "APPEND" if when else self._graph.config.default_append_vars
        for node in self._nodes(line, name):
            (node.overrides if appends else node.variables).update(macros)

    def priority(self, line: SourceLine, name: str, number: str) -> None:
        for node in self._nodes(line, name, NodeKind.FINAL):
            node.priority = int(number)

    def done(self, line: SourceLine, name: str) -> None:
        for node in self._nodes(line, name, NodeKind.FINAL, NodeKind.SERVICE):
            node.is_done = True

    def abort_dag_on(self, line: SourceLine, name: str, result: str, status: str) -> None:
        dag_status = DagStatus.OK if status and not int(status) else DagStatus.ABORTED
        rule = AbortRule(int(result), int(status or result) % 256, dag_status)
        for node in self._nodes(line, name, NodeKind.FINAL):
            node.abort = rule

    def _category(self, name: str) -> str:
        """Return a category's full name. One that starts with a plus sign spans all splices."""
        return name.casefold() if name.startswith("+") else self._scope + name.casefold()

    def category(self, line: SourceLine, name: str, category: str) -> None:
        for node in self._nodes(line, name, NodeKind.FINAL):
            node.category = self._category(category)

    def maxjobs(self, _line: SourceLine, category: str, count: str) -> None:
        self.max_jobs[self._category(category)] = int(count)

    def dot(self, _line: SourceLine, file: str) -> None:
        self._graph.dot_file = self._folder / unquoted(file)

    def node_status_file(self, _line: SourceLine, file: str, seconds: str, always: str) -> None:
        path = self._folder / unquoted(file)
        rule = StatusFileRule(path, int(seconds or _STATUS_SECONDS), bool(always))
        self._graph.status_file = self._graph.status_file or rule

    def config(self, line: SourceLine, file: str) -> None:
        path = self._folder / unquoted(file)
        if self._build.config_path not in ("", os.path.realpath(path)):
            raise line.error("a DAG has only one CONFIG file; merge them")
        if not self._build.config_path:
            self._build.config_path = os.path.realpath(path)
            source = read_named_file(line, path)
            self._graph.config = read_config(source, self._graph.notices, self._build.on_fault)

    def env(self, line: SourceLine, action: str, text: str) -> None:
        if action.upper() == "GET":  # Scripts and submit files see all variables anyway.
            return
        for setting in filter(None, map(str.strip, text.split(";"))):
            if not (match := re.fullmatch(r"([^\s=\"']+)\s*=\s*(.*)", setting)):
                raise line.error(f"{quoted(setting)} is invalid; write ENV SET NAME=VALUE;...")
            self._graph.environment[match[1]] = match[2]


def _special_node_error(line: SourceLine, node: DagNode) -> GramError:
    return line.error(
        f"{line.text.split()[0].upper()} cannot name the {node.kind.name} node "
        f"{quoted(node.local_name)}; remove that name, or make the node a JOB"
    )


def _with_queue(description: SourceText) -> SourceText:
    """Return an inline submit description that queues one job, unless it queues its own."""
    if is_submit_file(description.text):
        return description
    return SourceText(description.name, f"{description.text}\nqueue", description.first_line)
