"""Functions that list the tasks of an array, and make the request that runs some of them again."""

import hashlib
import os
from collections.abc import Iterable, Iterator

from clients.jobs import requests
from clients.jobs.file_grants import named_files
from clients.jobs.https_job import HttpsJob
from gram.arrays import TaskCounts, TaskState, TaskStatus
from gram.attributes import plain_texts
from gram.errors import Code, GramError
from gram.job_json import Json
from gram.states import State
from rsl.tree import Boolean, Relation, Request, assignment

NOT_DONE = (TaskState.FAILED, TaskState.NEVER_STARTED)

_PAGE_TASKS = 1000


def counts_in(fields: Json) -> TaskCounts | None:
    """Return the counts in the status of an array, or None for any other job."""
    return TaskCounts.from_json(fields["tasks"]) if fields.get("tasks") else None


def task_in(fields: Json) -> TaskStatus:
    """Parse the status of a task. Raises `GramError`."""
    try:
        known = {name: fields[name] for name in TaskStatus.__dataclass_fields__}
        known |= {"index": int(known["index"]), "state": TaskState(known["state"])}
        return TaskStatus(**known)
    except (KeyError, TypeError, ValueError):
        raise GramError(Code.BAD_MESSAGE, "the site sent an invalid status of a task") from None


def tasks_of(
    job: HttpsJob, states: Iterable[TaskState] = (), page_size: int = _PAGE_TASKS
) -> Iterator[TaskStatus]:
    """Yield the tasks that are in any of these states, or all tasks, by index."""
    first, states = 0, list(states)
    while first is not None:
        page = job.list_tasks(states, first, page_size)
        yield from map(task_in, page["tasks"])
        first = page["next"]


def indices_of(job: HttpsJob, states: Iterable[TaskState]) -> str:
    """Return the indices of the tasks that are in these states, in the form that `array` takes."""
    return str(job.list_tasks(list(states), 0, 0)["indices"])


def only_failed(job: HttpsJob, request: Boolean) -> Boolean | None:
    """Return the request for what did not succeed in a job that has ended, or None if all did."""
    status = job.status()
    if not status.state.is_final:
        message = f"the job is still {status.state.name}; wait for it or cancel it first"
        raise GramError(Code.NOT_NOW, message)
    if not (counts := counts_in(job.fields)):
        return request if status.state is State.FAILED or status.exit_code else None
    if counts.done == counts.total:
        return None
    _, mark, limit = "".join(plain_texts(requests.values_of(request, "array")) or []).partition("%")
    others = (
        op for op in request.operands if not (isinstance(op, Relation) and op.name == "array")
    )
    return Boolean("&", (*others, assignment("array", indices_of(job, NOT_DONE) + mark + limit)))


def digest_of_files(request: Request) -> str:
    """Return a digest of the local paths that a request names, to compare it with another."""
    paths = {file.path for file in named_files(request)}
    return hashlib.sha256(b"\0".join(sorted(map(os.fsencode, paths)))).hexdigest()
