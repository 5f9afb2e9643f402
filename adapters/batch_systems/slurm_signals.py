"""The warning signal that Slurm sends before a time limit, as with `--signal=USR1@60`."""

import re
import signal
from collections.abc import Iterable

from adapters import signals

_OPTION = re.compile(r"""((?:^|\s)--signal[= ] *['"]?)(?:B?(R?)B?:)?(?:SIG)?(\w+)""", re.IGNORECASE)
_NAMES = {str(number.value): number.name.removeprefix("SIG") for number in signal.Signals}

# srun kills its tasks when it gets almost any signal. So Slurm is asked to signal the tasks, and
# the job script is signalled separately, so that it can record the signal.
_TO_TASKS = 'kill -s "$1" $!; scancel --signal="$1" "$SLURM_JOB_ID"'
_AWAIT_STATUS = "while wait $!; status=$?; kill -0 $! 2>/dev/null; do :; done; exit $status"


def name_in(directives: Iterable[str]) -> str | None:
    """Return the name of the signal that the directives request, if any."""
    matches = _OPTION.findall("\n".join(directives))
    return _NAMES.get(matches[-1][2], matches[-1][2].upper()) if matches else None


def sent_to_script(directive: str) -> str:
    """Add `B:` to --signal. Without it, Slurm signals only srun's tasks, which some jobs lack."""
    return _OPTION.sub(r"\1\2B:\3", directive)


def forwarding(name: str, command: str, processes: int) -> str:
    """Return shell code that runs the job script, and passes the signal on to the program."""
    send = _TO_TASKS if processes > 1 else signals.TO_OWN_GROUP
    return "\n".join(
        [signals.forwarding(name, send), signals.in_background(command), _AWAIT_STATUS]
    )


def name_for_batch_shell(options: Iterable[str]) -> str | None:
    """Return the signal that a user's batch script requests for its own shell, if any."""
    return name_in(option for option in options if re.match("--signal=R?BR?:", option, re.I))


def forwarding_to_program(name: str, command: str, folder: str) -> str:
    """Return shell code that runs the job script, and signals only the user's batch script.

    `folder` is a word of the shell.
    """
    send = f'kill -s "$1" "$(cat {folder}/{signals.PID_FILE})"'
    return "\n".join(
        [signals.forwarding(name, send), signals.in_background(command), _AWAIT_STATUS]
    )
