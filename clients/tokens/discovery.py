"""WLCG's discovery of a token that another program has left for the user."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from gsi.errors import GsiError
from gsi.tokens import checked_token, read_token


class FoundToken(NamedTuple):
    text: str
    origin: str  # the variable or the file


def discover() -> FoundToken | None:
    """Return the first token that is not empty. A malformed one raises `GsiError`."""
    return next((found for found in _candidates() if found.text), None)


def _candidates() -> Iterator[FoundToken]:
    origin = "$BEARER_TOKEN"
    yield FoundToken(checked_token(os.environ.get("BEARER_TOKEN", ""), origin), origin)
    if name := os.environ.get("BEARER_TOKEN_FILE"):
        if not os.path.exists(name):  # The next token may be of another identity.
            hint = "correct that variable, or run gramway login or grid-proxy-init"
            raise GsiError(f"BEARER_TOKEN_FILE names {name}, which was not found; {hint}")
        yield FoundToken(read_token(Path(name)), name)
    for folder in filter(None, [os.environ.get("XDG_RUNTIME_DIR"), "/tmp"]):
        if (path := Path(folder, f"bt_u{os.geteuid()}")).exists():
            # Anybody can write to /tmp, and the owner of a token can read the jobs that use it.
            if {path.lstat().st_uid, path.stat().st_uid} != {os.geteuid()}:
                raise GsiError(f"{path} belongs to another account; set BEARER_TOKEN_FILE")
            yield FoundToken(read_token(path), str(path))
