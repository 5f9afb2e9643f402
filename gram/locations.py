"""The locations of a job's files: a path at the site, a URL, or a name in the site's cache."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Self
from urllib.parse import quote, unquote

from gram.contacts import HOST, host_and_port
from rsl.errors import is_plain_text, quoted

CACHE_SCHEME = "x-gass-cache"
FILE_SCHEME = "file"
SCHEME_NAME = r"[A-Za-z][A-Za-z0-9+.-]*"
WEB_SCHEMES = ("https", "http")
DEFAULT_PORTS = {"https": 443, "http": 80, "gsiftp": 2811, "ftp": 21, "sftp": 22}

_SCHEME = re.compile(rf"({SCHEME_NAME})://|(file):/", re.IGNORECASE)
# These are compiled at their first use, which most commands never reach.
_REMOTE = (
    rf"(?s){SCHEME_NAME}://(?:(?P<user>[^/:]*)(?::(?P<password>[^/]*))?@)?"
    rf"{HOST}(?::(?P<port>[0-9]{{1,5}}))?(?P<path>/.*)"
)
_FILE = r"(?is)file:(?://(?:localhost)?)?(/.*)"
_STRAY_PERCENT = r"%(?![0-9A-Fa-f]{2})"
_JOB_STREAM = r"(?:(?:https://)?[^/]+/[0-9]+|ssh://[^/]+)/([0-9]{1,18})/+(?:dev/)?(stdout|stderr)"


@dataclass(frozen=True)
class Url:
    """The URL of a file, or of a folder if it ends with a slash. `str` hides its secrets."""

    host: str
    port: int
    target: str  # percent-encoded, with any query, as in a request line
    scheme: str = "https"
    user: str = ""
    password: str = field(default="", repr=False)

    @property
    def path(self) -> str:
        return decode_path(self.target.partition("?")[0])

    @property
    def name(self) -> str:
        return self.path.rstrip("/").rpartition("/")[2]

    def with_path(self, path: str) -> Self:
        _, mark, query = self.target.partition("?")
        return replace(self, target=encode_path(path) + mark + query)

    def __str__(self) -> str:
        if not self.host:
            return self.path
        return unmasked_text(
            replace(self, password="", target=re.sub(r"\?.+", "?...", self.target))
        )


@dataclass(frozen=True)
class CacheUrl:
    """An `x-gass-cache` URL: a name for a file that stays at the site."""

    name: str

    @property
    def key(self) -> str:
        return self.name.partition("://")[2]

    @property
    def job_stream(self) -> tuple[int, str] | None:
        """The job id and the stream's name, if this URL names a job's stdout or stderr."""
        return (int(match[1]), match[2]) if (match := re.fullmatch(_JOB_STREAM, self.key)) else None

    def __str__(self) -> str:
        return self.name


Location = Path | Url | CacheUrl


def unmasked_text(location: Location) -> str:
    """Return a location as text with its password and query, so that it can be parsed again."""
    if not isinstance(location, Url):
        return str(location)
    parts = location.user, location.password
    login = ":".join(quote(os.fsencode(part), "") for part in parts).rstrip(":")
    address = host_and_port(location.host, location.port).removesuffix(":0")
    return f"{location.scheme}://{login}{'@' if login else ''}{address}{location.target}"


def file_url(path: Path | str, scheme: str = FILE_SCHEME) -> Url:
    return Url("", 0, encode_path(str(path)), scheme)


def is_console(location: object) -> bool:
    """True if the location is a client's own stdout or stderr, which cannot be rewritten."""
    if not isinstance(location, Url) or location.scheme not in WEB_SCHEMES:
        return False
    return bool(re.fullmatch("/+dev/std(out|err)", location.target))


def is_folder(url: Url) -> bool:
    return url.path.endswith("/")


def as_folder(url: Url) -> Url:
    return url if is_folder(url) else url.with_path(f"{url.path}/")


def child_of(folder: Url, name: str) -> Url:
    return folder.with_path(f"{folder.path.rstrip('/')}/{name}")


def parent_of(url: Url) -> Url:
    return url.with_path(url.path.rstrip("/").rpartition("/")[0] + "/")


def encode_path(path: str) -> str:
    return quote(os.fsencode(path))


def decode_path(target: str) -> str:
    return unquote(target, errors="surrogateescape")


def is_url(text: str) -> bool:
    return bool(_SCHEME.match(text))


def local_path(text: str, directory: Path, home: Path) -> Path:
    return home / text[2:].lstrip("/") if text == "~" or text[:2] == "~/" else directory / text


def parse_url(text: str) -> Location:
    """Parse a URL. The message of a `ValueError` is to follow the attribute's name."""
    scheme = text.partition(":")[0].lower()
    if scheme == CACHE_SCHEME:
        return CacheUrl(text)
    if "%00" in text or "\0" in text:
        match = None
    elif scheme == FILE_SCHEME:
        if match := re.fullmatch(_FILE, text):
            return Path(decode_path(match[1]))
    else:
        match = re.fullmatch(_REMOTE, text, re.ASCII)
    if not match or not 0 < int(match["port"] or 1) <= 65535:
        form = "file:///path" if scheme == FILE_SCHEME else f"{scheme}://host:port/path"
        shown = re.sub(r"(?<=//)([^/:@]*):[^/]*@", r"\1@", text).partition("?")[0]
        raise ValueError(f"has the malformed URL {quoted(shown)}; write {form}")
    # People paste file names into URLs as they are, so encode only what is not yet encoded.
    path = re.sub(_STRAY_PERCENT, "%25", match["path"])
    safe = "/%&=:@+,;!$'()*" + ("?" if scheme in WEB_SCHEMES else "")
    target = quote(os.fsencode(path), safe)
    port = int(match["port"] or DEFAULT_PORTS.get(scheme, 0))
    user, password = (decode_path(match[part] or "") for part in ("user", "password"))
    if not is_plain_text(user + password):
        raise ValueError("has a URL whose user or password holds a control character; remove it")
    return Url(match["host"] or match["ipv6"], port, target, scheme, user, password)


def is_pattern(name: str) -> bool:
    return bool(re.search(r"[*?]|\[.+\]", name))


def matches(name: str, pattern: str) -> bool:
    """True if the name matches as in a shell, where a wildcard does not match a leading dot."""
    return fnmatchcase(name, pattern) and (pattern.startswith(".") or not name.startswith("."))


def is_excluded(path: Sequence[str], patterns: Iterable[str], *, is_folder: bool) -> bool:
    """True if a pattern matches the end of a path inside a folder that is being sent.

    As in rsync, a leading `/` ties a pattern to the top, and a trailing one matches only folders.
    """
    for pattern in (pattern for pattern in patterns if is_folder or not pattern.endswith("/")):
        parts = pattern.removeprefix("./").strip("/").split("/")
        end = path if pattern.startswith(("/", "./")) else path[-len(parts) :]
        if len(end) == len(parts) and all(map(fnmatchcase, end, parts)):
            return True
    return False


def names_folder(text: str) -> bool:
    """True if a path or URL is written as a folder. The query of a URL is ignored."""
    text = text.partition("?")[0] if text.lower().startswith("http") and is_url(text) else text
    return text.endswith(("/", "/.")) or text in (".", "..", "~")


def scratch_directory(base: str, home: Path, job_id: int) -> Path:
    return local_path(base, home, home) / f"gram_scratch_{job_id}"


def fresh_directory(base: Path, job_id: int) -> Path:
    """Return the directory that the site makes for one job, and keeps while it has results.

    `base` is the home folder, unless the service names a scratch folder.
    """
    return base / "gramway-jobs" / str(job_id)


def is_fresh_directory(directory: Path, job_id: int) -> bool:
    return directory == fresh_directory(directory.parent.parent, job_id)


def served_path(target: str) -> Path:
    """Return the local path that the path of a URL names.

    The path is absolute, but `/~/x` is in the home folder and `/./x` in the working folder.
    """
    path = decode_path(target).lstrip("/")
    if path.startswith("~/"):
        return Path.home() / path[2:].lstrip("/")
    return Path.cwd() / path if path.startswith("./") else Path("/", path)
