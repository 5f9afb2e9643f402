"""Telling clients of changes of state: in order, with retries, and never holding up a job."""

import logging
from contextlib import suppress
from functools import partial

from OpenSSL import crypto
from twisted.internet.endpoints import TCP4ClientEndpoint, TCP6ClientEndpoint, connectProtocol
from twisted.internet.error import ConnectError, ConnectingCancelledError, DNSLookupError

from gass.access import addresses_of
from gatekeeper.config.settings import Settings
from gatekeeper.jobs.staging_rules import check_callback
from gatekeeper.net.connection import SecureConnection
from gatekeeper.net.reactor import Reactor, in_thread, pause, spawn
from gatekeeper.store.errors import retry_until_stored
from gatekeeper.store.job_rows import NoSuchJob
from gatekeeper.store.status import status_of
from gatekeeper.store.store import Callback, Store
from gram.contacts import CallbackContact
from gram.envelope import GramRequest, take_reply
from gram.errors import Code, GramError
from gram.messages import Status
from gram.states import State
from gsi.errors import GsiError
from gsi.tls import TlsSession, context_for
from gsi.trust import TrustFolder
from jobmanager.model.job import Job

log = logging.getLogger(__name__)

MAX_CALLBACKS = 64

_RETRY_SECONDS = (0.5, 2, 8, 30, 120, 300)
_TRY_SECONDS, _KNOWN_SECONDS = 30.0, 2.0
_MOST_HOSTS = 1000

_UNREACHABLE = (ConnectError, ConnectingCancelledError, DNSLookupError, ValueError)


class Callbacks:
    """Each callback works through the stored history by itself, so a restart loses none."""

    def __init__(self, reactor: Reactor, site: Settings, trust: TrustFolder, store: Store) -> None:
        self._reactor, self._site, self._trust, self._store = reactor, site, trust, store
        self._busy: set[tuple[int, str]] = set()
        self._addresses: dict[str, str] = {}

    def resume(self) -> None:
        for job_id in self._store.jobs_with_news():
            self.observe(self._store.job(job_id))

    def observe(self, job: Job) -> None:
        for url in self._store.callback_urls(job.id):
            if (job.id, url) not in self._busy:
                spawn(self._catch_up(job.id, url))

    def check_room(self, job: Job, callback: Callback) -> None:
        """Raise `GramError` unless the job may be given this callback."""
        if not job.control.proxy_id:
            raise GramError(Code.CALLBACK_REFUSED, "the job has no proxy to call back with")
        check_callback(self._site, CallbackContact.parse(callback.url))
        if len({*self._store.callback_urls(job.id), callback.url}) > MAX_CALLBACKS:
            message = f"the job has {MAX_CALLBACKS} callbacks already; unregister one"
            raise GramError(Code.CALLBACK_REFUSED, message)

    def tell_of_detachment(self, job: Job) -> None:
        """GRAM says this with a FAILED that is no state of the job's, so it is sent just once."""
        status = Status(State.FAILED, Code.MANAGER_STOPPED, Code.MANAGER_STOPPED.meaning)
        for url in self._store.callback_urls(job.id):
            spawn(self._send(job, url, status))

    async def _catch_up(self, job_id: int, url: str) -> None:
        self._busy.add((job_id, url))
        try:
            with suppress(NoSuchJob):
                await self._send_news(job_id, url)
        finally:
            self._busy.remove((job_id, url))

    async def _send_news(self, job_id: int, url: str) -> None:
        pauses = iter(_RETRY_SECONDS)
        while news := self._store.news(job_id, url):
            (step, state), job = news[0], self._store.job(job_id)
            if state.is_final and job.has_amendments:
                return  # output is on its way to a new place, and a client leaves at the end
            if not await self._send(
                job, url, status_of(job) if state is job.state else Status(state)
            ):
                if (seconds := next(pauses, None)) is not None:
                    await pause(self._reactor, seconds)
                    continue
                log.info("job %d: giving up on the callback %s for now", job_id, url)
                step = news[-1][0]
            pauses = iter(_RETRY_SECONDS)
            advance = partial(self._store.advance_callback, job_id, url, step)
            await retry_until_stored(self._reactor, job_id, advance)

    async def _send(self, job: Job, url: str, status: Status) -> bool:
        contact = CallbackContact.parse(url)
        context = context_for(self._store.credential(job.control.proxy_id))
        session = TlsSession(context, server_name=contact.host)
        session.check_server_with(partial(self._check_owner, job))
        connection = SecureConnection(self._reactor, session, _TRY_SECONDS)
        if not await self._connect(contact, connection):
            return False
        try:
            with suppress(OSError, GramError):
                await connection.handshake()
                update = GramRequest(contact.path, status.to_update(job.spec.contact))
                connection.send(update.encode(contact.host))
                await connection.read(take_reply)
                self._remember(contact.host, connection.address)
                return True
            self._addresses.pop(contact.host, None)
            return False
        finally:
            connection.finish()

    def _check_owner(self, job: Job, chain: list[crypto.X509]) -> None:
        if self._trust.verify(chain).identity != job.spec.identity:
            raise GsiError("the callback's listener is not the job's owner")

    async def _connect(self, contact: CallbackContact, connection: SecureConnection) -> bool:
        """Connect to the very address that was checked, whatever DNS may say the next time."""
        known = self._addresses.get(contact.host)
        if known and await self._reach(known, contact.port, _KNOWN_SECONDS, connection):
            return True
        addresses = await self._allowed_addresses(contact)
        for address in addresses:
            if await self._reach(address, contact.port, _TRY_SECONDS / len(addresses), connection):
                return True
        return False

    async def _allowed_addresses(self, contact: CallbackContact) -> list[str]:
        allowed = []
        with suppress(OSError, ValueError):
            for address in await in_thread(self._reactor, partial(addresses_of, contact.host)):
                try:
                    check_callback(self._site, contact, address)
                    allowed.append(address)
                except GramError:
                    log.info("the staging rules deny a callback to %s (%s)", contact.host, address)
        return allowed

    async def _reach(
        self, address: str, port: int, seconds: float, connection: SecureConnection
    ) -> bool:
        kind = TCP6ClientEndpoint if ":" in address else TCP4ClientEndpoint
        with suppress(*_UNREACHABLE):
            return bool(
                await connectProtocol(kind(self._reactor, address, port, seconds), connection)
            )
        return False

    def _remember(self, host: str, address: str) -> None:
        """Looking a name up takes a thread. A stale address does no harm: we check who answers."""
        if len(self._addresses) >= _MOST_HOSTS:
            self._addresses.clear()
        self._addresses[host] = address
