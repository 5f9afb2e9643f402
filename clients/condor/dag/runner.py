"""Taking each node through its PRE script, its jobs and its POST script, in the graph's order.

What a node does next follows from its record in the journal alone, so resuming is just running.
"""

import subprocess
import threading
from collections import deque
from collections.abc import Callable
from functools import partial

from clients.condor.dag.graph import Countdown, Graph, Node
from clients.condor.dag.journal import Journal
from clients.condor.dag.node_jobs import NodeJobs
from clients.condor.dag.ready_queue import Turns
from clients.jobs.bulk_submitter import Dispatch, Ticket
from clients.results.report import Leftovers
from clients.terminal.progress import Tell
from rsl.errors import printable

_SCRIPTS_AT_ONCE = 20
_NEWS_AT_ONCE = 100
_CANNOT_RUN = 127


class Run:
    def __init__(
        self,
        graph: Graph,
        journal: Journal,
        dispatch: Dispatch,
        max_jobs: int,
        tell: Tell,
        leftovers: Leftovers,
    ) -> None:
        self._graph, self._journal, self._dispatch = graph, journal, dispatch
        self._tell, self._max_jobs = tell, max_jobs
        self._jobs = NodeJobs(dispatch, journal, tell, self._jobs_ended, leftovers)
        self._countdown = Countdown(graph)
        self._turns = Turns(max_jobs, graph.max_jobs)
        self._steps: deque[Node] = deque()
        self._scripts_due: deque[tuple[Node, str]] = deque()
        self._scripts: dict[Node, subprocess.Popen[bytes]] = {}
        self._whys: dict[Node, str] = {}
        self._begun: set[Node] = set()  # by an earlier command
        self.done: set[Node] = set()
        self.failed: set[Node] = set()
        self.stopped_with: int | None = None  # the exit status, once it is being ended early
        self.on_done: Callable[[Node], object] = lambda _: None

    @property
    def running(self) -> int:
        return self._turns.in_flight + len(self._scripts)

    def run(self, on_change: Callable[[], object], *, cancels: bool = False) -> None:
        """Until nothing more can be done. Raises `GramError`, after which it can be run anew."""
        is_whole = False
        try:
            self._begin(cancels)
            while self._advance():
                on_change()
                for _ in range(_NEWS_AT_ONCE):
                    self._take(self._dispatch.next_news())
                    if self._dispatch.news.empty():
                        break
            is_whole = True
        finally:
            for script in self._scripts.values():
                script.terminate()
            self._journal.sync()
            self._jobs.close(waits=is_whole)

    def _begin(self, cancels: bool) -> None:
        nodes = self._graph.nodes.values()
        self.done = {each for each in nodes if each.is_done or self._journal.of(each.name).is_done}
        free = [each for each in nodes if not each.above]
        free += (
            child for each in nodes if each in self.done for child in self._countdown.finish(each)
        )
        if cancels:
            self._stop(0)
        # One that is in flight is seen to its end, even if the file has since changed.
        known, first = self._graph.nodes, next(iter(nodes))
        flying = [
            known.get(name) or Node(name, "", first.line, first.folder)
            for name in self._journal.in_flight()
        ]
        self._begun = {*self.done, *flying}
        self._set_free(free)
        for node in flying:
            self._turns.take_off(node)
            self._jobs.resume(node)
        if cancels:
            self._jobs.cancel_all()

    def _set_free(self, nodes: list[Node]) -> None:
        self._steps += (each for each in nodes if each not in self._begun)

    def _take(self, news: object) -> None:
        if isinstance(news, Ticket):
            self._jobs.hear(news)
        elif callable(news):
            news()

    def _advance(self) -> bool:
        """Do all that needs no waiting. Returns whether anything is under way."""
        while True:
            while self._steps and self.stopped_with is None:
                self._step(self._steps.popleft())
            self._start_jobs()
            while self._jobs.has_unsent:  # one that is refused gives its turn to another
                self._jobs.send()
                self._start_jobs()
            self._start_scripts()
            if self.stopped_with is not None or not self._steps:
                self._journal.flush()
                return bool(self.running)

    def _step(self, node: Node) -> None:
        record = self._journal.of(node.name)
        if "PRE" in node.scripts and record.pre is None:
            self._scripts_due.append((node, "PRE"))
        elif record.result is None and not node.is_noop:
            self._turns.join(node)
        elif "POST" in node.scripts:
            self._scripts_due.appendleft((node, "POST"))  # so that no PRE script holds it up
        else:
            self._conclude(
                node, record.result or 0, self._whys.pop(node, f"its result was {record.result}")
            )

    def _start_jobs(self) -> None:
        while self.stopped_with is None and (node := self._turns.next()):
            self._jobs.add(node)

    def _jobs_ended(self, node: Node, result: int, why: str) -> None:
        self._turns.land(node)
        if self.stopped_with is not None and result:  # by our own hand, so it has not had its try
            self._journal.note(node.name, attempt=self._journal.of(node.name).attempt)
            return
        if node in self.done or node.name not in self._graph.nodes:  # the file has changed
            self._journal.note(node.name, attempt=0, is_done=not result)
            return
        self._journal.note(node.name, result=result)
        self._whys[node] = why
        self._steps.append(node)

    def _start_scripts(self) -> None:
        while (
            self._scripts_due
            and len(self._scripts) < _SCRIPTS_AT_ONCE
            and self.stopped_with is None
            and not self._dispatch.is_reading_files  # which a script might rewrite
            and (self._scripts_due[0][1] == "POST" or self.running < self._max_jobs)
        ):
            node, when = self._scripts_due.popleft()
            program, *words = node.scripts[when].words
            macros = self._macros(node, when)
            self._journal.sync()
            try:
                script = self._scripts[node] = subprocess.Popen(
                    [node.folder / program, *(macros.get(each.upper(), each) for each in words)],
                    cwd=node.folder,
                    stdin=subprocess.DEVNULL,
                )
            except OSError as error:
                cure = "check its #! line, and that it has no CRLF"
                self._tell(
                    node.scripts[when].line.says(f"cannot run {program}: {error.strerror}; {cure}")
                )
                self._script_ended(node, when, _CANNOT_RUN)
            else:
                threading.Thread(
                    target=self._await_script, args=[node, when, script], daemon=True
                ).start()

    def _await_script(self, node: Node, when: str, script: subprocess.Popen[bytes]) -> None:
        self._dispatch.news.put(partial(self._script_ended, node, when, script.wait()))

    def _macros(self, node: Node, when: str) -> dict[str, str]:
        record = self._journal.of(node.name)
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
            values["$JOBID"] = (
                f"{plan['cluster']}.{plan['process']}"
                if plan and plan["cluster"]
                else last.get("contact") or "-1.-1"
            )
            values["$RETURN"] = record.result or 0
            values["$PRE_SCRIPT_RETURN"] = -1 if record.pre is None else record.pre
        return {name: str(each) for name, each in values.items()}

    def _script_ended(self, node: Node, when: str, status: int) -> None:
        self._scripts.pop(node, None)
        if self.stopped_with is not None:
            return
        why = f"its {when} script exited with {status}"
        if when == "POST":
            self._conclude(node, status, "; ".join(filter(None, [self._whys.pop(node, ""), why])))
        elif status == node.skip_on:
            self._conclude(node, 0, "")
        elif status or (node.abort and node.abort.on == status):
            self._conclude(node, status, why)
        else:
            self._journal.note(node.name, pre=status)
            self._steps.append(node)

    def _conclude(self, node: Node, result: int, why: str) -> None:
        attempt, name = self._journal.of(node.name).attempt, printable(node.name)
        aborts = node.abort is not None and node.abort.on == result
        if not result:
            self._journal.note(node.name, attempt=0, is_done=True)
            self.done.add(node)
            self.on_done(node)
            self._set_free(self._countdown.finish(node))
        elif attempt < node.retries and result != node.unless_exit and not aborts:
            self._journal.note(node.name, attempt=attempt + 1)
            self._tell(f"{name}: retry {attempt + 1} of {node.retries}, because {why}")
            self._steps.append(node)
        else:
            self._journal.note(node.name, attempt=0, has_failed=True)
            self.failed.add(node)
            self._tell(f"{name}: failed, because {why}")
        if node.abort and aborts:
            self._tell(f"{name}: its result of {result} aborts the DAG")
            self._stop(node.abort.status)
            self._jobs.cancel_all()

    def _stop(self, status: int) -> None:
        self.stopped_with, self._jobs.is_cancelling = status, True
        for script in self._scripts.values():
            script.terminate()
