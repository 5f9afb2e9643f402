"""A running job's own sign of life, for the times when its scheduler does not list it."""

from contextlib import suppress

from adapters import signals
from jobmanager.workspace.layout import Workspace

# The loop is no child of the script, so a `wait` in a site's prologue does not wait for it.
_START = """\
gramway_heartbeat=$(
  {{
    trap '' {signals}
    trap 'kill -KILL $!; exit' ALRM
    while kill -0 $$; do
      echo >"$gramway_folder/heartbeat"
      PATH=/usr/bin:/bin sleep {seconds} & wait $!
    done
  }} </dev/null >/dev/null 2>&1 &
  echo $!
)
"""
_STOP = "kill -ALRM $gramway_heartbeat 2>/dev/null\n"


def start(space: Workspace) -> str:
    """Return the job script's code that rewrites a file twice in each `lag_seconds`."""
    seconds = max(1, int(space.host.service.lag_seconds / 2))
    return _START.format(signals=signals.ALL, seconds=seconds) if _is_needed(space) else ""


def stop(space: Workspace) -> str:
    return _STOP if _is_needed(space) else ""


def is_recent(space: Workspace) -> bool:
    """The time is compared with that of a new file, since the disk's clock may not be ours."""
    disk, heartbeat, clock = space.disk, space.there / "heartbeat", space.there / "clock"
    with suppress(OSError):
        list(disk.read(heartbeat))  # an open makes NFS ask the server
        disk.write(clock, [b"\n"])
        if (last := disk.entry(heartbeat)) and (now := disk.entry(clock)):
            return now.modified < last.modified + space.host.service.lag_seconds
    return False


def _is_needed(space: Workspace) -> bool:
    return space.assignment.job.is_batch and space.host.service.lag_seconds > 0
