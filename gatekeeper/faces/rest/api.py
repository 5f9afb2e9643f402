"""Serving a connection of the HTTPS face: it finds each request's route, and renders errors."""

from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from email.utils import formatdate
from functools import partial

from gatekeeper.auth.audit import AuditEntry
from gatekeeper.auth.authentication import Authenticator
from gatekeeper.auth.principal import Principal
from gatekeeper.faces.rest.exchange import Exchange
from gatekeeper.faces.rest.requests import Requests
from gatekeeper.faces.rest.routes import NoRoute, Route, find_route
from gatekeeper.faces.rest.spec import right_for
from gatekeeper.jobs.guard import check_right
from gatekeeper.jobs.service import JobService
from gatekeeper.jobs.views import JobViews
from gatekeeper.net.connection import SecureConnection
from gatekeeper.net.listeners import Lobby
from gatekeeper.net.reactor import pause
from gatekeeper.store.errors import as_gram_errors
from gram.errors import Code, GramError, NotSubmitted
from gram.job_json import Json
from gsi.masking import without_url_secrets
from jobmanager.model.job import Job

_IDLE_SECONDS = 600.0
_SMALL_BODY_BYTES = 128 << 10
_BATCH_BODY_BYTES = 16 << 20
_SUBJOB_BODY_BYTES = 4 << 20
_TAKE_BYTES = ("write_file", "write_stdin")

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
    """A request that fits its route, from an authenticated principal."""

    exchange: Exchange
    principal: Principal
    args: Json  # its parameters, and the fields of its body
    job_id: int | None
    authenticate_again: Callable[[], object]  # It raises `GramError` once the login is invalid.

    @property
    def target(self) -> tuple[Principal, int]:
        """The first two arguments of the job service's operations on one job."""
        assert self.job_id
        return self.principal, self.job_id


# A handler sends the response itself, or else returns the job whose status is the response.
Handler = Callable[[Call], Awaitable[Job | None]]


def dated(headers: dict[str, str]) -> dict[str, str]:
    """So that a client can tell that a clock is wrong, which is a cause of refusals."""
    return {**headers, "Date": formatdate(usegmt=True)}


def problem(error: GramError) -> Json:
    place: Json = {} if error.offset is None else {"offset": error.offset}
    if isinstance(error, NotSubmitted):
        place["not_submitted"] = True
    return {"error": {"code": error.code, "name": error.name, "message": str(error), **place}}


@dataclass(frozen=True)
class RestFace:
    lobby: Lobby
    authenticator: Authenticator
    jobs: JobService
    views: JobViews
    routes: list[object]  # A route's handler is the method of its name, of one of these.
    _connections: Counter[str] = field(default_factory=Counter)

    async def serve(self, connection: SecureConnection) -> None:
        requests, seconds = Requests(), self.jobs.settings.request_seconds
        admitted: list[str] = []  # the identity that the connection counts for, once it does
        try:
            while True:
                exchange = Exchange(connection, requests, seconds)
                await self._serve_request(exchange, AuditEntry(connection.address), admitted)
                if not exchange.is_reusable:
                    return
                connection.allow(_IDLE_SECONDS if admitted else seconds)
                await connection.drain()
                if requests.events or connection.inbox:  # Pipelining must not starve others.
                    await pause(self.jobs.reactor, 0)
        finally:
            self._connections.subtract(admitted)

    async def _serve_request(
        self, exchange: Exchange, entry: AuditEntry, admitted: list[str]
    ) -> None:
        try:
            await exchange.begin()
            with as_gram_errors():
                route, call = await self._read(exchange, entry, admitted)
                if job := await self._handler(route)(call):
                    exchange.answer(200, self.views.as_json(job))
            self.jobs.guard.audit.record(entry)
        except GramError as error:
            if error.code != Code.NO_DELEGATION:  # That is the usual first step of a submission.
                self.jobs.guard.audit.record(entry, error)  # It may not have reached the service.
            self._refuse(exchange, error)

    async def _read(
        self, exchange: Exchange, entry: AuditEntry, admitted: list[str]
    ) -> tuple[Route, Call]:
        """Read a request. Its body is not read if the job service is sure to refuse it."""
        entry.action = without_url_secrets(f"{exchange.method} {exchange.path}"[:80])
        authenticate = partial(self.authenticator.authenticate, exchange.connection, entry)
        principal = authenticate()
        if exchange.header("origin") is not None:
            # A browser that holds a user's certificate would lend it to any page.
            message = "web pages may not use this API; send no Origin header"
            raise GramError(Code.NOT_AUTHORIZED, message)
        route, in_path = find_route(exchange.method, exchange.path)
        entry.action = route.name
        guard, right = self.jobs.guard, right_for(route.name)
        check_right(principal, right)
        args = route.arguments(in_path, exchange.query)
        if digits := args.get("id") or args.get("job"):
            await guard.check_job(principal, right, guard.named_job(principal.identity, digits).id)
        else:
            guard.check_site(principal, right)
        if not admitted:
            self._admit(principal)
            admitted.append(principal.identity)
        exchange.connection.allow(None)
        if route.name not in _TAKE_BYTES:
            args |= route.fields(await exchange.body(self._body_limit(route)))
        principal = replace(principal, account=args.get("account"))
        return route, Call(exchange, principal, args, entry.job, authenticate)

    def _admit(self, principal: Principal) -> None:
        """Count a connection towards its user's limit, and no longer as unauthenticated."""
        if self._connections[principal.identity] >= self.jobs.settings.max_connections:
            message = "you have as many connections as the site's max_connections allows"
            raise GramError(Code.NOT_NOW, f"{message}; close some")
        self._connections[principal.identity] += 1
        self.lobby.leave(principal.connection)

    def _body_limit(self, route: Route) -> int:
        # JSON may need six bytes for each byte of a request.
        one = _SMALL_BODY_BYTES + 6 * self.jobs.settings.max_request_bytes
        long = {"submit": one, "read_results": one, "submit_many": max(one, _BATCH_BODY_BYTES)}
        long |= dict.fromkeys(["let_go", "deliver"], _SUBJOB_BODY_BYTES)
        return long.get(route.name, _SMALL_BODY_BYTES)

    def _handler(self, route: Route) -> Handler:
        owner = next(routes for routes in self.routes if hasattr(type(routes), route.name))
        handler: Handler = getattr(owner, route.name)
        return handler

    def _refuse(self, exchange: Exchange, error: GramError) -> None:
        """Send an error, unless a response has begun. Such a response is just cut short."""
        status = next((key for key, codes in _HTTP_STATUS.items() if error.code in codes), 400)
        allowed = error.allowed if isinstance(error, NoRoute) else []
        if exchange.is_unanswered:
            headers = dated({"Allow": ", ".join(allowed)} if allowed else {})
            exchange.answer(405 if allowed else status, problem(error), headers)
