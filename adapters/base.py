"""What a job manager asks of an adapter.

`check` runs in the gatekeeper and must be quick. The rest runs in a job manager, as the job's
account, and may block. A manager can die between any two calls, so an adapter keeps what it
must remember in the job's folder.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from gram.description import JobDescription


@dataclass(frozen=True)
class Submission:
    job_id: int
    description: JobDescription
    folder: Path
    script: Path
    script_log: Path
    start_marker: Path  # the script makes this first, and does nothing if it is there


@dataclass(frozen=True)
class Running:
    ended: int  # a descriptor that turns readable when the script ends; the caller closes it
    deadline: float | None  # when the manager must end the job, if nothing else will
    is_suspended: bool


@dataclass(frozen=True)
class Gone:
    """The script is no longer running. Only its exit record can say how it went."""


class Unsupported(Exception):
    """An attribute that this adapter cannot honour, and words that read after its name."""

    def __init__(self, attribute: str, complaint: str) -> None:
        super().__init__(complaint)
        self.attribute = attribute


class Adapter(Protocol):
    def check(self, description: JobDescription) -> None:
        """Raise `Unsupported` if the job could not run as described."""

    def find(self, job: Submission) -> str | None:
        """The job's id, if a manager that died had submitted it after all."""

    def submit(self, job: Submission) -> str:
        """Have the script run, and return the job's id. Raises `OSError` if it will not."""

    def observe(self, job: Submission, scheduler_id: str) -> Running | Gone: ...

    def cancel(self, job: Submission, scheduler_id: str, grace_seconds: float) -> None:
        """Return once nothing of the job is running. It may have ended already."""

    def suspend(self, job: Submission, scheduler_id: str) -> None:
        """Stop the job for now. It may be suspended already, wholly or in part."""

    def resume(self, job: Submission, scheduler_id: str) -> None: ...
