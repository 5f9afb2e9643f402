"""Where a job's files are: at the site, behind a URL, or among those that the site keeps."""

import os
import re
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
USUAL_PORTS = {"https": 443, "http": 80, "gsiftp": 2811, "ftp": 21, "sftp": 22}

_SCHEME = re.compile(rf"({SCHEME_NAME})://|(file):/", re.IGNORECASE)
_REMOTE = re.compile(
    rf"(?s){SCHEME_NAME}://(?:(?P<user>[^/:]*)(?::(?P<password>[^/]*))?@)?"
    rf"{HOST}(?::(?P<port>[0-9]{{1,5}}))?(?P<path>/.*)",
    re.ASCII,
)
_FILE = re.compile(r"(?is)file:(?://(?:localhost)?)?(/.*)")
_STRAY_PERCENT = re.compile(r"%(?![0-9A-Fa-f]{2})")
_JOB_STREAM = re.compile(r"(?:https://)?[^/]+/[0-9]+/([0-9]{1,18})/+(?:dev/)?(stdout|stderr)")


@dataclass(frozen=True)
class Url:
    """A file or, if it ends with a slash, a folder. As text it shows no password or token."""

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
        shown = replace(self, password="", target=re.sub(r"\?.+", "?...", self.target))
        return spelt_out(shown)


@dataclass(frozen=True)
class Kept:
    """An `x-gass-cache` URL: a name for a file that stays at the site."""

    name: str

    @property
    def key(self) -> str:
        return self.name.partition("://")[2]

    @property
    def job_stream(self) -> tuple[int, str] | None:
        """The job and the stream, if it is one of the names that a job's contact gives."""
        return (int(found[1]), found[2]) if (found := _JOB_STREAM.fullmatch(self.key)) else None

    def __str__(self) -> str:
        return self.name


Location = Path | Url | Kept


def spelt_out(location: Location) -> str:
    """With nothing hidden, so that it can be parsed again."""
    if not isinstance(url := location, Url):
        return str(location)
    login = ":".join(quote(os.fsencode(each), "") for each in (url.user, url.password)).rstrip(":")
    place = host_and_port(url.host, url.port).removesuffix(":0")
    return f"{url.scheme}://{login}{'@' * bool(login)}{place}{url.target}"


def file_url(path: Path | str, scheme: str = FILE_SCHEME) -> Url:
    return Url("", 0, encode_path(str(path)), scheme)


def is_console(location: object) -> bool:
    """Whether it names a client's own stdout or stderr, which cannot be rewritten."""
    is_gass = isinstance(location, Url) and location.scheme in WEB_SCHEMES
    return is_gass and bool(re.fullmatch("/+dev/std(out|err)", location.target))  # type: ignore[attr-defined]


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
    """Raises `ValueError`, with words that read after the attribute's name."""
    scheme = text.partition(":")[0].lower()
    if scheme == CACHE_SCHEME:
        return Kept(text)
    if "%00" in text or "\0" in text:
        found = None
    elif scheme == FILE_SCHEME:
        if found := _FILE.fullmatch(text):
            return Path(decode_path(found[1]))
    else:
        found = _REMOTE.fullmatch(text)
    if not found or not 0 < int(found["port"] or 1) <= 65535:
        form = "file:///path" if scheme == FILE_SCHEME else f"{scheme}://host:port/path"
        shown = re.sub(r"(?<=//)([^/:@]*):[^/]*@", r"\1@", text).partition("?")[0]
        raise ValueError(f"has the malformed URL {quoted(shown)}; write {form}")
    # People paste file names into URLs as they are, so encode only what is not yet encoded.
    path = _STRAY_PERCENT.sub("%25", found["path"])
    target = quote(os.fsencode(path), safe="/%&=:@+,;!$'()*" + "?" * (scheme in WEB_SCHEMES))
    port = int(found["port"] or USUAL_PORTS.get(scheme, 0))
    user, password = (decode_path(found[part] or "") for part in ("user", "password"))
    if not is_plain_text(user + password):
        raise ValueError("has a URL whose user or password holds a control character; remove it")
    return Url(found["host"] or found["ipv6"], port, target, scheme, user, password)


def is_pattern(name: str) -> bool:
    return bool(re.search(r"[*?]|\[.+\]", name))


def matches(name: str, pattern: str) -> bool:
    """As in a shell, where only a pattern that starts with a dot matches a name that does."""
    return fnmatchcase(name, pattern) and (pattern.startswith(".") or not name.startswith("."))


def names_folder(text: str) -> bool:
    """The query of a URL has no say."""
    text = text.partition("?")[0] if text.lower().startswith("http") and is_url(text) else text
    return text.endswith(("/", "/.")) or text in (".", "..", "~")


def scratch_directory(base: str, home: Path, job_id: int) -> Path:
    return local_path(base, home, home) / f"gram_scratch_{job_id}"


def fresh_directory(home: Path, job_id: int) -> Path:
    """Return the directory that the site makes for one job, and keeps while it has results."""
    return home / "gramway-jobs" / str(job_id)


def served_path(target: str) -> Path:
    """A URL's path is absolute, but `/~/x` is in the home folder and `/./x` in the working one."""
    path = decode_path(target).lstrip("/")
    if path.startswith("~/"):
        return Path.home() / path[2:].lstrip("/")
    return Path.cwd() / path if path.startswith("./") else Path("/", path)
