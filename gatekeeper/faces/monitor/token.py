"""The secret token in the status page's address."""

import secrets
from contextlib import suppress
from pathlib import Path

from gass.files import atomic_write


def current_token(state_folder: Path) -> str | None:
    with suppress(FileNotFoundError):
        return (state_folder / "page-token").read_text().strip() or None
    return None


def new_token(state_folder: Path) -> str:

    token = secrets.token_hex(24)
    with atomic_write(state_folder / "page-token", "admin", 0o600) as file:
        file.write(token.encode())
    return token
