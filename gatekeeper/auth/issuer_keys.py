"""The public keys of an issuer. They are fetched in a thread, and saved for the next start."""

import json
import logging
import math
import threading
import time
from contextlib import suppress
from pathlib import Path

from gatekeeper.auth.key_sets import Keys, fetch_key_set, read_keys_file, usable_keys
from gatekeeper.config.mapping import Issuer
from gatekeeper.errors import SiteError
from gatekeeper.net.reactor import Reactor, pause
from gatekeeper.net.waiters import Waiters
from gram.errors import Code, GramError
from gsi.files import FileCache, write_durably
from gsi.issuers import TIMEOUT_SECONDS

log = logging.getLogger(__name__)

FORMAT = 1
REFRESH_SECONDS = 6 * 3600
KEEP_SECONDS = 2 * 86400  # how long keys are used after they were last fetched
DEMAND_SECONDS = 10  # Tokens with unknown keys cause at most one fetch in this time.

_CHECK_SECONDS = 60


class KeysInFile:
    """The keys of an issuer that has a `keys_file`. Changes to the file apply at once."""

    def __init__(self, path: Path) -> None:
        self._path, self._files = path, FileCache(read_keys_file)

    async def keys_for(self, key_id: str) -> Keys:
        if error := self.error():
            log.error("%s", error)
            raise GramError(
                Code.SITE_FAULT, "the site cannot read your issuer's keys; tell its admin"
            )
        return self._files.get(self._path)

    def error(self) -> str:
        """Return why no token of this issuer can be checked, or else ""."""
        try:
            self._files.get(self._path)
        except (OSError, SiteError) as error:
            return str(error)
        return ""


class FetchedKeys:
    """The keys of an issuer that publishes them. At most one fetch is in progress."""

    def __init__(self, reactor: Reactor, issuer: Issuer, state_folder: Path) -> None:
        self._reactor, self._issuer, self._fetches = reactor, issuer, Waiters(reactor)
        self._path = state_folder / f"keys.{issuer.name}.json"
        self._keys: Keys = {}
        self._fetched_at = self._demanded_at = -math.inf
        self._is_fetching, self._error = False, ""
        with suppress(OSError, ValueError, LookupError, TypeError):  # They can be fetched again.
            saved = json.loads(self._path.read_bytes())
            if (saved["format"], saved["url"]) == (FORMAT, issuer.url):
                self._keys, self._fetched_at = usable_keys(saved["set"]), float(saved["fetched_at"])

    async def keep_fresh(self) -> None:
        while True:
            if self._age >= REFRESH_SECONDS:
                self._start_fetch()
            await pause(self._reactor, _CHECK_SECONDS)

    async def keys_for(self, key_id: str) -> Keys:
        """Return the keys. If this one is unknown, the issuer may have a new key, so ask it."""
        if key_id not in self._keys or self._age >= KEEP_SECONDS:
            if (
                not self._is_fetching
                and self._reactor.seconds() >= self._demanded_at + DEMAND_SECONDS
            ):
                self._demanded_at = self._reactor.seconds()
                self._start_fetch()
            if self._is_fetching:
                await self._fetches.wait(self, TIMEOUT_SECONDS)
        if self._age >= KEEP_SECONDS:
            problem = f"the site cannot fetch the keys of {self._issuer.url} to check your token"
            raise GramError(Code.SITE_FAULT, f"{problem}; try later, or tell its admin")
        return self._keys

    def error(self) -> str:
        """Return why no token of this issuer can be checked, or else ""."""
        return self._error if self._age >= KEEP_SECONDS else ""

    @property
    def _age(self) -> float:
        return abs(time.time() - self._fetched_at)

    def _start_fetch(self) -> None:
        if not self._is_fetching:
            self._is_fetching = True
            # The reactor's own threads would make the gatekeeper wait for a silent issuer at exit.
            threading.Thread(target=self._fetch, daemon=True).start()

    def _fetch(self) -> None:
        keys, message = None, f"cannot fetch the keys of {self._issuer.url}"
        try:
            key_set = fetch_key_set(self._issuer)
            keys = usable_keys(key_set)
            saved = {"format": FORMAT, "url": self._issuer.url, "fetched_at": time.time()}
            write_durably(self._path, json.dumps(saved | {"set": key_set}).encode())
        except SiteError as error:
            message = str(error)
        except OSError as error:
            log.error("cannot save %s: %s", self._path, error.strerror)
        finally:
            self._reactor.callFromThread(self._finish_fetch, keys, "" if keys else message)

    def _finish_fetch(self, keys: Keys | None, error: str) -> None:
        if keys:
            self._keys, self._fetched_at = keys, time.time()
        elif error != self._error:
            log.warning("%s", error)
        self._is_fetching, self._error = False, error
        self._fetches.notify(self)
