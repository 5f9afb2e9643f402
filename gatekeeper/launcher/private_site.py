"""The launcher of a private site, which lives until its standard input closes.

However its command ends, even by SIGKILL, neither a job nor a key is left behind.
The jobs' fresh directories stay, and output that nobody has read is moved into them.
"""

import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from adapters.fork import end_all_of
from gatekeeper.config import settings_file
from gatekeeper.config.settings import Settings
from gatekeeper.errors import SiteError
from gatekeeper.launcher import process
from gram.locations import fresh_directory
from gram.results import Results
from jobmanager.model.job import Files

_GRACE_SECONDS = 1.0


def main(folder: Path) -> int:
    settings = settings_file.load(folder)
    if status := process.serve(folder, lifeline=sys.stdin.fileno()):
        return status  # the command wants to read the log
    is_own = settings.jobs_folder.is_relative_to(settings.folder)  # a trial borrows a real site's
    for job in settings.jobs_folder.glob("*/alive") if is_own else ():
        end_all_of(int(job.parent.name), _GRACE_SECONDS)
    if is_own:
        with suppress(OSError, SiteError):  # the keys must go in any case
            _save_unread_output(settings)
    shutil.rmtree(folder, ignore_errors=True)
    return 0


def _save_unread_output(settings: Settings) -> None:
    """Move each unread stream out of the site's folder, and print its new path for the command."""
    if not (files := [each for each in settings.jobs_folder.glob("*/std???") if each.stat().st_size]):
        return
    from gatekeeper.store.records import open_records  # the launcher needs no database

    with open_records(settings.state_folder) as records:
        for file in files:
            job, kind = records.job(file.parent.name), Results[file.name.upper()]
            is_unread = not job.streams_out if job.files is Files.IN_USE else kind in job.results
            if is_unread and kind not in job.collected:
                folder = fresh_directory(Path(job.home), job.id)
                folder.mkdir(0o700, parents=True, exist_ok=True)
                place = shutil.move(file, folder / f"{job.id}.{file.name}")
                with suppress(OSError):  # the command may have been killed
                    os.write(sys.stdout.fileno(), os.fsencode(f"{place}\n"))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
