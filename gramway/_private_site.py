"""A real site that lives for the length of one command."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from clients.terminal.command import complain
from clients.transport.user import User
from gatekeeper.admin import site_folder, users
from gatekeeper.config.settings import FILE_NAME
from gatekeeper.errors import SiteError
from gram.contacts import ServiceContact
from gsi.credential import read_proxy
from gsi.trust import TrustFolder
from rsl.errors import printable


@contextmanager
def private_site(more_settings: str = "") -> Iterator[tuple[User, ServiceContact, Path]]:
    """Gives its user, its contact and its log."""
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that the folder is removed
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="gramway-", ignore_cleanup_errors=True) as name:
        settings = site_folder.create(Path(name), port=0)
        if more_settings:
            file = Path(name, FILE_NAME)
            file.write_text(more_settings + file.read_text().partition("[services")[0])
        log = Path(name, "log")
        # It ends when its standard input closes, so it cannot outlive us even if we are killed.
        with (
            log.open("wb") as errors,
            subprocess.Popen(
                [sys.executable, "-P", "-m", "gatekeeper.launcher.private_site", name],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                start_new_session=True,  # it must survive Ctrl-C, to cancel the job
            ) as launcher,
        ):
            if not (launcher.stdout and launcher.stdout.readline()):
                said = log.read_text(errors="replace").strip().rpartition("\n")[2]
                raise SiteError(f"a private site would not start: {said}")
            proxy = read_proxy(Path(users.client_environment(settings)["X509_USER_PROXY"]))
            user = User(proxy, TrustFolder(settings.trust_folder))
            try:
                yield user, ServiceContact(settings.host, settings.port), log
            finally:
                _tell_of_output(os.fsdecode(launcher.communicate()[0]).splitlines())


def _tell_of_output(lines: list[str]) -> None:
    if paths := [each for each in lines if each.startswith("/")]:
        more = f", and in {len(paths) - 1:,} more such files" if paths[1:] else ""
        complain(f"gramway: output that nobody has read is in {printable(paths[0])}{more}")
