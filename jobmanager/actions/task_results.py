"""The actions that send the results of an array's ended tasks, and remove them once fetched."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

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


def needs_files(workspace: Workspace, names: list[str] | None = None) -> bool:
    """True if a task that has left no files has nothing to fetch, and no result is missing."""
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
    only_files = needs_files(workspace, names) and not streams
    with open_ledger(workspace) as ledger, workspace.disk.cached():
        outcomes = ledger.unfetched(after, MAX_TASKS_AT_ONCE, needs_files=only_files, index=index)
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
    link: Link, workspace: Workspace, *, indices: str, names: list[str] | None
) -> None:
    """Note that the owner has these tasks' results, and remove those from the tasks' folders.

    A second outcome follows, which is an error if other tasks have unfetched results.
    """
    files, folders = list[Path](), list[Path]()
    with open_ledger(workspace) as ledger:
        outcomes = list(filter(None, map(ledger.outcome, _parse(indices))))
        ledger.mark_fetched(outcome.index for outcome in outcomes)
        ledger.commit()
        has_more = ledger.unfetched(0, 1, needs_files=needs_files(workspace))
        with workspace.disk.cached():
            with_files = [
                one for one in outcomes if one.has_files and workspace.description.is_fresh
            ]
            _preload(workspace, with_files)
            for outcome in with_files:
                task_files, task_folders = _files_of(workspace, ledger, outcome.index).fetched(
                    names
                )
                files += task_files
                folders += task_folders
    workspace.disk.remove_each(files, folders)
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
