"""A manager's end of its socket to the gatekeeper."""

import os
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import TypeVar

from adapters.descriptors import readable
from gram.errors import GramError
from gsi.framing import take_token, token
from jobmanager import log_context
from jobmanager.model import protocol
from jobmanager.model.columns import with_columns
from jobmanager.model.job import Job
from jobmanager.model.protocol import (
    Assignment,
    FromManager,
    Outcome,
    Rest,
    Snapshot,
    Stored,
    Task,
    ToManager,
)
from jobmanager.model.reports import Report

T = TypeVar("T")

_LONGEST_WAIT = 3600.0
_MEANWHILE_SECONDS = 0.5
_PIECE_BYTES = 1 << 16


class Leave(BaseException):
    """This manager must exit now, whatever it is in the middle of. Another will take over."""


class Resting(BaseException):
    """Nothing is left to do for now. It owns `watched`."""

    def __init__(self, rest: Rest, watched: int | None = None) -> None:
        self.rest, self.watched = rest, watched


class Link:
    """`job` and `proxy` are the latest that the gatekeeper has stored."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._buffer, self._has_agreed = bytearray(), False
        self.await_assignment()

    def await_assignment(self) -> None:
        while not isinstance(message := self._decode(), Assignment):
            pass  # late news of the job before
        self.assignment, self.job, self.proxy = message, message.job, message.proxy
        self._has_reported = False
        log_context.job = None if message.task in protocol.SURVEYS else message.job.id or None

    def report(self, report: Report) -> None:
        """Returns once the report is on disk, and not before."""
        self._has_reported = True
        self.send(report)
        while not isinstance(self._receive(), Stored):
            pass

    def show_life(self) -> None:
        """Before a long silence, in which the job would still be said to be out of reach."""
        if not self._has_reported:
            self.report(Report(keeps_delay=True))

    def await_hang_up(self) -> None:
        """Were we gone, its next write would fail, and it would drop what it has not yet read."""
        self._guarded(self._socket.shutdown, socket.SHUT_WR)
        while self._guarded(self._socket.recv, 1 << 16):
            pass

    def refuse(self, error: GramError) -> None:
        """Once our pieces may be due, a message would pass for one. Leaving cuts them short."""
        if not self._has_agreed or self.assignment.task in (Task.WRITE, Task.INPUT):
            self.send(Outcome(error.code, str(error)))

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def send(self, message: FromManager, descriptor: int | None = None) -> None:
        self._has_agreed |= isinstance(message, Outcome)
        data = protocol.encode(message)
        if descriptor is not None:
            data = data[self._guarded(socket.send_fds, self._socket, [data], [descriptor]) :]
        self.send_bytes(data)

    def send_bytes(self, data: bytes) -> None:
        self._guarded(self._socket.sendall, data)

    def send_pieces(self, chunks: Iterable[bytes]) -> int:
        """Returns how much that was."""
        total = 0
        for chunk in chunks:
            total += len(chunk)
            for start in range(0, len(chunk), _PIECE_BYTES):
                self.send_bytes(token(chunk[start : start + _PIECE_BYTES]))
        return total

    def end_pieces(self) -> None:
        self.send_bytes(token(b""))

    def pieces(self) -> Iterator[bytes]:
        while (message := self._receive()) != b"":
            if isinstance(message, bytes):
                yield message

    def wait(self, descriptors: list[int], until: float | None = None) -> list[int]:
        """Wait for descriptors, a time or news of the job. Returns the readable descriptors."""
        seconds = _LONGEST_WAIT if until is None else min(until - time.time(), _LONGEST_WAIT)
        ours = self._socket.fileno()
        ready = [ours] if self._buffer else readable([ours, *descriptors], seconds)
        if ours in ready:
            self._receive()
        return [descriptor for descriptor in ready if descriptor != ours]

    def attend(self, work: Callable[[], T], meanwhile: Callable[[], None] | None = None) -> T:
        """Do slow work, but drop it in the middle if the job is cancelled.

        Leaving is the one way to stop any transfer at once, and the next manager must be able
        to pick up from there in any case.
        """
        self.show_life()
        result: Future[T] = Future()
        finished, finishing = os.pipe()

        def run() -> None:
            try:
                result.set_result(work())
            except BaseException as error:  # noqa: BLE001 - raised again below
                result.set_exception(error)
            os.close(finishing)

        worker = threading.Thread(target=run, daemon=True)
        worker.start()
        due = time.time() + _MEANWHILE_SECONDS
        while not self.job.is_failing and not self.wait([finished], due if meanwhile else None):
            if meanwhile and time.time() >= due:
                meanwhile()
                due = time.time() + _MEANWHILE_SECONDS
        if self.job.is_failing:
            raise Leave
        worker.join()
        os.close(finished)
        return result.result()

    def _receive(self) -> ToManager:
        if isinstance(message := self._decode(), Snapshot):
            job = with_columns(self.job, message.changes)
            if _premises(job) != _premises(self.job) and self.assignment.task is Task.MANAGE:
                raise Leave
            self.job, self.proxy = job, message.proxy or self.proxy
        return message

    def _decode(self) -> ToManager:
        while (data := take_token(self._buffer, protocol.MAX_ASSIGNMENT_BYTES)) is None:
            if not (more := self._guarded(self._socket.recv, 1 << 16)):
                raise Leave
            self._buffer += more
        return protocol.decode_for_manager(data)

    @staticmethod
    def _guarded(call: Callable[..., T], *arguments: object) -> T:
        try:
            return call(*arguments)
        except OSError:
            raise Leave from None


def _premises(job: Job) -> object:
    """What a manager's transfers rest on. If it changes, starting afresh is simplest."""
    return job.control.redirections, job.control.is_detached, job.control.discard
