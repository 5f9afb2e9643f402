"""What a user's commands remember of each site: the tokens of a login, and the user's consent."""

import fcntl
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from clients.state import make_state_folder, state_folder
from gram.errors import Code, GramError
from gsi.credential import read_secret
from gsi.errors import GsiError
from gsi.files import write_durably
from gsi.tokens import SYNTAX

FORMAT = 1
FOLDER_NAME = "logins"


@dataclass(frozen=True)
class Session:
    """The tokens that an issuer has given for one site, and what is needed to refresh them."""

    issuer: str
    client_id: str
    audience: str
    token_endpoint: str
    revocation_endpoint: str
    access_token: str = field(default="", repr=False)
    refresh_token: str = field(default="", repr=False)
    expires_at: float = 0
    refresh_at: float = 0


@dataclass(frozen=True)
class SavedLogin:
    session: Session | None = None
    allowed_audiences: tuple[str, ...] = ()  # those that the site may see, besides its own


class LoginFile:
    """The private file of one site. Its methods raise `GramError`."""

    def __init__(self, address: str) -> None:
        """`address` is the site's `HOST:PORT`, as the user has typed it."""
        self.address = address.lower()
        self.path = state_folder() / FOLDER_NAME / f"{quote(self.address, ':')}.json"

    @classmethod
    def all(cls) -> list["LoginFile"]:
        paths = sorted((state_folder() / FOLDER_NAME).glob("*.json"))
        return [cls(unquote(path.stem)) for path in paths]

    def read(self) -> SavedLogin:
        if not os.path.lexists(self.path):  # The folder may be another account's, as after su.
            return SavedLogin()
        try:
            saved = json.loads(read_secret(self.path))
            if saved["format"] != FORMAT:
                raise GsiError(f"{self.path} is from another version of gramway; upgrade gramway")
            return _login_in(saved)
        except FileNotFoundError:
            return SavedLogin()
        except GsiError as error:
            message = str(error)
        except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is damaged"
            message = f"cannot use {self.path}: {cause}; run gramway logout {self.address}"
        raise GramError(Code.NOT_AUTHORIZED, message)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other commands from changing the file. A refresh token may work only once."""
        try:
            with Path(make_state_folder(FOLDER_NAME), f"{self.path.stem}.lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                yield
        except OSError as error:
            message = (
                f"cannot write {self.path}: {error.strerror}; free space, or set XDG_STATE_HOME"
            )
            raise GramError(Code.IO, message) from None

    def write(self, login: SavedLogin) -> None:
        """Replace the file. Call this inside `locked`."""
        data = json.dumps({"format": FORMAT, **asdict(login)}).encode()
        write_durably(self.path, data, new_mode=0o600)


def _login_in(saved: dict[str, Any]) -> SavedLogin:
    """Return the login in a file's JSON. Raises `TypeError` or `ValueError` if it is damaged."""
    audiences = saved["allowed_audiences"]
    if not (isinstance(audiences, list) and all(isinstance(name, str) for name in audiences)):
        raise TypeError
    if not saved["session"]:
        return SavedLogin(None, tuple(audiences))
    session = Session(**saved["session"])
    # The endpoints are as the issuer gave them, and each request checks its own.
    texts = session.issuer, session.client_id, session.audience, session.refresh_token
    are_texts = all(isinstance(text, str) and text.isprintable() for text in texts)
    times = session.expires_at, session.refresh_at
    are_times = all(isinstance(time, int | float) for time in times)
    if not (are_texts and are_times and re.fullmatch(f"(?:{SYNTAX})?", session.access_token)):
        raise ValueError
    return SavedLogin(session, tuple(audiences))
