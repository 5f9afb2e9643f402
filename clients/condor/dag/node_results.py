"""Which node has made which file, so that none replaces or reads the wrong one."""

import os
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from clients.condor.dag.graph import Node
from clients.condor.dag.journal import Journal
from clients.jobs.file_grants import sources_of
from gram.errors import Code, GramError
from gram.locations import matches
from rsl.errors import printable
from rsl.tree import Request


class NodeResults:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._makers: dict[str, str] = {}  # the name of a node, by the real path of its result
        self._set_aside = defaultdict[str, dict[str, str]](dict)  # by planned path, then by node
        for entry in journal.results:
            self._learn(entry["by"], entry["places"])

    def is_protected(self, node: Node, path: Path) -> bool:
        """Return True for a result of a node that is not above this one."""
        return not node.comes_after(self._makers.get(os.path.realpath(path), node.name))

    def claim(self, node: Node, path: Path) -> None:
        """Note a result as it arrives. Any thread may call this."""
        self._makers[os.path.realpath(path)] = node.name

    def record(self, node: Node, places: Mapping[Path, Path]) -> None:
        """Store where a job's results have gone, each by the path that was planned for it."""
        if real := {os.path.realpath(old): os.path.realpath(new) for old, new in places.items()}:
            self._journal.note_results(node.name, real)
            self._learn(node.name, real)

    def _learn(self, name: str, places: Mapping[str, str]) -> None:
        for planned, actual in places.items():
            self._makers[actual] = name
            if planned != actual:
                self._set_aside[planned][name] = actual

    def check_inputs(self, node: Node, request: Request) -> None:
        """Raise `GramError` if an input should be a result from above, but is another file."""
        for source, pattern in sources_of(request) if self._set_aside else ():
            top = Path(os.path.realpath(source))
            for path in (each for each in self._set_aside if Path(each).is_relative_to(top)):
                if not pattern or matches(Path(path).relative_to(top).parts[0], pattern):
                    self._check_input(node, path)

    def _check_input(self, node: Node, path: str) -> None:
        above = {each.name: each for each in node.with_ancestors() if each is not node}
        maker = above.get(self._makers.get(path, ""))
        for name in above.keys() & self._set_aside[path].keys():
            actual = self._set_aside[path][name]
            if os.path.lexists(actual) and not (maker and maker.comes_after(name)):
                message = (
                    f"its input {path} is not the file that {name} made, which was saved as "
                    f"{os.path.basename(actual)}; rename or remove that, and repeat the command"
                )
                raise GramError(Code.STAGING_IN, printable(message))
