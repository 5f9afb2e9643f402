"""The files that show a DAG's progress: its node status file, and its graph for Graphviz."""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from clients.condor.dag.graph import DagNode, Graph, NodeKind, double_quoted
from clients.condor.dag.journal import DagJournal, NodeRecord
from clients.condor.dag.open_dag import NodeState, OpenDag
from clients.condor.dag.timers import call_later
from clients.terminal.progress import Notify
from gass.files import atomic_write
from rsl.errors import printable

_MIN_SECONDS = 1
_COUNTED_STATES = {
    "NodesDone": NodeState.DONE,
    "NodesPre": NodeState.PRERUN,
    "NodesQueued": NodeState.SUBMITTED,
    "NodesPost": NodeState.POSTRUN,
    "NodesReady": NodeState.READY,
    "NodesUnready": NodeState.NOT_READY,
    "NodesFutile": NodeState.FUTILE,
    "NodesFailed": NodeState.ERROR,
}


def as_dot(graph: Graph, records: Mapping[str, NodeRecord]) -> str:
    """Return the graph in Graphviz's format, with each node coloured by its state."""
    colours = {}
    for name, node in graph.nodes.items():
        record = records.get(name) or NodeRecord()
        if node.is_done or record.is_done:
            colours[name] = "palegreen"
        elif record.jobs or record.is_open:
            colours[name] = "lightblue"
        elif record.has_failed:
            colours[name] = "salmon"
    return graph.as_dot(colours)


class DagReports:
    """The writer of the files that one DAG names with NODE_STATUS_FILE and DOT."""

    def __init__(
        self,
        dag: OpenDag,
        journal: DagJournal,
        job_counts: Callable[[DagNode], tuple[int, int]],
        events: SimpleQueue[Any],
        notify: Notify,
    ) -> None:
        """`job_counts` says how many of a node's jobs have not ended, and have not started."""
        self._dag, self._journal, self._job_counts = dag, journal, job_counts
        self._events, self._notify = events, notify
        self._written: list[str] | None = None
        self._is_closed = False
        if dag.graph.status_file:
            events.put(self._update)

    def close(self, *, has_ended: bool) -> None:
        """Write the files for the last time, because the DAG or only the command has ended."""
        self._is_closed, graph = True, self._dag.graph
        if graph.status_file:
            has_failed = self._dag.exit_status or self._dag.is_removed
            end_state = NodeState.ERROR if has_failed else NodeState.DONE
            state = end_state if has_ended else NodeState.SUBMITTED
            self._write(graph.status_file.path, self._status_text(state, self._node_ads(), 0))
        if graph.dot_file:
            self._write(graph.dot_file, as_dot(graph, self._journal.records))

    def _update(self) -> None:
        rule = self._dag.graph.status_file
        if self._is_closed or not rule:
            return
        seconds, node_ads = max(rule.seconds, _MIN_SECONDS), self._node_ads()
        if rule.always_updates or node_ads != self._written:
            self._written = node_ads
            self._write(rule.path, self._status_text(NodeState.SUBMITTED, node_ads, seconds))
        call_later(self._events, seconds, self._update)

    def _nodes(self) -> list[DagNode]:
        nodes = self._dag.graph.nodes.values()
        return [node for node in nodes if node.kind is not NodeKind.SERVICE]

    def _node_ads(self) -> list[str]:
        return list(map(self._node_ad, self._nodes()))

    def _node_ad(self, node: DagNode) -> str:
        state, (queued, idle) = self._dag.state_of(node), self._job_counts(node)
        details = {
            NodeState.SUBMITTED: "idle" if idle else "not_idle",
            NodeState.ERROR: self._dag.failed.get(node, ""),
            NodeState.FUTILE: "an ancestor has failed",
        }
        attempt = self._journal.record_of(node.name).attempt
        return _ad(
            Type="NodeStatus",
            Node=node.local_name,
            NodeStatus=state,
            StatusDetails=details.get(state, ""),
            RetryCount=self._dag.retry_counts.get(node, attempt),
            JobProcsQueued=queued,
            JobProcsHeld=0,
        )

    def _status_text(self, state: NodeState, node_ads: list[str], seconds: int) -> str:
        """Return the whole status file. `seconds` is the time until the next update, or 0."""
        dag, nodes, now = self._dag, self._nodes(), int(time.time())
        counts = Counter(map(dag.state_of, nodes))
        head = _ad(
            Type="DagStatus",
            DagFiles=[dag.graph.owner.file if dag.graph.owner else dag.graph.file],
            Timestamp=now,
            DagStatus=state,
            NodesTotal=dag.size,
            **{name: counts[counted] for name, counted in _COUNTED_STATES.items()},
            JobProcsHeld=0,
            JobProcsIdle=sum(self._job_counts(node)[1] for node in nodes),
        )
        end = _ad(Type="StatusEnd", EndTime=now, NextUpdate=now + seconds if seconds else 0)
        return "".join([head, *node_ads, end])

    def _write(self, path: Path, text: str) -> None:
        try:
            with atomic_write(path, "dag") as file:
                file.write(text.encode(errors="surrogateescape"))
        except OSError as error:  # The workflow matters more than its report.
            self._notify(printable(f"cannot write {path}: {error.strerror}; check its folder"))


def _ad(**attributes: int | str | list[str]) -> str:
    lines = (f"  {name} = {_literal(value)}\n" for name, value in attributes.items())
    return f"[\n{''.join(lines)}]\n"


def _literal(value: int | str | list[str]) -> str:
    """Return a ClassAd value with its semicolon, laid out as DAGMan does for line-based readers."""
    if isinstance(value, NodeState):
        return f'{value.value}; /* "STATUS_{value.name}" */'
    if isinstance(value, list):
        return "{\n" + ",\n".join(f"    {double_quoted(item)}" for item in value) + "\n  };"
    return f"{double_quoted(value) if isinstance(value, str) else value};"
