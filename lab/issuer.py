"""An issuer that a test controls: it signs any claims, and publishes its keys by HTTPS."""

import json
import secrets
import ssl
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import jwt
from cryptography.hazmat.primitives.asymmetric import ec

from gatekeeper.ca.key_pairs import save_pair
from gatekeeper.launcher.accounts import own_account
from gsi.ca import CertificateAuthority
from gsi.credential import PrivateKey, certificate_pem
from gsi.tokens import COMPUTE_SCOPES


class PublicCa:
    """A CA that stands for a public one, and its certificate for localhost."""

    def __init__(self, folder: Path) -> None:
        self.authority = CertificateAuthority.create("Public", secrets.token_hex(4))
        self.file = folder / "public-ca.pem"  # for $SSL_CERT_FILE
        self.file.write_bytes(certificate_pem(self.authority.credential.certificate))
        self.certificate, self.key = folder / "localhost.pem", folder / "localhost.key"
        save_pair(self.authority.issue_host(["localhost"]), self.certificate, self.key)

    @contextmanager
    def serving(self, handler: type[BaseHTTPRequestHandler]) -> Iterator[str]:
        """Serve HTTPS on loopback, and yield the server's URL."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.certificate, self.key)
        with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
            server.socket = context.wrap_socket(server.socket, server_side=True)
            threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
            try:
                yield f"https://localhost:{server.server_port}"
            finally:
                server.shutdown()


class LabIssuer:
    """An issuer with the key `k1`. Change `keys` to rotate, and set `is_down` for an outage."""

    def __init__(self, url: str = "https://issuer.invalid") -> None:
        self.url, self.is_down, self.requests = url, False, list[str]()
        self.keys: dict[str, PrivateKey] = {"k1": new_signing_key()}

    def token(self, audience: object, kid: str = "k1", /, **changes: Any) -> str:
        """Return a WLCG token with every compute scope. A claim that is None is left out."""
        now = int(time.time())
        claims = {"iss": self.url, "sub": "ada", "aud": audience, "iat": now, "exp": now + 3600}
        claims |= {
            "jti": secrets.token_hex(8),
            "wlcg.ver": "1.0",
            "scope": " ".join(COMPUTE_SCOPES),
        }
        headers, key = {"kid": kid, "typ": changes.pop("typ", None)}, self.keys[kid]
        kept = {name: value for name, value in (claims | changes).items() if value is not None}
        jwk = jwt.PyJWK(_algorithm_of(key).to_jwk(key, as_dict=True))
        return jwt.PyJWS().encode(json.dumps(kept).encode(), jwk, jwk.algorithm_name, headers)

    def key_set(self) -> str:
        keys = [
            {**_algorithm_of(key).to_jwk(key.public_key(), as_dict=True), "kid": kid}
            for kid, key in self.keys.items()
        ]
        return json.dumps({"keys": keys})

    def section(self, more: str = "") -> str:
        """Return the section of gramway.toml that trusts this issuer, under the name `lab`."""
        return f'\n[issuers.lab]\nurl = "{self.url}"\n{more}\n'

    def settings(self, folder: Path, *, maps_all: bool = True) -> str:
        """Save the keys in a folder, and return the sections of gramway.toml that use them."""
        (path := folder / "lab.jwks").write_text(self.key_set())
        return self.section(f'keys_file = "{path}"') + (map_all() if maps_all else "")


def map_all() -> str:
    """Return the entry that maps every subject of the issuer `lab` to this process's account."""
    return f'[[map]]\nissuer = "lab"\naccount = "{own_account().name}"\n'


def new_signing_key() -> PrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def _algorithm_of(key: PrivateKey) -> jwt.algorithms.Algorithm:
    is_elliptic = isinstance(key, ec.EllipticCurvePrivateKey)
    return jwt.get_algorithm_by_name("ES256" if is_elliptic else "RS256")


@contextmanager
def served_issuer(
    ca: PublicCa, path: str = "", *, is_rfc_8414: bool = False
) -> Iterator[LabIssuer]:
    """Yield an issuer whose keys can be discovered. RFC 8414 puts `path` after `.well-known`."""
    issuer, well_known = LabIssuer(), "/.well-known/openid-configuration"

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            issuer.requests.append(self.path)
            metadata = json.dumps({"issuer": issuer.url, "jwks_uri": f"{url}/keys"})
            place = well_known + path if is_rfc_8414 else path + well_known
            body = {place: metadata, "/keys": issuer.key_set()}.get(self.path, "")
            self.send_response(503 if issuer.is_down else 200 if body else 404)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_: object) -> None:
            pass

    with ca.serving(Handler) as url:
        issuer.url = url + path
        yield issuer
