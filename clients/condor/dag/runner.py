"""The DAG runner, which takes each node through its PRE script, its jobs and its POST script.

A SUBDAG node has the nodes of its file in place of jobs, and they join the same run.
A node's next step depends only on the records in the journal, so resuming needs little code.
"""

from collections import deque
from collections.abc import Callable, Hashable, Iterable
from functools import partial

from clients.broker.bulk_submitter import BulkSubmitter, TrackedJob
from clients.condor.dag.graph import DagNode, Graph, NodeKind
from clients.condor.dag.journal import TOP, DagJournal
from clients.condor.dag.node_jobs import REMOVED, NodeJobs
from clients.condor.dag.open_dag import NodeState, OpenDag
from clients.condor.dag.ready_queue import ReadyQueue
from clients.condor.dag.reports import DagReports
from clients.condor.dag.scripts import NodeScripts
from clients.condor.dag.sub_dags import read_sub_dag
from clients.lines import SourceLine
from clients.results.report import UnfetchedReport
from clients.terminal.progress import Notify, without_repeats
from gram.errors import GramError
from rsl.errors import printable

_MAX_EVENTS_PER_BATCH = 100
_SKIPPED = -1004  # DAGMan's result for jobs that did not run because the PRE script failed
_ALL_JOBS = "all"  # the group of the ready queue that `--max-jobs` limits


class DagRunner:
    """One run of a DAG and its sub-DAGs."""

    def __init__(
        self,
        graph: Graph,
        journal: DagJournal,
        submitter: BulkSubmitter,
        max_jobs: int,
        notify: Notify,
        unfetched: UnfetchedReport,
    ) -> None:
        self._journal, self._submitter, self._max_jobs = journal, submitter, max_jobs
        self._notify, self._notify_once = notify, without_repeats(notify)
        self._jobs = NodeJobs(submitter, journal, notify, self, unfetched)
        self._scripts = NodeScripts(
            journal, submitter.events, self._dag_of, self._on_script_ended, notify
        )
        self._ready = ReadyQueue(self._limits_of)
        self._steps: deque[Callable[[], object]] = deque()
        self._dags: dict[DagNode | None, OpenDag] = {}  # the running DAGs, by their SUBDAG node
        self._reports: dict[OpenDag, DagReports] = {}
        self._node_count = 0  # in all running DAGs
        self._reasons: dict[DagNode, str] = {}
        self._was_killed = journal.record_of(TOP).is_open
        self._cancels = False
        self.top = OpenDag(graph, journal)
        self.on_done: Callable[[DagNode, OpenDag], object] = lambda _node, _dag: None

    def run(self, on_change: Callable[[], object], *, cancels: bool = False) -> None:
        """Run until no node can go further. Raises `GramError`; a new run can then resume."""
        self._cancels = cancels
        try:
            self._begin()
            while self._advance():
                on_change()
                for _ in range(_MAX_EVENTS_PER_BATCH):
                    self._handle_event(self._submitter.next_event())
                    if self._submitter.events.empty():
                        break
        finally:
            for script in self._scripts.running.values():
                script.terminate()
            if self._journal.record_of(TOP).is_open:  # The next run can tell this from a kill.
                self._journal.update(TOP, is_open=False)
            self._journal.sync()
            for reports in self._reports.values():
                reports.close(has_ended=False)
            self._jobs.close(waits=not self._dags)

    def _begin(self) -> None:
        self._open(self.top)
        resumed = {node.name for dag in self._dags.values() for node in dag.active}
        # A submitted node is followed to its end, even if its DAG no longer has it.
        for name in (name for name in self._journal.in_flight() if name not in resumed):
            graphs = (dag.graph for dag in self._dags.values())
            graph = max(
                (graph for graph in graphs if name.startswith(graph.prefix)),
                key=lambda graph: len(graph.prefix),
            )
            self._resume(DagNode(name, "", SourceLine(graph.file, 0, ""), graph.folder, graph))

    def _dag_of(self, node: DagNode) -> OpenDag:
        return self._dags[node.graph.owner]

    def is_halted(self, node: DagNode) -> bool:
        return self._dag_of(node).is_halted(node)

    def _limits_of(self, node: DagNode) -> dict[Hashable, int]:
        """Return the limits on a node. One that waits for other nodes must not take their place."""
        graph = node.graph
        if node.kind is NodeKind.SERVICE:
            return {}
        limits: dict[Hashable, int] = {graph: graph.config.max_jobs_submitted}
        if node.category in graph.max_jobs:
            limits[graph, "category", node.category] = graph.max_jobs[node.category]
        if node.kind is not NodeKind.SUBDAG:
            limits |= {(graph, "idle"): graph.config.max_jobs_idle, _ALL_JOBS: self._max_jobs}
        return limits

    def _open(self, dag: OpenDag) -> None:
        """Start a DAG, or continue it from where an earlier command left it."""
        graph, is_resumed = dag.graph, self._journal.record_of(dag.name).is_open
        self._dags[graph.owner] = dag
        self._node_count += len(graph.nodes)
        dag.is_over = self._cancels
        dag.is_removed = graph.owner is not None and self.is_halted(graph.owner)
        ready = dag.begin(keeps_failures=self._cancels or (is_resumed and self._was_killed))
        if not self._cancels:
            for notice in graph.notices:
                self._notify_once(notice)
        self._reports[dag] = DagReports(
            dag, self._journal, self._jobs.counts, self._submitter.events, self._notify_once
        )
        for node in graph.nodes.values():
            record = self._journal.record_of(node.name)
            is_open = record.is_open and record.result is None and node not in dag.done
            if record.is_in_flight or (is_open and node.kind is NodeKind.SUBDAG):
                self._resume(node)
        self._activate(ready)
        self._steps.append(partial(self._settle, dag))

    def _resume(self, node: DagNode) -> None:
        """Take over a node's jobs, or its sub-DAG, from an earlier command."""
        self._dag_of(node).activate(node, NodeState.SUBMITTED)
        self._ready.mark_active(node)
        if self._journal.record_of(node.name).is_in_flight:
            self._jobs.resume(node)
            if self.is_halted(node):
                self._jobs.cancel(node)
            return
        try:
            graph = read_sub_dag(node, self._node_count)
        except GramError:
            if not self._cancels:  # Failing the node could lead to a retry of running jobs.
                raise
            graph = Graph(node.file, node.folder, node)
        self._open(OpenDag(graph, self._journal))

    def _activate(self, nodes: Iterable[DagNode]) -> None:
        for node in nodes:
            if node not in self._dag_of(node).active and not self.is_halted(node):
                self._queue_step(node)

    def _queue_step(self, node: DagNode) -> None:
        dag = self._dag_of(node)
        dag.activate(node, NodeState.READY)
        self._steps.append(partial(self._step, dag, node))

    def _deactivate(self, node: DagNode) -> None:
        dag = self._dag_of(node)
        dag.deactivate(node)
        self._steps.append(partial(self._settle, dag))

    def _handle_event(self, event: object) -> None:
        if isinstance(event, TrackedJob):
            self._jobs.on_update(event)
        elif callable(event):
            event()

    def _advance(self) -> bool:
        """Do every step that needs no waiting. Return True if the DAG has not ended."""
        while True:
            if self._steps:
                self._steps.popleft()()
            elif node := self._ready.next():
                self._submit(node)
            elif self._jobs.unsent:
                self._jobs.send()
            else:
                if not self._submitter.is_reading_files:  # A script might rewrite those files.
                    self._scripts.start_due(self._has_room)
                if not self._steps:
                    self._journal.flush()
                    return bool(self._dags)

    def _has_room(self) -> bool:
        return self._ready.active_counts[_ALL_JOBS] + len(self._scripts.running) < self._max_jobs

    def _step(self, dag: OpenDag, node: DagNode) -> None:
        if node not in dag.active:  # It was halted while this step was waiting.
            return
        record = self._journal.record_of(node.name)
        if dag.is_halted(node):
            self._deactivate(node)
        elif "PRE" in node.scripts and record.pre is None:
            self._scripts.add(node, "PRE")
        elif record.result is None and not node.is_noop:
            self._ready.add(node)
        elif "POST" in node.scripts:
            self._scripts.add(node, "POST")
        else:
            reason = self._reasons.pop(node, f"its result was {record.result}")
            self._finish_attempt(node, record.result or 0, reason)

    def _submit(self, node: DagNode) -> None:
        dag = self._dag_of(node)
        dag.activate(node, NodeState.SUBMITTED)
        if node.kind is not NodeKind.SUBDAG:
            self._jobs.add(node, dag.macros_of(node))
            return
        try:
            graph = read_sub_dag(node, self._node_count)
        except GramError as error:
            self.on_jobs_ended(node, 1, f"its DAG could not be started: {error}")
        else:
            self._open(OpenDag(graph, self._journal))

    def on_jobs_started(self, node: DagNode) -> None:
        self._ready.release(node, (node.graph, "idle"))

    def on_jobs_ended(self, node: DagNode, result: int, reason: str) -> None:
        self._ready.mark_finished(node)
        if self.is_halted(node) and result:
            # The runner cancelled the jobs, so this attempt does not count.
            self._journal.update(node.name, attempt=self._journal.record_of(node.name).attempt)
            self._deactivate(node)
        elif node.is_done or node.name not in node.graph.nodes:  # The DAG file has changed.
            self._journal.update(node.name, attempt=0, is_done=not result)
            self._deactivate(node)
        else:
            self._journal.update(node.name, result=result)
            self._reasons[node] = reason
            self._queue_step(node)

    def _on_script_ended(self, node: DagNode, when: str, status: int) -> None:
        reason = f"its {when} script exited with {status}"
        runs_post = node.graph.config.always_run_post and "POST" in node.scripts
        if self.is_halted(node):
            self._deactivate(node)
        elif when == "POST":
            self._finish_attempt(
                node, status, "; ".join(filter(None, [self._reasons.pop(node, ""), reason]))
            )
        elif status == node.skip_on:
            self._finish_attempt(node, 0, "")
        elif (status and not runs_post) or (node.abort and node.abort.result == status):
            self._finish_attempt(node, status, reason)
        else:
            self._journal.update(node.name, pre=status, result=_SKIPPED if status else None)
            self._reasons[node] = reason if status else ""
            self._queue_step(node)

    def _finish_attempt(self, node: DagNode, result: int, reason: str) -> None:
        """End a node's attempt: mark the node done, retry it, or mark it failed."""
        attempt, name = self._journal.record_of(node.name).attempt, printable(node.name)
        dag = self._dag_of(node)
        abort = node.abort if node.abort and node.abort.result == result else None
        if result and attempt < node.retries and result != node.unless_exit and not abort:
            self._journal.update(node.name, attempt=attempt + 1)
            dag.retry_counts[node] = attempt + 1
            self._notify(f"{name}: retry {attempt + 1} of {node.retries}, because {reason}")
            self._queue_step(node)
            return
        with self._journal.together():
            if abort:
                dag.abort(abort.status, abort.dag_status)
            if result:
                dag.fail(node, reason)
            else:
                self._activate(dag.finish(node))
        self._deactivate(node)
        if result:
            self._notify(f"{name}: failed, because {reason}")
        else:
            self.on_done(node, dag)
        if abort:
            whole = f"the sub-DAG {printable(dag.name)}" if dag.graph.owner else "the DAG"
            self._notify(f"{name}: its result of {result} aborts {whole}")
            self._journal.sync()
            self._stop_halted(dag)

    def _stop_halted(self, dag: OpenDag) -> None:
        """Stop what the DAG's halted nodes are doing. Each stays active until that has ended."""
        for node in list(filter(dag.is_halted, dag.active)):
            if inner := self._dags.get(node):
                inner.is_removed = True
                self._stop_halted(inner)
            elif not (self._jobs.cancel(node) or self._scripts.stop(node)):
                self._ready.discard(node)
                self._deactivate(node)

    def _settle(self, dag: OpenDag) -> None:
        """When a DAG has no work left, run its FINAL node, stop its services, and end it."""
        if dag.is_busy or dag not in self._reports:
            return
        if final := dag.start_final():
            self._activate([final])
        elif not dag.active:
            self._close(dag)
        elif not dag.is_over:
            dag.is_over = True
            self._stop_halted(dag)

    def _close(self, dag: OpenDag) -> None:
        owner = dag.graph.owner
        self._reports.pop(dag).close(has_ended=not self._cancels)
        del self._dags[owner]
        self._node_count -= len(dag.graph.nodes)
        if self._cancels:  # The DAG stays open in the journal, so that the next run continues it.
            if owner:
                self._ready.mark_finished(owner)
                self._deactivate(owner)
            return
        with self._journal.together():
            dag.end()
            if owner:
                result = REMOVED if dag.is_removed else dag.exit_status
                self.on_jobs_ended(owner, result, f"its DAG ended with {result}")
            else:
                self._journal.update(TOP, attempt=0)
