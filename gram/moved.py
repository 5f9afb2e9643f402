"""How far staging has come."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class Moved:
    """The totals grow as folders are listed and sizes are learned."""

    bytes: int = 0
    total_bytes: int = 0
    files: int = 0
    total_files: int = 0

    @classmethod
    def of(cls, figures: Mapping[str, int]) -> Self:
        """From JSON, which may have gained keys."""
        return cls(*(figures[name] for name in vars(cls())))


def staging_of(job: Mapping[str, Any]) -> Moved | None:
    """Return the figures of the staging that is under way, if any, from a job's status."""
    figures = job.get({"STAGE_IN": "staged_in", "STAGE_OUT": "staged_out"}.get(job["state"], ""))
    return Moved.of(figures) if figures else None


def in_words(moved: Moved) -> str:
    if moved.files == moved.total_files:
        return f"{amount(moved.bytes)} in {moved.files:,} file{'s' * (moved.files != 1)}"
    files = f", {moved.files:,} of {moved.total_files:,} files" * (moved.total_files > 1)
    return f"{amount(moved.bytes)} of {amount(moved.total_bytes)}{files}"


def amount(size: float) -> str:
    for power, unit in [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")]:
        if size >= 1 << power:
            return f"{size / (1 << power):.1f} {unit}"
    return f"{size:.0f} B"
