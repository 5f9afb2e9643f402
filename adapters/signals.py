"""The signals that schedulers send to warn a job or to end it, and shell code that handles them."""

from collections.abc import Sequence

WARNINGS = "HUP INT QUIT USR1 USR2 XCPU"
ALL = f"{WARNINGS} TERM"

#: The shell outlives the signals, and the commands that it starts still get them.
OUTLIVE = f"trap : {ALL}"
#: A signal ends a plain `wait` early.
WAIT_FOR_ALL = "until wait; do :; done"

_FORWARD = """\
forward() {{ trap '' "$1"; kill -s "$1" 0; trap "forward $1" "$1"; }}
for name in {names}; do trap "forward $name" "$name"; done"""


def forwarding(names: str, commands: Sequence[str]) -> str:
    """Return shell code that runs the commands, and sends them the named signals that it gets.

    It is for a scheduler that signals only the first process of a job.
    """
    started = (f"{command} &" for command in commands)
    return "\n".join([OUTLIVE, _FORWARD.format(names=names), *started])
