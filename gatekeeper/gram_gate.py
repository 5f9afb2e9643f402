"""GRAM on the gatekeeper's own port: ping, version, and job requests."""

import logging
import sqlite3
from contextlib import suppress

from gatekeeper.access import Access
from gatekeeper.accounts import Account
from gatekeeper.admission import Application
from gatekeeper.connection import SecureConnection
from gatekeeper.gram_jobs import JobContacts, job_id_in
from gatekeeper.jobs import Jobs
from gatekeeper.keys import Keys, Offer
from gatekeeper.settings import Settings
from gatekeeper.store import Callback
from gram import VERSION, messages
from gram.contacts import JobContact
from gram.envelope import Fields, Reply, Request, take_request
from gram.errors import Code, GramError
from gram.states import ALL_STATES_MASK
from gsi import delegation
from gsi.errors import BrokenConnection, GsiError
from gsi.framing import take_byte, take_der
from gsi.trust import Peer
from rsl.errors import quoted

log = logging.getLogger(__name__)

# Stock clients want these refusals as HTTP statuses, and all others in the body of a 200.
_HTTP_STATUS: dict[int, int] = {
    Code.NOT_AUTHORIZED: 403,
    Code.UNKNOWN_SERVICE: 404,
    Code.BAD_HTTP: 400,
}

_Delegation = tuple[Offer, bytes]


class Gate:
    def __init__(
        self, site: Settings, access: Access, keys: Keys, jobs: Jobs, contacts: JobContacts
    ) -> None:
        self._site, self._access, self._keys = site, access, keys
        self._jobs, self._contacts = jobs, contacts

    async def serve(self, connection: SecureConnection) -> None:
        caller = None
        try:
            # Even a stranger is heard out, because only then does a client read our answer.
            try:
                caller = self._access.authenticate(connection)
            finally:
                delegated = await self._receive_delegation(connection, caller)
                request = await connection.read(take_request)
            if job_id_in(request.target) is not None:
                await self._contacts.answer(connection, caller, request)
                return
            reply = Reply(await self._answer(caller, request, delegated))
        except GramError as error:
            if error.code != Code.DRY_RUN:
                log.info("refused %s: %s", caller.identity if caller else "a stranger", error)
            reply = Reply(messages.job_refused(error), _HTTP_STATUS.get(error.code, 200))
        connection.send(reply.encode())

    async def _receive_delegation(
        self, connection: SecureConnection, caller: Peer | None
    ) -> _Delegation | None:
        flag = await connection.read(take_byte)
        if flag == delegation.NO_DELEGATION:
            return None
        if flag != delegation.DELEGATE:
            raise GramError(Code.BAD_HTTP, "this port speaks GRAM, not plain HTTPS; use globusrun")
        welcome = None
        with suppress(GramError):
            welcome = caller if caller and self._access.account_for(caller) else None
        offer = await self._keys.offer(welcome)
        connection.send(offer.request)
        return offer, await connection.read(take_der)

    async def _answer(
        self, caller: Peer, request: Request, delegated: _Delegation | None
    ) -> Fields:
        is_ping = request.target.startswith("ping/")
        service, at, wanted = request.target.removeprefix("ping").lstrip("/").partition("@")
        account = self._access.account_for(caller, wanted if at else None)
        if service.lower() not in self._site.services:
            offered = ", ".join(self._site.services)
            message = f"the site has no service {quoted(service)}; use one of {offered}"
            raise GramError(Code.UNKNOWN_SERVICE, message)
        if is_ping:
            return {}
        if request.fields.get("command") == "version":
            return messages.versions(VERSION)
        return await self._submit(caller, account, service.lower(), request, delegated)

    async def _submit(
        self,
        caller: Peer,
        account: Account,
        service: str,
        request: Request,
        delegated: _Delegation | None,
    ) -> Fields:
        asked = messages.JobRequest.from_fields(request.fields)
        if not delegated:
            raise GramError(
                Code.NO_DELEGATION, "no proxy was delegated; delegate one with each job"
            )
        offer, answer = delegated
        try:
            given = delegation.accept_answer(answer, offer.key, caller, self._access.trust)
            proxy = await self._keys.job_proxy(caller, account.name, offer, given)
        except (GsiError, BrokenConnection) as error:
            raise GramError(Code.NO_DELEGATION, f"the delegation failed: {error}") from None
        callback = (
            Callback(asked.callback, asked.mask & ALL_STATES_MASK) if asked.callback else None
        )
        application = Application(caller.identity, account, service, asked.rsl)
        try:
            job = await self._jobs.submit(application, proxy, callback)
        except sqlite3.Error as error:
            log.error("cannot store a job: %s", error)
            message = f"the site could not store the job ({error}); try later, or tell its admin"
            raise GramError(Code.IO, message) from None
        contact = JobContact.parse(job.contact)
        return messages.Acceptance(contact, awaits_commit=job.commit_by is not None).to_fields()
