"""The user who runs a client: their proxy, and the CAs that they trust."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from gram.contacts import host_and_port, is_ssh
from gram.errors import Code, GramError
from gsi.credential import Credential, current_proxy
from gsi.errors import GsiError, TlsAlert
from gsi.names import one_line
from gsi.proxy import identity_of
from gsi.trust import TrustFolder


@dataclass(frozen=True)
class User:
    """A user's credential. One who has no proxy can still use SSH sites."""

    _proxy: Credential | GsiError  # The error says why there is no proxy.
    trust: TrustFolder

    @classmethod
    def from_environment(cls) -> Self:
        """Load the user's default proxy and trusted CAs."""
        try:
            return cls(current_proxy(), TrustFolder.default())
        except GsiError as error:
            return cls(error, TrustFolder(Path(os.devnull)))

    @property
    def proxy(self) -> Credential:
        """The user's proxy. Raises `GsiError` if there is none."""
        if isinstance(self._proxy, GsiError):
            raise self._proxy
        return self._proxy

    def at(self, host: str) -> "User":
        """Return the user as a site knows them. Raises `GsiError` or `GramError`."""
        if is_ssh(host):
            from clients.ssh.site import ssh_site

            return User(*ssh_site(host).credentials)
        self.proxy  # noqa: B018 - this raises if there is none
        return self

    @property
    def identity(self) -> str:
        return one_line(identity_of(self.proxy.chain))

    @contextmanager
    def translating_errors(self, host: str, port: int) -> Iterator[None]:
        """Turn each error of a connection to this host and port into a `GramError`."""
        where = host_and_port(host, port)
        try:
            yield
        except GsiError as error:
            raise GramError(Code.NOT_AUTHORIZED, str(error)) from None
        except TimeoutError:
            message = f"the connection to {where} timed out; try again, or tell the site's admin"
            raise GramError(Code.CONNECTION_BROKE, message) from None
        except TlsAlert as error:  # A stock site refuses a certificate with nothing but an alert.
            hint = "ask its admin whether it trusts your CA"
            message = f"{where} refused your proxy ({error}); {hint}"
            raise GramError(Code.NOT_AUTHORIZED, message) from None
        except ConnectionError as error:
            message = f"the connection to {where} broke ({error.strerror or error}); try again"
            raise GramError(Code.CONNECTION_BROKE, message) from None
