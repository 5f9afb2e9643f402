"""The time by which old jobs expire. It follows a jump of the system clock only after a day.

A site cannot distinguish a wrong clock from a long downtime, and a deletion cannot be undone.
"""

from typing import NamedTuple

_LONGEST_STEP_SECONDS = 2 * 3600  # A jump up to this size is followed at once.
_CONFIRM_SECONDS = 86400


class ExpiryClock(NamedTuple):
    """The stored state of the expiry clock."""

    now: float  # 0 at a new site
    doubted_seconds: float  # how long the site has run since the jump

    def advanced(self, served_seconds: float, system_time: float) -> "ExpiryClock":
        """Return the clock after the site has run for `served_seconds` more."""
        expected = ExpiryClock(self.now + served_seconds, self.doubted_seconds + served_seconds)
        has_jumped = self.now and system_time > expected.now + _LONGEST_STEP_SECONDS
        if has_jumped and expected.doubted_seconds < _CONFIRM_SECONDS:
            return expected
        return ExpiryClock(system_time, 0)
