"""Programs that a site runs by name, and the identities that may run nothing else."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from gatekeeper.config.policy import ServicePolicy
from gram.attributes import Attributes
from gram.description import JobDescription, Redirection
from gram.errors import Code
from gram.locations import fresh_directory
from rsl.errors import quoted
from rsl.tree import Boolean, Request, assignment, canonical, relations

MAX_ARGUMENT_LENGTH = 4096  # the longest argument that is matched against an admin's pattern

# A confined identity may always send these attributes. Clients need them, and they can do no harm
# while paths are confined.
ALWAYS_ALLOWED = frozenset(
    {"application", "arguments", "stdin", "stdout", "stderr", "interactive"}
    | {"file_stage_in", "file_stage_out", "file_sync_out", "rsl_substitution", "username"}
    | {"stdin_checksum", "stage_with_proxy", "subjob", "barrier", "lease", "gram_my_job"}
    | {"dry_run", "two_phase", "save_state", "hold_state", "depends_on", "runs_after"}
    | {"results", "require_queue", "stage_in_exclude", "storage_token", "storage_hosts"}
)
# An application may not allow these, since each would let a job escape the confinement.
NEVER_ALLOWED = frozenset(
    {"executable", "environment", "library_path", "directory", "scratch_dir", "gass_cache"}
    | {"create_directory", "script", "modules", "setup", "scheduler_options"}
    | {"batch_system", "batch_stdout", "batch_stderr", "each", "container_image", "condor_submit"}
    | {"log_level", "log_pattern", "save_job_description"}
    | {"pbs_stagein", "pbs_stageout", "pbs_stdout", "pbs_stderr"}
)


@dataclass(frozen=True, kw_only=True)
class Application:
    """A program that users run by name, from an `[applications.NAME]` section."""

    name: str
    executable: str
    service: str
    policy: ServicePolicy  # the service's, with the application's own defaults and ceilings
    job_type: str | None = None
    setup: str = ""
    progress: tuple[str, ...] = ()
    # These two apply only to confined identities.
    arguments: tuple[str, ...] = ()
    attributes: tuple[str, ...] = ()

    def expand_request(self, request: Request, *, fresh_in: Path | None, job_id: int) -> Request:
        """Turn a request for this application into an ordinary request.

        For a confined identity, `fresh_in` is the home folder in which the job gets a new
        directory.
        """
        attributes = Attributes(request, self.policy.added)
        directory = str(fresh_directory(fresh_in, job_id)) if fresh_in else None
        if directory:
            self._check_confined(attributes, directory)
        fixed = {"executable": self.executable, "job_type": self.job_type}
        taken = ["script", *(name for name, value in fixed.items() if value)]
        for name in (name for name in taken if name in attributes):
            attributes.refuse(name, f"is set by the application {self.name}; remove it")
        fixed["directory"] = directory
        added = (assignment(name, value) for name, value in fixed.items() if value)
        return Boolean("&", (*relations(request), *added))

    def allows(self, attribute: str) -> bool:
        """True if a confined identity may send this attribute."""
        return canonical(attribute) in map(canonical, [*ALWAYS_ALLOWED, *self.attributes])

    def _check_confined(self, attributes: Attributes, directory: str) -> None:
        for name in (name for name in attributes if not self.allows(name)):
            if name == "directory" and attributes.text(name) == directory:
                continue
            attributes.refuse(
                name, f"is not permitted for you with {self.name}; remove it", Code.NOT_THE_OWNER
            )
        for text in attributes.texts("arguments"):
            matches = (re.fullmatch(pattern, text) for pattern in self.arguments)
            if len(text) > MAX_ARGUMENT_LENGTH or not any(matches):
                forms = f"only {', '.join(self.arguments)}" if self.arguments else "none"
                attributes.refuse(
                    "arguments", f"cannot hold {quoted(text)}; {self.name} takes {forms}"
                )


def check_confined_paths(attributes: Attributes, description: JobDescription) -> None:
    """Refuse a confined job that names a local path outside its own directory."""

    locations_by_attribute: dict[str, Iterable[object]] = {
        "stdin": [description.stdin],
        "stdout": description.stdout,
        "stderr": description.stderr,
        "file_stage_in": _sources_and_targets(description.stage_in),
        "file_stage_in_shared": _sources_and_targets(description.stage_in_shared),
        "file_stage_out": _sources_and_targets(description.stage_out),
        "file_sync_out": _sources_and_targets(description.sync_out),
        "results": description.results.values(),
        "file_clean_up": description.clean_up + description.clean_up_folders,
    }
    _check_inside(attributes, description.directory, locations_by_attribute)


def check_confined_redirection(
    attributes: Attributes, redirection: Redirection, directory: Path
) -> None:
    """Refuse new destinations for a confined job's output that are outside its directory."""
    locations_by_attribute: dict[str, Iterable[object]] = {
        "stdout": redirection.stdout or (),
        "stderr": redirection.stderr or (),
        "file_stage_out": _sources_and_targets(redirection.stage_out),
    }
    _check_inside(attributes, directory, locations_by_attribute)


def _sources_and_targets(transfers: Collection[object]) -> Iterator[object]:
    return (end for transfer in transfers for end in vars(transfer).values())


def _check_inside(
    attributes: Attributes, directory: Path, locations_by_attribute: dict[str, Iterable[object]]
) -> None:
    for name, locations in locations_by_attribute.items():
        for path in (location for location in locations if isinstance(location, Path)):
            is_inside = path.is_relative_to(directory) and ".." not in path.parts
            if not is_inside and path != Path(os.devnull):
                message = "names a path outside the job's own directory; give a plain file name"
                attributes.refuse(name, message, Code.NOT_THE_OWNER)
