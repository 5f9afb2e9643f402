"""The kinds of result that a site keeps for a job's owner."""

import enum

EVERYTHING = "./"  # in the attribute `results`, this means every new or changed file


class Results(enum.IntFlag):
    FILES = 1
    STDOUT = 2
    STDERR = 4

    @property
    def words(self) -> list[str]:
        """The name of each kind in the set, as a job's status spells it."""
        return [str(kind.name).lower() for kind in self]
