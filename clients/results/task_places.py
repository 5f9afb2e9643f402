"""The places of an array's results on this machine, which keep the tasks' files apart."""

import os
import re
from contextlib import ExitStack
from functools import cached_property
from itertools import islice
from pathlib import Path, PurePosixPath

from clients.results import pending
from clients.results.plan import OutputPlan
from clients.results.writer import FetchJournal, open_journal
from gram.arrays import fill, has_placeholder, task_folder
from gram.contacts import JobContact
from gram.file_attributes import is_safe_path
from gram.locations import is_pattern, matches
from gram.tasks import TaskStatus

_SAMPLED_FOLDERS = 8

Place = tuple[Path, list[str]]  # as `OutputPlan.place_of` returns it


def incomplete_folder(index: int) -> str:
    """Return the folder for the files of a task that was killed, which may be half written."""
    return f"{task_folder(index)}.incomplete"


class TaskPlaces:
    """The chooser of a place for each result of a task. It must be closed."""

    def __init__(self, job: JobContact, plan: OutputPlan, journal: FetchJournal) -> None:
        self._first_job, self._open_files = plan.first_job or str(job.job_id), ExitStack()
        self._plan, self._journal, self._top = plan, journal, Path(plan.directory)
        # They show which paths several tasks have, if an earlier array has run the other tasks.
        self._earlier_folders = list(islice(self._top.glob("task-*[0-9]"), _SAMPLED_FOLDERS))
        self.moves: dict[Path, Path] = {}  # the files that have been moved to their tasks' folders

    def close(self) -> None:
        self._open_files.close()

    @cached_property
    def _owners(self) -> FetchJournal:
        """The index of the task that has each path, or "" if several do. Reruns share it."""
        return self._open_files.enter_context(open_journal(pending.owners_file(self._first_job)))

    def place_of(self, task: TaskStatus, name: str, path: str) -> Place:
        """Return a result's place. Raises `ValueError` for one that was not requested."""
        plan = self._plan
        text = task.input if plan.names is None else plan.input_of(task.index)
        chosen, parts = plan.for_task(task.index).place_of(fill(name, text), path)
        is_log = any(matches(PurePosixPath(path).name, log) for log in self._log_names)
        if plan.cluster and task.exit_code is not None:  # It follows HTCondor's rules.
            return chosen, parts
        if plan.cluster:
            below = path.split("/")
        else:
            above = _folders_above(name, text) if has_placeholder(name) else []
            below = [*above, *chosen.joinpath(*parts).relative_to(self._top).parts]
        if task.was_killed and not is_log:
            return self._top, [incomplete_folder(task.index), *below]
        if has_placeholder(name) and not above:
            return chosen, parts
        is_own = has_placeholder(name) or self._is_own(task, name, path, "/".join(below))
        return self._top, below if is_own else [task_folder(task.index), *below]

    @property
    def _log_names(self) -> list[str]:
        """The patterns for a batch script's output files, which are of use even if cut short."""
        return [os.path.basename(name) for name in self._plan.with_folders]

    def _is_own(self, task: TaskStatus, name: str, path: str, relative: str) -> bool:
        """True if the path holds the task's index or line, and no other task has the same path."""
        last = PurePosixPath(name).name
        own_part = path if is_pattern(last) else path.removeprefix(last)
        marks = rf"(?<![0-9])0*(?:{task.index}|{re.escape(task.input)})(?![0-9])"
        is_marked, key = bool(re.search(marks, own_part)), str(self._top / relative)
        if (first := self._owners.note(key)) is None:
            is_own = is_marked and not any((f / relative).exists() for f in self._earlier_folders)
            self._owners.set_note(key, str(task.index) if is_own else "")
            return is_own
        if first and first != str(task.index):
            self._move_to_folder(int(first), relative)
            self._owners.set_note(key, "")
        return first == str(task.index)

    def _move_to_folder(self, index: int, relative: str) -> None:
        """Move a file that has turned out not to be named after its task, such as epoch1.txt."""
        old, new = self._top / relative, self._top / task_folder(index) / relative
        if self._journal.has_saved(old) and not os.path.lexists(new):
            new.parent.mkdir(parents=True, exist_ok=True)
            self.moves[old] = old.rename(new)


def _folders_above(name: str, text: str) -> list[str]:
    """Return the folders that a name with `{}` keeps. An absolute name keeps those from `{}` on."""
    parts = list(PurePosixPath(name).parts)
    if not is_safe_path("/".join(parts)) or parts[0] == "~":
        parts = parts[next(n for n, part in enumerate(parts) if has_placeholder(part)) :]
    filled = PurePosixPath(fill("/".join(parts), text))
    if not is_safe_path(str(filled)):
        raise ValueError("it would lead out of the folder")
    return list(filled.parent.parts)
