"""GRAM on the gatekeeper's own port: ping, version, and job requests."""

from dataclasses import dataclass, replace
from functools import partial

from gatekeeper.auth.audit import AuditEntry
from gatekeeper.auth.principal import Principal, Right
from gatekeeper.auth.proxy_keys import KeyOffer
from gatekeeper.faces.gram.job_port import JobPort, note_request
from gatekeeper.net.connection import SecureConnection
from gatekeeper.store.store import Callback
from gram import VERSION, messages
from gram.contacts import JobContact
from gram.envelope import MAX_BODY_BYTES, Fields, GramReply, GramRequest, take_request
from gram.errors import Code, GramError
from gsi import delegation
from gsi.credential import Credential
from gsi.errors import GsiError
from gsi.framing import take_byte, take_der
from gsi.trust import Peer

# Stock clients want these refusals as HTTP statuses, and all others in the body of a 200.
_HTTP_STATUS: dict[int, int] = {
    Code.BAD_HTTP: 400,
    Code.NOT_AUTHORIZED: 403,
    Code.UNKNOWN_SERVICE: 404,
    Code.SITE_FAULT: 500,
}

_Delegation = tuple[KeyOffer, bytes]  # the key that was offered, and the certificate for it


@dataclass(frozen=True)
class GatekeeperPort(JobPort):
    """The server of job requests. It also takes commands, if a client cannot use a job's port."""

    async def serve(self, connection: SecureConnection) -> None:
        entry = AuditEntry(connection.address)
        try:
            principal, request, delegated = await self._read(connection, entry)
            if entry.job is not None:
                await self.run_command(principal, request)
                return
            reply = GramReply(await self._serve_request(principal, request, delegated))
        except GramError as error:
            self.jobs.guard.audit.record(entry, error)
            reply = GramReply(messages.job_refused(error), _HTTP_STATUS.get(error.code, 200))
        connection.send(reply.encode())

    async def _read(
        self, connection: SecureConnection, entry: AuditEntry
    ) -> tuple[Principal, GramRequest, _Delegation | None]:
        """Read a whole request even if it will be refused, since a client only then reads a reply.

        A caller who may not submit costs no new key, and little memory.
        """
        principal, refusal = None, None
        try:
            principal = self.authenticator.authenticate(connection, entry)
            self.jobs.guard.authorizer.accounts_of(principal.identity)
        except GramError as error:
            refusal = error
        may_submit = principal and not refusal and Right.SUBMIT in principal.rights
        peer = principal.peer if principal and may_submit else None
        limit = self.jobs.settings.max_request_bytes if peer else MAX_BODY_BYTES
        try:
            delegated = await self._receive_delegation(connection, peer)
            request = await connection.read(partial(take_request, limit=limit))
        except (GramError, ConnectionError) as error:
            raise refusal or error from None
        note_request(entry, request)
        if entry.job is None:
            entry.action = _action_of(request)
        if principal is None:
            raise refusal or GramError(Code.NOT_AUTHORIZED)
        return principal, request, delegated

    async def _receive_delegation(
        self, connection: SecureConnection, peer: Peer | None
    ) -> _Delegation | None:
        flag = await connection.read(take_byte)
        if flag == delegation.NO_DELEGATION:
            return None
        if flag != delegation.DELEGATE:
            raise GramError(Code.BAD_HTTP, "this port speaks GRAM, not plain HTTPS; use globusrun")
        offer = await self.keys.offer(peer)
        connection.send(offer.request)
        return offer, await connection.read(take_der)

    async def _serve_request(
        self, principal: Principal, request: GramRequest, delegated: _Delegation | None
    ) -> Fields:
        """Carry out a ping, a version query or a submission, and return the reply's fields."""
        entry, guard = principal.audit_entry, self.jobs.guard
        service, at_sign, account = request.target.removeprefix("ping").lstrip("/").partition("@")
        principal = replace(principal, account=account if at_sign else None)
        entry.account = (await guard.account_for(principal)).name
        self.unauthenticated.discard(principal.connection)
        self.jobs.settings.service_named(service)
        if entry.action != "submit":
            async with guard.on_account(principal):
                return messages.versions(VERSION) if entry.action == "version" else {}
        fields = messages.JobRequest.from_fields(request.fields)
        proxy = await self._job_proxy(principal.peer, entry.account, delegated)
        callback = Callback(fields.callback, fields.mask) if fields.callback else None
        principal = replace(principal, credential=proxy)
        job = await self.jobs.submit(principal, service, fields.rsl, fields.submission_id, callback)
        is_two_phase = bool(job.control.final_commit_seconds)
        return messages.Acceptance(JobContact.parse(job.spec.contact), is_two_phase).to_fields()

    async def _job_proxy(
        self, peer: Peer | None, account: str, delegated: _Delegation | None
    ) -> Credential:
        if not delegated or not peer:
            message = "no proxy was delegated; delegate one with each job"
            raise GramError(Code.NO_DELEGATION, message)
        offer, certificate = delegated
        try:
            return await self.keys.job_proxy(peer, account, offer, certificate)
        except GsiError as error:
            raise GramError(Code.NO_DELEGATION, f"the delegation failed: {error}") from None


def _action_of(request: GramRequest) -> str:
    if request.target.startswith("ping/"):
        return "ping"
    return "version" if request.fields.get("command") == "version" else "submit"
