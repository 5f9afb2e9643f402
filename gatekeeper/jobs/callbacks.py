"""GRAM callbacks: state changes are sent in order and with retries, and never delay a job."""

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
from gatekeeper.store.callback_rows import Callback
from gatekeeper.store.errors import retry_until_stored
from gatekeeper.store.job_rows import NoSuchJob
from gatekeeper.store.status import status_of
from gatekeeper.store.store import Store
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
_TIMEOUT_SECONDS = 30.0
_CACHED_TIMEOUT_SECONDS = 2.0  # for a connection to the address that worked last time
_MAX_CACHED_HOSTS = 1000

_UNREACHABLE = (ConnectError, ConnectingCancelledError, DNSLookupError, ValueError)


class Callbacks:
    """The sender of callbacks. Each URL follows the stored history, so a restart loses nothing."""

    def __init__(
        self, reactor: Reactor, settings: Settings, trust: TrustFolder, store: Store
    ) -> None:
        self._reactor, self._settings, self._trust, self._store = reactor, settings, trust, store
        self._busy: set[tuple[int, str]] = set()
        self._addresses: dict[str, str] = {}

    def resume(self) -> None:
        """Send the updates that were still unsent when the last gatekeeper stopped."""
        for job_id in self._store.callbacks.jobs_with_unsent_steps():
            self.observe(self._store.job(job_id))

    def observe(self, job: Job) -> None:
        for url in self._store.callbacks.urls(job.id):
            if (job.id, url) not in self._busy:
                spawn(self._catch_up(job.id, url))

    def check_can_add(self, job: Job, callback: Callback) -> None:
        """Raise `GramError` unless the job may be given this callback."""
        if not job.control.proxy_id:
            raise GramError(Code.CALLBACK_REFUSED, "the job has no proxy to call back with")
        check_callback(self._settings, CallbackContact.parse(callback.url))
        if len({*self._store.callbacks.urls(job.id), callback.url}) > MAX_CALLBACKS:
            message = f"the job has {MAX_CALLBACKS} callbacks already; unregister one"
            raise GramError(Code.CALLBACK_REFUSED, message)

    def notify_detached(self, job: Job) -> None:
        """Send GRAM's FAILED for a stopped manager, only once, since it is not in the history."""
        status = Status(State.FAILED, Code.MANAGER_STOPPED, Code.MANAGER_STOPPED.meaning)
        for url in self._store.callbacks.urls(job.id):
            spawn(self._send(job, url, status))

    async def _catch_up(self, job_id: int, url: str) -> None:
        self._busy.add((job_id, url))
        try:
            with suppress(NoSuchJob):
                await self._send_updates(job_id, url)
        finally:
            self._busy.remove((job_id, url))

    async def _send_updates(self, job_id: int, url: str) -> None:
        pauses = iter(_RETRY_SECONDS)
        while updates := self._store.callbacks.unsent_steps(job_id, url):
            (step, state), job = updates[0], self._store.job(job_id)
            if state.is_final and job.has_amendments:
                return  # A client exits at the final state, so redirected output must arrive first.
            status = status_of(job) if state is job.state else Status(state)
            if not await self._send(job, url, status):
                if (seconds := next(pauses, None)) is not None:
                    await pause(self._reactor, seconds)
                    continue
                log.info("job %d: giving up on the callback %s for now", job_id, url)
                step = updates[-1][0]
            pauses = iter(_RETRY_SECONDS)
            advance = partial(self._store.callbacks.advance, job_id, url, step)
            await retry_until_stored(self._reactor, job_id, advance)

    async def _send(self, job: Job, url: str, status: Status) -> bool:
        """Send one update, and return True if the client has replied."""
        contact = CallbackContact.parse(url)
        context = context_for(self._store.credential(job.control.proxy_id))
        session = TlsSession(context, server_name=contact.host)
        session.check_server_with(partial(self._check_owner, job))
        connection = SecureConnection(self._reactor, session, _TIMEOUT_SECONDS)
        if not await self._connect(contact, connection):
            return False
        try:
            with suppress(OSError, GramError):
                await connection.handshake()
                update = GramRequest(contact.path, status.to_update(job.spec.contact))
                connection.send(update.encode(contact.host))
                await connection.read(take_reply)
                # A DNS look-up needs a thread. A stale address is safe, as the peer is checked.
                if len(self._addresses) >= _MAX_CACHED_HOSTS:
                    self._addresses.clear()
                self._addresses[contact.host] = connection.address
                return True
            self._addresses.pop(contact.host, None)
            return False
        finally:
            connection.finish()

    def _check_owner(self, job: Job, chain: list[crypto.X509]) -> None:
        if self._trust.verify(chain).identity != job.spec.identity:
            raise GsiError("the callback's listener is not the job's owner")

    async def _connect(self, contact: CallbackContact, connection: SecureConnection) -> bool:
        """Connect to a checked address, and not to a name, whose DNS record may change."""

        async def try_address(address: str, seconds: float) -> bool:
            endpoint_type = TCP6ClientEndpoint if ":" in address else TCP4ClientEndpoint
            with suppress(*_UNREACHABLE):
                endpoint = endpoint_type(self._reactor, address, contact.port, seconds)
                return bool(await connectProtocol(endpoint, connection))
            return False

        cached = self._addresses.get(contact.host)
        if cached and await try_address(cached, _CACHED_TIMEOUT_SECONDS):
            return True
        addresses = await self._allowed_addresses(contact)
        for address in addresses:
            if await try_address(address, _TIMEOUT_SECONDS / len(addresses)):
                return True
        return False

    async def _allowed_addresses(self, contact: CallbackContact) -> list[str]:
        allowed = []
        with suppress(OSError, ValueError):
            for address in await in_thread(self._reactor, partial(addresses_of, contact.host)):
                try:
                    check_callback(self._settings, contact, address)
                    allowed.append(address)
                except GramError:
                    log.info("the staging rules deny a callback to %s (%s)", contact.host, address)
        return allowed
