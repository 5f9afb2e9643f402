"""How far staging has come."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self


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
