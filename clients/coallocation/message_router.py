"""Carrying messages between the subjobs of a request, with a thread for each sender."""

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from clients.coallocation.subjob import Common, Member
from clients.jobs.https_job import HttpsJob
from clients.transport.retry import with_retries
from duroc.routing import END_OF_MESSAGES, Messages, RoutingTable, in_batches
from gram.errors import GramError
from gram.subjob import World

_SHORT_SECONDS = 0.2  # a request that is over by then has had no use for messages
_RETRY_SECONDS = 0.5


class Post:
    def __init__(self, common: Common, world: World, members: Iterable[Member]) -> None:
        self._common, self._router = common, RoutingTable(world)
        self._peers = {
            each.terms.index: each for each in members if each.terms.index in world.hosts
        }
        for member in self._peers.values():
            member.has_post = True
            threading.Thread(target=self._carry, args=[member], daemon=True).start()

    def _carry(self, sender: Member) -> None:
        def is_over() -> bool:
            return all(
                each.subjob_status.has_ended or each.dropped for each in self._peers.values()
            )

        self._await_release(sender)
        if not self._common.wait(is_over, _SHORT_SECONDS):
            self._persist(sender, partial(self._collect, sender.terms.index), after_its_end=True)
            self._deliver(partial(self._router.subjob_exit_notices, sender.terms.index))
        self._common.set(sender, has_post=False)

    def _collect(self, index: int, job: HttpsJob) -> bool:
        """A site that is short of managers gives only what there is so far."""
        is_all = False
        for messages in job.messages():
            self._deliver(partial(self._router.route, index, messages))
            self._deliver(partial(self._router.rank_exit_notices, index, messages))
            is_all |= END_OF_MESSAGES in messages
        return is_all

    def _deliver(self, route: Callable[[], dict[int, Messages]]) -> None:
        def hand_over(messages: Messages, job: HttpsJob) -> bool:
            job.deliver(messages)
            return True

        with self._common.news:
            routed = route()
        for index, messages in routed.items():
            self._await_release(self._peers[index])
            for batch in in_batches(messages):
                self._persist(self._peers[index], partial(hand_over, batch))

    def _await_release(self, member: Member) -> None:
        self._common.wait(lambda: member.is_told or member.subjob_status.has_ended)

    def _persist(
        self, member: Member, request: Callable[[HttpsJob], bool], *, after_its_end: bool = False
    ) -> None:
        while isinstance(job := member.job, HttpsJob) and not member.dropped:
            has_ended = member.subjob_status.has_ended
            if has_ended and (member.subjob_status.failure_code or not after_its_end):
                return
            with suppress(GramError):
                if with_retries(partial(request, job)):
                    return
            if has_ended:
                return
            self._common.wait(lambda: member.dropped, _RETRY_SECONDS)
