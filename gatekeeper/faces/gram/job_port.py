"""GRAM at a job's contact: status, cancel, callbacks, signals, renewal and kept output."""

import re
from collections.abc import Awaitable
from dataclasses import dataclass
from functools import partial

from gatekeeper.auth.audit import AuditEntry
from gatekeeper.auth.authentication import Authenticator
from gatekeeper.auth.principal import Principal
from gatekeeper.auth.proxy_keys import ProxyKeys
from gatekeeper.jobs.service import JobService
from gatekeeper.managers.manager_link import ManagerLink
from gatekeeper.net.connection import SecureConnection
from gatekeeper.net.listeners import UnauthenticatedConnections
from gatekeeper.store.errors import as_gram_errors
from gatekeeper.store.store import Callback
from gram import messages
from gram.envelope import COMMAND, GramReply, GramRequest, take_request
from gram.errors import Code, GramError
from gram.states import ALL_STATES_MASK, Signal, hold_named
from gsi import delegation
from gsi.credential import Credential
from gsi.framing import take_token, token
from jobmanager.model.job import Job
from rsl.errors import quoted

# JGlobus sends the whole URL, and C clients only its path.
_TARGET = re.compile(r"(?:https://[^/]+)?/\d{1,20}/(\d{1,20})/?(?::.*)?")


@dataclass(frozen=True)
class JobPort:
    """The server of GRAM commands for one job. It takes one request on each connection."""

    unauthenticated: UnauthenticatedConnections
    authenticator: Authenticator
    keys: ProxyKeys
    jobs: JobService

    async def serve(self, connection: SecureConnection) -> None:
        entry = AuditEntry(connection.address)
        try:
            request = await connection.read(_take_request)
            note_request(entry, request)
            principal = self.authenticator.authenticate(connection, entry)
        except GramError as error:
            self._refuse(connection, entry, error)
        else:
            await self.run_command(principal, request)

    async def run_command(self, principal: Principal, request: GramRequest) -> None:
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
                    await self.jobs.read_output(principal, job_id, part, send)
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
        match signal:
            case Signal.CANCEL:
                return self.jobs.cancel(principal, job_id)
            case Signal.SUSPEND:
                return self.jobs.suspend(principal, job_id)
            case Signal.RESUME:
                return self.jobs.resume(principal, job_id)
            case Signal.PRIORITY:
                return self.jobs.prioritize(principal, job_id, _number(text))
            case Signal.COMMIT_REQUEST:
                return self.jobs.commit_start(principal, job_id)
            case Signal.COMMIT_EXTEND:
                return self.jobs.extend_commit(principal, job_id, _number(text))
            case Signal.STDIO_UPDATE:
                return self.jobs.redirect(principal, job_id, text)
            case Signal.STDIO_SIZE:  # The size of stdout may be followed by that of stderr.
                sizes = map(_number, text.split(maxsplit=1) or [""])
                return self.jobs.check_stream_sizes(principal, job_id, *sizes)
            case Signal.STOP_MANAGER:
                return self.jobs.detach(principal, job_id)
            case Signal.COMMIT_END:
                return self.jobs.commit_end(principal, job_id)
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


def note_request(entry: AuditEntry, request: GramRequest) -> None:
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
    """Send a manager's bytes to the client as tokens, and return their number."""
    connection.set_timeout(None)
    connection.send(GramReply(messages.command_accepted()).encode())
    count = 0
    with manager.ending_with(connection):
        while not connection.is_lost and (data := await manager.read(take_token)):
            connection.send(token(data))
            await connection.drain()
            count += len(data)
    connection.send(token(b""))
    return count


def _number(text: str) -> int:
    if not re.fullmatch(r"\s*-?[0-9]{1,15}\s*", text):
        raise GramError(Code.BAD_MESSAGE, f"the command needs a whole number, not {quoted(text)}")
    return int(text)
