"""The routing of messages between the subjobs of one site, whose services may share no disk."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from duroc.routing import END_OF_MESSAGES, MessageReader, Messages, RoutingTable, in_batches
from gatekeeper.managers.pool import Managers
from gatekeeper.net.reactor import Reactor, pause, spawn
from gatekeeper.store.job_rows import NoSuchJob
from gatekeeper.store.store import Store
from gram.errors import GramError
from gram.subjob import World
from jobmanager.model.protocol import Action
from jobmanager.model.record import Files

_RETRY_SECONDS = 0.5


@dataclass
class GroupMessageRouter:
    """The part that collects the messages of one group's subjobs, and delivers them."""

    reactor: Reactor
    store: Store
    managers: Managers
    world: World
    job_ids: Mapping[int, int]  # by the subjob's index
    on_change: Callable[[], None]  # It is called when a job leaves `unfinished`.

    def __post_init__(self) -> None:
        self._routes, hosts = RoutingTable(self.world), self.world.hosts
        indexes = [index for index in hosts if index in self.job_ids] if len(hosts) > 1 else []
        self.unfinished = {self.job_ids[index] for index in indexes}  # They may still send.
        for index in indexes:
            spawn(self._route_from(index))

    async def _route_from(self, index: int) -> None:
        with suppress(NoSuchJob):
            while not await self._collect(index):
                await pause(self.reactor, _RETRY_SECONDS)
        await self._deliver(self._routes.subjob_exit_notices(index))
        self.unfinished.remove(self.job_ids[index])
        self.on_change()

    async def _collect(self, index: int) -> bool:
        """Route a subjob's messages as they come. Return True if it will send no more."""
        job, reader = self.store.job(self.job_ids[index]), MessageReader()
        if job.status.files is not Files.IN_USE:
            return True
        is_finished = job.state.is_final and bool(job.status.failure_code)
        with suppress(GramError, ConnectionError, ValueError):
            async with self.managers.action(Action.COLLECT, job) as manager:
                while data := await manager.piece():
                    messages = reader.feed(data)
                    await self._deliver(self._routes.route(index, messages))
                    await self._deliver(self._routes.rank_exit_notices(index, messages))
                    is_finished |= END_OF_MESSAGES in messages
        return is_finished

    async def _deliver(self, routed: dict[int, Messages]) -> None:
        for index, messages in routed.items():
            for batch in in_batches(messages):
                with suppress(LookupError):
                    await self._deliver_batch(self.job_ids[index], batch)

    async def _deliver_batch(self, job_id: int, messages: Messages) -> None:
        """Deliver messages to a subjob, and retry until that succeeds or the subjob has ended."""
        while not (job := self.store.job(job_id)).state.is_final:
            with suppress(GramError, ConnectionError):
                async with self.managers.action(Action.DELIVER, job, messages=messages):
                    return
            await pause(self.reactor, _RETRY_SECONDS)
