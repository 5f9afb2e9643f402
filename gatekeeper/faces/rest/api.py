"""The HTTPS and JSON face: who may make a request, and how a refusal looks."""

import logging
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from email.utils import formatdate

from gatekeeper.auth.audit import Audit, Visit
from gatekeeper.auth.authorization import Access
from gatekeeper.auth.open_requests import OpenRequests
from gatekeeper.config.settings import Settings
from gatekeeper.faces.refusals import as_refusals
from gatekeeper.faces.rest.exchange import Exchange
from gatekeeper.faces.rest.requests import Requests
from gatekeeper.faces.rest.routes import NoRoute, Route, find_route
from gatekeeper.jobs.service import Jobs
from gatekeeper.net.connection import SecureConnection
from gatekeeper.net.listeners import Lobby
from gatekeeper.net.reactor import Reactor, pause
from gram.errors import Code, GramError, NotSubmitted
from gram.job_json import Json
from gsi.masking import without_url_secrets
from gsi.trust import Peer
from jobmanager.model.job import Job

log = logging.getLogger(__name__)

_IDLE_SECONDS = 600.0
_TRUSTED_SECONDS = 1.0  # before a kept connection's chain, and the ban list, are looked at again
_SMALL_BODY_BYTES = 128 << 10
_BATCH_BODY_BYTES = 16 << 20
_SUBJOB_BODY_BYTES = 4 << 20
_TAKE_BYTES = ("write_file", "write_stdin")
_REACH_FILES = (
    *_TAKE_BYTES,
    *("read_file", "list_folder", "read_results", "collect_results"),
    *("add_output", "retry", "deliver"),
)
# All other operations on a job act as its account, and need an identity that is still mapped to it.
_FOR_ANY_OWNER = ("status", "wait", "events", "request", "cancel")

_HTTP_STATUS = {
    403: (Code.NOT_AUTHORIZED, Code.NOT_THE_OWNER),
    404: (
        *(Code.UNKNOWN_JOB, Code.UNKNOWN_SERVICE, Code.UNKNOWN_COMMAND, Code.NOTHING_TO_RESTART),
        *(Code.OUTPUT_NOT_KEPT, Code.STAGING_OUT),
    ),
    409: (
        *(Code.NOT_NOW, Code.NO_DELEGATION, Code.CANCEL_FAILED, Code.SIGNAL_FAILED),
        *(Code.STILL_STREAMING, Code.NO_COMMIT_EXPECTED, Code.COMMIT_OVERDUE, Code.STAGING_IN),
    ),
    413: (Code.TOO_LONG,),
    500: (Code.SITE_FAULT,),
    503: (Code.IO, Code.NO_CONTACT_PORT),
}


@dataclass(frozen=True)
class Call:
    """A request that fits its route, from someone who may make it."""

    exchange: Exchange
    caller: Peer
    visit: Visit
    given: Json  # its parameters and its body's fields
    confirm: Callable[[], object]  # raises `GramError` once the caller is no longer welcome
    _job: Job | None

    @property
    def job(self) -> Job:
        assert self._job
        return self._job


Operation = Callable[[Call], Awaitable[None]]


def dated(headers: dict[str, str]) -> dict[str, str]:
    """So that a client can tell that a clock is wrong, which is a cause of refusals."""
    return {**headers, "Date": formatdate(usegmt=True)}


def problem(error: GramError) -> Json:
    place: Json = {} if error.offset is None else {"offset": error.offset}
    if isinstance(error, NotSubmitted):
        place["not_submitted"] = True
    return {"error": {"code": error.code, "name": error.name, "message": str(error), **place}}


@dataclass
class _Session:
    connection: SecureConnection
    stack: ExitStack
    caller: Peer | None = None
    checked_at: float = 0
    is_admitted: bool = False


@dataclass(frozen=True)
class Api:
    reactor: Reactor
    site: Settings
    lobby: Lobby
    access: Access
    open_requests: OpenRequests
    audit: Audit
    jobs: Jobs
    operations: list[object]  # each operation is a method, of its name, of one of these
    _connections: Counter[str] = field(default_factory=Counter)

    async def serve(self, connection: SecureConnection) -> None:
        requests = Requests()
        with ExitStack() as stack:
            session = _Session(connection, stack)
            while True:
                exchange = Exchange(connection, requests, self.site.request_seconds)
                await self._answer(session, exchange)
                if not exchange.is_reusable:
                    return
                connection.allow(
                    _IDLE_SECONDS if session.is_admitted else self.site.request_seconds
                )
                await connection.drain()
                if requests.events or connection.inbox:  # one who sends ahead must take turns
                    await pause(self.reactor, 0)

    async def _answer(self, session: _Session, exchange: Exchange) -> None:
        visit, is_recorded = Visit(session.connection.address), False
        try:
            await exchange.begin()
            with as_refusals():
                route, call = await self._admit(session, exchange, visit)
                # The others may take hours, and are allowed by now.
                if is_recorded := not route.name.startswith(("submit", "delegate")):
                    self.audit.record(visit)
                account = None if route.name in _FOR_ANY_OWNER else visit.account
                with self.open_requests.watch(session.connection, call.caller.identity, account):
                    await self._operation(route)(call)
            if not is_recorded:
                self.audit.record(visit)
        except GramError as error:
            if not is_recorded and error.code != Code.NO_DELEGATION:  # a usual first step
                self.audit.record(visit, error)
            self._refuse(exchange, error)

    async def _admit(
        self, session: _Session, exchange: Exchange, visit: Visit
    ) -> tuple[Route, Call]:
        visit.action = without_url_secrets(f"{exchange.method} {exchange.path}"[:80])
        caller = self._authenticate(session, visit)
        if exchange.header("origin") is not None:
            # A browser that holds a user's certificate would lend it to any page.
            raise GramError(
                Code.NOT_AUTHORIZED, "web pages may not use this; send no Origin header"
            )
        route, in_path = find_route(exchange.method, exchange.path)
        visit.action = route.name
        if caller.limited and not route.is_for_limited:
            message = "a limited proxy can only read a job's status and cancel it; use a full one"
            raise GramError(Code.NOT_AUTHORIZED, message)
        given, job = route.arguments(in_path, exchange.query), None
        if short_id := given.get("id") or given.get("job"):
            job = self.jobs.named(caller.identity, short_id)
            visit.job, visit.account = job.id, job.account
            if route.name not in _FOR_ANY_OWNER:
                await self.access.check_may_act_as(caller.identity, job.account)
            if route.name in _REACH_FILES:
                self.site.check_confinement(job)
        else:
            self._check_known(caller)
        self._leave_lobby(session, caller)
        session.connection.allow(None)
        if route.name not in _TAKE_BYTES:
            given |= route.fields(await exchange.body(self._body_limit(route)))
        return route, Call(
            exchange, caller, visit, given, lambda: self._authenticate(session, visit), job
        )

    def _check_known(self, caller: Peer) -> None:
        try:
            self.access.accounts_of(caller.identity)
        except GramError:
            if not self.jobs.has_any(caller.identity):  # one who is unmapped may see those out
                raise

    def _body_limit(self, route: Route) -> int:
        one = _SMALL_BODY_BYTES + 6 * self.site.max_request_bytes  # JSON may escape every byte
        long = {"submit": one, "read_results": one, "submit_many": max(one, _BATCH_BODY_BYTES)}
        long |= dict.fromkeys(["let_go", "deliver"], _SUBJOB_BODY_BYTES)
        return long.get(route.name, _SMALL_BODY_BYTES)

    def _authenticate(self, session: _Session, visit: Visit) -> Peer:
        now = self.reactor.seconds()
        if not session.caller or not 0 <= now - session.checked_at < _TRUSTED_SECONDS:
            session.caller = None
            session.caller, session.checked_at = (
                self.access.authenticate(session.connection, visit),
                now,
            )
        visit.identity = session.caller.identity
        return session.caller

    def _leave_lobby(self, session: _Session, caller: Peer) -> None:
        if session.is_admitted:
            return
        if self._connections[caller.identity] >= self.site.max_connections:
            message = (
                "you have as many connections as the site's max_connections allows; close some"
            )
            raise GramError(Code.NOT_NOW, message)
        self._connections.update([caller.identity])
        session.stack.callback(self._connections.subtract, [caller.identity])
        session.is_admitted = True
        self.lobby.leave(session.connection)

    def _operation(self, route: Route) -> Operation:
        owner = next(each for each in self.operations if hasattr(type(each), route.name))
        operation: Operation = getattr(owner, route.name)
        return operation

    def _refuse(self, exchange: Exchange, error: GramError) -> None:
        """Once an answer has begun, all that we can do is cut it short."""
        status = next((key for key, codes in _HTTP_STATUS.items() if error.code in codes), 400)
        allowed = error.allowed if isinstance(error, NoRoute) else []
        if exchange.is_unanswered:
            headers = dated({"Allow": ", ".join(allowed)} if allowed else {})
            exchange.answer(405 if allowed else status, problem(error), headers)
