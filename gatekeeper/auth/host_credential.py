"""The host's certificate and key, which can be replaced while the site runs."""

import logging
import time
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

from OpenSSL import SSL

from gatekeeper.ca.key_pairs import pair_from_pem
from gatekeeper.config.settings import Settings
from gatekeeper.errors import SiteError
from gsi.errors import GsiError
from gsi.files import FileCache
from gsi.hostname import is_for_host
from gsi.names import one_line
from gsi.tls import new_context, offer_http

log = logging.getLogger(__name__)

_REREAD_SECONDS = 5


class HostCredential:
    """The host's certificate and key. They are loaded again whenever their files change."""

    def __init__(self, settings: Settings, read: Callable[[Path], bytes]) -> None:
        self._paths = (settings.host_certificate, settings.host_key)
        self._name = settings.host
        self._files = FileCache(read)
        self._read_periodically = lru_cache(len(self._paths))(lambda path, _period: read(path))
        self._last_contents: object = None
        self._logged_error = ""
        self._load()

    def context(self) -> SSL.Context:
        """Return the TLS context for the newest valid pair of certificate and key.

        An admin replaces the two files one after the other, so for a moment they may not match.
        """
        try:
            self._load()
        except (SiteError, GsiError) as error:
            if self._logged_error != str(error):
                log.warning("keeping the old host certificate: %s", error)
            self._logged_error = str(error)
        return self._context

    def has_name(self, name: str) -> bool:
        return name.lower() == self._name.lower() or is_for_host(self._certificate, name)

    def _content_of(self, path: Path) -> bytes:
        try:
            return self._files.get(path)
        except PermissionError:  # Only root can see the files of an ACME client change.
            return self._read_periodically(path, time.monotonic() // _REREAD_SECONDS)

    def _load(self) -> None:
        try:
            contents = {path: self._content_of(path) for path in self._paths}
        except OSError as error:
            raise SiteError(f"cannot read {error.filename}: {error.strerror}; restore it") from None
        if contents != self._last_contents:
            self._last_contents = contents
            credential = pair_from_pem(contents)
            self._context = new_context(credential)
            offer_http(self._context)
            self._certificate = credential.certificate
            self.expires_at = credential.expires.timestamp()
            self.subject = one_line(credential.certificate.subject)
            self._logged_error = ""
            if not is_for_host(credential.certificate, self._name):
                log.warning(
                    "the host certificate is not for %s, so clients will refuse it", self._name
                )
