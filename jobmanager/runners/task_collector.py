"""The reading of the workers' files into the ledger and into the job's stdout and stderr.

Each of the job's streams gets the output of whole tasks, in the order in which they were read. A
client may be following it, so its bytes must not change after a crash. New output therefore goes to
a side file first, and is added to the stream only when the ledger has its place.
"""

import io
import os
import shutil
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

from adapters.units import batches
from gass.files import CHUNK_BYTES
from gram.tasks import TASK_CANCELLED
from jobmanager.workspace.disk import DiskEntry
from jobmanager.workspace.layout import Workspace
from jobmanager.workspace.ledger import Ledger, Piece, Span, TaskOutcome, Worker
from jobmanager.workspace.worker_record import (
    OUTPUT_LOST,
    RecordedTask,
    WorkerOutput,
    WorkerRecord,
    uses_separators,
)

_WORKERS_AT_ONCE = 64  # A slow disk reads their small files at the same time.


class _NewOutput:
    """The side file of one stream."""

    def __init__(self, ledger: Ledger, stream: Path) -> None:
        self._ledger, self._stream, self._name = ledger, stream, stream.name
        self._path = stream.with_suffix(".new")
        self.publish()  # The last manager may have died before it did so.
        self._start = self.end = int(ledger.variable(f"{self._name} end"))
        self._file = self._path.open("wb")
        self.close = self._file.close

    def add(self, chunks: Iterable[bytes]) -> Span:
        start = self.end
        self.end += sum(map(self._file.write, filter(None, chunks)))
        return Span(start, self.end - start)

    def drop_from(self, start: int) -> None:
        self.end = start
        self._file.truncate(self._file.seek(start - self._start))

    def prepare(self) -> None:
        """Put the new output on disk. The caller then commits the ledger, and calls `publish`."""
        if self.end > self._start:
            _sync(self._file)
            self._ledger.set_variable(f"{self._name} start", self._start)
            self._ledger.set_variable(f"{self._name} end", self.end)

    def publish(self) -> None:
        start, end = (int(self._ledger.variable(f"{self._name} {key}")) for key in ("start", "end"))
        position = max(start, self._stream.stat().st_size)
        if position < end:
            with self._path.open("rb") as source, self._stream.open("r+b") as stream:
                source.seek(position - start)
                stream.seek(position)
                shutil.copyfileobj(source, stream)
                _sync(stream)


def _sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file)


class TaskCollector:
    """One round of reading. Its methods raise `OSError` or `Unavailable`."""

    def __init__(self, workspace: Workspace, ledger: Ledger, why_killed: str = "") -> None:
        self._workspace, self._disk, self._ledger = workspace, workspace.disk, ledger
        self._why_killed = why_killed
        self._outputs: dict[str, _NewOutput] = {}

    def collect(self, ending: Iterable[Piece] = ()) -> None:
        """Read what is new, and close each piece that is finished or is in `ending`."""
        workspace, ledger = self._workspace, self._ledger
        ending_by_tag = {piece.tag: piece for piece in ending}
        for tag in ending_by_tag:  # A worker that starts after this finds no tasks.
            self._disk.remove(workspace.task_list(tag))
        # A worker looks for a cancel after it has recorded the task, so these are read first.
        cancelled, finished = ledger.cancelled_without_outcome(), []
        with ExitStack() as stack:
            for stream in workspace.own_streams:
                self._outputs[stream.name] = output = _NewOutput(ledger, stream.file)
                stack.callback(output.close)
            for piece in (ending_by_tag.get(piece.tag, piece) for piece in ledger.open_pieces()):
                if self._read_piece(piece, is_ending=piece.tag in ending_by_tag):
                    finished.append(piece)
            unstarted = (cancelled & ledger.cancelled_without_outcome()) - ledger.running().keys()
            ledger.add_outcomes(TaskOutcome(index, reason=TASK_CANCELLED) for index in unstarted)
            for piece in finished:
                ledger.close_piece(piece)
            for output in self._outputs.values():
                output.prepare()
            ledger.commit()
            for output in self._outputs.values():
                output.publish()
        if ledger.open_pieces() or ledger.counts().held_back:  # Otherwise the clean-up is next.
            for piece in finished:
                self._remove_files(piece.tag)

    def _remove_files(self, tag: str) -> None:
        folder = self._workspace.run_folder
        self._disk.remove_each([self._workspace.task_list(tag), folder / f"{tag}.sh"], [])
        self._disk.remove_tree(folder / tag)

    def _read_piece(self, piece: Piece, *, is_ending: bool) -> bool:
        """Read the files of a piece's workers. Return True if the piece is finished."""
        folder, entries = self._workspace.run_folder / piece.tag, dict[str, DiskEntry]()
        with suppress(FileNotFoundError):
            entries = self._disk.entries(folder)
        workers = self._ledger.workers(piece)
        for name in (name for name in entries if name.isdigit() and name not in workers):
            workers[name] = Worker(piece.tag, name)
        sizes = {name: entry.size for name, entry in entries.items()}
        changed = [
            worker
            for worker in workers.values()
            if not worker.has_exited and (is_ending or sizes.get(worker.name) != worker.record_size)
        ]

        def preload(names: Iterable[str]) -> None:
            small = (name for name in names if sizes.get(name, CHUNK_BYTES) < CHUNK_BYTES)
            self._disk.preload_files(folder / name for name in small)

        for batch in batches(changed, _WORKERS_AT_ONCE):
            with self._disk.cached():
                # The records come first, since the output must be at least as new as they are.
                preload(worker.name for worker in batch)
                records = [self._read_record(folder, worker) for worker in batch]
                preload(f"{worker.name}.{stream}" for worker in batch for stream in self._outputs)
                for worker, record in zip(batch, records, strict=True):
                    self._read_worker(piece, worker, record, is_ending=is_ending)
        exited = sum(worker.has_exited for worker in workers.values())
        expected = piece.packs or (len(workers) if "exit" in entries else -1)
        return is_ending or exited == expected

    def _read_record(self, folder: Path, worker: Worker) -> WorkerRecord:
        with self._open(folder / worker.name) or io.BytesIO() as file:
            file.seek(worker.record_offset)
            data = b"".join(iter(lambda: file.read(CHUNK_BYTES), b""))
        return WorkerRecord(self._workspace, data, worker.record_offset)

    def _open(self, path: Path) -> BinaryIO | None:
        with suppress(FileNotFoundError):
            return self._disk.reader(path)
        return None

    def _read_worker(
        self, piece: Piece, worker: Worker, record: WorkerRecord, *, is_ending: bool
    ) -> None:
        """Add the worker's ended tasks to the ledger, as far as their output has arrived."""
        is_complete = is_ending or record.has_exited
        has_separators = uses_separators(self._workspace)
        ended = [
            task for task in record.tasks if is_complete or (task.has_ended and has_separators)
        ]
        with ExitStack() as stack:
            readers = {}
            for stream in self._outputs if ended or is_complete else ():
                path = self._workspace.run_folder / piece.tag / f"{worker.name}.{stream}"
                file = None if record.has_written(stream) is False else self._open(path)
                if not file and record.has_written(stream) and not is_ending:
                    return  # A network disk does not show the file yet.
                source = stack.enter_context(file or io.BytesIO())
                offset = getattr(worker, f"{stream}_offset")
                readers[stream] = WorkerOutput(source, offset, self._workspace.job.id)
            outcomes = []
            for task in ended:
                if not (outcome := self._take_task(task, piece, readers, is_complete)):
                    break
                outcomes.append(outcome)
                for stream, reader in readers.items():
                    setattr(worker, f"{stream}_offset", reader.offset)
            self._ledger.add_outcomes(outcomes)
            taken = len(outcomes)
            for stream, reader in readers.items() if is_complete else ():
                self._outputs[stream].add(reader.of_task(None, is_complete=True))  # of no task
        rest = record.tasks[taken:]
        worker.record_offset = rest[0].offset if rest else record.end
        worker.record_size = record.end if taken == len(ended) else 0
        worker.task, worker.has_exited = rest[0].index if rest else None, is_complete
        self._ledger.save_worker(worker)
        if is_complete:
            self._ledger.add_to_variable("cpu seconds", record.cpu_seconds)
        if record.failure:
            piece.reason = record.failure
            self._ledger.save_piece(piece)

    def _take_task(
        self, task: RecordedTask, piece: Piece, readers: dict[str, WorkerOutput], is_complete: bool
    ) -> TaskOutcome | None:
        """Copy a task's output, and return its outcome. Return None if some is still to come."""
        outcome = task.outcome(self._workspace, self._why_killed or piece.reason)
        for stream, reader in readers.items():
            chunks = reader.of_task(task.index, is_complete=is_complete)
            outcome.spans[stream] = self._outputs[stream].add(chunks)
        if all(reader.has_found_end for reader in readers.values()):
            return outcome
        if not is_complete:
            for stream in readers:
                self._outputs[stream].drop_from(outcome.spans[stream].start)
            return None
        if outcome.exit_code == 0 and task.has_ended and uses_separators(self._workspace):
            outcome.exit_code, outcome.reason = None, OUTPUT_LOST
        return outcome
