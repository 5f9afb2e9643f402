"""The routing of messages between the subjobs of a request."""

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from clients.coallocation.subjob import SharedState, SubjobDriver
from clients.jobs.https_job import HttpsJob
from clients.transport.retry import with_retries
from duroc.routing import END_OF_MESSAGES, Messages, RoutingTable, in_batches
from gram.errors import GramError
from gram.subjob import World

_SHORT_SECONDS = 0.2  # A request that ends within this time has not used messages.
_RETRY_SECONDS = 0.5


class MessageRouter:
    """A router that passes messages between subjobs, with one thread for each sender."""

    def __init__(self, shared: SharedState, world: World, subjobs: Iterable[SubjobDriver]) -> None:
        self._shared, self._table = shared, RoutingTable(world)
        by_index = {subjob.terms.index: subjob for subjob in subjobs}
        self._peers = {index: peer for index, peer in by_index.items() if index in world.hosts}
        for subjob in self._peers.values():
            subjob.is_routing = True
            threading.Thread(target=self._route_from, args=[subjob], daemon=True).start()

    def _route_from(self, sender: SubjobDriver) -> None:
        def is_over() -> bool:
            return all(peer.status.has_ended or peer.dropped for peer in self._peers.values())

        self._shared.wait(lambda: sender.is_past_barrier)
        if not self._shared.wait(is_over, _SHORT_SECONDS):
            self._retry(sender, partial(self._collect, sender.terms.index), after_end=True)
            self._deliver(partial(self._table.subjob_exit_notices, sender.terms.index))
        self._shared.set(sender, is_routing=False)

    def _collect(self, index: int, job: HttpsJob) -> bool:
        """Route a subjob's messages, and return True if more are to come.

        A site that has too few managers returns only the messages so far.
        """
        is_complete = False
        for messages in job.messages():
            self._deliver(partial(self._table.route, index, messages))
            self._deliver(partial(self._table.rank_exit_notices, index, messages))
            is_complete |= END_OF_MESSAGES in messages
        return not is_complete

    def _deliver(self, route: Callable[[], dict[int, Messages]]) -> None:
        with self._shared.condition:
            routed = route()
        for index, messages in routed.items():
            self._send(self._peers[index], messages)

    def _send(self, receiver: SubjobDriver, messages: Messages) -> None:
        self._shared.wait(lambda: receiver.is_past_barrier)
        for batch in in_batches(messages):
            self._retry(receiver, partial(HttpsJob.deliver, messages=batch))

    def _retry(
        self,
        subjob: SubjobDriver,
        request: Callable[[HttpsJob], object],
        *,
        after_end: bool = False,
    ) -> None:
        """Repeat `request` while it fails or returns True, until the subjob ends or is dropped."""
        while isinstance(job := subjob.job, HttpsJob) and not subjob.dropped:
            has_ended = subjob.status.has_ended
            if has_ended and (subjob.status.failure_code or not after_end):
                return
            with suppress(GramError):
                if not with_retries(partial(request, job)):
                    return
            if has_ended:
                return
            self._shared.wait(lambda: subjob.dropped, _RETRY_SECONDS)
