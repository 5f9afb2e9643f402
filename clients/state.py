"""The folder in which a user's commands keep what they share, `~/.local/state/gramway`."""

import os
from pathlib import Path

from gram.errors import Code, GramError


def state_folder() -> Path:
    base = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(base, "gramway").absolute()


def make_state_folder(name: str) -> Path:
    """Return a folder inside the state folder, and create it if necessary. Raises `GramError`."""
    path = state_folder() / name
    try:
        path.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        message = f"cannot create {path}: {error.strerror}; set XDG_STATE_HOME to a writable folder"
        raise GramError(Code.IO, message) from None
    return path
