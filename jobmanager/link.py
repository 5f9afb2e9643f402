"""A manager's end of its socket to the gatekeeper."""

import os
import select
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from gsi.framing import take_token
from jobmanager import protocol
from jobmanager.job import Job, Report
from jobmanager.protocol import Assignment, FromManager, Rest, Snapshot, Stored, Task, ToManager

T = TypeVar("T")

_LONGEST_WAIT = 3600.0


class Leave(BaseException):
    """This manager must exit now, whatever it is in the middle of. Another will take over."""


class Link:
    """`job` and `proxy` are the latest that the gatekeeper has stored."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._buffer = bytearray()
        if not isinstance(assignment := self._receive(), Assignment):
            raise Leave
        self.assignment = assignment
        self.job, self.proxy = assignment.job, assignment.proxy

    def report(self, report: Report) -> None:
        """Returns once the report is on disk, and not before."""
        self.send(report)
        while not isinstance(self._receive(), Stored):
            pass

    def rest(self, revision: int, until: float | None = None, watched: int | None = None) -> None:
        self.send(Rest(revision, until), watched)

    def send(self, message: FromManager, descriptor: int | None = None) -> None:
        data = protocol.encode(message)
        if descriptor is not None:
            data = data[self._guarded(socket.send_fds, self._socket, [data], [descriptor]) :]
        self.send_bytes(data)

    def send_bytes(self, data: bytes) -> None:
        self._guarded(self._socket.sendall, data)

    def wait(self, descriptors: list[int], until: float | None = None) -> list[int]:
        """Wait for descriptors, a time or news of the job. Returns the readable descriptors."""
        seconds = _LONGEST_WAIT if until is None else min(until - time.time(), _LONGEST_WAIT)
        ours = self._socket.fileno()
        if self._buffer:
            ready = [ours]
        else:
            ready = select.select([ours, *descriptors], [], [], max(seconds, 0))[0]
        if ours in ready:
            self._receive()
        return [descriptor for descriptor in ready if descriptor != ours]

    def attend(self, work: Callable[[], T]) -> T:
        """Do slow work, but drop it in the middle if the job is cancelled.

        Leaving is the one way to stop any transfer at once, and the next manager must be able
        to pick up from there in any case.
        """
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
        while not self.job.is_doomed and not self.wait([finished]):
            pass
        if self.job.is_doomed:
            raise Leave
        worker.join()
        os.close(finished)
        return result.result()

    def _receive(self) -> ToManager:
        while (data := take_token(self._buffer, protocol.MAX_ASSIGNMENT_BYTES)) is None:
            if not (more := self._guarded(self._socket.recv, 1 << 16)):
                raise Leave
            self._buffer += more
        message = protocol.decode_for_manager(data)
        if isinstance(message, Snapshot):
            is_outdated = _premises(message.job) != _premises(self.job)
            if is_outdated and self.assignment.task is Task.MANAGE:
                raise Leave
            self.job, self.proxy = message.job, message.proxy or self.proxy
        return message

    @staticmethod
    def _guarded(call: Callable[..., T], *arguments: object) -> T:
        try:
            return call(*arguments)
        except OSError:
            raise Leave from None


def _premises(job: Job) -> object:
    """What a manager's transfers rest on. If it changes, starting afresh is simplest."""
    return job.redirections, job.is_detached, job.discard
