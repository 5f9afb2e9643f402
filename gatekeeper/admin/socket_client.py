"""The admin's end of the gatekeeper's socket: a line of JSON each way.

The socket is in the state folder, so only those who could change the store can reach it.
"""

import json
import logging
import os
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from common import linux
from gatekeeper.admin.state_access import as_gatekeeper
from gatekeeper.config import served, settings_file
from gatekeeper.config.settings import Settings
from gatekeeper.errors import SiteError
from gatekeeper.store import store_file

log = logging.getLogger(__name__)

_START_SECONDS, _ANSWER_SECONDS = 60.0, 120.0
_MAX_ANSWER_BYTES = 1 << 20


class NotServing(SiteError):
    pass


def socket_path(state_folder: int) -> str:
    """By a descriptor, since the folder's own path may be too long for a socket's address."""
    return f"{linux.descriptor_path(state_folder)}/admin.socket"


def settings_in_force(folder: Path) -> Settings:
    """While a site is served, these may differ from gramway.toml, which may be half edited."""
    if served.is_claimed(folder):
        return served.load(folder)
    try:
        return settings_file.load(folder)
    except SiteError as error:
        with suppress(SiteError):
            last = served.load(folder)
            log.warning("Warning: going by the settings last served, because of %s", error)
            return last
        raise


def await_gatekeeper(folder: Path, other_than: int | None = None) -> Settings:
    """Waits while one is being started, and gives its settings. Raises `SiteError`."""
    give_up_at = time.monotonic() + _START_SECONDS
    while time.monotonic() < give_up_at:
        try:
            with as_gatekeeper(settings := settings_in_force(folder)):
                pid = call(settings, "health")["pid"]
            if pid != other_than:
                return settings_in_force(folder)  # again, as a fall-back may have come between
        except NotServing:
            if not served.is_claimed(folder):
                raise
            with as_gatekeeper(settings):  # with no store, none can start or be reached
                if store_file.has_been_served(settings.state_folder):
                    store_file.check_present(settings.state_folder)
        time.sleep(0.05)  # a gatekeeper that is not yet there cannot tell us when it is
    raise SiteError("the site's gatekeeper does not start; see its log")


@contextmanager
def _connected(settings: Settings, seconds: float) -> Iterator[socket.socket]:
    with ExitStack() as stack, socket.socket(socket.AF_UNIX) as connection:
        stack.callback(os.close, folder := linux.open_path(settings.state_folder))
        connection.settimeout(seconds)
        connection.connect(socket_path(folder))
        yield connection


def call(
    settings: Settings, verb: str, seconds: float = _ANSWER_SECONDS, /, **arguments: object
) -> Any:
    """Raises `SiteError`."""
    try:
        with _connected(settings, seconds) as connection:
            connection.sendall(json.dumps([verb, arguments]).encode() + b"\n")
            answer = json.loads(connection.makefile("rb").readline(_MAX_ANSWER_BYTES))
    except (FileNotFoundError, ConnectionError, ValueError):
        raise NotServing(f"the site is not being served; run gramway serve {settings.folder}") from None
    except TimeoutError:
        raise SiteError("the gatekeeper does not answer; see the site's log") from None
    if "error" in answer:
        raise SiteError(answer["error"])
    return answer["result"]
