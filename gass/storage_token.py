"""A job's token for storage, and the rule for which servers may see it."""

import re
import time
from collections.abc import Sequence
from typing import NamedTuple

from gass.relay import is_relayed
from gram.locations import Url
from gsi import tokens


class StorageToken(NamedTuple):
    text: str = ""  # It is empty if the job has no token.
    hosts: Sequence[str] = ()  # the request's `storage_hosts`

    def is_for(self, url: Url) -> bool:
        """True if the URL has HTTPS, and `hosts` or else the token's audience names its server."""
        if not self.text or url.scheme != "https" or is_relayed(url):
            return False
        server = tokens.audiences_of(url.host, url.port)[0].removeprefix("https://")
        return any(
            name.endswith(host[1:]) if host.startswith("*.") else name == host
            for host in map(str.lower, self.hosts or self.audience_servers)
            for name in (server, server.rpartition(":")[0])
        )

    @property
    def audience_servers(self) -> list[str]:
        """The HOST or HOST:PORT of each audience that is the URL of a server."""
        audiences = tokens.texts_in(tokens.claims_in(self.text), "aud")
        return [found[1] for text in audiences if (found := re.match("https://([^/*?]+)/?$", text))]

    @property
    def expiry(self) -> float | None:
        """The Unix time at which the token expires, or None if only its issuer knows that."""
        return tokens.time_in(tokens.claims_in(self.text), "exp")

    def expiry_error(self) -> str:
        """Return a message if the token has expired, or else ""."""
        if (expiry := self.expiry) is None or time.time() < expiry:
            return ""
        return f"the storage token expired at {tokens.format_time(expiry)}"
