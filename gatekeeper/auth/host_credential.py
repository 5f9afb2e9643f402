"""The host's certificate and key, which can be replaced while the site runs."""

import logging
from collections.abc import Callable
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


class Host:
    def __init__(self, site: Settings, read: Callable[[Path], bytes]) -> None:
        self._paths = (site.host_certificate, site.host_key)
        self._name = site.host
        self._files = FileCache(read)
        self._tried: object = None
        self._complaint = ""
        self._load()

    def context(self) -> SSL.Context:
        """The two files are replaced one by one, so a bad pair leaves the last good one."""
        try:
            self._load()
        except (SiteError, GsiError) as error:
            if self._complaint != str(error):
                log.warning("keeping the old host certificate: %s", error)
            self._complaint = str(error)
        return self._context

    def has_name(self, name: str) -> bool:
        return name.lower() == self._name.lower() or is_for_host(self._certificate, name)

    def _load(self) -> None:
        try:
            contents = {path: self._files.get(path) for path in self._paths}
        except OSError as error:
            raise SiteError(f"cannot read {error.filename}: {error.strerror}; restore it") from None
        if contents != self._tried:
            self._tried = contents
            credential = pair_from_pem(contents)
            self._context = new_context(credential)
            offer_http(self._context)
            self._certificate = credential.certificate
            self.expires_at = credential.expires.timestamp()
            self.subject = one_line(credential.certificate.subject)
            self._complaint = ""
            if not is_for_host(credential.certificate, self._name):
                log.warning(
                    "the host certificate is not for %s, so clients will refuse it", self._name
                )
