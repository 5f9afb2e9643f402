"""The HTTPS operations by which a co-allocator steers a subjob."""

import json
from dataclasses import dataclass, replace

from gatekeeper.coallocation.leases import Leases
from gatekeeper.faces.rest.api import Call
from gatekeeper.faces.rest.files import pass_on
from gatekeeper.jobs.service import Jobs
from gatekeeper.managers.pool import Managers
from gatekeeper.store.store import Store
from gram.errors import Code, GramError
from gram.subjob import World
from jobmanager.model.job import Job
from jobmanager.model.protocol import Task


@dataclass(frozen=True)
class Coallocating:
    store: Store
    jobs: Jobs
    managers: Managers
    leases: Leases

    async def renew_lease(self, call: Call) -> None:
        self.leases.renew(call.job)
        call.exchange.answer(200, self.jobs.as_json(call.job))

    async def let_go(self, call: Call) -> None:
        """Saying it again is harmless, since the first answer may have been lost."""
        world = World.from_json(call.given)
        world.check_size()

        def release(job: Job) -> Job:
            if job.parent or job.is_group or not (job.has_barrier or job.lease_seconds):
                raise GramError(Code.NOT_NOW, "the job has no barrier that is yours to release")
            if job.world:
                return job
            if job.failure_code:
                raise GramError(Code.NOT_NOW, f"it is too late for a release, because {job.reason}")
            # It is the first commit too, which it may overtake. Only one who stays gives the last.
            is_awaited = world.is_relayed and job.state.is_final
            return replace(
                job,
                world=json.dumps(world.to_json()),
                commit_by=job.commit_by if is_awaited else None,
                final_commit_seconds=job.final_commit_seconds * world.is_relayed,
            )

        job = await self.store.change(call.job.id, release)
        call.exchange.answer(200, self.jobs.as_json(job))

    async def collect(self, call: Call) -> None:
        await pass_on(self.managers, call, "application/x-ndjson", Task.COLLECT)

    async def deliver(self, call: Call) -> None:
        if not call.job.world:
            raise GramError(Code.NOT_NOW, "the job takes no messages until it is released")
        if not call.job.state.is_final:
            async with self.managers.errand(
                Task.DELIVER, call.job, messages=call.given["messages"]
            ):
                pass
        call.exchange.answer(204)
