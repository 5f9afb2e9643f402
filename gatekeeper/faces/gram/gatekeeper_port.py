"""GRAM on the gatekeeper's own port: ping, version, and job requests."""

import logging
import sqlite3
from dataclasses import dataclass
from functools import partial

from gatekeeper.auth.audit import Audit, Visit
from gatekeeper.auth.authorization import Access
from gatekeeper.auth.host_credential import Host
from gatekeeper.auth.proxy_keys import Keys, Offer
from gatekeeper.config.settings import Settings
from gatekeeper.faces.gram.job_port import JobContacts, note_request
from gatekeeper.jobs.admission import Petition
from gatekeeper.jobs.intake import Intake
from gatekeeper.net.connection import SecureConnection
from gatekeeper.net.listeners import Lobby
from gatekeeper.store.store import Callback
from gram import VERSION, messages
from gram.contacts import JobContact
from gram.envelope import MAX_BODY_BYTES, Fields, Reply, Request, take_request
from gram.errors import Code, GramError
from gsi import delegation
from gsi.credential import Credential
from gsi.errors import GsiError
from gsi.framing import take_byte, take_der
from gsi.trust import Peer

log = logging.getLogger(__name__)

# Stock clients want these refusals as HTTP statuses, and all others in the body of a 200.
_HTTP_STATUS: dict[int, int] = {
    Code.BAD_HTTP: 400,
    Code.NOT_AUTHORIZED: 403,
    Code.UNKNOWN_SERVICE: 404,
    Code.SITE_FAULT: 500,
}


@dataclass(frozen=True)
class _Call:
    caller: Peer
    request: Request
    delegated: tuple[Offer, bytes] | None


@dataclass(frozen=True)
class Gate:
    site: Settings
    host: Host
    lobby: Lobby
    access: Access
    audit: Audit
    keys: Keys
    intake: Intake
    contacts: JobContacts

    async def serve(self, connection: SecureConnection) -> None:
        visit = Visit(connection.address)
        try:
            call = await self._hear_out(connection, visit)
            if visit.job is not None:
                await self.contacts.answer(connection, call.caller, call.request, visit)
                return
            reply = Reply(await self._answer(connection, call, visit))
            self.audit.record(visit)
        except GramError as error:
            self.audit.record(visit, error)
            reply = Reply(messages.job_refused(error), _HTTP_STATUS.get(error.code, 200))
        connection.send(reply.encode())

    async def _hear_out(self, connection: SecureConnection, visit: Visit) -> _Call:
        """Even a stranger is, because only then does a client read our answer.

        But one who may not submit costs us no key, and little memory.
        """
        caller, objection = None, None
        try:
            caller = self.access.authenticate(connection, visit)
            self.access.accounts_of(caller.identity)
        except GramError as error:
            objection = error
        welcome = None if objection or not caller or caller.limited else caller
        limit = self.site.max_request_bytes if welcome else MAX_BODY_BYTES
        try:
            delegated = await self._receive_delegation(connection, welcome)
            request = await connection.read(partial(take_request, limit=limit))
        except (GramError, ConnectionError) as error:
            raise objection or error from None
        note_request(visit, request)
        if visit.job is None:
            visit.action = _action_of(request)
        if caller is None:
            raise objection or GramError(Code.NOT_AUTHORIZED)
        return _Call(caller, request, delegated)

    async def _receive_delegation(
        self, connection: SecureConnection, welcome: Peer | None
    ) -> tuple[Offer, bytes] | None:
        flag = await connection.read(take_byte)
        if flag == delegation.NO_DELEGATION:
            return None
        if flag != delegation.DELEGATE:
            raise GramError(Code.BAD_HTTP, "this port speaks GRAM, not plain HTTPS; use globusrun")
        offer = await self.keys.offer(welcome)
        connection.send(offer.request)
        return offer, await connection.read(take_der)

    async def _answer(self, connection: SecureConnection, call: _Call, visit: Visit) -> Fields:
        target, fields = call.request.target, call.request.fields
        service, at, wanted = target.removeprefix("ping").lstrip("/").partition("@")
        account = await self.access.account_for(call.caller, wanted if at else None)
        visit.account = account.name
        self.lobby.leave(connection)
        service = self.site.service_named(service)
        if visit.action != "submit":
            return messages.versions(VERSION) if visit.action == "version" else {}
        asked = messages.JobRequest.from_fields(fields)
        petition = Petition(
            call.caller.identity,
            account,
            service,
            asked.rsl,
            self.host.subject,
            asked.submission_id,
        )
        proxy = await self._job_proxy(call, account.name)
        callback = Callback(asked.callback, asked.mask) if asked.callback else None
        try:
            job = await self.intake.submit(petition, proxy, callback)
        except (sqlite3.Error, OSError) as error:
            log.error("cannot take a job: %s", error)
            message = f"the site could not take the job ({error}); try later, or tell its admin"
            raise GramError(Code.IO, message) from None
        visit.job = job.id
        is_two_phase = bool(job.final_commit_seconds)
        return messages.Acceptance(JobContact.parse(job.contact), is_two_phase).to_fields()

    async def _job_proxy(self, call: _Call, account: str) -> Credential:
        if not call.delegated:
            raise GramError(
                Code.NO_DELEGATION, "no proxy was delegated; delegate one with each job"
            )
        offer, answer = call.delegated
        try:
            given = delegation.accept_answer(answer, offer.key, call.caller, self.access.trust)
            return await self.keys.job_proxy(call.caller, account, offer, given)
        except GsiError as error:
            raise GramError(Code.NO_DELEGATION, f"the delegation failed: {error}") from None


def _action_of(request: Request) -> str:
    if request.target.startswith("ping/"):
        return "ping"
    return "version" if request.fields.get("command") == "version" else "submit"
