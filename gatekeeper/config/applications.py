"""Programs that a site runs by name, and the identities that may run nothing else."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from gatekeeper.config.policy import Policy
from gram.attributes import Attributes
from gram.description import JobDescription, Redirection
from gram.errors import Code
from gram.locations import fresh_directory
from rsl.errors import quoted
from rsl.tree import Boolean, Request, assignment, canonical, relations

MAX_ARGUMENT_LENGTH = 4096  # that is matched against an admin's pattern

# What any client may need to send, and what can do no harm once paths are confined.
ALWAYS_ALLOWED = frozenset(
    {"application", "arguments", "stdin", "stdout", "stderr", "interactive"}
    | {"file_stage_in", "file_stage_out", "file_sync_out", "rsl_substitution", "username"}
    | {"stdin_checksum", "stage_with_proxy", "subjob", "barrier", "lease", "gram_my_job"}
    | {"dry_run", "two_phase", "save_state", "hold_state", "depends_on", "runs_after"}
    | {"results", "require_queue"}
)
NEVER_ALLOWED = frozenset(
    {"executable", "environment", "library_path", "directory", "scratch_dir", "gass_cache"}
    | {"create_directory"}
    | {"log_level", "log_pattern", "save_job_description"}
    | {"pbs_stagein", "pbs_stageout", "pbs_stdout", "pbs_stderr"}
)


@dataclass(frozen=True, kw_only=True)
class Application:
    name: str
    executable: str
    service: str
    policy: Policy  # the service's, with the application's own defaults and ceilings
    job_type: str | None = None
    setup: str = ""
    progress: tuple[str, ...] = ()
    # These two are for confined identities.
    arguments: tuple[str, ...] = ()
    attributes: tuple[str, ...] = ()

    def applied(self, request: Request, *, fresh_in: Path | None, job_id: int) -> Request:
        """The request as that of an ordinary job. With `fresh_in`, it is a confined identity's."""
        given = Attributes(request, self.policy.added)
        directory = str(fresh_directory(fresh_in, job_id)) if fresh_in else None
        if directory:
            self._check_confined(given, directory)
        fixed = {"executable": self.executable, "job_type": self.job_type}
        for name in (name for name, value in fixed.items() if value and name in given):
            given.refuse(name, f"is set by the application {self.name}; remove it")
        fixed["directory"] = directory
        added = (assignment(name, value) for name, value in fixed.items() if value)
        return Boolean("&", (*relations(request), *added))

    def allows(self, attribute: str) -> bool:
        """To a confined identity."""
        return canonical(attribute) in map(canonical, [*ALWAYS_ALLOWED, *self.attributes])

    def _check_confined(self, given: Attributes, directory: str) -> None:
        for name in (name for name in given if not self.allows(name)):
            if name == "directory" and given.text(name) == directory:
                continue
            given.refuse(
                name, f"is not for you to set with {self.name}; remove it", Code.NOT_THE_OWNER
            )
        for text in given.texts("arguments"):
            fits = (re.fullmatch(pattern, text) for pattern in self.arguments)
            if len(text) > MAX_ARGUMENT_LENGTH or not any(fits):
                forms = f"only {', '.join(self.arguments)}" if self.arguments else "none"
                given.refuse("arguments", f"cannot hold {quoted(text)}; {self.name} takes {forms}")


def check_confined_paths(given: Attributes, description: JobDescription) -> None:
    staged = description.stage_in + description.stage_in_shared
    places: dict[str, Iterable[object]] = {
        "stdin": [description.stdin],
        "stdout": description.stdout,
        "stderr": description.stderr,
        "file_stage_in": _ends(description.stage_in),
        "file_stage_in_shared": _ends(staged),
        "file_stage_out": _ends(description.stage_out),
        "file_sync_out": _ends(description.sync_out),
        "results": description.results.values(),
        "file_clean_up": description.clean_up + description.clean_up_folders,
    }
    _check_inside(given, description.directory, places)


def check_confined_redirection(
    given: Attributes, redirection: Redirection, directory: Path
) -> None:
    places: dict[str, Iterable[object]] = {
        "stdout": redirection.stdout or (),
        "stderr": redirection.stderr or (),
        "file_stage_out": _ends(redirection.stage_out),
    }
    _check_inside(given, directory, places)


def _ends(transfers: Collection[object]) -> Iterator[object]:
    return (end for transfer in transfers for end in vars(transfer).values())


def _check_inside(given: Attributes, directory: Path, places: dict[str, Iterable[object]]) -> None:
    for name, locations in places.items():
        for path in (each for each in locations if isinstance(each, Path)):
            is_inside = path.is_relative_to(directory) and ".." not in path.parts
            if not is_inside and path != Path(os.devnull):
                complaint = "names a path outside the job's own directory; give a plain file name"
                given.refuse(name, complaint, Code.NOT_THE_OWNER)
