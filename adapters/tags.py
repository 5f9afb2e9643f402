"""The tags that identify jobs at their scheduler.

An id is not enough. A scheduler that has lost its state, or has used up its numbers, gives an old
id to a new job, and its accounting keeps the records of both.
"""

import re
from dataclasses import dataclass
from pathlib import Path

_TAG = re.compile(r"gw-(\d+)-\d+")
_CLOCK_MARGIN_SECONDS = 600  # the scheduler's clock may be behind the site's


def tag_of(job_id: int, submission: int) -> str:
    return f"gw-{job_id}-{submission}"


@dataclass(frozen=True)
class SubmittedJob:
    """A job that a scheduler has accepted. A poll knows only its id and its folder."""

    id: str  # the scheduler's id for the job
    folder: Path  # the job's folder, whose name is the site's id for the job
    name: str | None = None
    submitted_at: float = 0

    @property
    def earliest_time(self) -> float:
        """The time before which a scheduler's record must belong to another job."""
        return max(0, self.submitted_at - _CLOCK_MARGIN_SECONDS)

    def is_tagged_in(self, text: str) -> bool:
        return self.folder.name in _TAG.findall(text)


def has_tag(text: str) -> bool:
    return bool(_TAG.search(text))
