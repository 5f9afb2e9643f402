"""Serving files and consoles to a site that cannot connect to this machine."""

import secrets
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from clients.transport.https_client import Api
from gass.relay import relay_url
from gram.errors import GramError
from gsi.channel import TlsChannel
from gsi.listener import MAX_CONNECTIONS

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 2.0


class Relay:
    """As a `Listener`, but its connections go outward."""

    def __init__(
        self, api: Api, serve: Callable[[TlsChannel], None], name: str | None = None
    ) -> None:
        self._source, self._api, self._serve = api, api.another(), serve
        self._name = name or secrets.token_hex(16)
        self.url = relay_url(self._name)
        self._places, self._closed = threading.Semaphore(MAX_CONNECTIONS), threading.Event()
        threading.Thread(target=self._keep_offering, daemon=True).start()

    def _keep_offering(self) -> None:
        pause = _FIRST_PAUSE_SECONDS
        while not self._closed.is_set():
            self._api.user = self._source.user  # whose proxy may have been renewed
            try:
                self._offer()
                self._api.take_spare_of(self._source)
                pause = _FIRST_PAUSE_SECONDS
            except GramError:
                self._closed.wait(pause)  # a site that is down cannot tell us when it is back
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _offer(self) -> None:
        upgrade = {"Upgrade": "gass", "Connection": "Upgrade"}
        with self._api.exchange("POST", f"/relays/{self._name}", {}, upgrade) as answer:
            if answer.status != 101:
                answer.json()
                return
            self._places.acquire()
            threading.Thread(target=self._converse, args=[answer.take_over()], daemon=True).start()

    def _converse(self, channel: TlsChannel) -> None:
        with channel, suppress(OSError):
            try:
                if not self._closed.is_set():
                    self._serve(channel)
            finally:
                self._places.release()

    def close(self) -> None:
        self._closed.set()
        self._api.retire()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
