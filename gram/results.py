"""The kinds of result that a site keeps for a job's owner."""

import enum

EVERYTHING = "./"  # as a name in the attribute `results`: all that is new or changed


class Results(enum.IntFlag):
    FILES = 1
    STDOUT = 2
    STDERR = 4

    @property
    def words(self) -> list[str]:
        """Return the name of each kind in the set, as a job's status spells it."""
        return [str(each.name).lower() for each in self]
