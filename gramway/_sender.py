"""What one process of a library user needs to send jobs, and to serve their inputs."""

import atexit
import multiprocessing
import os
import warnings
from contextlib import suppress
from dataclasses import dataclass

from clients.jobs.file_grants import Grants
from clients.jobs.input_holder import UnstagedJobs
from clients.jobs.site_session import HttpsSession, NewJob
from clients.results.plan import OutputPlan
from clients.transport.https_client import Api
from gass.snapshots import InputSnapshot, SnapshotStore
from gram.errors import GramError
from gram.job_json import Json


@dataclass(frozen=True)
class Prepared:
    """A job that is ready to be sent."""

    job: NewJob
    inputs: InputSnapshot | None
    outputs: OutputPlan | None

    @property
    def reads_files(self) -> bool:
        """True if it has an input that was too large to be copied, and so must not change yet."""
        return bool(self.inputs and not self.inputs.is_whole)


class Sender:
    """It has threads, so a forked process needs a new one."""

    def __init__(self, api: Api, *, is_forked: bool = False) -> None:
        self.pid, self.snapshots = os.getpid(), SnapshotStore()
        self.session = HttpsSession(api, Grants({}, warnings.warn, self.snapshots.get))
        self.unstaged = UnstagedJobs(api, self.snapshots)
        self._is_worker = is_forked or multiprocessing.parent_process() is not None
        self._waits_at_exit = False

    def must_wait_for(self, job: Prepared) -> bool:
        """Return True if `submit` must not return before the site has the job's inputs.

        A pool may kill its worker as soon as the task has returned.
        """
        return job.reads_files or (self._is_worker and job.inputs is not None)

    def serve_inputs(self, facts: Json, inputs: InputSnapshot) -> None:
        """Keep a job's inputs on offer until it has them, even if the program ends first."""
        self.unstaged.add(facts, inputs)
        if not self._waits_at_exit:
            self._waits_at_exit = True
            atexit.register(self._at_exit)

    def _at_exit(self) -> None:
        if self.pid == os.getpid():
            with suppress(GramError):  # each job's status will tell of the fault
                self.unstaged.await_all()

    def close(self, *, waits: bool) -> None:
        self._waits_at_exit = False
        atexit.unregister(self._at_exit)
        try:
            if waits:
                self.unstaged.await_all()
        finally:
            self.session.close()
