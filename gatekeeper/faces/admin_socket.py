"""The gatekeeper's end of its admin's socket."""

import json
import logging
import os
import socket
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from twisted.internet.defer import Deferred, DeferredList
from twisted.internet.protocol import Factory

from common import linux
from gatekeeper.config.settings import Settings
from gatekeeper.errors import SiteError
from gatekeeper.jobs.health import Health
from gatekeeper.jobs.orders import Orders
from gatekeeper.jobs.views import JobViews
from gatekeeper.launcher_link import LauncherLink
from gatekeeper.net.admin_protocol import socket_path
from gatekeeper.net.connection import Connection
from gatekeeper.net.reactor import Reactor, spawn
from gatekeeper.store.errors import as_gram_errors
from gatekeeper.store.job_rows import NoSuchJob
from gatekeeper.store.store import Store
from gram.errors import Code, GramError
from gram.job_json import Json, format_iso_time
from jobmanager.model.job import Job
from jobmanager.model.lifecycle import Event
from jobmanager.model.protocol import plain_text
from jobmanager.model.record import Files
from jobmanager.model.reports import Report

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class AdminSocket:
    """Each verb is a method."""

    reactor: Reactor
    site: Settings
    store: Store
    orders: Orders
    views: JobViews
    health: Health
    launcher: LauncherLink

    def listen(self) -> None:
        path = socket_path(linux.open_path(self.site.state_folder))
        with socket.socket(socket.AF_UNIX) as listener:
            with suppress(FileNotFoundError):
                os.unlink(path)
            listener.bind(path)
            listener.listen()
            listener.setblocking(False)
            port = self.reactor.adoptStreamPort(
                listener.fileno(), socket.AF_UNIX, Factory.forProtocol(self._new)
            )
        # Twisted would remove the socket as it stops, and fail if that has gone.
        self.reactor.addSystemEventTrigger("before", "shutdown", self.reactor.removeReader, port)
        os.chmod(path, 0o600)  # Twisted has opened it to all

    def _new(self) -> Connection:
        self.reactor.callLater(0, spawn, self._serve(connection := Connection()))
        return connection

    async def _serve(self, connection: Connection) -> None:
        with suppress(ConnectionError):
            verb, arguments = json.loads(await connection.read(_take_line))
            try:
                with as_gram_errors():
                    answer = {"result": await getattr(self, f"do_{verb}")(**arguments)}
            except (GramError, SiteError) as error:
                answer = {"error": str(error)}
            connection.write(json.dumps(answer).encode() + b"\n")
        connection.close_when_sent()

    async def do_health(self) -> Json:
        return {**self.health.report(), "pid": os.getpid()}

    async def do_check_store(self) -> str:
        await self.store.check()
        return self.store.fault()

    async def do_status(self, job: int) -> Json:
        return (await self.views.for_admin([self.store.job(job)])).get(job, {})

    async def do_read_progress(self, jobs: list[int]) -> dict[int, str]:
        """Store the present progress of those jobs, and return when each was read."""
        known = []
        for job_id in jobs:
            with suppress(NoSuchJob):
                known.append(self.store.job(job_id))
        times = await self.views.progress.refresh_jobs(known)
        return {job_id: format_iso_time(time) for job_id, time in times.items()}

    async def do_cancel(self, jobs: list[int], why: str, abandons: bool) -> list[str]:
        """What stood in the way of each, if anything did."""
        reason = plain_text("the site's admin cancelled it" + f": {why}" * bool(why))
        begun = (Deferred.fromCoroutine(self._cancel(each, reason, abandons)) for each in jobs)
        results: list[Any] = await DeferredList(list(begun), consumeErrors=True)
        return ["" if is_done else str(result.value) for is_done, result in results]

    async def _cancel(self, job_id: int, reason: str, abandons: bool) -> None:
        log.info("job %d: %s", job_id, reason)
        with as_gram_errors():
            try:
                fail = partial(Job.with_failure, code=Code.SYSTEM_CANCELLED, reason=reason)
                await self.orders.stop(self.store.job(job_id), fail)
            except GramError:
                if not abandons:
                    message = "it has not yet ended; if it never does, add --abandon"
                    raise GramError(Code.CANCEL_FAILED, message) from None
                caveat = "it was abandoned, and its processes and files may remain"
                log.warning("job %d: %s", job_id, caveat)
                report = Report(events=(Event.FAILED,), reason_suffix=caveat, files=Files.GONE)
                await self.store.apply(job_id, report)

    async def do_reload(self) -> int:
        """Gives our pid, by which the caller can tell our successor."""
        if fault := await self.do_check_store():  # the next gatekeeper would not start
            raise SiteError(fault)
        self.launcher.reload()
        return os.getpid()


def _take_line(buffer: bytearray) -> bytes | None:
    return bytes(buffer) if buffer.endswith(b"\n") else None
