"""The requests that get tokens from an issuer: the device flow of RFC 8628, and the refresh."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from clients.tokens.logins import Session
from gsi import tokens
from gsi.errors import GsiError
from gsi.issuers import Document, IssuerClient, IssuerError, IssuerRefusal

_DEVICE_GRANT = "urn:ietf:params:oauth:grant-type:device_code"
_POLL_SECONDS, _CODE_SECONDS, _TOKEN_SECONDS = 5, 600, 300  # if the issuer names none
_LONGEST_MARGIN_SECONDS = 300
_LONGEST_LOGIN_SECONDS = 24 * 3600
_USER_ERRORS = {
    "access_denied": "the login was refused in the browser; run gramway login to try again",
    "expired_token": "the code expired before it was confirmed; run gramway login again",
}


def device_login(
    url: str, client_id: str, audience: str, scopes: Sequence[str], show: Callable[[Document], None]
) -> Session:
    """Log in. `show` gets the address and the code for the user. Raises `IssuerError`."""
    issuer = IssuerClient(url)
    metadata = issuer.metadata()
    if not (endpoint := metadata.get("device_authorization_endpoint")):
        raise IssuerError(f"{url} has no device flow; get a token there, and set BEARER_TOKEN_FILE")
    revocation_endpoint = metadata.get("revocation_endpoint", "")
    session = Session(
        url, client_id, audience, metadata.get("token_endpoint", ""), revocation_endpoint
    )
    try:
        offer = issuer.request(endpoint, _form(session, scope=" ".join(scopes)))
    except IssuerRefusal as refusal:
        if refusal.code != "invalid_scope":
            raise
        # A campus's issuer knows none of the grid's scopes.
        known = (
            scope for scope in scopes if scope in tokens.texts_in(metadata, "scopes_supported")
        )
        offer = issuer.request(endpoint, _form(session, scope=" ".join(known)))
    show(offer)
    return _with_tokens(session, _await_user(issuer, session, offer))


def _await_user(issuer: IssuerClient, session: Session, offer: Document) -> Document:
    code = _text_in(offer, "device_code", session)
    form = _form(session, grant_type=_DEVICE_GRANT, device_code=code)
    interval = _seconds_in(offer, "interval", _POLL_SECONDS)
    lifetime = min(_seconds_in(offer, "expires_in", _CODE_SECONDS), _LONGEST_LOGIN_SECONDS)
    deadline = time.monotonic() + lifetime
    error = IssuerError(_USER_ERRORS["expired_token"])
    while time.monotonic() < deadline:
        time.sleep(min(interval, lifetime))
        try:
            return issuer.request(session.token_endpoint, form)
        except IssuerRefusal as refusal:
            if refusal.code not in ("authorization_pending", "slow_down"):
                raise IssuerError(_USER_ERRORS.get(refusal.code, str(refusal))) from None
            interval += _POLL_SECONDS if refusal.code == "slow_down" else 0
        except IssuerError as outage:
            error, interval = outage, interval + _POLL_SECONDS
    raise error


def refreshed(session: Session) -> Session:
    """Return the session with a new access token. Raises `IssuerError`."""
    form = _form(session, grant_type="refresh_token", refresh_token=session.refresh_token)
    return _with_tokens(session, IssuerClient(session.issuer).request(session.token_endpoint, form))


def revoke(session: Session) -> bool:
    """Ask the issuer to cancel the refresh token. Return False if that may still be valid."""
    if not session.refresh_token:
        return True
    with suppress(IssuerError):
        form = {"client_id": session.client_id, "token": session.refresh_token}
        IssuerClient(session.issuer).request(session.revocation_endpoint, form)
        return True
    return False


def _form(session: Session, **values: str) -> dict[str, str]:
    """Return a request's fields. RFC 8707 calls the audience `resource`, but WLCG does not."""
    audience = dict.fromkeys(["audience", "resource"], session.audience)
    if not session.audience.startswith("https://"):  # A resource must be a URL.
        del audience["resource"]
    return {"client_id": session.client_id, **audience, **values}


def _with_tokens(session: Session, response: Document) -> Session:
    """Add an issuer's response. Its times are counted on this machine's clock."""
    token = response.get("access_token")
    if not (isinstance(token, str) and tokens.claims_in(token)):
        problem = f"{session.issuer} gave no JSON Web Token for {session.audience}"
        raise IssuerError(f"{problem}; tell the site's admin")
    try:
        token = tokens.checked_token(token, f"the response of {session.issuer}")
    except GsiError as error:
        raise IssuerError(str(error)) from None
    seconds, now = _seconds_in(response, "expires_in", _TOKEN_SECONDS), time.time()
    return replace(
        session,
        access_token=token,
        refresh_token=_text_in(response, "refresh_token", session) or session.refresh_token,
        expires_at=now + seconds,
        refresh_at=now + seconds - min(seconds / 2, _LONGEST_MARGIN_SECONDS),
    )


def _text_in(response: Document, name: str, session: Session) -> str:
    """Return a value that is to be sent back to the issuer, or "" if it is missing."""
    if not (text := str(response.get(name) or "")).isprintable():
        problem = f"{session.issuer} gave a {name} that is not printable text"
        raise IssuerError(f"{problem}; tell the issuer's admin")
    return text


def _seconds_in(response: Document, name: str, default: float) -> float:
    return tokens.time_in(response, name) or default
