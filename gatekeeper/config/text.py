"""The text of a file that an admin wrote."""

from pathlib import Path

from common.text import NotText, read_text
from gatekeeper.errors import SiteError

MAX_BYTES = 1 << 20


def text_of(path: Path, hint: str) -> str:
    """Return a file's text. Raises `SiteError`, which has `hint` if the file cannot be opened."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise SiteError(f"{path} is longer than {MAX_BYTES >> 20} MiB; is it the right file?")
        return read_text(path)
    except NotText as error:
        raise SiteError(f"cannot read {path}: {error.strerror}") from None
    except OSError as error:
        raise SiteError(f"cannot read {path}: {error.strerror}; {hint}") from None


def rvf_text(path: str | Path) -> str:
    return text_of(Path(path), "correct the setting rvf")
