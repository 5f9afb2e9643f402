"""The heartbeat: a file that shows that a job runs, even if its scheduler does not list it."""

from contextlib import suppress
from pathlib import Path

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


def start(workspace: Workspace) -> str:
    """Return the job script's code that rewrites a file twice in each `lag_seconds`."""
    seconds = max(1, int(workspace.host.service.lag_seconds / 2))
    return _START.format(signals=signals.ALL, seconds=seconds) if _is_needed(workspace) else ""


def stop(workspace: Workspace) -> str:
    return "kill -ALRM $gramway_heartbeat 2>/dev/null\n" if _is_needed(workspace) else ""


def is_recent(workspace: Workspace, folder: Path) -> bool:
    """True if the file in `folder` was rewritten within `lag_seconds`.

    Its time is compared with that of a new file, since the disk may have a different clock.
    """
    disk = workspace.disk
    with suppress(OSError):
        list(disk.read(folder / "heartbeat"))  # Opening a file makes NFS ask its server.
        disk.write(folder / "clock", [b"\n"])
        last, now = disk.entry(folder / "heartbeat"), disk.entry(folder / "clock")
        if last and now:
            return now.modified < last.modified + workspace.host.service.lag_seconds
    return False


def _is_needed(workspace: Workspace) -> bool:
    return workspace.job.is_batch and workspace.host.service.lag_seconds > 0
