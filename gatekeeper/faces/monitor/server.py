"""The monitor's HTTP routes: /health, /metrics and the status pages."""

import hmac
import json
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from prometheus_client import CONTENT_TYPE_LATEST, disable_created_metrics
from twisted.internet.defer import DeferredLock
from twisted.internet.error import CannotListenError
from twisted.web.resource import Resource
from twisted.web.server import NOT_DONE_YET, Request, Site
from twisted.web.template import Tag, flattenString

from gatekeeper.config.settings import FILE_NAME, Settings
from gatekeeper.errors import SiteError
from gatekeeper.faces.monitor import job_page, markup, page
from gatekeeper.faces.monitor.metrics import Metrics
from gatekeeper.faces.monitor.token import current_token
from gatekeeper.faces.monitor.view import View
from gatekeeper.jobs.health import Health
from gatekeeper.jobs.views import JobViews
from gatekeeper.net.reactor import Reactor, in_thread, spawn
from gatekeeper.store.admin_details import job_details
from gatekeeper.store.records import Records, open_records
from jobmanager.model.job import Job

T = TypeVar("T")

_IDLE_SECONDS = 30
_MAX_WAITING = 16
_HEADERS = {
    "Content-Security-Policy": markup.POLICY,
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
}
_LOOPBACK_HOST = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?")
_TEXT = "text/plain; charset=utf-8"

_Response = tuple[int, str, bytes]


class _BodilessRequest(Request):
    def gotLength(self, length: int | None) -> None:
        Request.gotLength(self, 0)

    def handleContentChunk(self, data: bytes) -> None:
        """Discard the body. No route takes one, and Twisted would write any amount to the disk."""


class Monitor(Resource):
    """The monitor face: a read-only web server on loopback."""

    isLeaf = True  # noqa: N815

    def __init__(
        self,
        reactor: Reactor,
        settings: Settings,
        views: JobViews,
        health: Health,
        metrics: Metrics,
    ) -> None:
        Resource.__init__(self)
        self._reactor, self._settings, self._views = reactor, settings, views
        self._health, self._metrics = health, metrics
        self._read_lock = DeferredLock()

    def listen(self) -> None:
        disable_created_metrics()
        factory = Site(self, _BodilessRequest, timeout=_IDLE_SECONDS, reactor=self._reactor)
        # Requests are not logged, since their paths hold the token.
        factory.log = lambda request: None  # type: ignore[method-assign]
        try:
            self._reactor.listenTCP(self._settings.monitor_port, factory, interface="127.0.0.1")
        except CannotListenError as error:
            raise SiteError(
                f"cannot listen on port {error.port}: {os.strerror(error.socketError.errno)}; "
                f"change `monitor_port` in {self._settings.folder / FILE_NAME}"
            ) from None

    def render_GET(self, request: Any) -> int:
        request.notifyFinish().addErrback(lambda _: None)
        spawn(self._respond(request))
        return NOT_DONE_YET

    async def _respond(self, request: Any) -> None:
        status, content_type, body = 500, _TEXT, b"See the site's log.\n"
        try:
            status, content_type, body = await self._route(request)
        except SiteError as error:
            status, body = 503, f"{error}\n".encode(errors="replace")
        finally:
            request.setResponseCode(status)
            headers = {**_HEADERS, "Content-Type": content_type, "Content-Length": str(len(body))}
            for name, value in headers.items():
                request.setHeader(name, value)
            with suppress(RuntimeError):  # The client has disconnected.
                request.write(body)
                request.finish()

    async def _route(self, request: Any) -> _Response:
        # This stops DNS rebinding. A web page can make its own host name resolve to loopback, but
        # it cannot send "localhost" as the Host header.
        if not _LOOPBACK_HOST.fullmatch(request.getHeader("Host") or "localhost"):
            return 403, _TEXT, b"The host name in the address must be localhost.\n"
        if request.path == b"/health":
            report = self._health.report()
            for service in report["services"]:
                del service["reason"]  # A scheduler's message may be about a user's job.
            status = 503 if report["faults"] else 200
            return status, "application/json", json.dumps(report).encode() + b"\n"
        if request.path == b"/metrics":
            counts = await self._read(Records.counts)
            return 200, CONTENT_TYPE_LATEST, self._metrics.text(counts, self._health.report())
        token = current_token(self._settings.state_folder)
        path = request.path.removesuffix(b"/")
        if not token or not hmac.compare_digest(path, f"/{token}".encode()):
            return 403, _TEXT, b"Get the page's address with: gramway admin page DIR\n"
        query = {
            name.decode(errors="replace"): values[-1].decode(errors="replace")
            for name, values in request.args.items()
        }
        view = View.of(query)
        status, tree = await (self._job(view) if "job" in query else self._overview(view))
        html = b"<!DOCTYPE html>" + await flattenString(None, tree)
        return status, "text/html; charset=utf-8", html

    async def _overview(self, view: View) -> tuple[int, Tag]:
        listing = await self._read(view.listing)
        unfinished = [job for job in listing.jobs if not job.state.is_final]
        live = await self._views.for_admin(unfinished)
        health, now = self._health.report(), time.time()
        overview_data = await self._read(
            lambda records: view.overview_data(records, listing, live, health, now)
        )
        return 200, page.overview(self._settings.contact, view, overview_data)

    async def _job(self, view: View) -> tuple[int, Tag]:
        def find(records: Records) -> Job | str:
            try:
                return records.job(view.query["job"])
            except SiteError as error:
                return str(error)

        job = await self._read(find)
        if isinstance(job, str):
            return 404, job_page.missing(self._settings.contact, job)
        live = await self._views.for_admin([job])
        if job.id not in live:
            return 404, job_page.missing(self._settings.contact, "the job has just expired")
        details = await self._read(
            lambda records: job_details(self._settings, records, job, live[job.id])
        )
        return 200, job_page.job(self._settings.contact, view, details, time.time())

    async def _read(self, query: Callable[[Records], T]) -> T:
        """Run a query of the store in a thread, one at a time, so that it delays no job."""

        def read() -> T:
            with open_records(self._settings.state_folder) as records:
                return query(records)

        if len(self._read_lock.waiting) >= _MAX_WAITING:
            raise SiteError("too many requests are waiting; try again")
        async with self._read_lock:
            return await in_thread(self._reactor, read)
