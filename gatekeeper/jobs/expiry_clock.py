"""The time by which old jobs expire. It follows a jump of the system clock only after a day.

A site cannot tell a clock that is wrong from a long stop, and a deletion cannot be undone.
"""

from typing import NamedTuple

_LONGEST_STEP_SECONDS = 2 * 3600  # that is followed at once
_DOUBT_SECONDS = 86400


class ExpiryClock(NamedTuple):
    now: float  # 0 at a new site
    doubted_seconds: float  # for which the site has been served since the jump

    def advanced(self, served_seconds: float, system_time: float) -> "ExpiryClock":
        expected = ExpiryClock(self.now + served_seconds, self.doubted_seconds + served_seconds)
        has_jumped = self.now and system_time > expected.now + _LONGEST_STEP_SECONDS
        if has_jumped and expected.doubted_seconds < _DOUBT_SECONDS:
            return expected
        return ExpiryClock(system_time, 0)
