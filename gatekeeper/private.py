"""The launcher of a private site, which lives until its standard input closes.

However its command ends, even by SIGKILL, neither a job nor a key is left behind.
"""

import shutil
import sys
from pathlib import Path

from adapters.fork import end_all_of
from gatekeeper import launcher
from gatekeeper.config import settings_file

_GRACE_SECONDS = 1.0


def main(folder: Path) -> int:
    site = settings_file.load(folder)
    if status := launcher.serve(folder, lifeline=sys.stdin.fileno()):
        return status  # the command wants to read the log
    is_own = site.jobs_folder.is_relative_to(site.folder)  # a trial borrows a real site's
    for job in site.jobs_folder.glob("*/alive") if is_own else ():
        end_all_of(int(job.parent.name), _GRACE_SECONDS)
    shutil.rmtree(folder, ignore_errors=True)
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
