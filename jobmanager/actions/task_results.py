"""The actions that send the results of an array's ended tasks, and remove them once fetched."""

from collections.abc import Iterator
from itertools import chain

from gram.arrays import Indices
from gram.errors import Code, GramError
from gram.results import EVERYTHING
from jobmanager.actions.results import ResultFiles, ResultItem, chunks_of, send_chunks
from jobmanager.actions.tasks import read_span
from jobmanager.link import Link, json_line
from jobmanager.model.protocol import Outcome
from jobmanager.workspace.layout import Workspace
from jobmanager.workspace.ledger import Ledger, TaskOutcome, open_ledger

MAX_TASKS_AT_ONCE = 500

_ENOUGH_FILES = 10_000  # A response takes no further task once it has this many.


def may_have_nothing(workspace: Workspace, names: list[str] | None = None) -> bool:
    """True if the results are whatever a task has made, so one without files lacks nothing."""
    return set(workspace.description.results if names is None else names) <= {EVERYTHING}


def send_task_results(
    link: Link,
    workspace: Workspace,
    *,
    names: list[str] | None,
    folders: bool,
    after: int,
    streams: bool,
    index: int | None,
) -> None:
    """Send the results of unfetched tasks that ended after the cursor `after`, or of one task.

    The response is like that for a job. Each task's files follow an entry with its status.
    """
    if link.job.control.discard:
        raise GramError(Code.OUTPUT_NOT_KEPT, link.job.why_nothing_is_kept)
    only_files = may_have_nothing(workspace, names) and not streams
    with open_ledger(workspace) as ledger, workspace.disk.cached():
        outcomes = ledger.unfetched(
            after, MAX_TASKS_AT_ONCE, only_with_files=only_files, index=index
        )
        _preload(workspace, outcomes)
        parts, items, cursor = [], list[ResultItem](), after
        for outcome in outcomes:
            files = _files_of(workspace, ledger, outcome.index)
            selected, cursor = files.select(names, folders=folders), outcome.number
            status = vars(ledger.status_from(outcome)) | {"others": files.count_others(selected)}
            head = [json_line({"name": "", "path": "", "kind": "task", "task": status})]
            output = _streams_of(workspace, outcome) if streams else ()
            parts.append(chain(head, output, chunks_of(workspace, selected)))
            items += selected
            if len(items) >= _ENOUGH_FILES:
                break
        sizes = [item.entry.size for item in items if item.entry and item.entry.is_file]
        totals = {"files": len(sizes), "bytes": sum(sizes), "others": 0, "cursor": cursor}
        link.send(Outcome())
        send_chunks(link, chain([json_line(totals)], *parts))


def _files_of(workspace: Workspace, ledger: Ledger, index: int) -> ResultFiles:
    piece = ledger.piece_of(index)
    return ResultFiles(workspace.for_task(index, piece.scheduler_id if piece else ""))


def _preload(workspace: Workspace, outcomes: list[TaskOutcome]) -> None:
    folders = {workspace.for_task(outcome.index).description.directory for outcome in outcomes}
    workspace.disk.preload_folders(folders)


def _streams_of(workspace: Workspace, outcome: TaskOutcome) -> Iterator[bytes]:
    for stream, span in outcome.spans.items():
        yield json_line({"name": stream, "path": "", "kind": "stream", "size": span.size})
        if (yield from read_span(workspace, stream, span)) < span.size:
            raise OSError(f"the job's {stream} is incomplete")  # The client requests it again.


def collect_tasks(
    link: Link, workspace: Workspace, *, indices: str, names: list[str] | None, folders: bool
) -> None:
    """Note that the owner has these tasks' results, and remove those from the tasks' folders.

    A second outcome follows, which is an error if other tasks have unfetched results.
    """
    # A job that depends on the array may read its directory.
    may_remove = workspace.description.is_fresh and not link.job.control.has_dependents
    with open_ledger(workspace) as ledger, workspace.disk.cached():
        outcomes = list(filter(None, map(ledger.outcome, _parse(indices))))
        ledger.mark_fetched(outcome.index for outcome in outcomes)
        ledger.commit()
        has_more = ledger.unfetched(0, 1, only_with_files=may_have_nothing(workspace))
        with_files = [outcome for outcome in outcomes if outcome.has_files and may_remove]
        _preload(workspace, with_files)
        tasks = (_files_of(workspace, ledger, outcome.index) for outcome in with_files)
        fetched = [files.fetched(names, folders=folders) for files in tasks]
    workspace.disk.remove_each(
        files=[path for files, _ in fetched for path in files],
        folders=[path for _, task_folders in fetched for path in task_folders],
    )
    link.send(Outcome())
    link.send(Outcome(Code.NOT_NOW) if has_more else Outcome())


def _parse(text: str) -> Indices:
    try:
        indices = Indices.parse(text)
    except ValueError as error:
        raise GramError(Code.BAD_MESSAGE, f"tasks {error}") from None
    if len(indices) > MAX_TASKS_AT_ONCE:
        raise GramError(Code.BAD_MESSAGE, f"name at most {MAX_TASKS_AT_ONCE} tasks at a time")
    return indices
