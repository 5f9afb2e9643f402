"""GRAM at a job's contact: status, cancel, callbacks, signals, renewal and kept output."""

import logging
import re
import sqlite3
from dataclasses import dataclass

from gatekeeper.auth.audit import Audit, Visit
from gatekeeper.auth.authorization import Access
from gatekeeper.auth.host_credential import Host
from gatekeeper.auth.open_requests import OpenRequests
from gatekeeper.auth.proxy_keys import Keys
from gatekeeper.jobs.intake import Intake
from gatekeeper.jobs.service import Jobs
from gatekeeper.managers.manager_link import ManagerLink
from gatekeeper.net.connection import SecureConnection
from gatekeeper.net.listeners import Lobby
from gatekeeper.store.job_rows import NoSuchJob
from gatekeeper.store.store import Callback
from gram import messages
from gram.envelope import COMMAND, Fields, Reply, Request, take_request
from gram.errors import Code, GramError
from gram.states import ALL_STATES_MASK, Signal, hold_named
from gsi import delegation
from gsi.errors import GsiError
from gsi.framing import take_token, token
from gsi.trust import Peer
from jobmanager.model import controls
from jobmanager.model.job import Job
from rsl.errors import quoted

log = logging.getLogger(__name__)

# JGlobus sends the whole URL, and C clients only its path.
_TARGET = re.compile(r"(?:https://[^/]+)?/\d{1,20}/(\d{1,20})/?(?::.*)?")

# All others act as the job's account, and need an identity that is still mapped to it.
_COMMANDS_FOR_ANY_OWNER = ("status", "cancel", "register", "unregister")
_SIGNALS_FOR_ANY_OWNER = (Signal.CANCEL, Signal.STDIO_SIZE, Signal.COMMIT_END)


def job_id_in(target: str) -> int | None:
    return int(found[1]) if (found := _TARGET.fullmatch(target)) else None


def note_request(visit: Visit, request: Request) -> None:
    """Before any decision, so that a refusal's line in the audit log says what was refused."""
    visit.job = job_id_in(request.target)
    if words := _words(request):
        visit.action = " ".join(words[: 2 if words[0] == "signal" else 1])[:40]


def _words(request: Request) -> list[str]:
    return str(request.fields.get(COMMAND, "")).split(maxsplit=2)


def _take_request(buffer: bytearray) -> Request | None:
    if buffer.startswith(delegation.NO_DELEGATION):  # not due here, but some clients send it
        del buffer[0]
    return take_request(buffer)


@dataclass(frozen=True)
class JobContacts:
    host: Host
    lobby: Lobby
    access: Access
    open_requests: OpenRequests
    audit: Audit
    keys: Keys
    intake: Intake
    jobs: Jobs

    async def serve(self, connection: SecureConnection) -> None:
        """A connection to an identity's port."""
        visit = Visit(connection.address)
        try:
            request = await connection.read(_take_request)
            note_request(visit, request)
            caller = self.access.authenticate(connection, visit)
        except GramError as error:
            self.audit.record(visit, error)
            connection.send(Reply(messages.command_refused(error)).encode())
        else:
            await self.answer(connection, caller, request, visit)

    async def answer(
        self, connection: SecureConnection, caller: Peer, request: Request, visit: Visit
    ) -> None:
        words = _words(request)
        try:
            try:
                job = await self._authorize(caller, request, words, visit)
            except GramError as error:
                self.audit.record(visit, error)
                raise
            self.audit.record(visit)
            self.lobby.leave(connection)
            if words == [messages.OUTPUT]:
                with self.open_requests.watch(connection, job.identity, job.account):
                    await self._send_output(connection, job, request.fields)
                return
            await self._obey(connection, caller, job, words)
            fields = self.jobs.status(job).to_reply()
        except GramError as error:
            fields = messages.command_refused(error)
        except NoSuchJob:
            fields = messages.command_refused(GramError(Code.UNKNOWN_JOB))
        except sqlite3.Error as error:
            log.error("cannot store a command: %s", error)
            message = f"the site could not store that ({error}); try later, or tell its admin"
            fields = messages.command_refused(GramError(Code.IO, message))
        connection.send(Reply(fields).encode())

    async def _authorize(
        self, caller: Peer, request: Request, words: list[str], visit: Visit
    ) -> Job:
        messages.check_version(request.fields)
        job = self.jobs.owned_by(caller.identity, visit.job or 0)
        visit.account = job.account
        signal = _numbers(words[1:2], 1)[0] if words[:1] == ["signal"] else None
        # Any job holds a limited proxy, and must not be able to have files written with it.
        if signal == Signal.STDIO_UPDATE and caller.limited:
            message = "a limited proxy cannot redirect output; use a full one"
            raise GramError(Code.NOT_THE_OWNER, message)
        if (
            "".join(words[:1]) not in _COMMANDS_FOR_ANY_OWNER
            and signal not in _SIGNALS_FOR_ANY_OWNER
        ):
            await self.access.check_may_act_as(caller.identity, job.account)
        return job

    async def _obey(
        self, connection: SecureConnection, caller: Peer, job: Job, words: list[str]
    ) -> None:
        if words == ["renew"]:
            await self._renew(connection, caller, job)
            return
        connection.allow(None)  # each operation bounds its own time
        match words:
            case ["status"]:
                pass
            case ["cancel"]:
                await self.jobs.cancel(job)
            case ["register", mask, url]:
                await self.jobs.register(
                    job, Callback(url, _numbers([mask], 1)[0] & ALL_STATES_MASK)
                )
            case ["unregister", url]:
                await self.jobs.unregister(job, url)
            case ["signal", signal, *argument]:
                await self._signal(job, _numbers([signal], 1)[0], "".join(argument))
            case [messages.CLEAN]:
                await self.jobs.clean(job)
            case [messages.HOLD, word] if step := hold_named(word):
                await self.jobs.hold(job, step)
            case [messages.RELEASE]:
                await self.jobs.release(job)
            case _:
                raise GramError(Code.UNKNOWN_COMMAND, f"{quoted(' '.join(words))} is not a command")

    async def _signal(self, job: Job, signal: int, argument: str) -> None:
        match signal:
            case Signal.CANCEL:
                await self.jobs.cancel(job)
            case Signal.SUSPEND:
                await self.jobs.suspend(job)
            case Signal.RESUME:
                await self.jobs.resume(job)
            case Signal.PRIORITY:
                await self.jobs.prioritize(job, *_numbers(argument.split(), 1))
            case Signal.COMMIT_REQUEST:
                await self.jobs.commit_start(job)
            case Signal.COMMIT_EXTEND:
                await self.jobs.extend_commit(job, *_numbers(argument.split(), 1))
            case Signal.STDIO_UPDATE:
                await self.intake.update_streams(job, argument, self.host.subject)
            case Signal.STDIO_SIZE:
                controls.check_stream_sizes(job, *_numbers(argument.split(), 1, 2))
            case Signal.STOP_MANAGER:
                await self.jobs.detach(job)
            case Signal.COMMIT_END:
                await self.jobs.commit_end(job)
            case _:
                raise GramError(Code.UNKNOWN_SIGNAL)

    async def _renew(self, connection: SecureConnection, caller: Peer, job: Job) -> None:
        """The old key has been in the job's hands, so the new proxy gets another."""
        connection.send(Reply(messages.go_ahead()).encode())
        if await connection.read(take_token) != delegation.DELEGATE:
            raise GramError(Code.RENEWAL_FAILED, "the client did not offer a proxy")
        offer = await self.keys.fresh_offer()
        connection.send(token(offer.request))
        answer = await connection.read(take_token)
        try:
            proxy = delegation.accept_answer(answer, offer.key, caller, self.access.trust)
        except GsiError as error:
            raise GramError(Code.RENEWAL_FAILED, str(error)) from None
        await self.jobs.renew(job, proxy)

    async def _send_output(self, connection: SecureConnection, job: Job, fields: Fields) -> None:
        async def send(manager: ManagerLink) -> int:
            connection.allow(None)
            connection.on_lost.append(manager.abort)
            connection.send(Reply(messages.go_ahead()).encode())
            count = 0
            while not connection.is_lost and (data := await manager.read(take_token)):
                connection.send(token(data))
                await connection.drain()
                count += len(data)
            connection.send(token(b""))
            return count

        await self.jobs.send_output(job, messages.OutputRequest.from_fields(fields), send)
        await connection.closed_by_peer()  # it may be a pager, with much still to read


def _numbers(words: list[str], *counts: int) -> list[int]:
    """Parse a command's arguments, whose number must be one of `counts`."""
    if len(words) not in counts or not all(re.fullmatch(r"-?[0-9]{1,15}", word) for word in words):
        wanted = " or ".join(map(str, counts))
        raise GramError(Code.BAD_MESSAGE, f"the command needs {wanted} whole number(s) here")
    return list(map(int, words))
