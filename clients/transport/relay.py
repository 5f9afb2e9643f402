"""The relay, which serves files and consoles to a site that cannot connect to this machine."""

import secrets
import threading
from collections.abc import Callable
from contextlib import suppress

from clients.transport.https_client import HttpsClient
from common.retry import Backoff
from gass.relay import relay_url
from gram.errors import GramError
from gsi.channel import TlsChannel
from gsi.listener import MAX_CONNECTIONS

_BACKOFF = Backoff(first=0.1, longest=2.0)


class Relay:
    """A server like a `Listener`, except that it opens its connections to the site itself."""

    def __init__(
        self, api: HttpsClient, serve: Callable[[TlsChannel], None], name: str | None = None
    ) -> None:
        self._source, self._api, self._serve = api, api.clone(), serve
        self._name = name or secrets.token_hex(16)
        self.url = relay_url(self._name)
        self._slots, self._closed = threading.Semaphore(MAX_CONNECTIONS), threading.Event()
        threading.Thread(target=self._keep_offering, daemon=True).start()

    def _keep_offering(self) -> None:
        failures = 0
        while not self._closed.is_set():
            self._api.user = self._source.user  # The proxy may have been renewed.
            try:
                self._offer()
                self._api.take_idle_from(self._source)
                failures = 0
            except GramError:
                self._closed.wait(_BACKOFF.pause(failures))
                failures += 1

    def _offer(self) -> None:
        """Open a connection that waits at the site, and serve it if the site starts to use it."""
        upgrade = {"Upgrade": "gass", "Connection": "Upgrade"}
        with self._api.exchange("POST", f"/relays/{self._name}", {}, upgrade) as response:
            if response.status != 101:
                response.json()
                return
            self._slots.acquire()
            threading.Thread(target=self._handle, args=[response.take_over()], daemon=True).start()

    def _handle(self, channel: TlsChannel) -> None:
        with channel, suppress(OSError):
            try:
                if not self._closed.is_set():
                    self._serve(channel)
            finally:
                self._slots.release()

    def close(self) -> None:
        self._closed.set()
        self._api.retire()
