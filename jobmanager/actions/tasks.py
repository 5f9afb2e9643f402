"""The actions that list the tasks of an array, and read the output of one task or cancel it."""

import heapq
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from itertools import islice

from gass.files import CHUNK_BYTES
from gram.arrays import Indices
from gram.errors import Code, GramError
from gram.states import State
from gram.tasks import TASK_CANCELLED, TaskState, TaskStatus
from jobmanager.actions.live_files import check_output_is_kept, start_of_last_lines
from jobmanager.link import Link
from jobmanager.model.protocol import Outcome
from jobmanager.workspace.failures import failing_as
from jobmanager.workspace.layout import Workspace
from jobmanager.workspace.ledger import Ledger, Span, TaskOutcome, open_ledger
from jobmanager.workspace.worker_record import WorkerOutput

_FOLLOW_SECONDS = 0.5
_WITHOUT_OUTCOME = {TaskState.WAITING, TaskState.RUNNING, TaskState.NEVER_STARTED}


def send_status(link: Link, workspace: Workspace, *, index: int) -> None:
    _check_ledger_is_kept(link)
    workspace.check_task(index)
    with open_ledger(workspace) as ledger:
        status = ledger.status(index)
    link.send(Outcome())
    link.send(status)


def _check_ledger_is_kept(link: Link) -> None:
    if link.job.control.discard:
        raise GramError(Code.OUTPUT_NOT_KEPT, link.job.why_nothing_is_kept)


def list_tasks(
    link: Link, workspace: Workspace, *, states: list[str], first: int, limit: int
) -> None:
    """Send the tasks that are in these states. Without a `limit`, send only their indices."""
    _check_ledger_is_kept(link)
    wanted = set(map(TaskState, states or TaskState))
    with open_ledger(workspace) as ledger:
        if limit:
            page = list(islice(_tasks_in(ledger, wanted, first), limit + 1))
            following = page.pop().index if len(page) > limit else None
            link.send_json_reply({"tasks": list(map(vars, page)), "next": following})
        else:
            indices = Indices.of(task.index for task in _tasks_in(ledger, wanted, first))
            link.send_json_reply({"tasks": [], "next": None, "indices": str(indices)})


def _tasks_in(ledger: Ledger, states: set[TaskState], first: int) -> Iterator[TaskStatus]:
    """Yield tasks by index. Only a search for tasks that have no outcome goes through them all."""
    tasks: Iterable[TaskStatus]
    if states == {TaskState.RUNNING}:
        tasks = map(ledger.status, sorted(index for index in ledger.running() if index >= first))
    elif states & _WITHOUT_OUTCOME:
        ended = map(ledger.status_from, ledger.outcomes(first=first))
        tasks = heapq.merge(ended, ledger.without_outcome(first), key=lambda task: task.index)
    else:
        outcomes = ledger.outcomes(only_failed=TaskState.DONE not in states, first=first)
        tasks = map(ledger.status_from, outcomes)
    return (task for task in tasks if task.state in states)


def cancel_task(link: Link, workspace: Workspace, *, index: int) -> None:
    """Leave a file for the task's worker, which stops the task or does not start it."""
    workspace.check_task(index)
    if link.job.state in (State.UNSUBMITTED, State.STAGE_IN):
        raise GramError(Code.NOT_NOW, "the job is still being prepared; try again in a moment")
    with open_ledger(workspace, creates=True) as ledger, failing_as(Code.IO, "cannot cancel it"):
        if not ledger.status(index).has_ended:
            workspace.disk.make_folder(workspace.run_folder / "cancel")
            workspace.disk.write(workspace.run_folder / "cancel" / str(index), [])
            ledger.request_cancel(index)
            if not link.job.may_submit:  # No manager reads the workers' records yet.
                ledger.add_outcomes([TaskOutcome(index, reason=TASK_CANCELLED)])
            ledger.commit()
    link.send(Outcome())


def send_output(
    link: Link,
    workspace: Workspace,
    *,
    index: int,
    stream: str,
    offset: int,
    lines: int | None,
    follow: bool,
) -> None:
    """Send a task's stream from `offset`, or its last `lines`. With `follow`, wait for its end."""
    workspace.check_task(index)
    output = workspace.stdout if stream == "stdout" else workspace.stderr
    check_output_is_kept(link, workspace, output)
    task_output = _TaskOutput(workspace, index, output.file.name)
    if lines is not None:
        offset = start_of_last_lines(lines, task_output.size(), task_output.block_at)
    link.send(Outcome(offset=offset))
    while True:
        is_last = not follow or link.job.state.is_final
        offset += link.send_pieces(task_output.read(offset))
        if is_last or task_output.has_ended:
            break
        link.wait([], time.time() + _FOLLOW_SECONDS)
    link.end_pieces()


class _TaskOutput:
    """A stream of one task, which is in its worker's file until a manager has collected it."""

    def __init__(self, workspace: Workspace, index: int, stream: str) -> None:
        self._workspace, self._index, self._stream = workspace, index, stream
        self.has_ended = False

    def size(self) -> int:
        return sum(map(len, self.read(0)))

    def block_at(self, offset: int) -> bytes:
        return b"".join(islice(filter(None, self.read(offset)), 2))

    def read(self, offset: int) -> Iterator[bytes]:
        workspace, index, stream = self._workspace, self._index, self._stream
        with open_ledger(workspace) as ledger:
            worker, outcome = ledger.running().get(index), ledger.outcome(index)
        if outcome:
            size = yield from read_span(workspace, stream, outcome.spans[stream], offset)
            self.has_ended = size >= outcome.spans[stream].size
        elif worker:
            path = workspace.run_folder / worker.tag / f"{worker.name}.{stream}"
            start = getattr(worker, f"{stream}_offset") + offset
            with suppress(FileNotFoundError), workspace.disk.reader(path) as file:
                output = WorkerOutput(file, start, workspace.job.id)
                yield from output.of_task(index, is_complete=False)


def read_span(
    workspace: Workspace, stream: str, span: Span, offset: int = 0
) -> Generator[bytes, None, int]:
    """Yield an ended task's output from `offset`, and return the offset at which that has ended."""
    if offset < span.size:
        with (workspace.folder / stream).open("rb") as file:
            file.seek(span.start + offset)
            while chunk := file.read(min(span.size - offset, CHUNK_BYTES)):
                offset += len(chunk)
                yield chunk
    return offset
