"""The graph of a DAG: its nodes and their dependencies."""

import enum
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from clients.condor.dag.config import DagConfig
from clients.condor.macros import Macro
from clients.lines import SourceLine
from rsl.errors import printable
from rsl.source import SourceText

SUB_DAG_SEPARATOR = "/"

_MAX_SHOWN = 10


class NodeKind(enum.Enum):
    """The keyword that defines a node."""

    JOB = enum.auto()
    SUBDAG = enum.auto()
    FINAL = enum.auto()
    SERVICE = enum.auto()


class DagStatus(enum.IntEnum):
    """DAGMan's values of $DAG_STATUS."""

    OK = 0
    NODE_FAILED = 2
    ABORTED = 3
    REMOVED = 4


@dataclass(frozen=True)
class NodeScript:
    words: tuple[str, ...]
    line: SourceLine
    defer_on: int | None = None  # the exit status after which the script runs again
    defer_seconds: int = 0
    debug_file: str = ""
    debug_streams: str = ""  # STDOUT, STDERR or ALL


@dataclass(frozen=True)
class AbortRule:
    """A node's ABORT-DAG-ON rule."""

    result: int  # the node's result that aborts the DAG
    status: int  # the DAG's exit status
    dag_status: DagStatus


@dataclass(frozen=True)
class StatusFileRule:
    """A DAG's NODE_STATUS_FILE statement."""

    path: Path
    seconds: int
    always_updates: bool


@dataclass(eq=False)
class DagNode:
    name: str  # unique in the workflow, as it starts with the names of enclosing sub-DAGs
    file: str
    line: SourceLine
    folder: Path
    graph: "Graph" = field(repr=False)
    kind: NodeKind = NodeKind.JOB
    description: SourceText | None = None  # an inline submit description, which replaces `file`
    is_noop: bool = False
    is_done: bool = False
    scripts: dict[str, NodeScript] = field(default_factory=dict)  # by PRE and POST
    skip_on: int | None = None  # the PRE script's exit status that skips the node
    retries: int = 0
    unless_exit: int | None = None
    priority: int = 0
    category: str = ""
    abort: AbortRule | None = None
    variables: dict[str, Macro] = field(default_factory=dict)
    overrides: dict[str, Macro] = field(default_factory=dict)  # from VARS APPEND
    parent_links: list["ParentLink"] = field(default_factory=list)
    child_links: list["ParentLink"] = field(default_factory=list)

    @property
    def local_name(self) -> str:
        """Return the node's name within its own DAG, which is the value of $JOB."""
        return self.name.removeprefix(self.graph.prefix)

    @property
    def is_ordinary(self) -> bool:
        """True unless this is a FINAL or SERVICE node."""
        return self.kind in (NodeKind.JOB, NodeKind.SUBDAG)

    @property
    def has_earlier_step(self) -> bool:
        """True if a script or a node of its DAG runs first, and so may write this node's files."""
        return bool("PRE" in self.scripts or self.parent_links or self.kind is NodeKind.FINAL)

    @property
    def has_successor(self) -> bool:
        """True if another node waits for this one, and so may need its results."""
        return any(
            node.child_links or node.graph.final not in (None, node) for node in self.with_owners()
        )

    def with_owners(self) -> Iterator["DagNode"]:
        """Yield this node and the SUBDAG nodes that enclose it, the innermost first."""
        node: DagNode | None = self
        while node:
            yield node
            node = node.graph.owner

    def peers(self, name: str) -> tuple["DagNode", "DagNode | None"]:
        """Return the two nodes of one DAG that are, or enclose, this node and the named one.

        The second is None if that DAG no longer has such a node.
        """
        own = next(node for node in self.with_owners() if name.startswith(node.graph.prefix))
        return own, own.graph.node_enclosing(name)

    def comes_after(self, name: str) -> bool:
        """True if the named node is this one, or must be done before this one starts."""
        own, other = self.peers(name)
        if other is None or other.kind is NodeKind.SERVICE:
            return name == self.name
        return own.kind is NodeKind.FINAL or other in own.with_ancestors()

    def with_ancestors(self) -> Iterator["DagNode"]:
        """Yield this node and its ancestors, the nearest first. A node may be repeated."""
        nodes, seen = [self], set[ParentLink]()
        for node in nodes:
            yield node
            nodes += (
                parent for link in node.parent_links if link not in seen for parent in link.parents
            )
            seen.update(node.parent_links)


@dataclass(eq=False)
class ParentLink:
    """One PARENT line. It is kept whole, because separate edges could number in the millions."""

    parents: list[DagNode]
    children: list[DagNode]
    line: SourceLine


@dataclass(eq=False)
class Graph:
    """One DAG with its splices. A sub-DAG is a graph of its own."""

    file: str
    folder: Path
    owner: DagNode | None = None  # the SUBDAG node that runs this DAG
    nodes: dict[str, DagNode] = field(default_factory=dict)
    links: list[ParentLink] = field(default_factory=list)
    final: DagNode | None = None
    max_jobs: dict[str, int] = field(default_factory=dict)  # by category
    config: DagConfig = field(default_factory=DagConfig)
    environment: dict[str, str] = field(default_factory=dict)  # from ENV SET
    dot_file: Path | None = None
    status_file: StatusFileRule | None = None
    notices: list[str] = field(default_factory=list)  # about what is ignored

    @property
    def prefix(self) -> str:
        """Return the text with which the names of this DAG's nodes start."""
        return self.owner.name + SUB_DAG_SEPARATOR if self.owner else ""

    def node_enclosing(self, name: str) -> DagNode | None:
        """Return the named node, or the SUBDAG node of this graph that encloses it."""
        return self.nodes.get(name) or self.sub_dag_enclosing(name)

    def sub_dag_enclosing(self, name: str) -> DagNode | None:
        while name := name.rpartition(SUB_DAG_SEPARATOR)[0]:
            if (node := self.nodes.get(name)) and node.kind is NodeKind.SUBDAG:
                return node
        return None

    def check_acyclic(self) -> None:
        """Raise `GramError` if the graph has a cycle, naming the line that closes it."""
        counter = DependencyCounter(self)
        ready = [node for node in self.nodes.values() if not node.parent_links]
        remaining = set(self.nodes.values())
        while ready:
            node = ready.pop()
            remaining.remove(node)
            ready += counter.finish(node)
        if not remaining:
            return
        trail: dict[DagNode, ParentLink] = {}
        node = next(start for start in self.nodes.values() if start in remaining)
        while node not in trail:
            trail[node] = next(
                link for link in node.parent_links if not remaining.isdisjoint(link.parents)
            )
            node = next(parent for parent in trail[node].parents if parent in remaining)
        cycle = list(trail)[list(trail).index(node) :][::-1]
        line = max((trail[member].line for member in cycle), key=lambda link_line: link_line.number)
        names = [member.name for member in cycle[:_MAX_SHOWN]]
        ellipsis = ["..."] if len(cycle) > _MAX_SHOWN else []
        path = printable(" -> ".join([*names, *ellipsis, cycle[0].name]))
        raise line.error(f"this closes a cycle, {path}; remove one of its links")

    def as_dot(self, colours: dict[str, str]) -> str:
        lines = ["digraph workflow {", "  node [shape=box, style=filled, fillcolor=white];"]
        for name, node in self.nodes.items():
            colour = f" [fillcolor={colours[name]}]" if name in colours else ""
            lines.append(f"  {double_quoted(node.local_name)}{colour};")
        for link in self.links:
            ends = (
                "{" + " ".join(double_quoted(node.local_name) for node in end) + "}"
                for end in (link.parents, link.children)
            )
            lines.append(f"  {' -> '.join(ends)};")
        return "\n".join([*lines, "}\n"])


class DependencyCounter:
    """A count, for each node, of the dependencies that have not finished."""

    def __init__(self, graph: Graph) -> None:
        self._parents_left = {link: len(link.parents) for link in graph.links}
        self._links_left = {node: len(node.parent_links) for node in graph.nodes.values()}

    def finish(self, node: DagNode) -> list[DagNode]:
        """Count a node as done, and return the children that have become ready."""
        ready = []
        for link in node.child_links:
            self._parents_left[link] -= 1
            for child in () if self._parents_left[link] else link.children:
                self._links_left[child] -= 1
                if not self._links_left[child]:
                    ready.append(child)
        return ready


def double_quoted(name: str) -> str:
    """Return the text as a string of Graphviz or of ClassAds, which escape alike."""
    return '"' + printable(name).replace("\\", "\\\\").replace('"', '\\"') + '"'
