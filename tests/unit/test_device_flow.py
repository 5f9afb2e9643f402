"""The device flow with the replies that `oidc-provider` cannot be made to give."""

import json
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl

from clients.tokens import oauth
from lab.issuer import LabIssuer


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
