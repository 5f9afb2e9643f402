"""GRAM at a job's contact: status, cancel, callbacks, signals, renewal and kept output."""

import logging
import re
import sqlite3

from gatekeeper.access import Access
from gatekeeper.connection import SecureConnection
from gatekeeper.jobs import Jobs
from gatekeeper.keys import Keys
from gatekeeper.store import Callback
from gram import messages
from gram.envelope import COMMAND, Fields, Reply, Request, number, take_request
from gram.errors import Code, GramError
from gram.states import ALL_STATES_MASK, Signal
from gsi import delegation
from gsi.errors import GsiError
from gsi.framing import take_token, token
from gsi.trust import Peer
from jobmanager.job import Job
from rsl.errors import quoted

log = logging.getLogger(__name__)

# JGlobus sends the whole URL, and C clients only its path.
_TARGET = re.compile(r"(?:https://[^/]+)?/\d{1,20}/(\d{1,20})/?(?::.*)?")


def job_id_in(target: str) -> int | None:
    return int(found[1]) if (found := _TARGET.fullmatch(target)) else None


def _take_request(buffer: bytearray) -> Request | None:
    if buffer.startswith(delegation.NO_DELEGATION):  # not due here, but some clients send it
        del buffer[0]
    return take_request(buffer)


class JobContacts:
    def __init__(self, access: Access, keys: Keys, jobs: Jobs) -> None:
        self._access, self._keys, self._jobs = access, keys, jobs

    async def serve(self, connection: SecureConnection) -> None:
        """A connection to an identity's port."""
        try:
            try:
                caller = self._access.authenticate(connection)
            finally:
                request = await connection.read(_take_request)
        except GramError as error:
            connection.send(Reply(messages.command_refused(error)).encode())
        else:
            await self.answer(connection, caller, request)

    async def answer(self, connection: SecureConnection, caller: Peer, request: Request) -> None:
        try:
            messages.check_version(request.fields)
            job = self._jobs.owned_by(caller.identity, job_id_in(request.target) or 0)
            words = str(request.fields.get(COMMAND, "")).split(maxsplit=2)
            if words == [messages.OUTPUT]:
                await self._send_output(connection, job, request.fields)
                return
            if words == ["renew"]:
                await self._renew(connection, caller, job)
            else:
                connection.allow(None)  # each operation bounds its own time
                await self._obey(job, words)
            fields = self._jobs.status(job).to_reply()
        except GramError as error:
            fields = messages.command_refused(error)
        except sqlite3.Error as error:
            log.error("cannot store a command: %s", error)
            message = f"the site could not store that ({error}); try later, or tell its admin"
            fields = messages.command_refused(GramError(Code.IO, message))
        connection.send(Reply(fields).encode())

    async def _obey(self, job: Job, words: list[str]) -> None:
        match words:
            case ["status"]:
                pass
            case ["cancel"]:
                await self._jobs.cancel(job)
            case ["register", mask, url]:
                await self._jobs.register(job, Callback(url, _number(mask) & ALL_STATES_MASK))
            case ["unregister", url]:
                await self._jobs.unregister(job, url)
            case ["signal", signal, *argument]:
                await self._signal(job, _number(signal), "".join(argument))
            case [messages.CLEAN]:
                await self._jobs.clean(job)
            case _:
                raise GramError(Code.UNKNOWN_COMMAND, f"{quoted(' '.join(words))} is not a command")

    async def _signal(self, job: Job, signal: int, argument: str) -> None:
        match signal:
            case Signal.CANCEL:
                await self._jobs.cancel(job)
            case Signal.COMMIT_REQUEST:
                await self._jobs.commit_start(job)
            case Signal.COMMIT_EXTEND:
                await self._jobs.extend_commit(job, _number(argument))
            case Signal.COMMIT_END:
                await self._jobs.commit_end(job)
            case _ if signal in list(Signal):
                message = f"this site does not offer the signal {Signal(signal).name}"
                raise GramError(Code.NOT_IMPLEMENTED, message)
            case _:
                raise GramError(Code.UNKNOWN_SIGNAL)

    async def _renew(self, connection: SecureConnection, caller: Peer, job: Job) -> None:
        """The old key has been in the job's hands, so the new proxy gets another."""
        connection.send(Reply(messages.go_ahead()).encode())
        if await connection.read(take_token) != delegation.DELEGATE:
            raise GramError(Code.RENEWAL_FAILED, "the client did not offer a proxy")
        offer = await self._keys.fresh_offer()
        connection.send(token(offer.request))
        answer = await connection.read(take_token)
        try:
            proxy = delegation.accept_answer(answer, offer.key, caller, self._access.trust)
        except GsiError as error:
            raise GramError(Code.RENEWAL_FAILED, str(error)) from None
        await self._jobs.renew(job, proxy)

    async def _send_output(self, connection: SecureConnection, job: Job, fields: Fields) -> None:
        asked = messages.OutputRequest.from_fields(fields)
        async with self._jobs.output(job, **vars(asked)) as manager:
            connection.allow(None)
            connection.on_lost = manager.abort
            connection.send(Reply(messages.go_ahead()).encode())
            while data := await manager.read(take_token):
                connection.send(token(data))
                await connection.drain()
            connection.send(token(b""))
            await connection.drain()


def _number(word: str) -> int:
    return abs(number({"the command": word}, "the command"))
