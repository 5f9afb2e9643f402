"""The limits on the jobs and the managers of one identity."""

from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from twisted.internet.defer import DeferredSemaphore

from gram.errors import Code, GramError
from jobmanager.model.job import Job

_URGENT_PLACES = 2
_EXTRA_HELPER_JOBS = 16  # With these, stock commands can still read and clean at the limit.


class JobQuota:
    """The limit on each identity's unfinished jobs."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._unfinished: defaultdict[str, set[int]] = defaultdict(set)
        self._being_stored: Counter[str] = Counter()

    def observe(self, job: Job) -> None:
        if job.state.is_final:
            self._unfinished[job.spec.identity].discard(job.id)
        else:
            self._unfinished[job.spec.identity].add(job.id)

    @contextmanager
    def reserve(self, job: Job, count: int = 1) -> Iterator[None]:
        """Count a new job while it is being stored. Raises `GramError` at the limit."""
        identity = job.spec.identity
        limit = self._limit + (_EXTRA_HELPER_JOBS if job.spec.is_helper else 0)
        if len(self._unfinished[identity]) + self._being_stored[identity] + count > limit:
            cause = f"you have reached the site's limit of {self._limit} unfinished jobs (max_jobs)"
            raise GramError(Code.NOT_NOW, f"{cause}; wait for some to end, or cancel some")
        self._being_stored[identity] += count
        try:
            yield
        finally:
            self._being_stored[identity] -= count


class ManagerQuota:
    """The limit on each identity's managers. A manager needs a place in order to run.

    Managers that stay, to stream while their jobs run, may take three quarters of the places.
    Transfers can still fill the rest, so managers that stop jobs have a few urgent places.
    Each batch service is counted separately, so that one that hangs cannot block another.
    """

    def __init__(self, limit: int) -> None:
        self._places, self._urgent = _semaphores(limit), _semaphores(_URGENT_PLACES)
        self._staying: Counter[str] = Counter()
        self._max_staying = limit - max(1, limit // 4)

    def has_place(self, key: str, is_urgent: bool) -> bool:
        return bool(self._places[key].tokens or (is_urgent and self._urgent[key].tokens))

    def has_place_to_stay(self, job: Job) -> bool:
        return self._staying[quota_key(job)] < self._max_staying

    @asynccontextmanager
    async def place(self, job: Job, *, wants_to_stay: bool, is_urgent: bool) -> AsyncIterator[bool]:
        """Wait for a place in the quota, and yield whether the manager may stay as its job runs."""
        key = quota_key(job)
        is_full = not self._places[key].tokens
        async with (self._urgent if is_urgent and is_full else self._places)[key]:
            stays = wants_to_stay and not is_urgent and self.has_place_to_stay(job)
            self._staying[key] += stays
            try:
                yield stays
            finally:
                self._staying[key] -= stays


def _semaphores(limit: int) -> defaultdict[str, DeferredSemaphore]:
    return defaultdict(lambda: DeferredSemaphore(limit))


def quota_key(job: Job) -> str:
    """Return the key under which the job's managers are counted."""
    return f"{job.spec.service} {job.spec.identity}" if job.is_batch else job.spec.identity
