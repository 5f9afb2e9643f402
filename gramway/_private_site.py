"""The private site: a temporary site on this machine that stops when its command ends."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from clients.terminal.command import print_error
from clients.transport.user import User
from gatekeeper.admin import site_folder, user_environment
from gatekeeper.config.settings import FILE_NAME
from gatekeeper.config.settings_file import BOUNDS, SIZE_LIMITS
from gatekeeper.errors import SiteError
from gram.contacts import ServiceContact
from gsi.credential import read_proxy
from gsi.trust import TrustFolder
from rsl.errors import printable


@contextmanager
def private_site(more_settings: str = "") -> Iterator[tuple[User, ServiceContact, Path]]:
    """Start a temporary site, and yield its user, its contact and the path of its log."""
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that the folder is removed
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="gramway-", ignore_cleanup_errors=True) as name:
        settings = site_folder.create(Path(name), port=0)
        text = (file := Path(name, FILE_NAME)).read_text()
        text = more_settings + text.partition("[services")[0] if more_settings else text
        file.write_text("".join(f"{key} = {BOUNDS[key][1]}\n" for key in SIZE_LIMITS) + text)
        log = Path(name, "log")
        # The launcher exits when its standard input closes, so it stops even after a kill -9 here.
        with (
            log.open("wb") as log_file,
            subprocess.Popen(
                [sys.executable, "-P", "-m", "gatekeeper.launcher.private_site", name],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log_file,
                start_new_session=True,  # the site must survive Ctrl-C, to cancel the job
            ) as launcher,
        ):
            if not (launcher.stdout and launcher.stdout.readline()):
                last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
                raise SiteError(f"the private site failed to start: {last_line}")
            proxy = read_proxy(
                Path(user_environment.client_environment(settings)["X509_USER_PROXY"])
            )
            user = User(proxy, TrustFolder(settings.trust_folder))
            try:
                yield user, ServiceContact(settings.host, settings.port), log
            finally:
                _report_unread_output(os.fsdecode(launcher.communicate()[0]).splitlines())


def _report_unread_output(lines: list[str]) -> None:
    if paths := [line for line in lines if line.startswith("/")]:
        more = f", and in {len(paths) - 1:,} more such files" if paths[1:] else ""
        print_error(f"gramway: unread output is in {printable(paths[0])}{more}")
