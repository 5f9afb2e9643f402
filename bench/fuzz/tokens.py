"""The target for bearer tokens, key sets, saved logins and an issuer's responses.

The first line of an input says which of them follows. No request leaves the process.
"""

import base64
import io
import json
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import jwt

from bench.fuzz import FOLDER
from clients.tokens import oauth
from clients.tokens.logins import LoginFile, SavedLogin, Session
from clients.tokens.site_token import SiteToken
from gatekeeper.auth.key_sets import Keys, read_keys_file, usable_keys
from gatekeeper.auth.rights import rights_of_token
from gatekeeper.auth.token_check import InvalidToken, UnverifiedToken
from gatekeeper.config.mapping import Caller, Issuer
from gatekeeper.errors import SiteError
from gram.errors import GramError
from gsi import tokens
from gsi.credential import new_key
from gsi.gridmap import is_writable
from gsi.issuers import IssuerClient, IssuerError
from lab.issuer import LabIssuer
from rsl.errors import is_plain_text

_HOST, _PORT = "site.invalid", 2119
_SITE = f"https://{_HOST}:{_PORT}"
_LAB = LabIssuer()
_LAB.keys["rsa"] = new_key()
_ISSUER = Issuer(name="lab", url=_LAB.url, audience=(_SITE,), client_id="cli")
_KEYS = usable_keys(json.loads(_LAB.key_set()))
_TOKEN = _LAB.token(_SITE, exp=9e9)
_FILE = FOLDER / "input"


@cache
def _login_file() -> LoginFile:
    os.environ["XDG_STATE_HOME"] = str(FOLDER / "state")
    os.environ["BEARER_TOKEN"] = _TOKEN  # This keeps discovery away from the user's own token.
    file = LoginFile(f"{_HOST}:{_PORT}")
    with file.locked():
        file.write(SavedLogin())
    return file


def fuzz(data: bytes) -> None:
    kind, _, rest = data.partition(b"\n")
    _login_file().path.write_text('{"format": 1, "session": null, "allowed_audiences": []}')
    readers = {b"sign": _sign, b"keys": _read_keys, b"login": _read_login, b"issuer": _log_in}
    readers.get(kind, _read_raw)(rest)


def _verified(text: str, keys: Keys = _KEYS) -> Caller | None:
    try:
        return UnverifiedToken.parse(text, [_ISSUER]).verify(keys)
    except InvalidToken as refusal:
        assert is_plain_text(str(refusal))  # noqa: PT017
        return None


def _show_to_site(file_content: bytes | None) -> None:
    """Check that a client would show only a well-formed token, and only to its audience."""
    _FILE.write_bytes(file_content or b"")
    with suppress(GramError):
        source = SiteToken(_HOST, _PORT, None if file_content is None else _FILE)
        text = source.current().text
        assert tokens.checked_token(text, "the token") == text
        allowed = [_SITE, *source.login_file.read().allowed_audiences]
        audiences = tokens.texts_in(tokens.claims_in(text), "aud")
        assert audiences
        assert all(audience in allowed for audience in audiences)


def _read_raw(data: bytes) -> None:
    if _verified(text := data.decode("latin-1")):  # Any other claims would be a forgery.
        assert tokens.claims_in(text) == tokens.claims_in(_TOKEN)
    _show_to_site(data)


def _encoded(data: bytes) -> bytes:
    return base64.urlsafe_b64encode(data).rstrip(b"=")


def _sign(data: bytes) -> None:
    """Sign a line as the header and the rest as the claims, and check what the site accepts."""
    header, _, payload = data.partition(b"\n")
    start = b".".join(map(_encoded, [header, payload]))
    algorithm, kid = ("RS256", "rsa") if b"RS256" in header else ("ES256", "k1")
    signature = jwt.get_algorithm_by_name(algorithm).sign(start, _LAB.keys[kid])
    token, now = start + b"." + _encoded(signature), time.time()
    _show_to_site(token)
    if not (caller := _verified(token.decode())):
        return
    claims = json.loads(payload)
    audiences = claims["aud"] if isinstance(claims["aud"], list) else [claims["aud"]]
    assert any(name in audiences for name in (_SITE, *tokens.WILDCARD_AUDIENCES))
    assert claims["iss"] == _LAB.url
    assert claims.get("nbf", 0) - 120 < now < claims["exp"]
    assert caller.identity.startswith(f"{_LAB.url},")
    assert is_writable(caller.identity)
    assert Caller.from_json(json.loads(json.dumps(asdict(caller)))) == caller
    rights_of_token(caller)


def _read_keys(data: bytes) -> None:
    _FILE.write_bytes(data)
    try:
        keys = read_keys_file(_FILE)
    except SiteError:
        return
    for kid, key in keys.items():
        assert isinstance(kid, str)
        assert not hasattr(key.key, "sign")  # It is public.
        for own in _LAB.keys:
            if _verified(_LAB.token(_SITE, own), {own: key}):
                assert key.key == _LAB.keys[own].public_key()


class _ScriptedIssuer(IssuerClient):
    """An issuer that gives one response for each line, which has a status and then a body."""

    def __init__(self, lines: list[bytes]) -> None:
        self.url, self._lines, self.seconds = _LAB.url, iter(lines), 0.0
        self._opener = SimpleNamespace(open=self._open)  # type: ignore[assignment]

    def _open(self, *_: object, **__: object) -> SimpleNamespace:
        line = next(self._lines, b'400 {"error": "access_denied"}')
        status, _space, body = line.replace(b"TOKEN", _TOKEN.encode()).partition(b" ")
        stream = io.BytesIO(body)
        return SimpleNamespace(status=int(status), read1=stream.read1, close=stream.close)

    def sleep(self, seconds: float) -> None:
        assert seconds <= 24 * 3600
        self.seconds += seconds


def _read_login(data: bytes) -> None:
    _login_file().path.write_bytes(data.replace(b"TOKEN", _TOKEN.encode()))
    issuer = _ScriptedIssuer([b'200 {"access_token": "TOKEN"}'])
    with patch.object(oauth, "IssuerClient", lambda _: issuer):
        _show_to_site(None)


def _log_in(data: bytes) -> None:
    issuer = _ScriptedIssuer(data.splitlines())
    clock = SimpleNamespace(time=time.time, monotonic=lambda: issuer.seconds, sleep=issuer.sleep)
    with patch.multiple(oauth, IssuerClient=lambda _: issuer, time=clock), suppress(IssuerError):
        session = oauth.device_login(_LAB.url, "cli", _SITE, ["openid"], lambda _: None)
        _login_file().write(SavedLogin(session))
        assert _login_file().read().session == session
        oauth.revoke(oauth.refreshed(session))


def seeds() -> Iterator[bytes]:
    yield from (f"raw\n{_TOKEN}".encode(), f"keys\n{_LAB.key_set()}".encode())
    for key in json.loads(_LAB.key_set())["keys"]:
        more = {"use": "sig", "alg": "RS256" if key["kty"] == "RSA" else "ES256", "d": "AQ"}
        yield f"keys\n{json.dumps({'keys': [key | more]}, indent=0)}".encode()
    common = {"iss": _LAB.url, "sub": "ada", "aud": _SITE, "exp": 9000000000, "nbf": 1}
    variants: list[tuple[tokens.Claims, tokens.Claims]] = [
        ({}, {"wlcg.ver": "1.0", "iat": 1.5, "jti": "a", "wlcg.groups": ["/cms"]}),
        ({}, {"ver": "scitoken:2.0", "aud": ["ANY"], "scope": "condor:/READ compute.create"}),
        ({"alg": "RS256", "kid": "rsa", "typ": "at+jwt"}, {"groups": "staff", "nonce": "n"}),
        ({"crit": ["b64"], "b64": False}, {"aud": "cli", "at_hash": "h"}),
    ]
    for header, claims in variants:
        head = json.dumps({"alg": "ES256", "kid": "k1"} | header)
        yield f"sign\n{head}\n{json.dumps(common | claims, indent=0)}".encode()
    url = f"{_LAB.url}/oauth"
    for refresh_at in (1, 9e9):
        session = Session(_LAB.url, "cli", _SITE, url, url, "TOKEN", "r", 9e9, refresh_at)
        saved = {"format": 1, **asdict(SavedLogin(session, ("ANY",)))}
        yield f"login\n{json.dumps(saved, indent=0)}".encode()
    endpoints = {
        f"{name}_endpoint": url for name in ("device_authorization", "token", "revocation")
    }
    responses: list[tuple[int, object]] = [
        (200, {"issuer": _LAB.url, "scopes_supported": ["openid"], **endpoints}),
        (400, {"error": "invalid_scope", "error_description": "no"}),
        (200, {"device_code": "c", "interval": 1, "expires_in": 60}),
        (400, {"error": "slow_down"}),
        (200, {"access_token": "TOKEN", "refresh_token": "r", "expires_in": 300}),
        (200, {"access_token": "TOKEN"}),
    ]
    yield "\n".join(["issuer", *(f"{n} {json.dumps(body)}" for n, body in responses)]).encode()
