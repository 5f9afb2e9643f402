"""The reading of the DAG that a SUBDAG node runs."""

import os
from collections.abc import Iterator, Set

from clients.condor.dag.graph import DagNode, Graph, NodeKind
from clients.condor.dag.parser import read_graph
from clients.condor.dag.syntax import MAX_BYTES, OnFault, raise_fault, read_named_file
from gram.errors import GramError
from rsl.errors import quoted

MAX_DEPTH = 32


def read_sub_dag(node: DagNode, other_nodes: int, on_fault: OnFault = raise_fault) -> Graph:
    """Parse a SUBDAG node's file as it is now. Raises `GramError`."""
    if len(list(node.with_owners())) > MAX_DEPTH:
        raise node.line.error(f"sub-DAGs nest at most {MAX_DEPTH} deep; to loop, use RETRY")
    _check_recursion_can_end(node)
    source = read_named_file(node.line, node.folder / node.file, MAX_BYTES)
    return read_graph(source, node.folder, on_fault, node, other_nodes)


def existing_graphs(
    top: Graph, on_fault: OnFault = lambda _: None, done_names: Set[str] = frozenset()
) -> Iterator[Graph]:
    """Yield a DAG, and the sub-DAGs that have yet to run and whose files exist, each file once."""
    graphs, seen, size = [top], set[tuple[str, str]](), len(top.nodes)
    for graph in graphs:
        yield graph
        for node in graph.nodes.values():
            is_skipped = node.is_noop or node.is_done or node.name in done_names
            if node.kind is not NodeKind.SUBDAG or is_skipped:
                continue
            try:
                _check_recursion_can_end(node)
                if (key := _identity(node)) not in seen and os.path.exists(key[0]):
                    seen.add(key)
                    graphs.append(read_sub_dag(node, size, on_fault))
                    size += len(graphs[-1].nodes)
            except GramError as error:
                on_fault(error)


def _identity(node: DagNode) -> tuple[str, str]:
    return os.path.realpath(node.folder / node.file), os.path.realpath(node.folder)


def _check_recursion_can_end(node: DagNode) -> None:
    """Refuse a DAG that runs itself, unless a script or a node comes first that can prevent it."""
    for owner in node.with_owners():
        if owner.has_earlier_step:
            return
        graph = owner.graph
        if (os.path.realpath(graph.file), os.path.realpath(graph.folder)) == _identity(node):
            raise node.line.error(f"{quoted(node.file)} would run itself forever; remove this line")
