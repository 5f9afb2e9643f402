"""How many jobs and managers one identity may have."""

from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from twisted.internet.defer import DeferredSemaphore

from gram.errors import Code, GramError
from jobmanager.job import Job


class JobQuota:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._unfinished: defaultdict[str, set[int]] = defaultdict(set)
        self._arriving: Counter[str] = Counter()

    def observe(self, job: Job) -> None:
        if job.state.is_final:
            self._unfinished[job.identity].discard(job.id)
        else:
            self._unfinished[job.identity].add(job.id)

    @contextmanager
    def room_for(self, job: Job) -> Iterator[None]:
        """For the time that it takes to store the job."""
        if len(self._unfinished[job.identity]) + self._arriving[job.identity] >= self._limit:
            raise GramError(
                Code.NOT_NOW,
                f"you have {self._limit} unfinished jobs, which is the site's max_jobs; "
                "wait for some, or cancel some",
            )
        self._arriving[job.identity] += 1
        try:
            yield
        finally:
            self._arriving[job.identity] -= 1


class ManagerQuota:
    """A quarter of the places are only for managers that will soon leave.

    So however many jobs stream, others can still be started, finished and cancelled.
    """

    def __init__(self, limit: int) -> None:
        self._places = defaultdict[str, DeferredSemaphore](lambda: DeferredSemaphore(limit))
        self._staying: Counter[str] = Counter()
        self._most_staying = limit - max(1, limit // 4)

    def has_room_to_stay(self, identity: str) -> bool:
        return self._staying[identity] < self._most_staying

    @asynccontextmanager
    async def place(self, identity: str, *, wants_to_stay: bool) -> AsyncIterator[bool]:
        """Waits for a place, and gives whether its manager may stay."""
        async with self._places[identity]:
            stays = wants_to_stay and self.has_room_to_stay(identity)
            self._staying[identity] += stays
            try:
                yield stays
            finally:
                self._staying[identity] -= stays
