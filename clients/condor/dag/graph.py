"""A workflow: its nodes, and what must come before what."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from clients.condor.macros import Macro
from clients.lines import Line
from rsl.errors import printable

_MOST_SHOWN = 10


@dataclass(frozen=True)
class Script:
    words: tuple[str, ...]
    line: Line


@dataclass(frozen=True)
class Abort:
    on: int
    status: int


@dataclass(eq=False)
class Node:
    name: str
    file: str
    line: Line
    folder: Path
    is_noop: bool = False
    is_done: bool = False
    scripts: dict[str, Script] = field(default_factory=dict)  # by PRE and POST
    skip_on: int | None = None
    retries: int = 0
    unless_exit: int | None = None
    priority: int = 0
    category: str = ""
    abort: Abort | None = None
    variables: dict[str, Macro] = field(default_factory=dict)
    overrides: dict[str, Macro] = field(default_factory=dict)
    above: list["Link"] = field(default_factory=list)
    below: list["Link"] = field(default_factory=list)

    def comes_after(self, name: str) -> bool:
        """Return True if the named node is this one, or must be done before this one starts."""
        return any(each.name == name for each in self.with_ancestors())

    def with_ancestors(self) -> Iterator["Node"]:
        """Yield this node and all above it, the nearest first. Some may come more than once."""
        nodes, seen = [self], set[Link]()
        for node in nodes:
            yield node
            nodes += (each for link in node.above if link not in seen for each in link.parents)
            seen.update(node.above)


@dataclass(eq=False)
class Link:
    """One PARENT line. A thousand parents of a thousand children are not a million edges."""

    parents: list[Node]
    children: list[Node]
    line: Line


@dataclass
class Graph:
    nodes: dict[str, Node] = field(default_factory=dict)
    links: list[Link] = field(default_factory=list)
    max_jobs: dict[str, int] = field(default_factory=dict)  # by category
    dot_file: str | None = None

    def check_acyclic(self) -> None:
        """Raises `GramError` at the line that closes a cycle."""
        countdown = Countdown(self)
        free = [node for node in self.nodes.values() if not node.above]
        left = set(self.nodes.values())
        while free:
            left.remove(node := free.pop())
            free += countdown.finish(node)
        if not left:
            return
        trail: dict[Node, Link] = {}
        node = next(each for each in self.nodes.values() if each in left)
        while node not in trail:
            trail[node] = next(link for link in node.above if not left.isdisjoint(link.parents))
            node = next(each for each in trail[node].parents if each in left)
        cycle = list(trail)[list(trail).index(node) :][::-1]
        line = max((trail[each].line for each in cycle), key=lambda each: each.number)
        names = [each.name for each in cycle[:_MOST_SHOWN]] + ["..."] * (len(cycle) > _MOST_SHOWN)
        path = printable(" -> ".join([*names, cycle[0].name]))
        raise line.fault(f"this closes a cycle, {path}; remove one of its links")

    def as_dot(self, colours: dict[str, str]) -> str:
        lines = ["digraph workflow {", "  node [shape=box, style=filled, fillcolor=white];"]
        for name in self.nodes:
            colour = f" [fillcolor={colours[name]}]" if name in colours else ""
            lines.append(f"  {_dot_name(name)}{colour};")
        for link in self.links:
            ends = (
                "{" + " ".join(_dot_name(each.name) for each in end) + "}"
                for end in (link.parents, link.children)
            )
            lines.append(f"  {' -> '.join(ends)};")
        return "\n".join([*lines, "}\n"])


class Countdown:
    def __init__(self, graph: Graph) -> None:
        self._parents_left = {link: len(link.parents) for link in graph.links}
        self._links_left = {node: len(node.above) for node in graph.nodes.values()}

    def finish(self, node: Node) -> list[Node]:
        """Those that this sets free."""
        free = []
        for link in node.below:
            self._parents_left[link] -= 1
            for child in () if self._parents_left[link] else link.children:
                self._links_left[child] -= 1
                free += [child] * (not self._links_left[child])
        return free


def _dot_name(name: str) -> str:
    return '"' + printable(name).replace("\\", "\\\\").replace('"', '\\"') + '"'
