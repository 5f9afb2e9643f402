"""The routes that follow and control jobs and subjobs."""

import json
import re
from dataclasses import dataclass

from gatekeeper.faces.rest.api import Call
from gatekeeper.jobs.service import CHANGES_AT_ONCE, JobService
from gatekeeper.jobs.views import JobViews
from gatekeeper.net.reactor import pause
from gram.contacts import DEFAULT_SERVICE
from gram.states import Hold, State, hold_named
from gram.subjob import World
from jobmanager.model.job import Job

_GATHERING_SECONDS = 0.02  # With this pause, the changes of a busy owner are sent many at a time.
_HEARTBEAT_SECONDS = 15.0  # A NAT then keeps the connection, and a client can tell if it is dead.


@dataclass(frozen=True)
class JobRoutes:
    jobs: JobService
    views: JobViews

    async def status(self, call: Call) -> Job:
        return await self.jobs.status(*call.target, with_progress=True)

    async def list_jobs(self, call: Call) -> None:
        args, page = call.args, None
        if "page" in args:
            time, _, job_id = args["page"].partition("-")
            page = float(time), int(job_id)
        states = [State[name] for name in args.get("state", [])]
        service, name = args.get("service", "").lower(), args.get("name", "")
        service = self.jobs.settings.default_service if service == DEFAULT_SERVICE else service
        jobs = await self.jobs.list_jobs(
            *(call.principal, states, service, name, page, args["limit"] + 1),
            failed=args["failed"],
            uncollected=args["uncollected"],
        )
        shown = jobs[: args["limit"]]
        next_page = f"{shown[-1].status.accepted_at!r}-{shown[-1].id}" if shown != jobs else None
        call.exchange.answer(200, {"jobs": list(map(self.views.as_json, shown)), "next": next_page})

    async def wait(self, call: Call) -> Job:
        return await self.jobs.wait(
            *call.target,
            call.exchange.connection,
            call.args["seconds"],
            call.args.get("after"),
            only_notable=call.args["notable"],
            with_progress=call.args["progress"],
        )

    async def events(self, call: Call) -> None:
        exchange = call.exchange
        resumed = re.fullmatch("[0-9]{1,18}", exchange.header("last-event-id") or "")
        after = int(resumed[0]) if resumed else call.args.get("after")
        jobs, cursor = await self.jobs.changed_jobs(call.principal, call.job_id, after, 0)
        if "text/event-stream" not in (exchange.header("accept") or ""):
            exchange.answer(200, {"jobs": list(map(self.views.as_json, jobs)), "cursor": cursor})
            return
        exchange.start("text/event-stream", {"Cache-Control": "no-store"})
        # Nothing is queued for a slow reader: it gets each job as it is when it is read.
        while not exchange.connection.is_lost:
            await exchange.write("".join(map(self._event, jobs)).encode() or b"id: %d\n\n" % cursor)
            await pause(self.jobs.reactor, _GATHERING_SECONDS if len(jobs) < CHANGES_AT_ONCE else 0)
            jobs, cursor = await self.jobs.changed_jobs(
                call.principal, call.job_id, cursor, _HEARTBEAT_SECONDS
            )
            call.authenticate_again()

    def _event(self, job: Job) -> str:
        return f"id: {job.sequence}\nevent: job\ndata: {json.dumps(self.views.as_json(job))}\n\n"

    async def request(self, call: Call) -> None:
        call.exchange.answer(200, {"rsl": await self.jobs.original_request(*call.target)})

    async def cancel(self, call: Call) -> Job:
        return await self.jobs.cancel(*call.target)

    async def clean(self, call: Call) -> Job:
        return await self.jobs.clean(*call.target)

    async def hold(self, call: Call) -> Job:
        return await self.jobs.hold(*call.target, hold_named(call.args["before"]) or Hold.START)

    async def release(self, call: Call) -> Job:
        return await self.jobs.release(*call.target)

    async def suspend(self, call: Call) -> Job:
        return await self.jobs.suspend(*call.target)

    async def resume(self, call: Call) -> Job:
        return await self.jobs.resume(*call.target)

    async def retry(self, call: Call) -> Job:
        return await self.jobs.retry(*call.target)

    async def prioritize(self, call: Call) -> Job:
        return await self.jobs.prioritize(*call.target, int(call.args["priority"]))

    async def commit(self, call: Call) -> Job:
        commit = self.jobs.commit_start if call.args["phase"] == "start" else self.jobs.commit_end
        return await commit(*call.target)

    async def detach(self, call: Call) -> Job:
        return await self.jobs.detach(*call.target)

    async def add_output(self, call: Call) -> Job:
        return await self.jobs.add_output(*call.target, call.args["path"], call.args["url"])

    async def renew_lease(self, call: Call) -> Job:
        return await self.jobs.renew_lease(*call.target)

    async def let_go(self, call: Call) -> Job:
        return await self.jobs.release_barrier(*call.target, World.from_json(call.args))

    async def deliver(self, call: Call) -> None:
        await self.jobs.deliver_messages(*call.target, call.args["messages"])
        call.exchange.answer(204)
