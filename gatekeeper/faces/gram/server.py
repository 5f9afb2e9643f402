"""The server of the GRAM face. Each connection carries one request.

The gatekeeper's port takes ping, version and job requests. A job's contact port takes commands:
status, cancel, callbacks, signals, renewal and kept output. The gatekeeper's port takes commands
too, for clients that cannot reach a contact port.
"""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial

from gatekeeper.auth.audit import AuditEntry
from gatekeeper.auth.authentication import Authenticator
from gatekeeper.auth.principal import Principal
from gatekeeper.auth.proxy_keys import KeyOffer, ProxyKeys
from gatekeeper.auth.rights import Right
from gatekeeper.jobs.guard import check_right
from gatekeeper.jobs.service import JobService
from gatekeeper.managers.manager_link import ManagerLink
from gatekeeper.net.connection import SecureConnection
from gatekeeper.net.listeners import UnauthenticatedConnections
from gatekeeper.store.callback_rows import Callback
from gatekeeper.store.errors import as_gram_errors
from gram import VERSION, messages
from gram.contacts import JobContact
from gram.envelope import COMMAND, MAX_BODY_BYTES, Fields, GramReply, GramRequest, take_request
from gram.errors import Code, GramError
from gram.states import ALL_STATES_MASK, Signal, hold_named
from gsi import delegation
from gsi.credential import Credential
from gsi.errors import GsiError
from gsi.framing import take_byte, take_der, take_token, token
from gsi.trust import Peer
from jobmanager.model.job import Job
from rsl.errors import quoted

# JGlobus sends the whole URL, and C clients only its path.
_TARGET = re.compile(r"(?:https://[^/]+)?/\d{1,20}/(\d{1,20})/?(?::.*)?")

# Stock clients want these refusals as HTTP statuses, and all others in the body of a 200.
_HTTP_STATUS: dict[int, int] = {
    Code.BAD_HTTP: 400,
    Code.NOT_AUTHORIZED: 403,
    Code.UNKNOWN_SERVICE: 404,
    Code.SITE_FAULT: 500,
}

# The job service's operation for each signal that takes no argument.
_SIMPLE_SIGNALS: dict[int, Callable[[JobService, Principal, int], Awaitable[Job]]] = {
    Signal.CANCEL: JobService.cancel,
    Signal.SUSPEND: JobService.suspend,
    Signal.RESUME: JobService.resume,
    Signal.COMMIT_REQUEST: JobService.commit_start,
    Signal.STOP_MANAGER: JobService.detach,
    Signal.COMMIT_END: JobService.commit_end,
}

_Delegation = tuple[KeyOffer, bytes]  # the key that was offered, and the certificate for it


@dataclass(frozen=True)
class GramFace:
    """The server of GRAM connections, which parses requests and calls the job service."""

    unauthenticated: UnauthenticatedConnections
    authenticator: Authenticator
    keys: ProxyKeys
    jobs: JobService

    # The gatekeeper's port

    async def serve_gatekeeper_port(self, connection: SecureConnection) -> None:
        entry = AuditEntry(connection.address)
        try:
            principal, request, delegated = await self._read_request(connection, entry)
            if entry.job is not None:
                await self._run_command(principal, request)
                return
            reply = GramReply(await self._serve_request(principal, request, delegated))
        except GramError as error:
            self.jobs.guard.audit.record(entry, error)
            reply = GramReply(messages.job_refused(error), _HTTP_STATUS.get(error.code, 200))
        connection.send(reply.encode())

    async def _read_request(
        self, connection: SecureConnection, entry: AuditEntry
    ) -> tuple[Principal, GramRequest, _Delegation | None]:
        """Read a whole request even if it will be refused, since a client only then reads a reply.

        A caller who may not submit costs no new key, and little memory.
        """
        principal, refusal = None, None
        try:
            principal = await self.authenticator.authenticate(connection, entry)
            self.jobs.guard.authorizer.targets_of(principal.caller)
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
        _note_request(entry, request)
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
        check_right(principal, Right.SUBMIT)  # A ping shows whether a submission would work.
        right = Right.SUBMIT if entry.action == "submit" else Right.ASK
        entry.account = (await guard.account_for(principal, right)).name
        self.unauthenticated.discard(principal.connection)
        self.jobs.settings.service_named(service)
        if entry.action != "submit":
            async with guard.on_account(principal, right):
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

    # Job contacts

    async def serve_contact_port(self, connection: SecureConnection) -> None:
        entry = AuditEntry(connection.address)
        try:
            request = await connection.read(_take_request)
            _note_request(entry, request)
            principal = await self.authenticator.authenticate(connection, entry)
        except GramError as error:
            self._refuse(connection, entry, error)
        else:
            await self._run_command(principal, request)

    async def _run_command(self, principal: Principal, request: GramRequest) -> None:
        """Carry out a command on the job that the request names, and send the reply."""
        connection, entry, words = principal.connection, principal.audit_entry, _words(request)
        try:
            with as_gram_errors():
                messages.check_version(request.fields)
                job_id = self.jobs.guard.owned_job(principal.identity, entry.job or 0).id
                self.unauthenticated.discard(connection)
                if words == [messages.OUTPUT]:
                    part = messages.OutputRequest.from_fields(request.fields)
                    send = partial(_send_output, connection)
                    job = await self.jobs.read_output(principal, job_id, part, send)
                    with self.jobs.guard.watching(principal, job.spec.account):
                        await connection.closed_by_peer()  # A pager may still have much to read.
                    return
                if words != ["renew"]:  # Only a renewal reads more from the client.
                    connection.set_timeout(None)
                job = await self._command(principal, job_id, words)
                connection.send(GramReply(self.jobs.views.status(job).to_reply()).encode())
        except GramError as error:
            self._refuse(connection, entry, error)

    def _command(self, principal: Principal, job_id: int, words: list[str]) -> Awaitable[Job]:
        match words:
            case ["status"]:
                return self.jobs.status(principal, job_id)
            case ["cancel"]:
                return self.jobs.cancel(principal, job_id)
            case ["register", mask, url]:
                callback = Callback(url, _number(mask) & ALL_STATES_MASK)
                return self.jobs.register(principal, job_id, callback)
            case ["unregister", url]:
                return self.jobs.unregister(principal, job_id, url)
            case ["renew"]:
                return self.jobs.renew(principal, job_id, partial(self._receive_proxy, principal))
            case ["signal", signal, *argument]:
                return self._signal(principal, job_id, _number(signal), "".join(argument))
            case [messages.CLEAN]:
                return self.jobs.clean(principal, job_id)
            case [messages.HOLD, word] if step := hold_named(word):
                return self.jobs.hold(principal, job_id, step)
            case [messages.RELEASE]:
                return self.jobs.release(principal, job_id)
        raise GramError(Code.UNKNOWN_COMMAND, f"{quoted(' '.join(words))} is not a command")

    def _signal(self, principal: Principal, job_id: int, signal: int, text: str) -> Awaitable[Job]:
        if operation := _SIMPLE_SIGNALS.get(signal):
            return operation(self.jobs, principal, job_id)
        match signal:
            case Signal.PRIORITY:
                return self.jobs.prioritize(principal, job_id, _number(text))
            case Signal.COMMIT_EXTEND:
                return self.jobs.extend_commit(principal, job_id, _number(text))
            case Signal.STDIO_UPDATE:
                return self.jobs.redirect(principal, job_id, text)
            case Signal.STDIO_SIZE:  # The size of stdout may be followed by that of stderr.
                sizes = map(_number, text.split(maxsplit=1) or [""])
                return self.jobs.check_stream_sizes(principal, job_id, *sizes)
        raise GramError(Code.UNKNOWN_SIGNAL)

    async def _receive_proxy(self, principal: Principal) -> Credential:
        """Have the client sign a proxy for a new key, since the job can read the old key."""
        connection = principal.connection
        connection.send(GramReply(messages.command_accepted()).encode())
        if await connection.read(take_token) != delegation.DELEGATE or not principal.peer:
            raise GramError(Code.RENEWAL_FAILED, "the client did not offer a proxy")
        offer = await self.keys.new_offer()
        connection.send(token(offer.request))
        return self.keys.accept(offer, await connection.read(take_token), principal.peer)

    def _refuse(self, connection: SecureConnection, entry: AuditEntry, error: GramError) -> None:
        self.jobs.guard.audit.record(entry, error)  # It may not have reached the job service.
        connection.send(GramReply(messages.command_refused(error)).encode())


def _note_request(entry: AuditEntry, request: GramRequest) -> None:
    """Note what is requested before any decision, so that the audit log says what was refused."""
    target, words = _TARGET.fullmatch(request.target), _words(request)
    entry.job = int(target[1]) if target else None
    if words:
        entry.action = " ".join(words[: 2 if words[0] == "signal" else 1])[:40]


def _words(request: GramRequest) -> list[str]:
    return str(request.fields.get(COMMAND, "")).split(maxsplit=2)


def _take_request(buffer: bytearray) -> GramRequest | None:
    if buffer.startswith(delegation.NO_DELEGATION):  # Some clients send this flag here too.
        del buffer[0]
    return take_request(buffer)


async def _send_output(connection: SecureConnection, manager: ManagerLink) -> int:
    """Send a manager's output to the client in GSI frames, and return the number of bytes."""
    connection.set_timeout(None)
    connection.send(GramReply(messages.command_accepted()).encode())
    count = 0
    with manager.stop_on_disconnect(connection):
        while not connection.is_lost and (data := await manager.piece()):
            connection.send(token(data))
            await connection.drain()
            count += len(data)
    connection.send(token(b""))
    return count


def _number(text: str) -> int:
    if not re.fullmatch(r"\s*-?[0-9]{1,15}\s*", text):
        raise GramError(Code.BAD_MESSAGE, f"the command needs a whole number, not {quoted(text)}")
    return int(text.strip())


def _action_of(request: GramRequest) -> str:
    if request.target.startswith("ping/"):
        return "ping"
    return "version" if request.fields.get("command") == "version" else "submit"
