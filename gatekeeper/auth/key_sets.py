"""The JSON Web Key Set of an issuer, from a file or from the issuer itself."""

import json
import os
from contextlib import suppress
from pathlib import Path

import jwt

from gass.access import proxy_variables
from gatekeeper.auth.token_check import ALGORITHMS
from gatekeeper.config.mapping import Issuer
from gatekeeper.config.settings import Settings
from gatekeeper.config.source import text_of
from gatekeeper.errors import SiteError
from gsi.credential import KEY_BITS
from gsi.issuers import IssuerClient, IssuerError

Keys = dict[str, jwt.PyJWK]  # by their ids


def usable_keys(key_set: object) -> Keys:
    """Return the keys in a JSON Web Key Set that may sign a token. Raises `ValueError`."""
    entries, keys = key_set.get("keys") if isinstance(key_set, dict) else None, {}
    for entry in entries if isinstance(entries, list) else ():
        with suppress(jwt.PyJWTError, LookupError, TypeError, ValueError, AttributeError):
            key = jwt.PyJWK({name: value for name, value in entry.items() if name != "d"})
            is_strong = (key.key_type, key.algorithm_name) == ("EC", "ES256") or (
                key.key_type == "RSA" and key.key.key_size >= KEY_BITS
            )
            may_sign = key.algorithm_name in ALGORITHMS and entry.get("use", "sig") == "sig"
            if is_strong and may_sign and isinstance(entry["kid"], str):
                keys[entry["kid"]] = key
    if not keys:
        raise ValueError(f'there is no public key for {" or ".join(ALGORITHMS)} with a "kid"')
    return keys


def read_keys_file(path: Path) -> Keys:
    """Return the usable keys in an issuer's `keys_file`. Raises `SiteError`."""
    try:
        return usable_keys(json.loads(text_of(path, "correct keys_file")))
    except (ValueError, RecursionError) as error:
        hint = "save the issuer's JSON Web Key Set there"
        raise SiteError(f"cannot use {path}: {error}; {hint}") from None


def fetch_key_set(issuer: Issuer) -> object:
    """Download an issuer's key set, which has a usable key. This blocks, and raises `SiteError`."""
    try:
        client = IssuerClient(issuer.url, issuer.ca_file)
        usable_keys(key_set := client.request(client.metadata().get("jwks_uri")))
    except (IssuerError, ValueError) as error:
        hint = "check the issuer, and its url and ca_file"
        raise SiteError(f"cannot fetch the keys of {issuer.url}: {error}; {hint}") from None
    return key_set


def current_keys(settings: Settings, issuer: Issuer) -> Keys:
    """Read or download an issuer's keys, for an admin's command. Raises `SiteError`.

    This gives the process the gatekeeper's CAs and web proxy, so that both get the same result.
    """
    if issuer.keys_file:
        return read_keys_file(issuer.keys_file)
    for name in ("SSL_CERT_FILE", "SSL_CERT_DIR") if settings.shared else ():
        os.environ.pop(name, None)
    os.environ.update(proxy_variables(settings.environment))
    return usable_keys(fetch_key_set(issuer))
