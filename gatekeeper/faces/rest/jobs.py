"""The routes that follow and control jobs and subjobs."""

import json
import re
from dataclasses import dataclass
from functools import partial

from gatekeeper.faces.rest.api import RouteRequest
from gatekeeper.faces.rest.schemas import MAX_PAGE
from gatekeeper.jobs.service import CHANGES_AT_ONCE, JobService
from gatekeeper.net.reactor import pause
from gatekeeper.store.store import Position
from gram.contacts import DEFAULT_SERVICE
from gram.job_json import Json
from gram.states import Hold, State, hold_named
from gram.subjob import World
from jobmanager.model.job import Job

# The more jobs have changed, the longer is the pause. Several changes of a job then cost one event.
_PAUSE_SECONDS_PER_JOB, _LONGEST_PAUSE_SECONDS = 0.02, 0.1
_HEARTBEAT_SECONDS = 15.0  # A NAT then keeps the connection, and a client can tell if it is dead.


@dataclass(frozen=True)
class JobRoutes:
    """Each public method handles the operation of the same name."""

    jobs: JobService

    async def status(self, request: RouteRequest) -> Job:
        return await self.jobs.status(*request.target, with_progress=True)

    async def list_jobs(self, request: RouteRequest) -> None:
        args, page = request.args, _page_in(request)
        states = [State[name] for name in args.get("state", [])]
        service, name = args.get("service", "").lower(), args.get("name", "")
        service = self.jobs.settings.default_service if service == DEFAULT_SERVICE else service
        jobs = await self.jobs.list_jobs(
            *(request.principal, states, service, name, page, args["limit"] + 1),
            failed=args["failed"],
            uncollected=args["uncollected"],
        )
        shown = jobs[: args["limit"]]
        next_page = _as_page(shown[-1].status.accepted_at, shown[-1].id) if shown != jobs else None
        request.exchange.respond(200, {"jobs": self._as_json(shown), "next": next_page})

    async def cancel_many(self, request: RouteRequest) -> None:
        contacts, last = await self.jobs.cancel_many(request.principal, _page_in(request), MAX_PAGE)
        request.exchange.respond(200, {"cancelled": contacts, "next": last and _as_page(*last)})

    async def wait(self, request: RouteRequest) -> Job:
        return await self.jobs.wait(
            *request.target,
            request.exchange.connection,
            request.args["seconds"],
            request.args.get("after"),
            only_notable=request.args["notable"],
            with_progress=request.args["progress"],
        )

    async def events(self, request: RouteRequest) -> None:
        """Send the jobs that have changed: once as JSON, or continually as server-sent events."""
        exchange = request.exchange
        changed_jobs = partial(self.jobs.changed_jobs, request.principal, request.job_id)
        resumed = re.fullmatch("[0-9]{1,18}", exchange.header("last-event-id") or "")
        after = int(resumed[0]) if resumed else request.args.get("after")
        jobs, cursor = await changed_jobs(after, 0)
        if "text/event-stream" not in (exchange.header("accept") or ""):
            exchange.respond(200, {"jobs": self._as_json(jobs), "cursor": cursor})
            return
        exchange.start("text/event-stream", {"Cache-Control": "no-store"})
        # Nothing is queued for a slow reader: it gets each job as it is when it is read.
        while not exchange.connection.is_lost:
            events = "".join(map(_event, self._as_json(jobs)))
            with self.jobs.guard.watching(request.principal):
                await exchange.write(events.encode() or b"id: %d\n\n" % cursor)
            seconds = min(len(jobs) * _PAUSE_SECONDS_PER_JOB, _LONGEST_PAUSE_SECONDS)
            await pause(self.jobs.reactor, seconds if len(jobs) < CHANGES_AT_ONCE else 0)
            jobs, cursor = await changed_jobs(cursor, _HEARTBEAT_SECONDS)
            await request.authenticate_again()

    def _as_json(self, jobs: list[Job]) -> list[Json]:
        return list(map(self.jobs.views.as_json, jobs))

    async def request(self, request: RouteRequest) -> None:
        request.exchange.respond(200, {"rsl": await self.jobs.original_request(*request.target)})

    async def hold(self, request: RouteRequest) -> Job:
        return await self.jobs.hold(
            *request.target, hold_named(request.args["before"]) or Hold.START
        )

    async def prioritize(self, request: RouteRequest) -> Job:
        return await self.jobs.prioritize(*request.target, int(request.args["priority"]))

    async def commit(self, request: RouteRequest) -> Job:
        if request.args["phase"] == "start":
            return await self.jobs.commit_start(*request.target)
        return await self.jobs.commit_end(*request.target)

    async def add_output(self, request: RouteRequest) -> Job:
        return await self.jobs.add_output(
            *request.target, request.args["path"], request.args["url"]
        )

    async def let_go(self, request: RouteRequest) -> Job:
        return await self.jobs.release_barrier(*request.target, World.from_json(request.args))

    async def deliver(self, request: RouteRequest) -> None:
        await self.jobs.deliver_messages(*request.target, request.args["messages"])


def _page_in(request: RouteRequest) -> Position | None:
    time, _, job_id = request.args.get("page", "").partition("-")
    return (float(time), int(job_id)) if time else None


def _as_page(accepted_at: float, job_id: int) -> str:
    return f"{accepted_at!r}-{job_id}"


def _event(status: Json) -> str:
    return f"id: {status['cursor']}\nevent: job\ndata: {json.dumps(status)}\n\n"
