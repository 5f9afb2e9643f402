"""Holding the snapshots of a library user's input files until the jobs have them."""

import threading
from collections.abc import Iterable

from clients.jobs.events import jobs_at
from clients.jobs.handle import Wake
from clients.jobs.https_job import HttpsJob
from clients.transport.https_client import Api
from gass.snapshots import MAX_BYTES, InputSnapshot, SnapshotStore
from gram.job_json import Json

BEFORE_QUEUE = ("UNSUBMITTED", "STAGE_IN")

_FEWEST_TO_CHECK = 1000


class UnstagedJobs:
    """Any thread may use it. Its methods raise `GramError`."""

    def __init__(self, api: Api, snapshots: SnapshotStore) -> None:
        self._api, self._snapshots = api, snapshots
        self._jobs: dict[str, tuple[Json, InputSnapshot]] = {}
        self._lock = threading.Lock()
        self._check_at = _FEWEST_TO_CHECK, MAX_BYTES // 2

    def add(self, facts: Json, inputs: InputSnapshot) -> None:
        with self._lock:
            self._jobs[facts["id"]] = facts, inputs

    def make_room(self) -> None:
        """Drop the snapshots that are no longer needed, if many have gathered."""
        most_jobs, most_bytes = self._check_at
        if len(self._jobs) > most_jobs or self._snapshots.used_bytes > most_bytes:
            self._drop_staged()
            used = self._snapshots.used_bytes
            self._check_at = (
                max(_FEWEST_TO_CHECK, 2 * len(self._jobs)),
                max(MAX_BYTES // 2, used + MAX_BYTES // 8),
            )

    def await_all(self) -> None:
        if self._jobs:
            self._drop_staged()
            self.await_staged([facts for facts, _ in list(self._jobs.values())])

    def await_staged(self, jobs: Iterable[Json]) -> None:
        """Wait until each job has its inputs, or waits for its owner before it takes them."""
        for facts in jobs:
            job = HttpsJob.of(self._api, facts)
            job.reloads_proxy = False
            updates = job.follow(Wake.CHANGE)
            while job.fields["state"] in BEFORE_QUEUE and not job.fields["held_before"]:
                next(updates)

    def _drop_staged(self) -> None:
        with self._lock:
            known = set(self._jobs)
        waiting = {each["id"] for each in jobs_at(self._api, state=BEFORE_QUEUE)}
        with self._lock:
            for job_id in known - waiting:
                self._jobs.pop(job_id, None)
