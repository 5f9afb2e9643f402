"""The progress of one running DAG, which is the outermost one or a sub-DAG."""

import enum

from clients.condor.dag.graph import DagNode, DagStatus, DependencyCounter, Graph, NodeKind
from clients.condor.dag.journal import TOP, DagJournal


class NodeState(enum.IntEnum):
    """DAGMan's states of a node, with their numbers in a node status file."""

    NOT_READY = 0
    READY = 1
    PRERUN = 2
    SUBMITTED = 3
    POSTRUN = 4
    DONE = 5
    ERROR = 6
    FUTILE = 7


def job_macros(retry: int = 0, dag_status: int = 0, failed_count: int = 0) -> dict[str, int]:
    """Return the numbers that submit files and scripts can both use, by name."""
    return {"RETRY": retry, "DAG_STATUS": int(dag_status), "FAILED_COUNT": failed_count}


class OpenDag:
    """The states of a DAG's nodes. All that a resumed run needs of them is in the journal."""

    def __init__(self, graph: Graph, journal: DagJournal) -> None:
        self.graph, self._journal = graph, journal
        self.name = graph.owner.name if graph.owner else TOP
        self._dependencies = DependencyCounter(graph)
        self._services = [node for node in graph.nodes.values() if node.kind is NodeKind.SERVICE]
        self.size = len(graph.nodes) - len(self._services)
        self.active: dict[DagNode, NodeState] = {}  # the nodes that have started and not ended
        # SERVICE nodes are in none of these four.
        self.running: set[DagNode] = set()  # the active nodes that have a script or jobs
        self.done: set[DagNode] = set()
        self.failed: dict[DagNode, str] = {}  # with the reason
        self.futile: set[DagNode] = set()  # the descendants of failed nodes
        self.retry_counts: dict[DagNode, int] = {}
        record = journal.record_of(self.name)
        self.abort_status, self._status_after_abort = record.abort_status, record.dag_status
        self._is_final_started = record.is_final_started
        self.is_removed = False  # whether an enclosing DAG was aborted
        self.is_over = False  # whether even FINAL and SERVICE nodes must stop

    def begin(self, *, keeps_failures: bool) -> list[DagNode]:
        """Take over the journal's records, and return the nodes that can take a step.

        Failed nodes get another try, unless `keeps_failures` is set or the DAG is already ending.
        """
        is_ending = self.abort_status is not None or self._is_final_started
        ordinary = [node for node in self.graph.nodes.values() if node.is_ordinary]
        ready = [node for node in ordinary if not node.parent_links]
        for node in ordinary:
            if node.is_done or self._journal.record_of(node.name).is_done:
                self.done.add(node)
                ready += self._dependencies.finish(node)
        has_work, final = len(self.done) < len(ordinary), self.graph.final
        with self._journal.together():
            self._journal.update(self.name, is_open=True)
            if final and self._journal.record_of(final.name).is_done:
                if has_work and not self._is_final_started:
                    self._journal.update(final.name, attempt=0)
                else:
                    self.done.add(final)
            for node in self.graph.nodes.values():
                if node in self.done or not self._journal.record_of(node.name).has_failed:
                    continue
                if is_ending or keeps_failures:
                    self._count_failure(node, "it failed under an earlier command")
                else:
                    self._journal.update(node.name, has_failed=False)
        services = [] if self.is_complete else self._services
        return [node for node in services + ready if not self._has_ended(node)]

    def _has_ended(self, node: DagNode) -> bool:
        record = self._journal.record_of(node.name)
        return node.is_done or record.is_done or record.has_failed

    def is_halted(self, node: DagNode) -> bool:
        """True if a node must not start or go on."""
        is_stopped = self.abort_status is not None or self.is_removed
        return self.is_over or (is_stopped and node.kind is not NodeKind.FINAL)

    def activate(self, node: DagNode, state: NodeState) -> None:
        self.active[node] = state
        if state is NodeState.READY or node.kind is NodeKind.SERVICE:
            self.running.discard(node)
        else:
            self.running.add(node)

    def deactivate(self, node: DagNode) -> None:
        del self.active[node]
        self.running.discard(node)

    def finish(self, node: DagNode) -> list[DagNode]:
        """Record that a node is done, and return the children that can now start."""
        self._journal.update(node.name, attempt=0, is_done=True)
        if node.kind is not NodeKind.SERVICE:
            self.done.add(node)
        return [child for child in self._dependencies.finish(node) if not self._has_ended(child)]

    def fail(self, node: DagNode, reason: str) -> None:
        self._journal.update(node.name, attempt=0, has_failed=True)
        self._count_failure(node, reason)

    def _count_failure(self, node: DagNode, reason: str) -> None:
        if node.kind is NodeKind.SERVICE:
            return
        self.failed[node] = reason
        links, seen = list(node.child_links), set(node.child_links)
        for link in links:
            for child in link.children:
                if child not in self.futile and child not in self.done:
                    self.futile.add(child)
                    links += (later for later in child.child_links if later not in seen)
                    seen.update(child.child_links)

    def abort(self, status: int, dag_status: DagStatus) -> None:
        self.abort_status, self._status_after_abort = status, dag_status
        self._journal.update(self.name, abort_status=status, dag_status=dag_status)

    def start_final(self) -> DagNode | None:
        """Return the FINAL node if it has yet to run, and record that its time has come."""
        final = self.graph.final
        if not final or self.is_over or self._has_ended(final):
            return None
        self._is_final_started = True
        self._journal.update(self.name, is_final_started=True)
        return final

    def end(self) -> None:
        """Prepare the records for this DAG's next run.

        As under DAGMan, a sub-DAG that ended without a failure would run from its beginning.
        """
        is_rescued = self.failed or self.abort_status or self.is_removed or not self.graph.owner
        for node in self._services if is_rescued else self.graph.nodes.values():
            self._journal.update(node.name, attempt=0)

    def state_of(self, node: DagNode) -> NodeState:
        if node in self.active:
            return self.active[node]
        if node in self.done:
            return NodeState.DONE
        if node in self.failed:
            return NodeState.ERROR
        return NodeState.FUTILE if node in self.futile else NodeState.NOT_READY

    def macros_of(self, node: DagNode) -> dict[str, int]:
        attempt = self._journal.record_of(node.name).attempt
        return job_macros(attempt, self._dag_status, len(self.failed))

    @property
    def _dag_status(self) -> int:
        if self.is_removed:
            return DagStatus.REMOVED
        if self.abort_status is not None:
            return self._status_after_abort
        return DagStatus.NODE_FAILED if self.failed else DagStatus.OK

    @property
    def is_busy(self) -> bool:
        """True while any node but a SERVICE node is active."""
        return len(self.active) > sum(node in self.active for node in self._services)

    @property
    def is_complete(self) -> bool:
        return len(self.done) == self.size

    @property
    def exit_status(self) -> int:
        if self.graph.final:
            return int(self.graph.final not in self.done)
        return int(not self.is_complete) if self.abort_status is None else self.abort_status
