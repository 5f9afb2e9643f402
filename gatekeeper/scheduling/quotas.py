"""How many jobs and managers one identity may have."""

from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from twisted.internet.defer import DeferredSemaphore

from gram.errors import Code, GramError
from jobmanager.model.job import Job

_URGENT_PLACES = 2
_SPARE_FOR_STAND_INS = 16  # so that stock commands can still read and clean at the limit


class JobQuota:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._unfinished: defaultdict[str, set[int]] = defaultdict(set)
        self._arriving: Counter[str] = Counter()

    def observe(self, job: Job) -> None:
        if job.state.is_final:
            self._unfinished[job.spec.identity].discard(job.id)
        else:
            self._unfinished[job.spec.identity].add(job.id)

    @contextmanager
    def room_for(self, job: Job, count: int = 1) -> Iterator[None]:
        """For the time that it takes to store the job."""
        limit = self._limit + (_SPARE_FOR_STAND_INS if job.spec.is_helper else 0)
        if (
            len(self._unfinished[job.spec.identity]) + self._arriving[job.spec.identity] + count
            > limit
        ):
            raise GramError(
                Code.NOT_NOW,
                f"you have {self._limit} unfinished jobs, which is the site's max_jobs; "
                "wait for some, or cancel some",
            )
        self._arriving[job.spec.identity] += count
        try:
            yield
        finally:
            self._arriving[job.spec.identity] -= count


class ManagerQuota:
    """A quarter of the places are not for managers that stream while their jobs run.

    Transfers can still fill those, so managers that end jobs have a few places of their own.
    Each batch service is counted apart, so that one that hangs can starve no other.
    """

    def __init__(self, limit: int) -> None:
        self._places = defaultdict[str, DeferredSemaphore](lambda: DeferredSemaphore(limit))
        self._urgent = defaultdict[str, DeferredSemaphore](
            lambda: DeferredSemaphore(_URGENT_PLACES)
        )
        self._staying: Counter[str] = Counter()
        self._most_staying = limit - max(1, limit // 4)

    def has_place(self, holder: str, is_urgent: bool) -> bool:
        return bool(self._places[holder].tokens or (is_urgent and self._urgent[holder].tokens))

    def has_room_to_stay(self, job: Job) -> bool:
        return self._staying[holder_of(job)] < self._most_staying

    @asynccontextmanager
    async def place(self, job: Job, *, wants_to_stay: bool, is_urgent: bool) -> AsyncIterator[bool]:
        """Waits for a place, and gives whether its manager may stay."""
        holder = holder_of(job)
        is_full = not self._places[holder].tokens
        async with (self._urgent if is_urgent and is_full else self._places)[holder]:
            stays = wants_to_stay and not is_urgent and self.has_room_to_stay(job)
            self._staying[holder] += stays
            try:
                yield stays
            finally:
                self._staying[holder] -= stays


def holder_of(job: Job) -> str:
    return f"{job.spec.service} {job.spec.identity}" if job.is_batch else job.spec.identity
