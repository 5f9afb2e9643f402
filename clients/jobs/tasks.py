"""Functions that list the tasks of an array, and make the request that runs some of them again."""

from collections.abc import Iterable, Iterator

from clients.jobs.file_grants import array_in
from clients.jobs.https_job import HttpsJob
from gram.errors import Code, GramError
from gram.job_json import Json
from gram.states import State
from gram.tasks import TaskState, TaskStatus, counts_in
from rsl.tree import Boolean, Relation, assignment

NOT_DONE = (TaskState.FAILED, TaskState.NEVER_STARTED)

_PAGE_TASKS = 1000


def task_in(fields: Json) -> TaskStatus:
    """Parse the status of a task. Raises `GramError`."""
    try:
        known = {name: fields[name] for name in TaskStatus.__dataclass_fields__}
        known |= {"index": int(known["index"]), "state": TaskState(known["state"])}
        known |= {name: str(known[name]) for name in ("input", "reason")}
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


def request_to_repeat(job: HttpsJob, request: Boolean, *, only_failed: bool) -> Boolean | None:
    """Return the request that runs a job, a task or an array's failed tasks again, or None.

    `request` is that of the job, or of the task's array.
    """
    status = job.status()
    if (only_failed or job.contact.task is not None) and not status.state.is_final:
        message = f"the job is still {status.state.name}; wait for it or cancel it first"
        raise GramError(Code.NOT_NOW, message)
    if only_failed and status.state is State.DONE and not status.exit_code:
        return None
    if job.contact.task is not None:
        return _with_tasks(request, str(job.contact.task))
    if not (only_failed and (counts := counts_in(job.fields))):
        return request
    if counts.done == counts.total:
        return None
    return _with_tasks(request, indices_of(job, NOT_DONE))


def _with_tasks(request: Boolean, indices: str) -> Boolean:
    """Return the request for some of an array's tasks. They still see the size of the whole."""
    text = indices
    if array := array_in(request):
        text += f" of {array.whole or array.indices}" + (f"%{array.limit}" if array.limit else "")
    others = (
        op for op in request.operands if not (isinstance(op, Relation) and op.name == "array")
    )
    return Boolean("&", (*others, assignment("array", text)))
