"""The parts of the job script that send the program a signal before its time limit.

Each process has a timer of its own, so the signal reaches the program on every host and under
every scheduler, and reaches neither a launcher nor the program's children.
"""

import math

from adapters import signals
from jobmanager.workspace.layout import Workspace

_TIME = "GRAMWAY_WARNING_TIME"  # in Unix time; it is exported, so launched processes have it
_PID_FILE = '"$gramway_folder/pid.$1"'

IS_TIME_UP = f'[ "$(command -p date +%s)" -ge "${{{_TIME}:-99999999999}}" ]'
#: This runs in the process that then becomes the program.
NOTE_PID = f"/bin/sh -c 'echo $PPID' >{_PID_FILE}"
STOP = '  [ -z "$gramway_alarm" ] || kill -ALRM $gramway_alarm 2>/dev/null\n'

_FROM_SCHEDULER = """\
gramway_end=$({command})
case $gramway_end in '' | *[!0-9]*) ;; *) export {time}=$((gramway_end - {seconds})) ;; esac
"""

# The timer is no child of the script, and holds none of its pipes.
_START = """\
  {set_time}gramway_alarm=$(
    [ "${time}" ] || exit
    {{
      trap '' {signals}
      trap 'kill -KILL $gramway_sleep; exit' ALRM
      PATH=/usr/bin:/bin
      gramway_wait=$(({time} - $(date +%s)))
      sleep $((gramway_wait > 1 ? gramway_wait : 1)) & gramway_sleep=$!
      wait $gramway_sleep
      echo 'warning sent' >>"$gramway_record"
      kill -s {name} "$(cat {pid_file})"
      sleep 999999999 & gramway_sleep=$!
      wait $gramway_sleep
    }} </dev/null >/dev/null 2>&1 3>&- 4>&- 5>&- 6>&- 7>&- 8>&- 9>&- &
    echo $!
  )
"""


def set_time(workspace: Workspace) -> str:
    """Return code that sets the time of the warning, for a job or a task that starts now."""
    if not (warning := workspace.description.restarts.warning):
        return ""
    if limit := workspace.resources.wall_seconds:
        seconds = math.floor(limit) - warning.seconds
        return f"export {_TIME}=$(($(command -p date +%s) + {seconds}))\n"
    command = workspace.host.scheduler.adapter._end_time_command
    return _FROM_SCHEDULER.format(command=command, time=_TIME, seconds=warning.seconds)


def start(workspace: Workspace) -> str:
    """Return the code that starts the timer of the process whose rank is `$1`."""
    if not (warning := workspace.description.restarts.warning):
        return ""
    return _START.format(
        set_time=set_time(workspace) if workspace.description.array else "",
        time=_TIME,
        signals=signals.ALL,
        name=warning.name,
        pid_file=_PID_FILE,
    )
