"""The code that runs the PRE and POST scripts of a workflow's nodes."""

import os
import subprocess
import threading
from collections.abc import Callable, Hashable, Mapping
from contextlib import nullcontext
from functools import partial
from queue import SimpleQueue
from typing import Any

from clients.condor.dag.graph import DagNode
from clients.condor.dag.journal import DagJournal, NodeRecord
from clients.condor.dag.open_dag import NodeState, OpenDag
from clients.condor.dag.ready_queue import ReadyQueue
from clients.condor.dag.timers import call_later
from clients.terminal.progress import Notify
from rsl.errors import printable

MAX_PARALLEL = 200

_CANNOT_RUN = 127

OnScriptEnd = Callable[[DagNode, str, int], None]  # takes PRE or POST, and the exit status


class NodeScripts:
    """The scripts that are due, running or deferred. A node has at most one at a time."""

    def __init__(
        self,
        journal: DagJournal,
        events: SimpleQueue[Any],
        dag_of: Callable[[DagNode], OpenDag],
        on_end: OnScriptEnd,
        notify: Notify,
    ) -> None:
        self._journal, self._events, self._dag_of = journal, events, dag_of
        self._on_end, self._notify = on_end, notify
        self._due = {when: ReadyQueue(partial(_limits, when)) for when in ("PRE", "POST")}
        self._deferred: dict[DagNode, threading.Timer] = {}
        self.running: dict[DagNode, subprocess.Popen[bytes]] = {}

    def add(self, node: DagNode, when: str) -> None:
        self._due[when].add(node)

    def start_due(self, has_room: Callable[[], bool]) -> None:
        """Start the scripts that the limits allow. A PRE script also needs `has_room`."""
        while node := self._due["POST"].next():
            self._start(node, "POST")
        while has_room() and (node := self._due["PRE"].next()):
            self._start(node, "PRE")

    def stop(self, node: DagNode) -> bool:
        """Stop a node's script. Return True if one is running, so that its end is yet to come."""
        for queue in self._due.values():
            queue.discard(node)
        if timer := self._deferred.pop(node, None):
            timer.cancel()
        if process := self.running.get(node):
            process.terminate()
        return process is not None

    def _start(self, node: DagNode, when: str) -> None:
        dag, script = self._dag_of(node), node.scripts[when]
        dag.activate(node, NodeState.PRERUN if when == "PRE" else NodeState.POSTRUN)
        program, *args = script.words
        macros = _macros(dag, node, self._journal.record_of(node.name), when)
        self._journal.sync()
        log_path = node.folder / script.debug_file
        try:
            with open(log_path, "ab") if script.debug_file else nullcontext() as log:
                process = self.running[node] = subprocess.Popen(
                    [node.folder / program, *(macros.get(arg.upper(), arg) for arg in args)],
                    cwd=node.folder,
                    env=os.environ | node.graph.environment if node.graph.environment else None,
                    stdin=subprocess.DEVNULL,
                    stdout=None if script.debug_streams == "STDERR" else log,
                    stderr=None if script.debug_streams == "STDOUT" else log,
                )
        except OSError as error:
            hint = "check its path and its #! line, and that it has no CRLF"
            if script.debug_file and str(error.filename) == str(log_path):
                hint = f"check that {script.debug_file} can be written"
            message = printable(f"cannot run {program}: {error.strerror}; {hint}")
            self._notify(script.line.locate(message))
            self._ended(node, when, _CANNOT_RUN)
        else:
            threading.Thread(target=self._await, args=[node, when, process], daemon=True).start()

    def _await(self, node: DagNode, when: str, process: subprocess.Popen[bytes]) -> None:
        self._events.put(partial(self._ended, node, when, process.wait()))

    def _ended(self, node: DagNode, when: str, status: int) -> None:
        self.running.pop(node, None)
        self._due[when].mark_finished(node)
        script = node.scripts[when]
        if status == script.defer_on and not self._dag_of(node).is_halted(node):
            again = partial(self._end_deferral, node, when)
            self._deferred[node] = call_later(self._events, script.defer_seconds, again)
        else:
            self._on_end(node, when, status)

    def _end_deferral(self, node: DagNode, when: str) -> None:
        if self._deferred.pop(node, None):
            self.add(node, when)


def _limits(when: str, node: DagNode) -> Mapping[Hashable, int]:
    config = node.graph.config
    own_limit = config.max_pre_scripts if when == "PRE" else config.max_post_scripts
    return {node.graph: own_limit, None: MAX_PARALLEL}


def _macros(dag: OpenDag, node: DagNode, record: NodeRecord, when: str) -> dict[str, str]:
    """Return the values of $JOB and the like, for a script's arguments."""
    values: dict[str, object] = {
        **dict.fromkeys(["JOB", "NODE"], node.local_name),
        **dag.macros_of(node),
        "MAX_RETRIES": node.retries,
        "NODE_COUNT": dag.size,
        "DONE_COUNT": len(dag.done),
        "FUTILE_COUNT": len(dag.futile),
        "QUEUED_COUNT": sum(dag.active[other] is NodeState.SUBMITTED for other in dag.running),
    }
    if when == "POST":
        last = record.jobs[-1] if record.jobs else {}
        plan = last.get("outputs")
        cluster = plan and plan["cluster"]
        condor_id = plan and cluster and f"{cluster}.{plan['process']}"
        values["JOBID"] = condor_id or last.get("contact") or "-1.-1"
        values["CLUSTERID"] = cluster or -1
        values["JOB_COUNT"] = len(record.jobs)
        values["RETURN"] = record.result or 0
        values["SUCCESS"] = not record.result
        values["PRE_SCRIPT_RETURN"] = -1 if record.pre is None else record.pre
    return {f"${name}": str(value) for name, value in values.items()}
