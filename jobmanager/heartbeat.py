"""A running job's own sign of life, for the times when its scheduler does not list it."""

import time
from contextlib import suppress

from adapters import signals
from jobmanager.workspace import Workspace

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
STOP = "kill -ALRM $gramway_heartbeat 2>/dev/null\n"


def start(space: Workspace) -> str:
    """Return the job script's code that rewrites a file twice in each `lag_seconds`."""
    seconds = max(1, int(space.host.service.lag_seconds / 2))
    return _START.format(signals=signals.ALL, seconds=seconds)


def is_recent(space: Workspace) -> bool:
    path = space.there / "heartbeat"
    with suppress(OSError):
        list(space.disk.read(path))  # an open makes NFS ask the server
    entry = space.disk.entry(path)
    return entry is not None and time.time() < entry.modified + space.host.service.lag_seconds
