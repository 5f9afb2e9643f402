"""The reload of a running site's settings.

`gramway admin reload` calls this. On SIGHUP the launcher runs it as a program, under its own
account, which is root on a shared site.
"""

import fcntl
import logging
import os
import signal
import sys
from pathlib import Path

from gatekeeper.admin.site_check import SiteChecks
from gatekeeper.admin.socket_client import await_gatekeeper, call, settings_in_force
from gatekeeper.admin.state_access import as_gatekeeper, audit_action
from gatekeeper.config.settings import FILE_NAME, Settings
from gatekeeper.errors import SiteError
from gatekeeper.logs import log_to_stderr
from gsi.errors import GsiError

log = logging.getLogger(__name__)


def reload(folder: Path) -> Settings:
    """Test the new settings, have the site load them, and return them once they are in force.

    Raises `SiteError`, `GsiError` or `OSError`.
    """
    settings = await_gatekeeper(folder)
    new_settings = SiteChecks(folder, None, lambda _: None).check_reload()
    with as_gatekeeper(settings):
        old_pid = call(settings, "reload")
    settings = await_gatekeeper(folder, other_than=old_pid)
    if settings.origin != new_settings.origin:
        audit_action(settings, "reload, and fall back")
        raise SiteError(
            "the site could not start with the new settings, and uses the old ones; "
            f"see its log, and correct {FILE_NAME} before the site is next started"
        )
    audit_action(settings, "reload")
    return settings


def main(folder: str, log_format: str) -> None:
    # The launcher ignores SIGCHLD, but this process waits for its children.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    log_to_stderr(log_format)
    try:
        state_folder = settings_in_force(Path(folder)).state_folder
        # Several signals may come at once, so reloads take turns.
        fcntl.flock(os.open(state_folder, os.O_RDONLY), fcntl.LOCK_EX)
        reload(Path(folder))
    except (SiteError, GsiError, OSError) as error:
        log.error("SIGHUP has changed no setting: %s", error)


if __name__ == "__main__":
    main(*sys.argv[1:])
