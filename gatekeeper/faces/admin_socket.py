"""The gatekeeper's end of the admin socket, which `gramway admin` connects to."""

import json
import logging
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from twisted.internet.defer import Deferred, DeferredList

from common import linux
from gatekeeper.errors import SiteError
from gatekeeper.jobs.health import Health
from gatekeeper.jobs.orders import has_no_files
from gatekeeper.jobs.service import JobService
from gatekeeper.launcher_link import LauncherLink
from gatekeeper.net.admin_protocol import socket_path
from gatekeeper.net.connection import Connection
from gatekeeper.net.listeners import plain_factory
from gatekeeper.store.errors import as_gram_errors
from gatekeeper.store.job_rows import NoSuchJob
from gram.errors import Code, GramError
from gram.job_json import Json, format_iso_time
from jobmanager.model import controls
from jobmanager.model.job import Job
from jobmanager.model.lifecycle import Event
from jobmanager.model.protocol import plain_text
from jobmanager.model.record import Files
from jobmanager.model.reports import Report

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class AdminSocket:
    """The server of admin requests. The request `VERB` is handled by the method `do_VERB`."""

    jobs: JobService  # An admin is not a principal, so only the service's parts are used.
    health: Health
    launcher: LauncherLink

    def listen(self) -> None:
        reactor = self.jobs.reactor
        path = socket_path(linux.open_path(self.jobs.settings.state_folder))
        with socket.socket(socket.AF_UNIX) as listener:
            with suppress(FileNotFoundError):
                os.unlink(path)
            listener.bind(path)
            listener.listen()
            listener.setblocking(False)
            factory = plain_factory(reactor, self._serve)
            port = reactor.adoptStreamPort(listener.fileno(), socket.AF_UNIX, factory)
        # At shutdown Twisted would remove the socket's file, and fail if the file is missing.
        reactor.addSystemEventTrigger("before", "shutdown", reactor.removeReader, port)
        os.chmod(path, 0o600)  # Twisted has set a mode that lets every account connect.

    async def _serve(self, connection: Connection) -> None:
        with suppress(ConnectionError):
            verb, arguments = json.loads(await connection.read(_take_line))
            try:
                with as_gram_errors():
                    reply = {"result": await getattr(self, f"do_{verb}")(**arguments)}
            except (GramError, SiteError) as error:
                reply = {"error": str(error)}
            connection.write(json.dumps(reply).encode() + b"\n")
        connection.close_when_sent()

    async def do_health(self) -> Json:
        return {**self.health.report(), "pid": os.getpid()}

    async def do_check_store(self) -> str:
        await self.jobs.store.maintenance.check()
        return self.jobs.store.maintenance.error()

    async def do_status(self, job: int) -> Json:
        return (await self.jobs.views.for_admin([self.jobs.store.job(job)])).get(job, {})

    async def do_refresh(self, jobs: list[int]) -> dict[int, tuple[str | None, str]]:
        """Store each job's progress. Return when it was read, and any unstored reason to wait."""
        views, existing = self.jobs.views, []
        for job_id in jobs:
            with suppress(NoSuchJob):
                existing.append(self.jobs.store.job(job_id))
        times = await views.progress.refresh_jobs(existing)
        read_at = {job_id: format_iso_time(time) for job_id, time in times.items()}
        return {job.id: (read_at.get(job.id), views.delay(job)) for job in existing}

    async def do_cancel(self, jobs: list[int], why: str, abandons: bool) -> list[str]:
        """Cancel jobs. Return the error for each job, or an empty text if it has ended."""
        reason = plain_text("the site's admin cancelled it" + (f": {why}" if why else ""))
        started = [Deferred.fromCoroutine(self._cancel(job, reason, abandons)) for job in jobs]
        results: list[Any] = await DeferredList(started, consumeErrors=True)
        return ["" if is_done else str(result.value) for is_done, result in results]

    async def _cancel(self, job_id: int, reason: str, abandons: bool) -> None:
        log.info("job %d: %s", job_id, reason)
        with as_gram_errors():
            try:
                fail = partial(Job.with_failure, code=Code.SYSTEM_CANCELLED, reason=reason)
                await self.jobs.orders.stop(self.jobs.store.job(job_id), fail)
            except GramError:
                if not abandons:
                    message = "the job has not yet ended; if it never does, add --abandon"
                    raise GramError(Code.CANCEL_FAILED, message) from None
                warning = "the job was abandoned, and its processes and files may remain"
                log.warning("job %d: %s", job_id, warning)
                report = Report(events=(Event.FAILED,), reason_suffix=warning, files=Files.GONE)
                await self.jobs.store.apply(job_id, report)

    async def do_lease(self, account: str, identity: str) -> None:
        authorizer = self.jobs.guard.authorizer
        if account in authorizer.leases.all:
            raise SiteError(f"{account} has a lease already; see gramway admin leases")
        await authorizer.pools.lease(account, identity)

    async def do_close_lease(self, account: str, discards: bool) -> str:
        """Take a pool's account from its holder, and clean its jobs. Return the holder, or ""."""
        leases = self.jobs.guard.authorizer.leases
        jobs, lease = self.jobs.store.jobs_with_files(account), leases.all.get(account)
        if count := sum(not job.state.is_final for job in jobs):
            hint = "wait for them, or use gramway admin cancel"
            raise SiteError(f"{count} job(s) of {account} have not ended; {hint}")
        if not discards and (count := sum(bool(job.uncollected) for job in jobs)):
            hint = "let their owner fetch them, or add --discard-results"
            raise SiteError(f"{count} job(s) of {account} have results waiting; {hint}")
        with _saving_leases():
            leases.close(account)
        for job in jobs:
            await self.jobs.store.change(job.id, partial(controls.remove_results, time.time()))
            if not await self.jobs.orders.wait_until(job.id, has_no_files):
                hint = "see the site's log, and repeat this command"
                raise SiteError(f"the files of job {job.id} have not been removed; {hint}")
        return lease.identity if lease else ""

    async def do_free_lease(self, account: str) -> None:
        lease = self.jobs.guard.authorizer.leases.all.get(account)
        if (lease and lease.identity) or self.jobs.store.jobs_with_files(account):
            raise SiteError(f"{account} has been used in the meantime; repeat this command")
        with _saving_leases():
            self.jobs.guard.authorizer.pools.free(account)

    async def do_reload(self) -> int:
        """Have the gatekeeper replaced. Return its pid, so the caller can recognize the new one."""
        if error := await self.do_check_store():  # The next gatekeeper would not start.
            raise SiteError(error)
        self.launcher.reload()
        return os.getpid()


@contextmanager
def _saving_leases() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SiteError(f"cannot save the leases: {error.strerror}; correct that") from None


def _take_line(buffer: bytearray) -> bytes | None:
    return bytes(buffer) if buffer.endswith(b"\n") else None
