"""The copying of a running job's output to its local files, for a submit file's `stream_output`.

The fetch at the job's end writes the whole files in any case, so every error here is ignored.
"""

import os
import threading
from contextlib import suppress
from pathlib import Path

from clients.jobs.https_job import HttpsJob
from clients.results.plan import OutputPlan
from gram.errors import GramError
from gram.messages import OutputRequest
from gram.states import State

MAX_STREAMS = 32  # Each one takes a job manager at its site. Others wait for their turn.

_turns = threading.Semaphore(MAX_STREAMS)
_started: set[tuple[str, str]] = set()


def stream_if_running(job: HttpsJob, plan: OutputPlan | None) -> None:
    """Start to copy each stream that the plan wants at once, unless that has begun already."""
    if not plan or job.fields["state"] != State.ACTIVE.name:
        return
    for name in plan.streamed:
        if (key := (str(job.contact), name)) not in _started:
            _started.add(key)
            own_job = HttpsJob(job.api.clone(), job.contact)
            threading.Thread(target=_copy, args=[own_job, name, plan], daemon=True).start()


def _copy(job: HttpsJob, name: str, plan: OutputPlan) -> None:
    path = Path(getattr(plan, name))
    with _turns, suppress(GramError, OSError):
        if job.status().state.is_final or (path.exists() and not path.is_file()):
            return
        with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0) as file:
            if os.fstat(file.fileno()).st_ctime < plan.submitted_at:
                file.truncate()
            for chunk in job.peek(OutputRequest(name, follow=True)):
                # An earlier command may have copied the start. Other content is the user's own.
                if not chunk.startswith(present := file.read(len(chunk))):
                    break
                file.write(chunk[len(present) :])
    job.api.retire()
