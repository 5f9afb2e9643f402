"""Chains between sites: a job is held at its site until jobs at other sites have succeeded.

No site can watch another, so a process on this machine does that, one for each held job. Its record
is a file in the state folder. After a reboot, the next command starts the process again.
"""

import fcntl
import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from clients.jobs.handle import wait_for_end
from clients.jobs.https_job import open_job
from clients.ssh.site import unattended_environment
from clients.state import make_state_folder, state_folder
from clients.transport.user import User
from gass.files import atomic_write
from gram.contacts import JobContact
from gram.errors import Code, GramError
from gram.states import State
from gsi.errors import GsiError

FORMAT = 1
FOLDER = "chains"

_RETRY_SECONDS = 10.0


def start(job: JobContact, parents: list[JobContact]) -> None:
    """Have a held job released when all of its parents have succeeded, and cancelled otherwise."""
    path = make_state_folder(FOLDER) / f"{job.job_id}.json"
    record = {"format": FORMAT, "job": str(job), "parents": list(map(str, parents))}
    with atomic_write(path, "chain", 0o600) as file:
        file.write(json.dumps(record).encode())
    _spawn(path)


def resume() -> None:
    """Start a process for each record that has none."""
    for path in (state_folder() / FOLDER).glob("*.json"):
        with suppress(OSError):
            with path.open() as record:
                fcntl.flock(record, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _spawn(path)


def _spawn(path: Path) -> None:
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "clients.jobs.chains", path],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=unattended_environment(),
        start_new_session=True,
    )
    process.returncode = 0  # It outlives this process, so nothing waits for it.


def main(path: Path) -> None:
    with suppress(OSError, ValueError), path.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        record = json.load(file)
        while path.exists() and record["format"] == FORMAT:
            try:
                _release_or_cancel(record["job"], record["parents"])
                path.unlink()
            except (GramError, GsiError):  # A site is down, or the proxy must be renewed.
                time.sleep(_RETRY_SECONDS)


def _release_or_cancel(contact: str, parents: list[str]) -> None:
    may_start = all(map(_has_succeeded, parents))
    job = open_job(User.from_environment(), JobContact.parse(contact))
    try:
        if not job.status().state.is_final:
            job.release() if may_start else job.cancel()
    except GramError as error:
        if error.code != Code.UNKNOWN_JOB:
            raise


def _has_succeeded(contact: str) -> bool:
    try:
        status = wait_for_end(open_job(User.from_environment(), JobContact.parse(contact)))
    except GramError as error:
        if error.code != Code.UNKNOWN_JOB:
            raise
        return False  # Its outcome can no longer be learned.
    return status.state is State.DONE and not status.exit_code


if __name__ == "__main__":
    main(Path(sys.argv[1]))
