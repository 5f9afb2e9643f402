"""Having a running site take up its settings again.

`gramway admin reload` calls this. The launcher runs it as a program when it gets SIGHUP.
"""

import fcntl
import logging
import os
import signal
import sys
from pathlib import Path

from gatekeeper.admin.site_check import Examination
from gatekeeper.admin.socket_client import await_gatekeeper, call, settings_in_force
from gatekeeper.admin.state_access import as_gatekeeper, audit_action
from gatekeeper.config.settings import FILE_NAME, Settings
from gatekeeper.errors import SiteError
from gatekeeper.logs import log_to_stderr
from gsi.errors import GsiError

log = logging.getLogger(__name__)


def reload(folder: Path) -> Settings:
    """Return the new settings once they are served. Raises `SiteError`, `GsiError` or `OSError`."""
    settings = await_gatekeeper(folder)
    wanted = Examination(folder, None, lambda _: None).rehearse_reload()
    with as_gatekeeper(settings):
        replaced = call(settings, "reload")
    if (settings := await_gatekeeper(folder, other_than=replaced)).origin != wanted.origin:
        audit_action(settings, "reload, and fall back")
        raise SiteError(
            "the site could not serve those settings, and has its old ones; see its log, and "
            f"correct {FILE_NAME} before the site is next started"
        )
    audit_action(settings, "reload")
    return settings


def main(folder: str, log_format: str) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # the launcher ignores it, but we wait for ours
    log_to_stderr(log_format)
    try:
        state_folder = settings_in_force(Path(folder)).state_folder
        fcntl.flock(
            os.open(state_folder, os.O_RDONLY), fcntl.LOCK_EX
        )  # signals may come in a burst
        reload(Path(folder))
    except (SiteError, GsiError, OSError) as error:
        log.error("SIGHUP has changed no setting: %s", error)


if __name__ == "__main__":
    main(*sys.argv[1:])
