"""The token that a user shows to one site, and the rule for which tokens the site may see."""

import shlex
import time
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from clients.tokens.discovery import FoundToken, discover
from clients.tokens.logins import LoginFile, SavedLogin, Session
from gram.contacts import host_and_port
from gram.errors import Code, GramError
from gsi import tokens
from gsi.errors import GsiError
from rsl.errors import printable

_RETRY_SECONDS = 10.0  # between refreshes that fail, while the old token is still valid


class SiteToken:
    """The source of the token for one site. Its methods raise `GramError`.

    The token is read again for each request, since a login or an agent renews it. It must stay
    the token of one identity.
    """

    def __init__(self, host: str, port: int, file: Path | None = None) -> None:
        """Use the token in `file`, or else that of the user's login, or else a discovered one."""
        self.host, self.port, self._file = host, port, file
        self.login_file = LoginFile(host_and_port(host, port))
        self.is_from_login = not file and bool(self.login_file.read().session)
        self.identity, self._retry_at = "", 0.0

    def current(self) -> FoundToken:
        """Return a token that the site may see."""
        login = self.login_file.read()
        found = self._from_login(login) if self.is_from_login else self._from_elsewhere()
        if not (claims := tokens.claims_in(found.text)):
            problem = f"{found.origin} holds no JSON Web Token, so its audience is unknown"
            raise _refusal(f"{problem}; run gramway login {self.login_file.address}")
        self.check_audiences(tokens.texts_in(claims, "aud"), login, f"the token in {found.origin}")
        identity = tokens.identity_of(str(claims.get("iss")), str(claims.get("sub")))
        if self.identity not in ("", identity):
            change = f"{found.origin} now has the token of {identity}, not of {self.identity}"
            raise _refusal(f"{change}; start the command again")
        self.identity = identity
        return found

    def check_audiences(self, audiences: Iterable[str], login: SavedLogin, subject: str) -> None:
        """Refuse a token that the site could use elsewhere, unless the user has allowed that."""
        own, site = tokens.audiences_of(self.host, self.port), self.login_file.address
        if not (named := list(audiences)):
            raise _refusal(f"{subject} has no audience; get one for {own[0]}")
        for other in (name for name in named if name not in (*own, *login.allowed_audiences)):
            command = f"gramway allow-audience {site} {shlex.quote(other[:300])}"
            raise _refusal(
                f"{subject} has the audience {other[:300]}, so {site} could use it at other "
                f"servers; get a token for {own[0]} alone, or if you trust the site, run: {command}"
            )

    def _from_elsewhere(self) -> FoundToken:
        try:
            file = self._file
            found = FoundToken(tokens.read_token(file), str(file)) if file else discover()
        except GsiError as error:
            raise _refusal(str(error)) from None
        if not found:
            hint = f"run gramway login {self.login_file.address}, or set BEARER_TOKEN_FILE"
            raise _refusal(f"no token found; {hint}")
        return found

    def _from_login(self, login: SavedLogin) -> FoundToken:
        session = self._session_in(login)
        if self._is_due(session):
            with self.login_file.locked():
                login = self.login_file.read()  # Another command may have refreshed it.
                if self._is_due(session := self._session_in(login)):
                    session = self._refreshed(session)
                    self.login_file.write(replace(login, session=session))
        return FoundToken(session.access_token, "your login")

    def _session_in(self, login: SavedLogin) -> Session:
        if not login.session:
            raise _refusal(f"you have logged out; run gramway login {self.login_file.address}")
        return login.session

    def _is_due(self, session: Session) -> bool:
        return time.time() >= min(max(session.refresh_at, self._retry_at), session.expires_at)

    def _refreshed(self, session: Session) -> Session:
        """Return the session with a new token, or unchanged if the old one can still be used."""
        from clients.tokens import oauth  # Its imports are slow, and most commands need no refresh.
        from gsi.issuers import IssuerError, IssuerRefusal

        hint = f"run gramway login {self.login_file.address}"
        error = _refusal(f"your login has expired; {hint}")
        try:
            if session.refresh_token:
                return oauth.refreshed(session)
        except IssuerRefusal as refusal:
            error = _refusal(f"your login has expired, since {refusal}; {hint}")
        except IssuerError as outage:
            message = f"your token has expired and cannot be refreshed: {outage}; try again later"
            error = GramError(Code.CANNOT_CONNECT, message)
        if time.time() >= session.expires_at:
            raise error
        self._retry_at = time.time() + _RETRY_SECONDS
        return session


def _refusal(message: str) -> GramError:
    return GramError(Code.NOT_AUTHORIZED, printable(message))
