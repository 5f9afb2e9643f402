"""Where a job's files are: at the site, behind a URL, or in the output that the site keeps."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote

from gram.contacts import HOST, host_and_port
from rsl.errors import quoted

CACHE_SCHEME = "x-gass-cache"

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://|(file):/", re.IGNORECASE)
_HTTPS = re.compile(rf"(?is)https://{HOST}(?::(?P<port>[0-9]{{1,5}}))?(?P<path>/.*)", re.ASCII)
_FILE = re.compile(r"(?is)file:(?://(?:localhost)?)?(/.*)")
_STRAY_PERCENT = re.compile(r"%(?![0-9A-Fa-f]{2})")


@dataclass(frozen=True)
class Url:
    """An https URL. `target` is percent-encoded, ready for a request line."""

    host: str
    port: int
    target: str

    @property
    def is_console(self) -> bool:
        """Whether it names a client's own stdout or stderr, which cannot be rewritten."""
        return "/" + self.target.lstrip("/") in ("/dev/stdout", "/dev/stderr")

    @property
    def path(self) -> str:
        return decode_path(self.target)

    def __str__(self) -> str:
        return f"https://{host_and_port(self.host, self.port)}{self.target}"


@dataclass(frozen=True)
class Kept:
    """An `x-gass-cache` URL: a name for output that stays at the site."""

    name: str

    def __str__(self) -> str:
        return self.name


Location = Path | Url | Kept


def encode_path(path: str) -> str:
    return quote(os.fsencode(path))


def decode_path(target: str) -> str:
    return unquote(target, errors="surrogateescape")


def is_url(text: str) -> bool:
    return bool(_SCHEME.match(text))


def local_path(text: str, directory: Path, home: Path) -> Path:
    return home / text[2:].lstrip("/") if text == "~" or text[:2] == "~/" else directory / text


def parse_url(text: str) -> Location:
    """Raises `ValueError`, with words that read after the attribute's name."""
    scheme = text.partition(":")[0].lower()
    if scheme == CACHE_SCHEME:
        return Kept(text)
    if scheme == "file" and (found := _FILE.fullmatch(text)) and "%00" not in text:
        return Path(decode_path(found[1]))
    if (found := _HTTPS.fullmatch(text)) and 0 < (port := int(found["port"] or 443)) <= 65535:
        # People paste file names into URLs as they are, so encode only what is not yet encoded.
        path = _STRAY_PERCENT.sub("%25", found["path"])
        target = quote(os.fsencode(path), safe="/%?&=:@+,;!$'()*")
        return Url(found["host"] or found["ipv6"], port, target)
    if scheme in ("https", "file"):
        raise ValueError(f"has the malformed URL {quoted(text)}; write https://host:port/path")
    raise ValueError(f"cannot use {quoted(scheme)} URLs; use https:// or file://")
