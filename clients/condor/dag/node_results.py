"""The record of which node produced which file."""

import os
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from clients.condor.dag.graph import DagNode, NodeKind
from clients.condor.dag.journal import DagJournal, NodeRecord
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
        producer = self._producers.get(os.path.realpath(path), node.name)
        return not (node.comes_after(producer) or self._is_from_earlier_pass(node, producer))

    def _is_from_earlier_pass(self, node: DagNode, producer: str) -> bool:
        """True if the producer is a FINAL node, or in a sub-DAG, that has yet to run again."""
        own, other = node.peers(producer)
        if other is None:
            return own.graph.owner is not None
        is_repeated = own.graph.owner is not None or other.kind is NodeKind.FINAL
        return is_repeated and self._journal.records.get(other.name) in (None, NodeRecord())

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
        for name, actual in self._renamed[path].items():
            is_expected = name != node.name and node.comes_after(name) and os.path.lexists(actual)
            if is_expected and not self._is_superseded(node, path, name):
                message = (
                    f"its input {path} is not the file that {name} made, which was saved as "
                    f"{os.path.basename(actual)}; rename or remove that, and repeat the command"
                )
                raise GramError(Code.STAGING_IN, printable(message))

    def _is_superseded(self, node: DagNode, path: str, name: str) -> bool:
        """True if the file at `path` comes from a node between the named one and `node`."""
        producer = self._producers.get(path, node.name)
        if producer == node.name or not node.comes_after(producer):
            return False
        peer = node.peers(producer)[1]
        # The order inside a sub-DAG that has ended is no longer known.
        is_unknown = producer != name and peer is node.peers(name)[1]
        return peer is not None and not is_unknown and peer.comes_after(name)
