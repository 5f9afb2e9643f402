"""Blocking requests to an issuer of tokens. Each uses HTTPS, and raises `IssuerError`."""

import http.client
import json
import ssl
import time
import urllib.request
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any
from urllib.error import URLError
from urllib.parse import urlencode, urlsplit

from gsi.errors import GsiError

MAX_RESPONSE_BYTES = 1 << 20
TIMEOUT_SECONDS = 10.0

# Some content networks refuse the agent that urllib names by default.
_HEADERS = {"Accept": "application/json", "User-Agent": "gramway"}
_WELL_KNOWN = ("openid-configuration", "oauth-authorization-server")

Document = dict[str, Any]


class IssuerError(GsiError):
    """An issuer cannot be reached, or its response is unusable."""


class IssuerRefusal(IssuerError):
    """An issuer has refused a request. `code` is the error code of OAuth, if it gave one."""

    def __init__(self, url: str, status: int, body: Document) -> None:
        self.code = str(body.get("error", ""))
        cause = ": ".join(filter(None, [self.code, str(body.get("error_description", ""))]))
        super().__init__(f"{url} replied {status}" + (f" ({cause[:300]!a})" if cause else ""))


class IssuerClient:
    """A client of one issuer, whose server is verified with `ca_file` or the system's CAs."""

    def __init__(self, url: str, ca_file: Path | None = None) -> None:
        self.url = url
        try:
            context = ssl.create_default_context(cafile=ca_file)
        except OSError as error:
            raise IssuerError(f"cannot use the CAs in {ca_file}: {error.strerror}") from None
        # With these handlers alone, no redirect is followed and no other scheme is used.
        self._opener = urllib.request.OpenerDirector()
        self._opener.add_handler(urllib.request.ProxyHandler())
        self._opener.add_handler(urllib.request.HTTPSHandler(context=context))

    def metadata(self) -> Document:
        """Return the issuer's description of itself, which may be before or after its path."""
        parts, refusals = urlsplit(self.url.rstrip("/")), []
        places = [
            f"https://{parts.netloc}{path}"
            for name in _WELL_KNOWN
            for path in (f"{parts.path}/.well-known/{name}", f"/.well-known/{name}{parts.path}")
        ]
        for place in dict.fromkeys(places):
            try:
                metadata = self.request(place)
            except IssuerRefusal as refusal:
                refusals.append(refusal)
                continue
            if (name := metadata.get("issuer")) != self.url:
                raise IssuerError(f"{place} describes the issuer {name!a:.300}, not {self.url}")
            return metadata
        raise refusals[0]

    def request(self, url: object, form: Mapping[str, str] | None = None) -> Document:
        """Get a JSON object, or post a form and return the response."""
        if not (isinstance(url, str) and url.startswith("https://") and url.isprintable()):
            raise IssuerError(f"{self.url} names the address {url!a:.300}, which is not https")
        data = None if form is None else urlencode(form).encode()
        try:
            request = urllib.request.Request(url, data, _HEADERS)
            with closing(self._opener.open(request, timeout=TIMEOUT_SECONDS)) as response:
                status, body = response.status, _read_object(response)
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = error.reason if isinstance(error, URLError) else error
            raise IssuerError(f"cannot reach {url}: {_plain_cause(cause)}") from None
        if status >= 500 or status == 429:
            raise IssuerError(f"{url} replied {status}")
        if status != 200:
            raise IssuerRefusal(url, status, body)
        return body


def _read_object(response: http.client.HTTPResponse) -> Document:
    """Return the JSON object in a response, or {} if it has something else."""
    data, deadline = bytearray(), time.monotonic() + TIMEOUT_SECONDS
    while piece := response.read1(1 << 16):
        data += piece
        if len(data) > MAX_RESPONSE_BYTES:
            raise ValueError(f"its response is longer than {MAX_RESPONSE_BYTES >> 20} MiB")
        if time.monotonic() > deadline:
            raise TimeoutError("timed out")
    with suppress(ValueError, RecursionError):
        if isinstance(body := json.loads(data), dict):
            return body
    return {}


def _plain_cause(error: object) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({error.verify_message})"
    if isinstance(error, TimeoutError):
        return "timed out"
    return ascii(str(getattr(error, "strerror", None) or error)[:300])[1:-1]
