"""The record that a worker of an array writes as it runs its tasks, and the worker's output.

The record is the file TAG/NUMBER. It has these lines, and those of an exit record between them:

    ID                  the id of the worker's job at the scheduler
    worker record 1
    task INDEX          written before the task starts
    cancelled           the task's owner has cancelled it
    over time           the task has reached its limit of wall time
    tidied              the task has left no files
    end INDEX
    wrote STREAM        the worker's file for that stream is not empty
    exit                the worker starts no more tasks, and its output is complete

All output of a worker goes to TAG/NUMBER.stdout and .stderr. If the worker can run several tasks,
it writes a separator there after each. So a task that leaves no results costs no file.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import BinaryIO

from adapters.base import KILLED, LIMIT
from gass.files import CHUNK_BYTES
from gram.tasks import TASK_CANCELLED
from jobmanager.workspace.exit_record import OUTCOME_UNKNOWN, cpu_seconds_in
from jobmanager.workspace.layout import Workspace
from jobmanager.workspace.ledger import TaskOutcome

FORMAT = "worker record 1"
POOL = "pool"  # the tag of a piece whose workers take their tasks from one queue
OUTPUT_LOST = "some of the task's output was lost; the disk may be full"

_SEPARATOR = "\x1egramway {job_id} {index}\n"
_STATUS = re.compile(r"(?:status (\d{1,9})|launcher) (\d{1,3})")
_SIGNALLED = 128

# The first of these lines that a task has is the reason why it has failed.
_TASK_FAILURES = {
    "cancelled": TASK_CANCELLED,
    "over time": f"the task reached its {LIMIT} of wall time; raise max_wall_time (-t)",
    "not found": "the executable was not found, nor is it on the task's PATH",
    "unstarted": "the task could not be started; its stderr may say why",
    "unwritten": OUTPUT_LOST,
}
# After one of these lines, a worker starts no task.
_WORKER_FAILURES = {
    "unprepared": "the site's prologue failed; tell its admin",
    "setup failed": "the job's modules or its setup commands failed; its stderr says why",
    "skipped": "a job that this one depends on did not succeed",
}
_WAS_KILLED = f"the task was {KILLED}, by someone or at a {LIMIT}"
_WAS_LOST = f"the task's worker was {KILLED} or its host restarted, so {OUTCOME_UNKNOWN}"


def separator(job_id: int, index: object) -> str:
    return _SEPARATOR.format(job_id=job_id, index=index)


def uses_separators(workspace: Workspace) -> bool:
    return workspace.job.is_forked or workspace.array.pack > 1


@dataclass
class RecordedTask:
    """The lines of one task in a record."""

    index: int
    offset: int  # the position of its first line
    lines: list[str] = field(default_factory=list)
    has_ended: bool = False

    def outcome(self, workspace: Workspace, why_killed: str) -> TaskOutcome:
        """Return the task's outcome. `why_killed` is what is known of its worker's end, if any."""
        lines, outcome = self.lines, TaskOutcome(self.index, has_files="tidied" not in self.lines)
        statuses = filter(None, map(_STATUS.fullmatch, lines))
        codes = dict(sorted((int(match[1] or -1), min(int(match[2]), 255)) for match in statuses))
        launcher = codes.pop(-1, None)
        if workspace.is_mpi:
            code = launcher if "launched" in lines else None
        else:
            has_all = len(codes) == workspace.resources.processes
            code = next(filter(None, codes.values()), 0) if has_all else None
        was_warned = any(line.startswith("warned ") for line in lines)
        if failure := next((_TASK_FAILURES[line] for line in _TASK_FAILURES if line in lines), ""):
            outcome.reason = failure
        elif "signalled" in lines or (was_warned and (code is None or code > _SIGNALLED)):
            outcome.reason = why_killed or _WAS_KILLED
        elif code is None and launcher is not None:
            outcome.reason = f"the task's launcher exited with {launcher}; its stderr says why"
        elif code is None:
            outcome.reason = why_killed or (_WAS_KILLED if self.has_ended else _WAS_LOST)
        else:
            outcome.exit_code = code
        return outcome


class WorkerRecord:
    """The whole lines of a record from some position on."""

    def __init__(self, workspace: Workspace, data: bytes, offset: int) -> None:
        self.tasks: list[RecordedTask] = []
        self.end, self._other_lines = offset, list[str]()
        task = None
        for line in data.decode("latin-1").split("\n")[:-1]:
            word, _, number = line.partition(" ")
            is_index = number.isascii() and number.isdigit() and len(number) < 10
            if word == "task" and is_index and int(number) in workspace.array.indices:
                # A task starts again if its job may be requeued. The last run counts.
                start = self.tasks.pop().offset if task and task.index == int(number) else self.end
                self.tasks.append(task := RecordedTask(int(number), start))
            elif task and word == "end":
                task.has_ended, task = True, None
            else:
                (task.lines if task and line != "exit" else self._other_lines).append(line)
            self.end += len(line) + 1

    @property
    def failure(self) -> str:
        return next((text for line, text in _WORKER_FAILURES.items() if self._has(line)), "")

    @property
    def has_exited(self) -> bool:
        return self._has("exit") or bool(self.failure)

    @property
    def cpu_seconds(self) -> float:
        return sum(cpu_seconds_in("\n".join(self._other_lines)))

    def has_written(self, stream: str) -> bool | None:
        """True if the worker's file for the stream has content, or None if that is unknown."""
        return self._has(f"wrote {stream}") if self._has("exit") else None

    def _has(self, line: str) -> bool:
        return line in self._other_lines


class WorkerOutput:
    """A reader of one of a worker's streams, task by task."""

    def __init__(self, file: BinaryIO, offset: int, job_id: int) -> None:
        file.seek(offset)
        self._file, self._buffer, self._job_id = file, bytearray(), job_id
        self.offset, self.has_found_end = offset, False

    def of_task(self, index: int | None, *, is_complete: bool) -> Iterator[bytes]:
        """Yield the bytes up to the task's separator, and set `has_found_end` if there is one.

        Unless the file `is_complete`, bytes that may be the start of the separator are held back.
        """
        mark, buffer = separator(self._job_id, index).encode(), self._buffer
        while (end := buffer.find(mark)) < 0:
            held_from = buffer.find(mark[:1], max(0, len(buffer) - len(mark)))
            yield self._take(len(buffer) if held_from < 0 else held_from)
            if not (chunk := self._file.read(CHUNK_BYTES)):
                self.has_found_end = False
                yield self._take(len(buffer) if is_complete else 0)
                return
            buffer += chunk
        self.has_found_end = True
        yield self._take(end)
        self._take(len(mark))

    def _take(self, size: int) -> bytes:
        data = bytes(self._buffer[:size])
        del self._buffer[:size]
        self.offset += size
        return data
