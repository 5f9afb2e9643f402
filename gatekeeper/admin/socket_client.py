"""The client of the gatekeeper's admin socket, which the admin's commands use."""

import json
import logging
import os
import socket
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from common import linux
from common.retry import Backoff, retry
from gatekeeper.admin.state_access import as_gatekeeper
from gatekeeper.config import settings_file
from gatekeeper.config.settings import Settings
from gatekeeper.errors import SiteError
from gatekeeper.launcher import served
from gatekeeper.net.admin_protocol import socket_path
from gatekeeper.store import store_file

log = logging.getLogger(__name__)

_START_SECONDS, _REPLY_SECONDS = 60.0, 120.0
_MAX_REPLY_BYTES = 1 << 20


class NotServing(SiteError):
    """No gatekeeper is listening on the admin socket."""


class _StillStarting(SiteError):
    """The launcher is running, but the new gatekeeper is not listening yet."""


def settings_in_force(folder: Path) -> Settings:
    """Return the settings that a running site uses, or else those in gramway.toml.

    While a site runs, the file may differ from its settings, or be half edited.
    """
    if served.is_claimed(folder):
        return served.load(folder)
    try:
        return settings_file.load(folder)
    except SiteError as error:
        with suppress(SiteError):
            last = served.load(folder)
            log.warning("Warning: using the settings last served, because of %s", error)
            return last
        raise


def await_gatekeeper(folder: Path, other_than: int | None = None) -> Settings:
    """Wait for a gatekeeper whose pid is not `other_than`, and return its settings.

    Raises `SiteError`.
    """

    def check() -> Settings:
        settings = settings_in_force(folder)
        try:
            with as_gatekeeper(settings):
                pid = call(settings, "health")["pid"]
            if pid != other_than:
                # The launcher may have gone back to the old settings since they were read.
                return settings_in_force(folder)
        except NotServing:
            if not served.is_claimed(folder):
                raise
            with as_gatekeeper(settings):  # If the store is lost, no gatekeeper can start.
                if store_file.has_been_served(settings.state_folder):
                    store_file.check_present(settings.state_folder)
        raise _StillStarting("timed out waiting for the gatekeeper to start; see the site's log")

    pause = Backoff(0.05, 0.05)
    return retry(check, lambda error: isinstance(error, _StillStarting), _START_SECONDS, pause)


def call(
    settings: Settings, verb: str, seconds: float = _REPLY_SECONDS, /, **arguments: object
) -> Any:
    """Send a request to the gatekeeper, and return its result. Raises `SiteError`."""
    try:
        with ExitStack() as stack, socket.socket(socket.AF_UNIX) as connection:
            folder = linux.open_path(settings.state_folder)
            stack.callback(os.close, folder)
            connection.settimeout(seconds)
            connection.connect(socket_path(folder))
            connection.sendall(json.dumps([verb, arguments]).encode() + b"\n")
            reply = json.loads(connection.makefile("rb").readline(_MAX_REPLY_BYTES))
    except (FileNotFoundError, ConnectionError, ValueError):
        raise NotServing(
            f"the site is not being served; run gramway serve {settings.folder}"
        ) from None
    except TimeoutError:
        raise SiteError(
            "timed out waiting for the gatekeeper's reply; see the site's log"
        ) from None
    if "error" in reply:
        raise SiteError(reply["error"])
    return reply["result"]
