"""The record of which node produced which file."""

import os
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from clients.condor.dag.graph import DagNode
from clients.condor.dag.journal import DagJournal
from clients.jobs.file_grants import sources_of
from gram.errors import Code, GramError
from gram.locations import matches
from rsl.errors import printable
from rsl.tree import Request


class NodeResults:
    """The record that keeps a node from overwriting another's result, or reading a wrong input."""

    def __init__(self, journal: DagJournal) -> None:
        self._journal = journal
        self._producers: dict[str, str] = {}  # the name of a node, by the real path of its result
        self._renamed = defaultdict[str, dict[str, str]](dict)  # by planned path, then by node
        for entry in journal.results:
            self._add_paths(entry["by"], entry["places"])

    def is_protected(self, node: DagNode, path: Path) -> bool:
        """True if the path is a result of a node that is not this node or one of its ancestors."""
        return not node.comes_after(self._producers.get(os.path.realpath(path), node.name))

    def claim(self, node: DagNode, path: Path) -> None:
        """Record that a node produced a file, as the file arrives. Any thread may call this."""
        self._producers[os.path.realpath(path)] = node.name

    def record(self, node: DagNode, places: Mapping[Path, Path]) -> None:
        """Store where a job's results were saved. `places` maps planned paths to actual ones."""
        if real := {os.path.realpath(old): os.path.realpath(new) for old, new in places.items()}:
            self._journal.add_results(node.name, real)
            self._add_paths(node.name, real)

    def _add_paths(self, name: str, places: Mapping[str, str]) -> None:
        for planned, actual in places.items():
            self._producers[actual] = name
            if planned != actual:
                self._renamed[planned][name] = actual

    def check_inputs(self, node: DagNode, request: Request) -> None:
        """Raise `GramError` if an input should be an ancestor's result, but is another file."""
        for source, pattern in sources_of(request) if self._renamed else ():
            top = Path(os.path.realpath(source))
            for path in (planned for planned in self._renamed if Path(planned).is_relative_to(top)):
                if not pattern or matches(Path(path).relative_to(top).parts[0], pattern):
                    self._check_input(node, path)

    def _check_input(self, node: DagNode, path: str) -> None:
        ancestors = {other.name: other for other in node.with_ancestors() if other is not node}
        producer = ancestors.get(self._producers.get(path, ""))
        for name in ancestors.keys() & self._renamed[path].keys():
            actual = self._renamed[path][name]
            if os.path.lexists(actual) and not (producer and producer.comes_after(name)):
                message = (
                    f"its input {path} is not the file that {name} made, which was saved as "
                    f"{os.path.basename(actual)}; rename or remove that, and repeat the command"
                )
                raise GramError(Code.STAGING_IN, printable(message))
