"""The graph of a DAG: its nodes and their dependencies."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from clients.condor.macros import Macro
from clients.lines import SourceLine
from rsl.errors import printable

_MAX_SHOWN = 10


@dataclass(frozen=True)
class NodeScript:
    words: tuple[str, ...]
    line: SourceLine


@dataclass(frozen=True)
class AbortRule:
    """A node's ABORT-DAG-ON rule."""

    result: int  # the node's result that aborts the DAG
    status: int  # the command's exit status


@dataclass(eq=False)
class DagNode:
    name: str
    file: str
    line: SourceLine
    folder: Path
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

    def comes_after(self, name: str) -> bool:
        """True if the named node is this one, or must be done before this one starts."""
        return any(node.name == name for node in self.with_ancestors())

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


@dataclass
class Graph:
    nodes: dict[str, DagNode] = field(default_factory=dict)
    links: list[ParentLink] = field(default_factory=list)
    max_jobs: dict[str, int] = field(default_factory=dict)  # by category
    dot_file: str | None = None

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
        for name in self.nodes:
            colour = f" [fillcolor={colours[name]}]" if name in colours else ""
            lines.append(f"  {_dot_name(name)}{colour};")
        for link in self.links:
            ends = (
                "{" + " ".join(_dot_name(node.name) for node in end) + "}"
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


def _dot_name(name: str) -> str:
    return '"' + printable(name).replace("\\", "\\\\").replace('"', '\\"') + '"'
