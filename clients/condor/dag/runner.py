"""The DAG runner, which takes each node through its PRE script, its jobs and its POST script.

A node's next step depends only on its record in the journal, so resuming needs no special code.
"""

import subprocess
import threading
from collections import deque
from collections.abc import Callable
from functools import partial

from clients.broker.bulk_submitter import BulkSubmitter, TrackedJob
from clients.condor.dag.graph import DagNode, DependencyCounter, Graph
from clients.condor.dag.journal import DagJournal
from clients.condor.dag.node_jobs import NodeJobs
from clients.condor.dag.ready_queue import ReadyQueue
from clients.results.report import UnfetchedReport
from clients.terminal.progress import Notify
from rsl.errors import printable

_MAX_PARALLEL_SCRIPTS = 20
_MAX_EVENTS_PER_BATCH = 100
_CANNOT_RUN = 127


class DagRunner:
    """One run of a DAG."""

    def __init__(
        self,
        graph: Graph,
        journal: DagJournal,
        submitter: BulkSubmitter,
        max_jobs: int,
        notify: Notify,
        unfetched: UnfetchedReport,
    ) -> None:
        self._graph, self._journal, self._submitter = graph, journal, submitter
        self._notify, self._max_jobs = notify, max_jobs
        self._jobs = NodeJobs(submitter, journal, notify, self._jobs_ended, unfetched)
        self._dependencies = DependencyCounter(graph)
        self._ready = ReadyQueue(max_jobs, graph.max_jobs)
        self._steps: deque[DagNode] = deque()
        self._scripts_due: deque[tuple[DagNode, str]] = deque()
        self._scripts: dict[DagNode, subprocess.Popen[bytes]] = {}
        self._reasons: dict[DagNode, str] = {}
        self._already_started: set[DagNode] = set()  # the nodes that an earlier command started
        self.done: set[DagNode] = set()
        self.failed: set[DagNode] = set()
        self.stopped_with: int | None = None  # the exit status, if the DAG is stopping early
        self.on_done: Callable[[DagNode], object] = lambda _: None

    @property
    def running(self) -> int:
        return self._ready.active_count + len(self._scripts)

    def run(self, on_change: Callable[[], object], *, cancels: bool = False) -> None:
        """Run until no node can go further. Raises `GramError`; a new run can then resume."""
        has_finished = False
        try:
            self._begin(cancels)
            while self._advance():
                on_change()
                for _ in range(_MAX_EVENTS_PER_BATCH):
                    self._handle_event(self._submitter.next_event())
                    if self._submitter.events.empty():
                        break
            has_finished = True
        finally:
            for script in self._scripts.values():
                script.terminate()
            self._journal.sync()
            self._jobs.close(waits=has_finished)

    def _begin(self, cancels: bool) -> None:
        nodes = self._graph.nodes.values()
        ready = [node for node in nodes if not node.parent_links]
        for node in nodes:
            if node.is_done or self._journal.record_of(node.name).is_done:
                self.done.add(node)
                ready += self._dependencies.finish(node)
        if cancels:
            self._stop(0)
        # A submitted node is followed to its end, even if the DAG file has changed since.
        known, first = self._graph.nodes, next(iter(nodes))
        active = [
            known.get(name) or DagNode(name, "", first.line, first.folder)
            for name in self._journal.in_flight()
        ]
        self._already_started = {*self.done, *active}
        self._add_ready(ready)
        for node in active:
            self._ready.mark_active(node)
            self._jobs.resume(node)
        if cancels:
            self._jobs.cancel_all()

    def _add_ready(self, nodes: list[DagNode]) -> None:
        self._steps += (node for node in nodes if node not in self._already_started)

    def _handle_event(self, event: object) -> None:
        if isinstance(event, TrackedJob):
            self._jobs.on_update(event)
        elif callable(event):
            event()

    def _advance(self) -> bool:
        """Do every step that needs no waiting. Return True if a job or script is still running."""
        while True:
            while self._steps and self.stopped_with is None:
                self._step(self._steps.popleft())
            self._start_jobs()
            while self._jobs.unsent:  # A refused job makes room for another node.
                self._jobs.send()
                self._start_jobs()
            self._start_scripts()
            if self.stopped_with is not None or not self._steps:
                self._journal.flush()
                return bool(self.running)

    def _step(self, node: DagNode) -> None:
        record = self._journal.record_of(node.name)
        if "PRE" in node.scripts and record.pre is None:
            self._scripts_due.append((node, "PRE"))
        elif record.result is None and not node.is_noop:
            self._ready.add(node)
        elif "POST" in node.scripts:
            self._scripts_due.appendleft((node, "POST"))  # It must not wait behind PRE scripts.
        else:
            reason = self._reasons.pop(node, f"its result was {record.result}")
            self._finish_attempt(node, record.result or 0, reason)

    def _start_jobs(self) -> None:
        while self.stopped_with is None and (node := self._ready.next()):
            self._jobs.add(node)

    def _jobs_ended(self, node: DagNode, result: int, reason: str) -> None:
        self._ready.mark_finished(node)
        if self.stopped_with is not None and result:
            # The runner cancelled the jobs, so this attempt does not count.
            self._journal.update(node.name, attempt=self._journal.record_of(node.name).attempt)
            return
        if node in self.done or node.name not in self._graph.nodes:  # The DAG file has changed.
            self._journal.update(node.name, attempt=0, is_done=not result)
            return
        self._journal.update(node.name, result=result)
        self._reasons[node] = reason
        self._steps.append(node)

    def _start_scripts(self) -> None:
        while (
            self._scripts_due
            and len(self._scripts) < _MAX_PARALLEL_SCRIPTS
            and self.stopped_with is None
            and not self._submitter.is_reading_files  # A script might rewrite those files.
            and (self._scripts_due[0][1] == "POST" or self.running < self._max_jobs)
        ):
            node, when = self._scripts_due.popleft()
            program, *args = node.scripts[when].words
            macros = self._macros(node, when)
            self._journal.sync()
            try:
                script = self._scripts[node] = subprocess.Popen(
                    [node.folder / program, *(macros.get(arg.upper(), arg) for arg in args)],
                    cwd=node.folder,
                    stdin=subprocess.DEVNULL,
                )
            except OSError as error:
                hint = "check its #! line, and that it has no CRLF"
                message = f"cannot run {program}: {error.strerror}; {hint}"
                self._notify(node.scripts[when].line.locate(message))
                self._script_ended(node, when, _CANNOT_RUN)
            else:
                threading.Thread(
                    target=self._await_script, args=[node, when, script], daemon=True
                ).start()

    def _await_script(self, node: DagNode, when: str, script: subprocess.Popen[bytes]) -> None:
        self._submitter.events.put(partial(self._script_ended, node, when, script.wait()))

    def _macros(self, node: DagNode, when: str) -> dict[str, str]:
        """Return the values of $JOB and the like, for a script's arguments."""
        record = self._journal.record_of(node.name)
        values: dict[str, object] = {
            **dict.fromkeys(["$JOB", "$NODE"], node.name),
            "$RETRY": record.attempt,
            "$MAX_RETRIES": node.retries,
            "$FAILED_COUNT": len(self.failed),
            "$DAG_STATUS": 2 if self.failed else 0,
        }
        if when == "POST":
            last = record.jobs[-1] if record.jobs else {}
            plan = last.get("outputs")
            condor_id = plan and plan["cluster"] and f"{plan['cluster']}.{plan['process']}"
            values["$JOBID"] = condor_id or last.get("contact") or "-1.-1"
            values["$RETURN"] = record.result or 0
            values["$PRE_SCRIPT_RETURN"] = -1 if record.pre is None else record.pre
        return {name: str(value) for name, value in values.items()}

    def _script_ended(self, node: DagNode, when: str, status: int) -> None:
        self._scripts.pop(node, None)
        if self.stopped_with is not None:
            return
        reason = f"its {when} script exited with {status}"
        if when == "POST":
            self._finish_attempt(
                node, status, "; ".join(filter(None, [self._reasons.pop(node, ""), reason]))
            )
        elif status == node.skip_on:
            self._finish_attempt(node, 0, "")
        elif status or (node.abort and node.abort.result == status):
            self._finish_attempt(node, status, reason)
        else:
            self._journal.update(node.name, pre=status)
            self._steps.append(node)

    def _finish_attempt(self, node: DagNode, result: int, reason: str) -> None:
        """End a node's attempt: mark the node done, retry it, or mark it failed."""
        attempt, name = self._journal.record_of(node.name).attempt, printable(node.name)
        aborts = node.abort is not None and node.abort.result == result
        if not result:
            self._journal.update(node.name, attempt=0, is_done=True)
            self.done.add(node)
            self.on_done(node)
            self._add_ready(self._dependencies.finish(node))
        elif attempt < node.retries and result != node.unless_exit and not aborts:
            self._journal.update(node.name, attempt=attempt + 1)
            self._notify(f"{name}: retry {attempt + 1} of {node.retries}, because {reason}")
            self._steps.append(node)
        else:
            self._journal.update(node.name, attempt=0, has_failed=True)
            self.failed.add(node)
            self._notify(f"{name}: failed, because {reason}")
        if node.abort and aborts:
            self._notify(f"{name}: its result of {result} aborts the DAG")
            self._stop(node.abort.status)
            self._jobs.cancel_all()

    def _stop(self, status: int) -> None:
        self.stopped_with, self._jobs.is_cancelling = status, True
        for script in self._scripts.values():
            script.terminate()
