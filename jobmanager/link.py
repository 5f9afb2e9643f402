"""A manager's end of its socket to the gatekeeper."""

import json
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
from jobmanager.model.protocol import Action, Assignment, Outcome, Snapshot, Stored, Wait
from jobmanager.model.reports import Report

T = TypeVar("T")

_LONGEST_WAIT = 3600.0
_TICK_SECONDS = 0.5
_PIECE_BYTES = 1 << 16


class ExitManager(BaseException):
    """This manager must exit now, whatever it is doing. Another manager will take over."""


class StartWaiting(BaseException):
    """The manager has nothing to do for now. The code that catches this must close `watched`."""

    def __init__(self, wait: Wait, watched: int | None = None) -> None:
        self.wait, self.watched = wait, watched


class Link:
    """A manager's connection to the gatekeeper. It has the latest job and credentials."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._buffer = bytearray()
        self.await_assignment()

    def await_assignment(self) -> None:
        while not isinstance(message := self._decode(), Assignment):
            pass  # This is a late update of the previous job.
        self.assignment, self.job, self.proxy = message, message.job, message.proxy
        self.storage_token = message.storage_token
        self._has_reported = self._has_sent_outcome = False
        log_context.job = None if message.action in protocol.POLLS else message.job.id or None

    def report(self, report: Report) -> None:
        """Send a report, and wait until it is on disk."""
        self._has_reported = True
        self.send(report)
        while not isinstance(self._receive(), Stored):
            pass

    def report_alive(self) -> None:
        """Report once before long work, so that the job is no longer shown as unreachable."""
        if not self._has_reported:
            self.report(Report(keeps_delay=True))

    def await_hang_up(self) -> None:
        """Wait until the gatekeeper closes the socket.

        If the manager exited first, the gatekeeper's next write would fail, and it would drop what
        it has not yet read.
        """
        _call_or_exit(self._socket.shutdown, socket.SHUT_WR)
        while _call_or_exit(self._socket.recv, 1 << 16):
            pass

    def refuse(self, error: GramError) -> None:
        """Send an error, unless the gatekeeper expects data and would read the error as data.

        In that case the pieces stop without their end mark when the manager exits.
        """
        if not self._has_sent_outcome or self.assignment.action in (Action.WRITE, Action.INPUT):
            self.send(Outcome(error.code, str(error)))

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def send(self, message: protocol.FromManager, descriptor: int | None = None) -> None:
        self._has_sent_outcome |= isinstance(message, Outcome)
        data = protocol.encode(message)
        if descriptor is not None:
            data = data[_call_or_exit(socket.send_fds, self._socket, [data], [descriptor]) :]
        self.send_bytes(data)

    def send_bytes(self, data: bytes) -> None:
        _call_or_exit(self._socket.sendall, data)

    def send_pieces(self, chunks: Iterable[bytes]) -> int:
        """Send data in pieces, and return the number of bytes."""
        total = 0
        for chunk in chunks:
            total += len(chunk)
            for start in range(0, len(chunk), _PIECE_BYTES):
                self.send_bytes(token(chunk[start : start + _PIECE_BYTES]))
        return total

    def end_pieces(self) -> None:
        self.send_bytes(token(b""))

    def send_json_reply(self, reply: object) -> None:
        """Send the whole reply of an action that has succeeded."""
        self.send(Outcome())
        self.send_pieces([json_line(reply)])
        self.end_pieces()

    def pieces(self) -> Iterator[bytes]:
        while (message := self._receive()) != b"":
            if isinstance(message, bytes):
                yield message

    def wait(self, descriptors: list[int], until: float | None = None) -> list[int]:
        """Wait for descriptors, a time or an update of the job. Return the readable descriptors."""
        seconds = _LONGEST_WAIT if until is None else min(until - time.time(), _LONGEST_WAIT)
        socket_fd = self._socket.fileno()
        ready = [socket_fd] if self._buffer else readable([socket_fd, *descriptors], seconds)
        if socket_fd in ready:
            self._receive()
        return [descriptor for descriptor in ready if descriptor != socket_fd]

    def run_cancellable(
        self, work: Callable[[], T], on_tick: Callable[[], None] | None = None
    ) -> T:
        """Run slow work in a thread, and exit in the middle of it if the job is cancelled.

        Exiting is the only way to stop every kind of transfer at once, and the next manager must be
        able to continue from there in any case.
        """
        self.report_alive()
        result: Future[T] = Future()
        done, done_writer = os.pipe()

        def run() -> None:
            try:
                result.set_result(work())
            except BaseException as error:  # noqa: BLE001 - raised again below
                result.set_exception(error)
            os.close(done_writer)

        worker = threading.Thread(target=run, daemon=True)
        worker.start()
        next_tick = time.time() + _TICK_SECONDS
        while not self.job.is_failing and not self.wait([done], next_tick if on_tick else None):
            if on_tick and time.time() >= next_tick:
                on_tick()
                next_tick = time.time() + _TICK_SECONDS
        if self.job.is_failing:
            raise ExitManager
        worker.join()
        os.close(done)
        return result.result()

    def _receive(self) -> protocol.ToManager:
        if isinstance(message := self._decode(), Snapshot):
            job = with_columns(self.job, message.changes)
            is_managing = self.assignment.action is Action.MANAGE
            if is_managing and _transfer_terms(job) != _transfer_terms(self.job):
                raise ExitManager
            self.job, self.proxy = job, message.proxy or self.proxy
            self.storage_token = message.storage_token or self.storage_token
        return message

    def _decode(self) -> protocol.ToManager:
        while (data := take_token(self._buffer, protocol.MAX_ASSIGNMENT_BYTES)) is None:
            if not (more := _call_or_exit(self._socket.recv, 1 << 16)):
                raise ExitManager
            self._buffer += more
        return protocol.decode_for_manager(data)


def json_line(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"


def _call_or_exit(call: Callable[..., T], *arguments: object) -> T:
    try:
        return call(*arguments)
    except OSError:
        raise ExitManager from None


def _transfer_terms(job: Job) -> object:
    """Return the fields that transfers depend on. If one changes, a new manager starts again."""
    return job.control.redirections, job.control.is_detached, job.control.discard
