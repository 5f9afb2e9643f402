"""The HTTPS operations that follow and steer jobs."""

import json
import re
from collections.abc import Awaitable
from dataclasses import dataclass

from gatekeeper.faces.rest.api import Call
from gatekeeper.jobs.changes import Changes
from gatekeeper.jobs.intake import Intake
from gatekeeper.jobs.service import Jobs
from gatekeeper.net.reactor import Reactor, pause
from gatekeeper.scheduling.progress_poller import FRESH_SECONDS, Sweeps
from gatekeeper.store.store import Store
from gram.contacts import DEFAULT_SERVICE
from gram.states import Hold, State, hold_named
from jobmanager.model.job import Job

_EVENTS_AT_ONCE = 100
_GATHERING_SECONDS = 0.02  # so that a busy owner's changes go many at a time
_HEARTBEAT_SECONDS = 15.0  # so that a NAT keeps the connection, and a client can tell it is dead


@dataclass(frozen=True)
class Steering:
    reactor: Reactor
    store: Store
    jobs: Jobs
    intake: Intake
    changes: Changes
    sweeps: Sweeps
    default_service: str

    async def status(self, call: Call) -> None:
        await self._answer_after(call, self.sweeps.refresh(call.caller.identity, call.job.id))

    async def list_jobs(self, call: Call) -> None:
        given, page = call.given, None
        await self.sweeps.refresh(call.caller.identity)
        if "page" in given:
            time, _, job_id = given["page"].partition("-")
            page = float(time), int(job_id)
        states = [State[name] for name in given.get("state", [])]
        service, name = given.get("service", "").lower(), given.get("name", "")
        service = self.default_service if service == DEFAULT_SERVICE else service
        jobs = self.store.listed(
            *(call.caller.identity, states, service, name, page, given["limit"] + 1),
            failed=given["failed"],
            uncollected=given["uncollected"],
        )
        shown = jobs[: given["limit"]]
        following = f"{shown[-1].accepted_at!r}-{shown[-1].id}" if shown != jobs else None
        call.exchange.answer(200, {"jobs": list(map(self.jobs.as_json, shown)), "next": following})

    async def wait(self, call: Call) -> None:
        given, connection = call.given, call.exchange.connection
        deadline = self.reactor.seconds() + given["seconds"]
        while True:
            if given["progress"]:
                await self.sweeps.refresh(call.caller.identity, call.job.id)
            job, left = self.store.job(call.job.id), deadline - self.reactor.seconds()
            has_changed = job.state.is_final or job.sequence > given.get("after", job.sequence)
            has_changed &= not given["notable"] or job.is_newsworthy or job.is_detached
            # After a restart, the output of a job that has ended may be on its way to a new place.
            if left <= 0 or (has_changed and not (job.state.is_final and job.has_amendments)):
                break
            await self.changes.next(
                job.id, min(left, FRESH_SECONDS) if given["progress"] else left, connection
            )
        call.exchange.answer(200, self.jobs.as_json(job))

    async def events(self, call: Call) -> None:
        exchange, identity = call.exchange, call.caller.identity
        only = call.job.id if "job" in call.given else None
        resumed = re.fullmatch("[0-9]{1,18}", exchange.header("last-event-id") or "")
        after = int(resumed[0]) if resumed else call.given.get("after")
        if after is None:
            after = 0 if only else self.store.latest
        if "text/event-stream" not in (exchange.header("accept") or ""):
            await self.sweeps.refresh(identity, only)
            jobs = self.store.changed_since(identity, after, only, _EVENTS_AT_ONCE)
            cursor = jobs[-1].sequence if jobs else after
            exchange.answer(200, {"jobs": list(map(self.jobs.as_json, jobs)), "cursor": cursor})
            return
        exchange.start("text/event-stream", {"Cache-Control": "no-store"})
        written_at = float("-inf")
        # Nothing is queued for a slow reader: it gets each job as it is when its turn comes.
        while not exchange.connection.is_lost:
            call.confirm()
            await self.sweeps.refresh(identity, only)
            jobs = self.store.changed_since(identity, after, only, _EVENTS_AT_ONCE)
            if jobs or self.reactor.seconds() >= written_at + _HEARTBEAT_SECONDS:
                after, written_at = jobs[-1].sequence if jobs else after, self.reactor.seconds()
                await exchange.write(
                    "".join(map(self._event, jobs)).encode() or b"id: %d\n\n" % after
                )
                await pause(self.reactor, _GATHERING_SECONDS * (len(jobs) < _EVENTS_AT_ONCE))
            else:
                seconds = (
                    FRESH_SECONDS if self.sweeps.has_running(identity, only) else _HEARTBEAT_SECONDS
                )
                await self.changes.next(only or identity, seconds, exchange.connection)

    def _event(self, job: Job) -> str:
        return f"id: {job.sequence}\nevent: job\ndata: {json.dumps(self.jobs.as_json(job))}\n\n"

    async def request(self, call: Call) -> None:
        call.exchange.answer(200, {"rsl": self.store.original_request(call.job.id)})

    async def cancel(self, call: Call) -> None:
        await self._answer_after(call, self.jobs.cancel(call.job))

    async def clean(self, call: Call) -> None:
        await self._answer_after(call, self.jobs.clean(call.job))

    async def hold(self, call: Call) -> None:
        step = hold_named(call.given["before"]) or Hold.START
        await self._answer_after(call, self.jobs.hold(call.job, step))

    async def release(self, call: Call) -> None:
        await self._answer_after(call, self.jobs.release(call.job))

    async def suspend(self, call: Call) -> None:
        await self._answer_after(call, self.jobs.suspend(call.job))

    async def resume(self, call: Call) -> None:
        await self._answer_after(call, self.jobs.resume(call.job))

    async def retry(self, call: Call) -> None:
        await self._answer_after(call, self.jobs.retry(call.job))

    async def prioritize(self, call: Call) -> None:
        await self._answer_after(call, self.jobs.prioritize(call.job, int(call.given["priority"])))

    async def commit(self, call: Call) -> None:
        commit = self.jobs.commit_start if call.given["phase"] == "start" else self.jobs.commit_end
        await self._answer_after(call, commit(call.job))

    async def detach(self, call: Call) -> None:
        await self._answer_after(call, self.jobs.detach(call.job))

    async def add_output(self, call: Call) -> None:
        adding = self.intake.add_output(call.job, call.given["path"], call.given["url"])
        await self._answer_after(call, adding)

    async def _answer_after(self, call: Call, work: Awaitable[object]) -> None:
        await work
        call.exchange.answer(200, self.jobs.as_json(call.job.id))
