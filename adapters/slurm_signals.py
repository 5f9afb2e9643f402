"""The warning that a directive such as `--signal=USR1@60` has Slurm send before a time limit."""

import re
import signal
from collections.abc import Iterable

from adapters import signals

_OPTION = re.compile(r"""((?:^|\s)--signal[= ] *['"]?)(?:B?(R?)B?:)?(?:SIG)?(\w+)""", re.IGNORECASE)
_NAMES = {str(each.value): each.name.removeprefix("SIG") for each in signal.Signals}

# At most signals, srun would kill its tasks. So Slurm is asked to signal those, and the job
# script gets the signal by itself, to record it.
_TO_TASKS = 'kill -s "$1" $!; scancel --signal="$1" "$SLURM_JOB_ID"'
_AWAIT_STATUS = "while wait $!; status=$?; kill -0 $! 2>/dev/null; do :; done; exit $status"


def name_in(directives: Iterable[str]) -> str | None:
    """Return the name of the signal that the directives ask for, if any."""
    found = _OPTION.findall("\n".join(directives))
    return _NAMES.get(found[-1][2], found[-1][2].upper()) if found else None


def sent_to_script(directive: str) -> str:
    """Add `B:`. Without it, Slurm signals only the tasks of an srun, which not every job has."""
    return _OPTION.sub(r"\1\2B:\3", directive)


def forwarding(name: str, command: str, processes: int) -> str:
    """Return shell code that runs the job script, and passes the signal on to the program."""
    send = _TO_TASKS if processes > 1 else signals.TO_OWN_GROUP
    return "\n".join(
        [signals.forwarding(name, send), signals.in_background(command), _AWAIT_STATUS]
    )
