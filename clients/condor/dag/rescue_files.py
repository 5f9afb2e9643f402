"""The rescue files that DAGMan has left from an earlier run of a workflow."""

import glob

from clients.condor.dag.graph import Graph
from clients.condor.dag.sub_dags import existing_graphs
from clients.condor.dag.syntax import MAX_BYTES
from clients.lines import statements_of
from rsl.source import SourceText


def rescued_nodes(top: Graph) -> dict[str, list[str]]:
    """Return the latest rescue file of a DAG and of each sub-DAG, with the nodes it marks DONE."""
    rescued, done_names = dict[str, list[str]](), set[str]()
    for graph in existing_graphs(top, done_names=done_names):
        if paths := glob.glob(f"{glob.escape(graph.file)}.rescue[0-9][0-9][0-9]"):
            source = SourceText.read(max(paths), MAX_BYTES)
            rows = (line.text.split() for line in statements_of(source))
            rescued[source.name] = [
                graph.prefix + row[1] for row in rows if len(row) == 2 and row[0].upper() == "DONE"
            ]
            done_names.update(rescued[source.name])
    return rescued
