"""The server of the REST face: it finds each request's route, calls it, and renders errors."""

from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from email.utils import formatdate
from functools import partial
from typing import Any

from gatekeeper.auth.audit import AuditEntry
from gatekeeper.auth.authentication import Authenticator, NoLogin
from gatekeeper.auth.principal import Principal
from gatekeeper.auth.token_check import InvalidToken
from gatekeeper.faces.rest.exchange import HttpExchange
from gatekeeper.faces.rest.paths import TAKE_BYTES, right_for
from gatekeeper.faces.rest.requests import RequestParser
from gatekeeper.faces.rest.routes import NoRoute, Route, find_route
from gatekeeper.jobs.attendance import Attendance
from gatekeeper.jobs.guard import check_right
from gatekeeper.jobs.service import JobService
from gatekeeper.net.connection import SecureConnection
from gatekeeper.net.listeners import UnauthenticatedConnections
from gatekeeper.net.reactor import pause
from gatekeeper.store.errors import as_gram_errors
from gram.errors import Code, GramError, NotSubmitted
from gram.job_json import Json

_IDLE_SECONDS = 600.0
_SMALL_BODY_BYTES = 128 << 10
_BATCH_BODY_BYTES = 16 << 20
_SUBJOB_BODY_BYTES = 4 << 20

# These routes need no handler: each calls the job service's operation of the same name.
_DIRECT = ("cancel", "clean", "release", "suspend", "resume", "retry", "detach", "renew_lease")

_REPORT_STATES = ("status", "list_jobs")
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
class RouteRequest:
    """A request that fits its route, from an authenticated principal."""

    exchange: HttpExchange
    principal: Principal
    args: Json  # its parameters, and the fields of its body
    job_id: int | None
    authenticate_again: Callable[[], Awaitable[object]]  # It raises once the login is invalid.
    task: int | None = None  # the index, if the path names a task of the job

    @property
    def target(self) -> tuple[Principal, int]:
        """The first two arguments of the job service's operations on one job."""
        assert self.job_id
        return self.principal, self.job_id


def with_date(headers: dict[str, str]) -> dict[str, str]:
    """Add a Date header, from which a client can see that a wrong clock causes its refusals."""
    return {**headers, "Date": formatdate(usegmt=True)}


def error_json(error: GramError) -> Json:
    details: Json = {} if error.offset is None else {"offset": error.offset}
    if isinstance(error, NotSubmitted):
        details["not_submitted"] = True
    return {"error": {"code": error.code, "name": error.name, "message": str(error), **details}}


@dataclass(frozen=True)
class RestFace:
    """The server of HTTPS connections, each of which may carry many requests."""

    unauthenticated: UnauthenticatedConnections
    authenticator: Authenticator
    jobs: JobService
    routes: list[object]  # A route's handler is the method of the same name in one of these.
    task_routes: object  # It has the handlers for paths that name a task.
    attendance: Attendance | None = None  # Only an SSH site has one.
    _identities: dict[SecureConnection, str] = field(default_factory=dict)  # once authorized
    _counts: Counter[str] = field(default_factory=Counter)  # of connections, by identity

    async def serve(self, connection: SecureConnection) -> None:
        parser, seconds = RequestParser(), self.jobs.settings.request_seconds
        try:
            while True:
                exchange = HttpExchange(connection, parser, seconds)
                await self._serve_request(exchange, AuditEntry(connection.address))
                if not exchange.is_reusable:
                    return
                connection.set_timeout(_IDLE_SECONDS if connection in self._identities else seconds)
                await connection.drain()
                if parser.events or connection.inbox:  # Pipelining must not starve others.
                    await pause(self.jobs.reactor, 0)
        finally:
            if connection in self._identities:
                self._counts[self._identities.pop(connection)] -= 1
                if self.attendance:
                    self.attendance.remove_client()

    async def _serve_request(self, exchange: HttpExchange, entry: AuditEntry) -> None:
        try:
            await exchange.begin()
            if (exchange.method, exchange.path.rstrip("/")) == ("GET", "/v1/login"):
                login = {"address": self.jobs.settings.contact, "issuers": self._issuers()}
                exchange.respond(200, login, with_date({}))
                return
            with as_gram_errors():
                route, request = await self._read(exchange, entry)
                if job := await self._handle(route, request):
                    exchange.respond(200, self.jobs.views.as_json(job))
                elif exchange.needs_response:
                    exchange.respond(204)
            self.jobs.guard.audit.record(entry)
        except GramError as error:
            if error.code != Code.NO_DELEGATION:  # That is the usual first step of a submission.
                self.jobs.guard.audit.record(entry, error)  # It may not have reached the service.
            self._refuse(exchange, error)

    def _issuers(self) -> list[Json]:
        return [
            {
                "name": issuer.name,
                "url": issuer.url,
                "audiences": issuer.audience,
                "client_id": issuer.client_id or None,
                "scopes": issuer.scopes,
            }
            for issuer in self.jobs.settings.issuers.values()
        ]

    async def _read(self, exchange: HttpExchange, entry: AuditEntry) -> tuple[Route, RouteRequest]:
        """Read a request. Its body is not read if the job service is sure to refuse it."""
        entry.action = f"{exchange.method} {exchange.path}"[:80]
        token = _bearer_token(exchange)
        authenticate = partial(self.authenticator.authenticate, exchange.connection, entry, token)
        principal = await authenticate()
        if exchange.header("origin") is not None:
            # A browser that holds a user's certificate would use it for any web page.
            message = "web pages may not use this API; send no Origin header"
            raise GramError(Code.NOT_AUTHORIZED, message)
        route, in_path = find_route(exchange.method, exchange.path)
        entry.action = route.name
        guard, right = self.jobs.guard, right_for(route.name)
        check_right(principal, right)
        args = route.arguments(in_path, exchange.query)
        digits, _, index = (args.get("id") or args.get("job") or "").partition("_")
        if digits:
            await guard.check_job(principal, right, guard.named_job(principal.identity, digits).id)
        else:
            guard.check_site(principal, right)
        if exchange.connection not in self._identities:
            self._count_connection(principal)
        exchange.connection.set_timeout(None)
        if self.attendance and route.name in _REPORT_STATES:
            await self.attendance.catch_up()
        if route.name not in TAKE_BYTES:  # Those handlers read the body themselves.
            body = await exchange.body(self._body_limit(route))
            if token and token.encode() in body:
                hint = "give the job a separate token with --storage-token"
                message = f"the request holds the token of your login, which no job may get; {hint}"
                raise GramError(Code.BAD_MESSAGE, message)
            args |= route.fields(body)
        if "account" in args:
            principal = replace(principal, account=args["account"])
        task = int(index) if index else None
        return route, RouteRequest(exchange, principal, args, entry.job, authenticate, task)

    def _count_connection(self, principal: Principal) -> None:
        """Count a connection towards its user's limit, and no longer as unauthenticated."""
        if self._counts[principal.identity] >= self.jobs.settings.max_connections:
            message = "you have as many connections as the site's max_connections allows"
            raise GramError(Code.NOT_NOW, f"{message}; close some")
        self._counts[principal.identity] += 1
        self._identities[principal.connection] = principal.identity
        self.unauthenticated.discard(principal.connection)
        if self.attendance:
            self.attendance.add_client()

    def _body_limit(self, route: Route) -> int:
        # JSON may need six bytes for each byte of a request.
        one_job = _SMALL_BODY_BYTES + 6 * self.jobs.settings.max_request_bytes
        with_names = "read_results", "read_task_results", "collect_task_results"
        limits = dict.fromkeys(["submit", *with_names], one_job)
        limits["submit_many"] = max(one_job, _BATCH_BODY_BYTES)
        limits |= dict.fromkeys(["let_go", "deliver"], _SUBJOB_BODY_BYTES)
        return limits.get(route.name, _SMALL_BODY_BYTES)

    async def _handle(self, route: Route, request: RouteRequest) -> Any:
        """Call a route's handler. It may send a response, or return a job whose status to send.

        If it does neither, the response is 204.
        """
        if request.task is not None:
            if not hasattr(type(self.task_routes), route.name):
                message = f"that works only on a whole array; leave out _{request.task}"
                raise GramError(Code.BAD_JOB_CONTACT, message)
            return await getattr(self.task_routes, route.name)(request)
        if route.name in _DIRECT:
            return await getattr(self.jobs, route.name)(*request.target)
        owner = next(routes for routes in self.routes if hasattr(type(routes), route.name))
        return await getattr(owner, route.name)(request)

    def _refuse(self, exchange: HttpExchange, error: GramError) -> None:
        """Send an error, unless a response has begun. Such a response is just cut short."""
        status = next((key for key, codes in _HTTP_STATUS.items() if error.code in codes), 400)
        headers = {}
        if isinstance(error, NoRoute) and error.allowed:
            status, headers = 405, {"Allow": ", ".join(error.allowed)}
        elif isinstance(error, InvalidToken):
            status, headers = 401, {"WWW-Authenticate": 'Bearer error="invalid_token"'}
        elif isinstance(error, NoLogin):
            status, headers = 401, {"WWW-Authenticate": "Bearer"}
        if exchange.needs_response:
            exchange.respond(status, error_json(error), with_date(headers))


def _bearer_token(exchange: HttpExchange) -> str | None:
    scheme, _, token = (exchange.header("authorization") or "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else None
