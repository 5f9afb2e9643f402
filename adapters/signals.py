"""The signals that schedulers send to warn or kill a job, and shell code that handles them."""

#: These announce a limit or a kill. No launcher uses them to stop its own processes.
WARNINGS = "USR1 USR2 XCPU"
ALL = f"HUP INT QUIT {WARNINGS} TERM"

#: With this, the shell survives the signals, and the commands that it starts still get them.
SURVIVE_ALL = f"trap : {ALL}"
#: This is a loop because a signal interrupts a single `wait`.
WAIT_FOR_ALL = "until wait; do :; done"
PID_FILE = "pid"  # In a job's folder, it has the process id of a user's batch script.
WORK_SUFFIX = ".work"  # In an array, that file is in the folder TAG/PACK.work instead.
TO_OWN_GROUP = 'kill -s "$1" 0'

# A command that is started with `&` ignores INT and QUIT. Only a recent env can undo that.
RESTORE = "restore='env --default-signal=INT,QUIT'; $restore true 2>/dev/null || restore="
_FORWARD = """\
forward() {{ trap '' "$1"; {send}; trap "forward $1" "$1"; }}
for name in {names}; do trap "forward $name" "$name"; done"""


def forwarding(names: str, send: str = TO_OWN_GROUP) -> str:
    """Return shell code that forwards the named signals. `send` sends the signal named in $1.

    This is for a scheduler that signals only the first process of a job.
    """
    return "\n".join([SURVIVE_ALL, _FORWARD.format(names=names, send=send), RESTORE])


def in_background(command: str) -> str:
    """Return shell code that starts a command, so that `forwarding` works while it runs."""
    return f"$restore {command} &"
