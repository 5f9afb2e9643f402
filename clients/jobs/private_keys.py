"""Detection of private keys and tokens, so that a job is never sent one by accident."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from gass.files import MAX_DEPTH
from gram.locations import is_excluded, matches

_READ_BYTES = 64 << 10

# A header that is followed by the key itself, maybe inside a quoted string. Source code that
# handles keys has the header alone.
_BETWEEN_LINES = rb"(?:[\s\"',+]|\\[rn])*+"
_KEY = (  # These are compiled at their first use, since many jobs are sent no folder.
    rb"PRIVATE KEY(?: BLOCK)?-----%s(?:[A-Za-z-]+: [^\r\n\\]*+%s)*+[A-Za-z0-9+/]{40}"
    % (_BETWEEN_LINES, _BETWEEN_LINES)
)
_ONLY_A_TOKEN = rb"\s*eyJ[\w-]+\.eyJ[\w-]+\.[\w-]+\s*"
_SAVED_LOGIN = rb'"access_token": "eyJ[^"]+", "refresh_token"'


def holds_key(path: Path) -> bool:
    if os.path.realpath(path).lower().endswith((".p12", ".pfx")):
        return True
    if os.path.isfile(path):
        with suppress(OSError), path.open("rb") as file:
            data = file.read(_READ_BYTES)
            has_secret = re.search(_KEY, data) or re.search(_SAVED_LOGIN, data)
            return bool(has_secret or re.fullmatch(_ONLY_A_TOKEN, data))
    return False


def keys_in(
    folder: Path,
    pattern: str = "",
    excluded: Sequence[str] = (),
    path: tuple[str, ...] = (),
    above: tuple[str, ...] = (),
) -> Iterator[Path]:
    """Yield the keys in a folder and all below it. With a pattern, only matching names count."""
    if (real := os.path.realpath(folder)) in above or len(above) > MAX_DEPTH:
        return
    with suppress(OSError):  # The transfer will report the error.
        for name in sorted(os.listdir(folder)):
            child, inner_path = folder / name, (*path, name)
            is_folder = os.path.isdir(child)
            if pattern and not matches(name, pattern):
                continue
            if is_excluded(inner_path, excluded, is_folder=is_folder):
                continue
            if is_folder:
                yield from keys_in(child, "", excluded, inner_path, (*above, real))
            elif holds_key(child):
                yield child
