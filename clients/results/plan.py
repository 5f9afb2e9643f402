"""The output plan: which results are fetched, and to where. The site cannot choose the paths."""

import hashlib
import json
import os
import time
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Self

from clients.jobs.defaults import is_fresh
from clients.jobs.file_grants import array_in, named_files
from clients.jobs.requests import has, is_array, script_outputs, values_of
from clients.jobs.storage_token import token_files
from gram.arrays import fill, has_placeholder
from gram.attributes import plain_texts
from gram.contacts import JobContact
from gram.job_json import Json
from gram.locations import is_pattern, matches
from gram.results import EVERYTHING
from gram.script_outputs import result_name
from rsl.tree import Request


@dataclass(frozen=True, kw_only=True)
class OutputPlan:
    """A job's output plan. Its field names are keys in stored files."""

    directory: str
    names: list[str] | None = None  # None leaves the choice of files to the job's request
    folders: bool = True  # whether the name `./` includes the job's folders
    remaps: dict[str, str] = field(default_factory=dict)  # other local paths for some names
    with_folders: list[str] = field(default_factory=list)  # names that arrive in their folders
    submitted_at: float = field(default_factory=time.time)  # files changed later are kept

    # These are for an array. `{}` in the names and paths stands for each task's input.
    lines: list[str] = field(default_factory=list)  # those of `each`, if a name needs them
    sent_files: str = ""  # a digest of the local files that the job has named, for a rerun
    first_job: str = ""  # the id of the job that this one and any earlier reruns repeat

    # These are for a job from a submit file, whose cluster is never 0.
    cluster: int = 0
    process: int = 0
    stdout: str | None = None
    stderr: str | None = None
    log: str | None = None
    streamed: list[str] = field(default_factory=list)  # the streams that arrive while the job runs

    @classmethod
    def of(cls, request: Request, folder: Path | str = ".") -> Self | None:
        """Return a plan to fetch a request's results into a folder, or None if it has none."""
        has_files = has(request, "results") or (
            is_fresh(request) and not has(request, "filestageout")
        )
        if not (has_files or is_array(request)):
            return None
        plan = cls(
            directory=os.path.abspath(folder),
            names=plain_texts(values_of(request, "results")) or None,
            with_folders=list(map(result_name, script_outputs(request))),
        )
        return plan.for_array(request)

    def for_array(self, request: Request) -> Self:
        """Add what the plan needs to know of the request, if that is for an array."""
        if not (array := array_in(request)):
            return self
        needs_lines = any(map(has_placeholder, self.names or ()))
        lines = list(array.lines) if needs_lines else []
        return replace(self, lines=lines, sent_files=_digest_of_files(request))

    def for_rerun(self, job: JobContact, request: Request) -> Self:
        """Return the plan for a job's rerun. Its paths stay, since the site returned `request`."""
        submitted_at = time.time() if self.submitted_at else 0
        sent_files = _digest_of_files(request) if is_array(request) else ""
        first_job = self.first_job or str(job.job_id)
        return replace(self, submitted_at=submitted_at, sent_files=sent_files, first_job=first_job)

    def has_sent_files(self, request: Request) -> bool:
        """True if a request that the site has returned names just the files that were sent."""
        return self.sent_files == _digest_of_files(request)

    def input_of(self, index: int) -> str:
        return self.lines[index] if index in range(len(self.lines)) else str(index)

    def for_task(self, index: int) -> Self:
        filled = partial(fill, task_input=self.input_of(index))
        return replace(
            self,
            names=self.names and list(map(filled, self.names)),
            remaps={filled(name): filled(path) for name, path in self.remaps.items()},
            process=index,
            stdout=self.stdout and filled(self.stdout),
            stderr=self.stderr and filled(self.stderr),
            log=self.log and filled(self.log),
        )

    @classmethod
    def for_unknown_job(cls) -> Self:
        """Return a plan for a job that was submitted elsewhere. It replaces no local file."""
        return cls(directory=os.getcwd(), submitted_at=0)

    @classmethod
    def from_format_1(cls, stored: Json) -> Self:
        """Read a plan that has been stored under the key `homecoming`."""
        same = "directory", "submitted_at", "cluster", "process", "stdout", "stderr", "log"
        plan = cls(**{name: stored[name] for name in same})
        return plan.with_submit_file_names(stored["files"], stored["remaps"])

    def with_submit_file_names(self, names: list[str] | None, remaps: dict[str, str]) -> Self:
        """Apply HTCondor's rules: by default no folders, and `name/` is a folder's contents."""
        contents = {name: "." for name in names or () if name.endswith("/")}
        return replace(
            self,
            names=[EVERYTHING] if names is None else names,
            folders=names is not None,
            remaps=contents | remaps,
        )

    def moved_to(self, folder: str) -> Self:
        """Return the plan for another folder, where it replaces nothing. The log does not move."""

        def moved(path: str) -> str:
            if path == ".":
                return path
            absolute = Path(os.path.abspath(Path(self.directory, path)))
            if absolute.exists() and not (absolute.is_file() or absolute.is_dir()):
                return path  # It is a special file, such as /dev/null.
            is_inside = absolute.is_relative_to(self.directory)
            return str(
                Path(folder, absolute.relative_to(self.directory) if is_inside else absolute.name)
            )

        return replace(
            self,
            directory=folder,
            submitted_at=0,
            remaps={name: moved(path) for name, path in self.remaps.items()},
            stdout=self.stdout and moved(self.stdout),
            stderr=self.stderr and moved(self.stderr),
        )

    def place_of(self, name: str, path: str, *, is_folder: bool = False) -> tuple[Path, list[str]]:
        """Split an entry's destination into the path that the user chose and the parts below it.

        Raises `ValueError` for an entry that was not requested from the site.
        """
        first, *rest = parts = path.split("/")
        if not {"", ".", ".."}.isdisjoint(parts) or "\0" in path:
            raise ValueError("it would lead out of the folder")
        is_named = self.names is not None and not _means_contents(name)
        last = PurePosixPath(name).name
        if self.names is not None and name not in self.names:
            raise ValueError("it was not requested")
        if is_named and first != last and not (is_pattern(last) and matches(first, last)):
            raise ValueError("it was not requested")
        if name in self.with_folders:
            return Path(self.directory), [*PurePosixPath(name).parent.parts, *parts]
        is_exact = is_named and first == last
        if remap := (is_exact and self.remaps.get(name)) or self.remaps.get(first):
            # A name that stands for a folder's contents may turn out to be a file.
            return Path(self.directory, remap), rest if rest or is_folder or remap != "." else parts
        return (Path(self.directory, first), rest) if is_exact else (Path(self.directory), parts)


def _means_contents(name: str) -> bool:
    return PurePosixPath(name).name in ("", "..") or name.rstrip("/") == "~"


def _digest_of_files(request: Request) -> str:
    """Return a digest of what a request does with local files, to compare it with another's."""
    files = {(file.attribute, str(file.path), file.source) for file in named_files(request)}
    files |= {("storagetoken", str(path), "") for path in token_files(request)}
    excluded = plain_texts(values_of(request, "stageinexclude"))
    return hashlib.sha256(json.dumps([sorted(files), excluded]).encode()).hexdigest()
