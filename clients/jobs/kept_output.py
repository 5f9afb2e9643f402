"""Functions that read and delete the output that a site keeps for a batch job.

A gramway site has a request for this output. A stock site does not, so a helper job runs there
and calls `globus-gass-cache`.
"""

import os
import tempfile
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import BinaryIO

from clients.jobs.handle import JobHandle
from clients.jobs.requests import CACHE_TAG, STREAMS
from clients.jobs.submission import JobPlan, Submission
from gass.files import CHUNK_BYTES
from gram.contacts import ServiceContact
from gram.errors import Code, GramError
from gram.messages import OutputRequest
from gram.states import State
from gram.substitutions import cache_url
from rsl.tree import Boolean, assignment

_FOLLOW_SECONDS = 2.0

# A stock site sends no exit code, so these scripts report a failure on stderr.
# In `_READ`, $1 is the tag, $2 is the URL and $3 is the offset.
_FIND_TOOLS = "PATH=$PATH:$GLOBUS_LOCATION/bin:/usr/bin:/bin; "
_READ = (
    'file=$(globus-gass-cache -query -t "$1" "$2" 2>/dev/null); '
    '[ -f "$file" ] || { echo missing >&2; exit; }; tail -c "$3" "$file"'
)
_REMOVE = 'for url; do globus-gass-cache -cleanup-url "$url" >/dev/null 2>&1 || echo no >&2; done'


def writers(job: JobHandle) -> Sequence[JobHandle]:
    """Return the jobs that write a job's output: its subjobs, or else the job itself."""
    return job.subjobs() or [job]


def read(job: JobHandle, site: ServiceContact | None, request: OutputRequest) -> Iterator[bytes]:
    if job.is_at_gramway:
        yield from job.output_to_save(request)
        return
    url, offset = cache_url(job.contact, request.stream), 0
    while True:
        is_last = not request.follow or not _is_running(job)
        with _run_at_stock_site(job, site, _READ, CACHE_TAG, url, f"+{offset + 1}") as stdout:
            if stdout is None:
                message = f"the site keeps no {request.stream} for that job"
                raise GramError(Code.OUTPUT_NOT_KEPT, message)
            if request.lines is not None and not offset:
                yield from deque(stdout, request.lines)
            else:
                yield from iter(partial(stdout.read, CHUNK_BYTES), b"")
            offset += stdout.tell()
        if is_last:
            return
        time.sleep(_FOLLOW_SECONDS)  # A stock site cannot report new output.


def clean(job: JobHandle, site: ServiceContact | None) -> None:
    """Cancel the job if it still runs, and delete its output."""
    if job.is_at_gramway:
        job.clean()
        return
    if _is_running(job):
        with suppress(GramError):  # The job may have ended in the meantime.
            job.cancel()
    urls = [cache_url(job.contact, stream) for stream in STREAMS]
    with _run_at_stock_site(job, site, _REMOVE, *urls) as stdout:
        if stdout is None:
            raise GramError(Code.NOT_NOW, "the site could not remove the job's output")


def _is_running(job: JobHandle) -> bool:
    try:
        return not job.status().state.is_final
    except GramError as error:
        if error.code in (
            Code.UNKNOWN_JOB,
            Code.JOB_UNREACHABLE,
        ):  # A stock site deletes ended jobs.
            return False
        raise


@contextmanager
def _run_at_stock_site(
    job: JobHandle, site: ServiceContact | None, script: str, *arguments: str
) -> Iterator[BinaryIO | None]:
    """Run a script as a helper job. Yield its stdout, or None if it wrote to stderr."""
    command = assignment("arguments", "-c", _FIND_TOOLS + script, "sh", *arguments)
    request = Boolean("&", (assignment("executable", "/bin/sh"), command))
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        contact = site or ServiceContact(job.contact.host)
        plan = JobPlan(contact=contact, request=request, consoles=(out.fileno(), err.fileno()))
        with Submission(job.user, plan) as submission:
            submission.submit()
            status = submission.follow()
            if status.state is State.FAILED:
                raise GramError(status.failure_code, status.reason)
        out.seek(0)
        yield None if os.fstat(err.fileno()).st_size else out
