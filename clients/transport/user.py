"""The user who runs a client: their proxy or token, and the CAs that they trust."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Self

from clients.settings import LOGIN_METHODS, user_settings
from clients.tokens.discovery import discover
from clients.tokens.site_token import SiteToken
from clients.transport.index import contact_named
from gram.contacts import host_and_port, is_ssh
from gram.errors import Code, GramError
from gram.job_json import Json, format_iso_time
from gsi import tokens
from gsi.credential import Credential, current_proxy, default_proxy_path
from gsi.errors import GsiError, TlsAlert
from gsi.names import one_line
from gsi.proxy import identity_of, voms_extension
from gsi.trust import TrustFolder
from rsl.errors import quoted

_RELOAD_BEFORE = timedelta(minutes=5)  # longer than one wait for a job's next update


@dataclass(frozen=True)
class User:
    """A user's credentials. `at` chooses the one for a site."""

    _proxy: Credential | GsiError  # The error says why there is no proxy.
    _trust: TrustFolder | GsiError
    token_file: Path | None = None  # a token to use at every site
    finds_tokens: bool = False  # whether logins and discovered tokens count
    token: SiteToken | None = None  # It is set by `at`, if the user shows that site a token.
    _chosen: dict[tuple[str, int], SiteToken | None] = field(default_factory=dict, compare=False)

    @classmethod
    def from_environment(cls, trust: Path | None = None, token_file: Path | None = None) -> Self:
        """Load the user's default proxy, if any, and the CAs in `trust` or in their usual place."""
        proxy: Credential | GsiError
        folder: TrustFolder | GsiError
        try:
            proxy = current_proxy()
        except GsiError as error:
            proxy = error
        try:
            folder = TrustFolder(trust) if trust else TrustFolder.default(may_be_empty=True)
        except GsiError as error:
            folder = error
        return cls(proxy, folder, token_file, finds_tokens=True)

    @property
    def proxy(self) -> Credential:
        """The user's proxy. Raises `GsiError` if there is none, or if a token is in use."""
        if self.token:
            site = self.token.login_file.address
            raise GsiError(f"this needs a proxy, but you use a token at {site}; see gramway whoami")
        if isinstance(self._proxy, GsiError):
            raise self._proxy
        return self._proxy

    @property
    def trust(self) -> TrustFolder:
        """The CAs that the user trusts besides the system's. Raises `GsiError`."""
        if isinstance(self._trust, GsiError):
            raise self._trust
        return self._trust

    def at(self, host: str, port: int | None) -> "User":
        """Return the user as a site knows them. Raises `GsiError` or `GramError`.

        `port` is that of the gatekeeper, or None for a job at a stock site.
        """
        if is_ssh(host):
            from clients.ssh.site import ssh_site

            return User(*ssh_site(host).credentials)
        if port and (host, port) not in self._chosen:  # A choice lasts, and so does the identity.
            self._chosen[host, port] = self.token_for(host, port)
        token = self._chosen[host, port] if port else None
        user = self if token is self.token else replace(self, token=token)
        if not token and isinstance(self._proxy, GsiError):
            hint = f"; if the site takes tokens, run gramway login {host_and_port(host, port or 0)}"
            raise GsiError(f"{self._proxy}{'' if self._has_proxy_file or not port else hint}")
        user.trust  # noqa: B018 - this raises if $X509_CERT_DIR is wrong
        return user

    def with_proxy(self, proxy: Credential) -> Self:
        """Return the user with a renewed proxy. Raises `GsiError` if it is someone else's."""
        if identity_of(proxy.chain) != identity_of(self.proxy.chain):
            raise GsiError(f"the new proxy is not that of {self.identity}")
        return replace(self, _proxy=proxy)

    def token_for(self, host: str, port: int) -> SiteToken | None:
        """Choose a token, or with None the proxy. Even an expired proxy precedes discovery."""
        if self.token_file:
            return SiteToken(host, port, self.token_file)
        if not self.finds_tokens or (method := _chosen_method(host, port)) == "proxy":
            return None
        token = SiteToken(host, port)
        if token.is_from_login or method == "token":
            return token
        return None if self._has_proxy_file or not discover() else token

    @property
    def _has_proxy_file(self) -> bool:
        return isinstance(self._proxy, Credential) or os.path.lexists(default_proxy_path())

    @property
    def identity(self) -> str:
        return one_line(identity_of(self.proxy.chain))

    def describe(self) -> Json:
        """Describe the token or the proxy that `at` has chosen."""
        if not self.token:
            origin, expiry = f"the proxy {default_proxy_path()}", self.proxy.expires.timestamp()
            return {
                "identity": self.identity,
                "credential": origin,
                "expires": format_iso_time(expiry),
            }
        found = self.token.current()
        claims = tokens.claims_in(found.text)
        expiry_time = tokens.time_in(claims, "exp")
        return {
            "identity": self.token.identity,
            "credential": found.origin,
            "expires": expiry_time and format_iso_time(expiry_time),
            "scopes": tokens.scopes_in(claims),
        }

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
            if self.token:
                raise takes_no_tokens(where) from None
            hint = "ask its admin whether it trusts your CA"
            message = f"{where} refused your proxy ({error}); {hint}"
            raise GramError(Code.NOT_AUTHORIZED, message) from None
        except ConnectionError as error:
            message = f"the connection to {where} broke ({error.strerror or error}); try again"
            raise GramError(Code.CONNECTION_BROKE, message) from None


def has_expiring_attributes(proxy: Credential) -> bool:
    """True if a proxy's VOMS attributes are about to end, as they often do before the proxy."""
    if not voms_extension(proxy.chain):
        return False
    from gsi import voms  # It is slow to import.

    with suppress(GsiError):
        return any(
            item.expires < datetime.now(UTC) + _RELOAD_BEFORE
            for item in voms.certificates_in(proxy.chain)
        )
    return False


def _chosen_method(host: str, port: int) -> str:
    """Return "proxy" or "token" if the user's settings name one for a site, or else ""."""
    if (method := os.environ.get("GRAMWAY_LOGIN", "").strip().lower()) not in LOGIN_METHODS:
        raise GramError(Code.IO, f'GRAMWAY_LOGIN is {quoted(method)}; set it to "proxy" or "token"')
    for name, section in () if method else user_settings().sites.items():
        contact = contact_named(name) if section.login else None
        if contact and (contact.host.lower(), contact.port) == (host.lower(), port):
            return section.login
    return method


def takes_no_tokens(address: str) -> GramError:
    message = f"{address} takes no tokens, since it speaks only GRAM; run grid-proxy-init"
    return GramError(Code.NOT_AUTHORIZED, message)
