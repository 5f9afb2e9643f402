"""Carrying messages between the subjobs of one site, whose services may share no disk."""

from collections.abc import Callable, Mapping
from contextlib import suppress

from duroc.routing import END_OF_MESSAGES, MessageReader, Messages, RoutingTable, in_batches
from gatekeeper.managers.pool import Managers
from gatekeeper.net.reactor import Reactor, pause, spawn
from gatekeeper.store.job_rows import NoSuchJob
from gatekeeper.store.store import Store
from gram.errors import GramError
from gram.subjob import World
from gsi.framing import take_token
from jobmanager.model.protocol import Task
from jobmanager.model.record import Files

_RETRY_SECONDS = 0.5


class GroupPost:
    def __init__(
        self,
        reactor: Reactor,
        store: Store,
        managers: Managers,
        world: World,
        jobs: Mapping[int, int],
        on_change: Callable[[], None],
    ) -> None:
        """`jobs` has the id for each index."""
        self._reactor, self._store, self._managers = reactor, store, managers
        self._router, self._jobs, self._on_change = RoutingTable(world), jobs, on_change
        peers = [index for index in world.hosts if index in jobs] if len(world.hosts) > 1 else []
        self.unfinished = {jobs[index] for index in peers}
        for index in peers:
            spawn(self._carry(index))

    async def _carry(self, index: int) -> None:
        with suppress(NoSuchJob):
            while not await self._collect(index):
                await pause(self._reactor, _RETRY_SECONDS)
        await self._deliver(self._router.subjob_exit_notices(index))
        self.unfinished.remove(self._jobs[index])
        self._on_change()

    async def _collect(self, index: int) -> bool:
        """Returns whether that is all."""
        job, reader = self._store.job(self._jobs[index]), MessageReader()
        if job.status.files is not Files.IN_USE:
            return True
        is_all = job.state.is_final and bool(job.status.failure_code)
        with suppress(GramError, ConnectionError, ValueError):
            async with self._managers.task(Task.COLLECT, job) as manager:
                while data := await manager.read(take_token):
                    messages = reader.feed(data)
                    await self._deliver(self._router.route(index, messages))
                    await self._deliver(self._router.rank_exit_notices(index, messages))
                    is_all |= END_OF_MESSAGES in messages
        return is_all

    async def _deliver(self, routed: dict[int, Messages]) -> None:
        for index, messages in routed.items():
            for batch in in_batches(messages):
                with suppress(LookupError):
                    while not await self._hand_over(self._jobs[index], batch):
                        await pause(self._reactor, _RETRY_SECONDS)

    async def _hand_over(self, job_id: int, messages: Messages) -> bool:
        if (job := self._store.job(job_id)).state.is_final:
            return True
        with suppress(GramError, ConnectionError):
            async with self._managers.task(Task.DELIVER, job, messages=messages):
                return True
        return False
