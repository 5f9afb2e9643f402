"""The part of the library that submits jobs, and serves their input files until stage-in."""

import atexit
import multiprocessing
import os
import threading
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from clients.jobs.events import jobs_at
from clients.jobs.file_grants import FileGrants
from clients.jobs.handle import Wake
from clients.jobs.https_job import BEFORE_QUEUE, HttpsJob
from clients.jobs.site_session import HttpsSession, NewJob
from clients.results.plan import OutputPlan
from clients.transport.https_client import HttpsClient
from gass.snapshots import MAX_BYTES, InputSnapshot, SnapshotStore
from gram.errors import GramError
from gram.job_json import Json

_MIN_JOBS_TO_CHECK = 1000


@dataclass(frozen=True)
class PreparedJob:
    """A job that is ready to be sent, with its inputs and the plan for its outputs."""

    job: NewJob
    inputs: InputSnapshot | None
    outputs: OutputPlan | None

    @property
    def reads_files(self) -> bool:
        """True if an input was too large to be copied, and so must not change yet."""
        return bool(self.inputs and not self.inputs.is_whole)


class JobSender:
    """One process's session with a site, and the input snapshots that its jobs still need.

    Any thread may use it. It has threads of its own, so a forked process needs a new one. Its
    methods raise `GramError`.
    """

    def __init__(self, api: HttpsClient, *, is_forked: bool = False) -> None:
        self.pid, self.snapshots = os.getpid(), SnapshotStore()
        self.session = HttpsSession(api, FileGrants({}, warnings.warn, self.snapshots.get))
        self._unstaged: dict[str, tuple[Json, InputSnapshot]] = {}  # by job id
        self._lock = threading.Lock()
        self._check_at = _MIN_JOBS_TO_CHECK, MAX_BYTES // 2
        self._is_worker = is_forked or multiprocessing.parent_process() is not None
        self._waits_at_exit = False

    def must_wait_for(self, job: PreparedJob) -> bool:
        """Return True if `submit` must not return before the site has the job's inputs.

        A pool may kill its worker as soon as the task has returned.
        """
        return job.reads_files or (self._is_worker and job.inputs is not None)

    def serve_inputs(self, fields: Json, inputs: InputSnapshot) -> None:
        """Serve a job's inputs until the job has them, even if the program ends first."""
        with self._lock:
            self._unstaged[fields["id"]] = fields, inputs
        if not self._waits_at_exit:
            self._waits_at_exit = True
            atexit.register(self._at_exit)

    def make_room(self) -> None:
        """Drop the snapshots that are no longer needed, if there are many."""
        max_jobs, max_bytes = self._check_at
        if len(self._unstaged) > max_jobs or self.snapshots.used_bytes > max_bytes:
            self._drop_staged()
            self._check_at = (
                max(_MIN_JOBS_TO_CHECK, 2 * len(self._unstaged)),
                max(MAX_BYTES // 2, self.snapshots.used_bytes + MAX_BYTES // 8),
            )

    def await_staged(self, jobs: Iterable[Json]) -> None:
        """Wait until each job has its inputs, or is held before it gets them."""
        for fields in jobs:
            job = HttpsJob.of(self.session.api, fields)
            job.reloads_proxy = False
            updates = job.follow(Wake.CHANGE)
            while job.fields["state"] in BEFORE_QUEUE and not job.fields["held_before"]:
                next(updates)

    def _await_all(self) -> None:
        if self._unstaged:
            self._drop_staged()
            self.await_staged([fields for fields, _ in list(self._unstaged.values())])

    def _drop_staged(self) -> None:
        with self._lock:
            known = set(self._unstaged)
        waiting = {job["id"] for job in jobs_at(self.session.api, state=BEFORE_QUEUE)}
        with self._lock:
            for job_id in known - waiting:
                self._unstaged.pop(job_id, None)

    def _at_exit(self) -> None:
        if self.pid == os.getpid():
            with suppress(GramError):  # Each job's status will show the error.
                self._await_all()

    def close(self, *, waits: bool) -> None:
        self._waits_at_exit = False
        atexit.unregister(self._at_exit)
        try:
            if waits:
                self._await_all()
        finally:
            self.session.close()
