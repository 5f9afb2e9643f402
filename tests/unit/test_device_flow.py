"""The device flow with the replies that `oidc-provider` cannot be made to give."""

import json
from dataclasses import replace
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl

import pytest

from clients.tokens import oauth
from clients.tokens.logins import LoginFile, SavedLogin, Session
from gram.errors import GramError
from gsi.issuers import IssuerClient, IssuerError
from lab.issuer import LabIssuer

URL = "https://issuer.invalid"
TOKEN = LabIssuer().token("https://site:2119")
SESSION = Session(URL, "cli", "https://site:2119", URL, URL, TOKEN, "refresh", 2.0, 1.0)


def test_a_login_drops_unknown_scopes_and_slows_down_when_it_is_told_to(public_ca, monkeypatch):
    forms, pauses, token = [], [], LabIssuer().token("https://site:2119")
    replies = [
        (400, {"error": "invalid_scope"}),
        (200, {"device_code": "code", "interval": 1}),
        (400, {"error": "authorization_pending"}),
        (400, {"error": "slow_down"}),
        (503, {}),
        (200, {"access_token": token}),
    ]

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            endpoints = dict.fromkeys(["device_authorization_endpoint", "token_endpoint"], url)
            self.reply(200, {"issuer": url, "scopes_supported": ["email", "openid"], **endpoints})

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            forms.append(dict(parse_qsl(body.decode())))
            self.reply(*replies.pop(0))

        def reply(self, status, document):
            self.send_response(status)
            self.send_header("Content-Length", len(body := json.dumps(document).encode()))
            self.end_headers()
            self.wfile.write(body)

    monkeypatch.setenv("SSL_CERT_FILE", str(public_ca.file))
    monkeypatch.setattr(oauth.time, "sleep", pauses.append)
    with public_ca.serving(Handler) as url:
        scopes = "openid", "compute.read"
        session = oauth.device_login(url, "cli", "https://site:2119", scopes, lambda _: None)
    assert [form["scope"] for form in forms[:2]] == ["openid compute.read", "openid"]
    assert (session.access_token, pauses) == (token, [1, 1, 6, 11])
    assert {(form["audience"], form["resource"]) for form in forms} == {("https://site:2119",) * 2}


def log_in(monkeypatch, **changes):
    """Log in at an issuer that gives one response to every request, and return the pauses."""
    pauses, response = [], {"issuer": URL, "device_authorization_endpoint": URL}
    response |= {"device_code": "code", "access_token": TOKEN, **changes}
    monkeypatch.setattr(IssuerClient, "request", lambda *_: response)
    monkeypatch.setattr(oauth.time, "sleep", pauses.append)
    oauth.device_login(URL, "cli", "https://site:2119", ["openid"], lambda _: None)
    return pauses


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"device_code": "\ud800"}, "gave a device_code that is not printable text"),
        ({"refresh_token": "\ud800"}, "gave a refresh_token that is not printable text"),
        ({"access_token": f"!{TOKEN}"}, "does not hold a token"),
    ],
)
def test_an_unusable_value_is_an_error_of_the_issuer(monkeypatch, changes, message):
    with pytest.raises(IssuerError, match=message):
        log_in(monkeypatch, **changes)


def test_no_pause_is_longer_than_the_life_of_the_code_or_than_a_day(monkeypatch):
    assert log_in(monkeypatch, interval=9e10, expires_in=60) == [60]
    assert log_in(monkeypatch, interval=9e10, expires_in=9e10) == [24 * 3600]


@pytest.fixture
def login_file(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with (file := LoginFile("site:2119")).locked():
        file.write(SavedLogin())
        yield file


@pytest.mark.parametrize(
    "login",
    [
        SavedLogin(replace(SESSION, refresh_at="soon")),
        SavedLogin(replace(SESSION, access_token=7)),
        SavedLogin(replace(SESSION, access_token=f"{TOKEN}\n")),
        SavedLogin(replace(SESSION, audience=None)),
        SavedLogin(replace(SESSION, refresh_token="\ud800")),
        SavedLogin(SESSION, "ANY"),
    ],
)
def test_a_saved_login_with_a_wrong_value_is_damaged(login_file, login):
    login_file.write(login)
    with pytest.raises(GramError, match="it is damaged; run gramway logout site:2119"):
        login_file.read()


def test_a_saved_login_that_nests_too_deeply_is_damaged(login_file):
    login_file.path.write_text("[" * 100_000)
    with pytest.raises(GramError, match="it is damaged"):
        login_file.read()


def test_a_login_is_kept_if_its_issuer_names_null_as_an_endpoint(login_file):
    login_file.write(login := SavedLogin(replace(SESSION, revocation_endpoint=None), ("ANY",)))
    assert login_file.read() == login
