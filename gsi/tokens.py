"""Bearer tokens as clients and sites both see them. Nothing here verifies a token."""

import base64
import json
import re
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote

from common.text import decode
from gsi.credential import format_utc
from gsi.errors import GsiError

MAX_BYTES = 12 << 10  # With the other headers, this fits the limit of an HTTPS request.

SYNTAX = r"[A-Za-z0-9._~+/-]+=*"  # from RFC 6750
WILDCARD_AUDIENCES = ("https://wlcg.cern.ch/jwt/v1/any", "ANY")  # WLCG's and SciTokens'
COMPUTE_SCOPES = ("compute.create", "compute.read", "compute.modify", "compute.cancel")

Claims = dict[str, Any]

_LAST_TIME = 1e11  # in the year 5138


def claims_in(token: str) -> Claims:
    """Return the claims of a JSON Web Token without verifying them, or {} for any other text."""
    with suppress(ValueError, RecursionError):
        _, payload, _ = token.split(".")
        if isinstance(claims := json.loads(base64.urlsafe_b64decode(f"{payload}==")), dict):
            return claims
    return {}


def texts_in(claims: Claims, name: str) -> list[str]:
    """Return the texts in a claim, which may be one text or a list."""
    value = claims.get(name)
    return [item for item in (value if isinstance(value, list) else [value]) if type(item) is str]


def scopes_in(claims: Claims) -> list[str]:
    return " ".join(texts_in(claims, "scope")).split()


def time_in(claims: Claims, name: str) -> float | None:
    """Return the Unix time in a claim, or None if the claim is missing or is not a time."""
    value = claims.get(name)
    return value if isinstance(value, int | float) and 0 <= value < _LAST_TIME else None


def format_time(time: float) -> str:
    return format_utc(datetime.fromtimestamp(time, UTC))


def identity_of(issuer: str, subject: str) -> str:
    """Return the identity `ISSUER,SUBJECT`. It has no space or quote, so it fits any list."""
    return f"{issuer},{quote(subject, safe='!$&()*+,/:;=?@[]^{|}', errors='surrogatepass')}"


def audiences_of(host: str, port: int) -> list[str]:
    """Return the audiences that name a server. The first is the usual one."""
    url = f"https://[{host}]".lower() if ":" in host else f"https://{host}".lower()
    return [f"{url}:{port}", *([url] if port == 443 else [])]


def checked_token(text: str, origin: object) -> str:
    """Return a token without the white space around it, or "" if there is nothing else."""
    token = text.strip()
    if len(token) > MAX_BYTES:
        raise GsiError(f"{origin} is longer than {MAX_BYTES >> 10} KiB, so it is not a token")
    if token and not re.fullmatch(SYNTAX, token):
        raise GsiError(f"{origin} does not hold a token; it must hold one token and nothing else")
    return token


def read_token(path: Path) -> str:
    """Return the token in a file, or "" if the file is empty. Raises `GsiError`."""
    try:
        with path.open("rb") as file:
            return checked_token(decode(file.read(2 * MAX_BYTES), path), path)
    except OSError as error:
        raise GsiError(f"cannot read the token in {path}: {error.strerror}") from None
