"""The progress of staging, in bytes and files."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class Moved:
    """The bytes and files transferred so far. Totals grow as folders and sizes become known."""

    bytes: int = 0
    total_bytes: int = 0
    files: int = 0
    total_files: int = 0

    @classmethod
    def of(cls, counts: Mapping[str, int]) -> Self:
        """Build the counts from JSON, and ignore any keys that a newer site adds."""
        return cls(*(counts[name] for name in vars(cls())))


def staging_progress(job: Mapping[str, Any]) -> Moved | None:
    """Return the progress of the staging that is running, if any, from a job's status."""
    counts = job.get({"STAGE_IN": "staged_in", "STAGE_OUT": "staged_out"}.get(job["state"], ""))
    return Moved.of(counts) if counts else None


def format_moved(moved: Moved) -> str:
    if moved.files == moved.total_files:
        return (
            f"{format_bytes(moved.bytes)} in {moved.files:,} file{'' if moved.files == 1 else 's'}"
        )
    files = f", {moved.files:,} of {moved.total_files:,} files" if moved.total_files > 1 else ""
    return f"{format_bytes(moved.bytes)} of {format_bytes(moved.total_bytes)}{files}"


def format_bytes(size: float) -> str:
    for power, unit in [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")]:
        if size >= 1 << power:
            return f"{size / (1 << power):.1f} {unit}"
    return f"{size:.0f} B"
