"""Telling clients of changes of state: in order, with retries, and never holding up a job."""

import logging
from contextlib import suppress
from dataclasses import replace

from twisted.internet.endpoints import HostnameEndpoint, connectProtocol
from twisted.internet.error import ConnectError, ConnectingCancelledError, DNSLookupError

from gatekeeper.connection import SecureConnection
from gatekeeper.reactor import Reactor, pause, spawn
from gatekeeper.store import NoSuchJob, Store
from gram.contacts import CallbackContact
from gram.envelope import Request, take_reply
from gram.errors import GramError
from gram.messages import Status
from gram.states import State
from gsi.errors import GsiError
from gsi.tls import Session, context_for
from gsi.trust import TrustFolder
from jobmanager.job import Job

log = logging.getLogger(__name__)

_RETRY_SECONDS = (0.5, 2, 8, 30, 120, 300)
_TRY_SECONDS = 30.0

_UNREACHABLE = (ConnectError, ConnectingCancelledError, DNSLookupError, ValueError)


class Callbacks:
    """Each callback works through the stored history by itself, so a restart loses none."""

    def __init__(self, reactor: Reactor, trust: TrustFolder, store: Store) -> None:
        self._reactor, self._trust, self._store = reactor, trust, store
        self._busy: set[tuple[int, str]] = set()

    def start(self) -> None:
        self._store.observers.append(lambda job: self._look_at(job.id))
        for job_id in self._store.jobs_with_news():
            self._look_at(job_id)

    def _look_at(self, job_id: int) -> None:
        for url in self._store.callback_urls(job_id):
            if (job_id, url) not in self._busy:
                spawn(self._catch_up(job_id, url))

    async def _catch_up(self, job_id: int, url: str) -> None:
        self._busy.add((job_id, url))
        pauses = iter(_RETRY_SECONDS)
        try:
            while news := self._store.news(job_id, url):
                step, state = news[0]
                if await self._send(self._store.job(job_id), url, state):
                    pauses = iter(_RETRY_SECONDS)
                    await self._store.advance_callback(job_id, url, step)
                elif (seconds := next(pauses, None)) is not None:
                    await pause(self._reactor, seconds)
                else:
                    log.info("job %d: giving up on the callback %s for now", job_id, url)
                    pauses = iter(_RETRY_SECONDS)
                    await self._store.advance_callback(job_id, url, news[-1][0])
        except NoSuchJob:
            pass
        finally:
            self._busy.remove((job_id, url))

    async def _send(self, job: Job, url: str, state: State) -> bool:
        status = replace(self._store.status(job), history=()) if state.is_final else Status(state)
        contact = CallbackContact.parse(url)
        context = context_for(self._store.credential(job.credential))
        session = Session(context, server_name=contact.host)
        connection = SecureConnection(self._reactor, session, _TRY_SECONDS)
        endpoint = HostnameEndpoint(self._reactor, contact.host, contact.port, _TRY_SECONDS)
        try:
            await connectProtocol(endpoint, connection)
        except _UNREACHABLE:
            return False
        try:
            with suppress(OSError, GsiError, GramError):
                await connection.handshake()
                if connection.verify(self._trust).identity == job.identity:
                    update = Request(contact.path, status.to_update(job.contact))
                    connection.send(update.encode(contact.host))
                    await connection.read(take_reply)
                    return True
            return False
        finally:
            connection.finish()
