"""The `https` and `http` schemes: GASS servers, web servers and WebDAV."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from urllib.parse import urljoin

import h11

from gass import dav, storage
from gass.errors import TransferError
from gass.http import EXECUTABLE_HEADER, PIPE_HEADER, TICK_HEADER, header, read_date, whole_number
from gass.relay import is_relayed
from gass.schemes.web_connection import REDIRECTS, HttpError, NoResponse, WebConnection
from gass.storage import Entry, FileStat, OpenDownload, Storage
from gram.locations import WEB_SCHEMES, Url, as_folder, parse_url, unmasked_text
from rsl.errors import quoted

MAX_REDIRECTS = 10

_CONTINUE_SECONDS = 3.0  # how long to wait for a server to accept or redirect an upload
_UNCOMPRESSED = {"Accept-Encoding": "identity"}


class WebStorage(Storage):
    """The connections to a web server, and to the server that it redirects to."""

    def __init__(self) -> None:
        # The key is True for the requested server, and False for the target of a redirect.
        self._connections: dict[bool, tuple[object, WebConnection]] = {}
        self._ignores_expect = False

    def stat(self, url: Url) -> Entry:
        try:
            connection, response, _ = self._request("HEAD", url, _UNCOMPRESSED)
        except (NoResponse, HttpError):  # Stock GASS and signed URLs do not support HEAD.
            return Entry()
        connection.skip_body()
        return _status(connection, response)

    def read(self, url: Url, offset: int) -> Iterator[bytes]:
        """Yield the bytes from `offset` on. A range needs a version, which only `_download` has."""
        yield from storage.skip_start(self._get_all(url).chunks, offset)

    @contextmanager
    def _download(self, url: Url, offset: int = 0, version: str = "") -> Iterator[OpenDownload]:
        yield (self._get_rest(url, offset, version) if offset else None) or self._get_all(url)

    def _get_all(self, url: Url) -> OpenDownload:
        connection, response, final = self._request("GET", url, _UNCOMPRESSED)
        if final.path == f"{url.path}/":  # The body would be the folder's index page.
            raise storage.folder_error()
        if response.status_code not in (200, 203):
            raise ConnectionError(f"the server replied {response.status_code}, with no file")
        return OpenDownload(_status(connection, response), 0, connection.body())

    def _get_rest(self, url: Url, offset: int, version: str) -> OpenDownload | None:
        with suppress(HttpError):
            headers = _UNCOMPRESSED | {"Range": f"bytes={offset}-"}
            connection, response, _ = self._request("GET", url, headers)
            status = _status(connection, response)
            if response.status_code == 200:
                return OpenDownload(status, 0, connection.body())
            is_rest = (header(response, "content-range") or "").startswith(f"bytes {offset}-")
            if is_rest and storage.can_resume(status, offset, version):
                return OpenDownload(status, offset, connection.body())
        return None

    def write(self, url: Url, chunks: Iterable[bytes], entry: Entry) -> None:
        target = url
        for _ in range(MAX_REDIRECTS + 1):
            connection = self._connection(url, target)
            if not (response := self._begin_upload(connection, target, entry)):
                for chunk in chunks:
                    connection.write(chunk)
                if (response := connection.finish()).status_code not in REDIRECTS:
                    break
                if entry.size != 0:
                    raise TransferError("the server redirected too late; name the final URL")
            elif response.status_code not in REDIRECTS:
                raise TransferError("the server replied without receiving the file")
            target = self._redirect_target(target, response)
        else:
            raise _too_many_redirects()
        connection.skip_body()
        if entry.is_executable and not connection.is_own:
            with suppress(OSError):  # Few servers store modes.
                self._request("PROPPATCH", url, dav.XML_HEADERS, dav.MAKE_EXECUTABLE)[0].skip_body()

    def _begin_upload(
        self, connection: WebConnection, url: Url, entry: Entry
    ) -> h11.Response | None:
        """Send an upload's headers. Return the response if it comes before the body is sent."""
        # Stock GASS servers close the connection on a length of zero.
        may_be_stock = connection.is_own or url.scheme == "http"
        is_chunked = entry.size is None or (not entry.size and may_be_stock)
        headers = {"Transfer-Encoding": "chunked"} if is_chunked else _length(entry.size or 0)
        headers |= {EXECUTABLE_HEADER: "yes"} if entry.is_executable else {}
        if connection.is_own or self._ignores_expect or entry.size == 0:
            connection.start("PUT", url, headers)
            return None
        connection.start("PUT", url, headers | {"Expect": "100-continue"})
        try:
            return connection.early_response(_CONTINUE_SECONDS)
        except TimeoutError:
            self._ignores_expect = True
            return None

    def list(self, folder: Url) -> dict[str, Entry]:
        try:
            connection, response, final = self._request(
                "PROPFIND", as_folder(folder), dav.XML_HEADERS | {"Depth": "1"}, dav.PROPFIND
            )
            if response.status_code == 207:
                return dav.read_listing(final.path, connection.body())
        except HttpError as error:
            if error.status not in (400, 405, 501):
                raise
        except NoResponse:
            if not self._connections[True][1].is_own:
                raise
        raise TransferError("the server cannot list folders (it has no WebDAV); name each file")

    def make_folder(self, folder: Url) -> None:
        """Make a folder, and ignore most refusals.

        After a refusal the folder exists, or is not needed, or the upload will report the cause.
        """
        try:
            self._request("MKCOL", as_folder(folder), _length(0))[0].skip_body()
        except HttpError as error:
            if error.status == 409:
                raise FileNotFoundError(str(error)) from None
        except NoResponse:
            if not self._connections[True][1].is_own:
                raise

    def close(self) -> None:
        for _, connection in self._connections.values():
            connection.close()

    def _request(
        self, method: str, url: Url, headers: Mapping[str, str], body: bytes = b""
    ) -> tuple[WebConnection, h11.Response, Url]:
        """Send a request and follow redirects. Return the connection, response and final URL."""
        target = url
        for _ in range(MAX_REDIRECTS + 1):
            connection = self._connection(url, target)
            connection.start(method, target, {**headers, **(_length(len(body)) if body else {})})
            if body:
                connection.write(body)
            if (response := connection.finish()).status_code not in REDIRECTS:
                return connection, response, target
            connection.skip_body()
            target = self._redirect_target(target, response)
        raise _too_many_redirects()

    def _connection(self, url: Url, target: Url) -> WebConnection:
        """Return a connection for `target`. Only `url`'s own server gets the credentials."""
        origin = _origin(target)
        is_original = origin == _origin(url)
        existing_origin, existing = self._connections.get(is_original, (None, None))
        if existing and existing_origin == origin and existing.is_reusable:
            return existing
        if existing:
            existing.close()
        connection = WebConnection(
            self._access, url if is_original else target, with_credentials=is_original
        )
        self._connections[is_original] = origin, connection
        return connection

    def _redirect_target(self, target: Url, response: h11.Response) -> Url:
        """Return the target of a redirect, or raise if it is not allowed."""
        location = (dict(response.headers).get(b"location") or b"").partition(b"#")[0]
        text, redirect = location.decode("utf-8", "surrogateescape"), None
        with suppress(ValueError):
            absolute = urljoin(unmasked_text(target), text)
            redirect = parse_url(re.sub(r"^\w+://[^/?]*(?=\?|$)", r"\g<0>/", absolute))
        if not isinstance(redirect, Url) or not _is_direct_web_url(redirect):
            raise TransferError(
                f"the server redirects to {quoted(text.partition('?')[0])}, which is not a web URL"
            )
        if (target.scheme, redirect.scheme) == ("https", "http"):
            raise TransferError(
                f"the server redirects from https to http://{redirect.host}, which is unencrypted; "
                "if that is acceptable, name the http URL yourself"
            )
        try:
            self._access.rules.check(redirect)
        except TransferError as error:
            raise TransferError(f"the server redirects, but {error}") from None
        return replace(redirect, user="", password="")


def _status(connection: WebConnection, response: h11.Response) -> FileStat:
    length = header(response, "content-length")
    if response.status_code == 206:
        length = (header(response, "content-range") or "").rpartition("/")[2]
    tag, date = header(response, "etag") or "", header(response, "last-modified") or ""
    size = whole_number(length)
    # Only the user's own server is trusted here, since the cache gives the file to other URLs.
    tick = whole_number(header(response, TICK_HEADER)) if connection.is_own else None
    # A version that is derived from the file's time misses changes within that second.
    modified, now = read_date(date), read_date(header(response, "date"))
    is_young = tick is None and modified is not None and now is not None and 0 <= now - modified < 1
    return FileStat(
        size=size,
        is_executable=bool(header(response, EXECUTABLE_HEADER)),
        # Apache's tag is weak for a file's first second.
        version=f"{tag.removeprefix('W/') or size} {date}" if tag or date else "",
        is_weak=tag.startswith("W/") or is_young,
        modified=modified,
        is_stream=bool(header(response, PIPE_HEADER)),
        tick=1.0 if tick is None else min(tick / 1000, 2.0),
        is_unique=tick is not None,
    )


def _is_direct_web_url(url: Url) -> bool:
    return url.scheme in WEB_SCHEMES and not is_relayed(url)


def _origin(url: Url) -> object:
    return url.scheme, url.host.lower(), url.port


def _length(size: int) -> dict[str, str]:
    return {"Content-Length": str(size)}


def _too_many_redirects() -> TransferError:
    return TransferError(f"the server redirects more than {MAX_REDIRECTS} times; check the URL")
