"""The launcher of a private (temporary) site, which runs until its standard input closes.

No job or key is left behind, even if the command that started the site is killed by SIGKILL. The
jobs' fresh directories stay, and output that nobody has read is moved into them.
"""

import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from adapters.fork import terminate_job
from gatekeeper.config import settings_file
from gatekeeper.config.settings import Settings
from gatekeeper.errors import SiteError
from gatekeeper.launcher import process
from gram.locations import fresh_directory
from gram.results import Results
from jobmanager.model.record import Files

_GRACE_SECONDS = 1.0


def main(folder: Path) -> int:
    """Serve the site, then kill its jobs and delete its folder. Return the exit status."""
    settings = settings_file.load(folder)
    if status := process.serve(folder, stop_descriptor=sys.stdin.fileno()):
        return status  # The folder stays, so that the command can read the log.
    # A check of an adapter uses the jobs folder of a real site, which must be left alone.
    owns_jobs_folder = settings.jobs_folder.is_relative_to(settings.folder)
    for job in settings.jobs_folder.glob("*/alive") if owns_jobs_folder else ():
        terminate_job(int(job.parent.name), _GRACE_SECONDS)
    if owns_jobs_folder:
        with suppress(OSError, SiteError):  # The keys must be deleted in any case.
            _save_unread_output(settings)
    shutil.rmtree(folder, ignore_errors=True)
    return 0


def _save_unread_output(settings: Settings) -> None:
    """Move each unread stream out of the site's folder, and print its new path for the command."""
    files = [file for file in settings.jobs_folder.glob("*/std???") if file.stat().st_size]
    if not files:
        return
    # This is imported late, because the launcher itself needs no database.
    from gatekeeper.store.records import open_records

    with open_records(settings.state_folder) as records:
        for file in files:
            job, kind = records.job(file.parent.name), Results[file.name.upper()]
            is_unread = (
                not job.spec.streams_out
                if job.status.files is Files.IN_USE
                else kind in job.status.results
            )
            if is_unread and kind not in job.status.collected:
                folder = fresh_directory(Path(job.spec.home), job.id)
                folder.mkdir(0o700, parents=True, exist_ok=True)
                new_path = shutil.move(file, folder / f"{job.id}.{file.name}")
                with suppress(OSError):  # The command may have been killed.
                    os.write(sys.stdout.fileno(), os.fsencode(f"{new_path}\n"))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
