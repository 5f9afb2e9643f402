"""Carrying messages between the subjobs of a request, with a thread for each sender."""

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from clients.coallocation.subjob import Common, Member
from clients.jobs.https_job import ApiJob
from clients.transport.retry import patiently
from duroc.addresses import THE_END, Messages, Router, in_batches
from gram.errors import GramError
from gram.subjob import World

_SHORT_SECONDS = 0.2  # a request that is over by then has had no use for messages
_RETRY_SECONDS = 0.5


class Post:
    def __init__(self, common: Common, world: World, members: Iterable[Member]) -> None:
        self._common, self._router = common, Router(world)
        self._peers = {
            each.terms.index: each for each in members if each.terms.index in world.hosts
        }
        for member in self._peers.values():
            member.has_post = True
            threading.Thread(target=self._carry, args=[member], daemon=True).start()

    def _carry(self, sender: Member) -> None:
        def is_over() -> bool:
            return all(each.standing.has_ended or each.dropped for each in self._peers.values())

        self._await_release(sender)
        if not self._common.wait(is_over, _SHORT_SECONDS):
            self._persist(sender, partial(self._collect, sender.terms.index), after_its_end=True)
            self._deliver(partial(self._router.farewell, sender.terms.index))
        self._common.set(sender, has_post=False)

    def _collect(self, index: int, job: ApiJob) -> bool:
        """A site that is short of managers gives only what there is so far."""
        is_all = False
        for messages in job.messages():
            self._deliver(partial(self._router.route, index, messages))
            self._deliver(partial(self._router.departures, index, messages))
            is_all |= THE_END in messages
        return is_all

    def _deliver(self, route: Callable[[], dict[int, Messages]]) -> None:
        def hand_over(messages: Messages, job: ApiJob) -> bool:
            job.deliver(messages)
            return True

        with self._common.news:
            routed = route()
        for index, messages in routed.items():
            self._await_release(self._peers[index])
            for batch in in_batches(messages):
                self._persist(self._peers[index], partial(hand_over, batch))

    def _await_release(self, member: Member) -> None:
        self._common.wait(lambda: member.is_told or member.standing.has_ended)

    def _persist(
        self, member: Member, request: Callable[[ApiJob], bool], *, after_its_end: bool = False
    ) -> None:
        while isinstance(job := member.job, ApiJob) and not member.dropped:
            has_ended = member.standing.has_ended
            if has_ended and (member.standing.failure_code or not after_its_end):
                return
            with suppress(GramError):
                if patiently(partial(request, job)):
                    return
            if has_ended:
                return
            self._common.wait(lambda: member.dropped, _RETRY_SECONDS)
