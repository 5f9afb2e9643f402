"""`https` and `http`: GASS, web servers, and WebDAV."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from urllib.parse import urljoin

import h11

from gass import dav
from gass.http import (
    EXECUTABLE_HEADER,
    PIPE_HEADER,
    TICK_HEADER,
    header,
    read_date,
    whole_number,
)
from gass.relay import is_relayed
from gass.storage import Download, Entry, Status, Storage, TransferError, a_folder, can_resume
from gass.web_connection import REDIRECTS, HungUp, Refusal, WebConnection
from gram.locations import WEB_SCHEMES, Url, as_folder, parse_url, spelt_out
from rsl.errors import quoted

MAX_REDIRECTS = 10

_CONTINUE_SECONDS = 3.0  # for a server to say whether it wants an upload, or sends it elsewhere
_AS_IT_IS = {"Accept-Encoding": "identity"}
_XML = {"Content-Type": 'application/xml; charset="utf-8"'}

_Answer = tuple[WebConnection, h11.Response, Url]


class Web(Storage):
    def __init__(self) -> None:
        self._connections: dict[bool, tuple[object, WebConnection]] = {}  # at home, and elsewhere
        self._ignores_expect = False

    def stat(self, url: Url) -> Entry:
        try:
            connection, response, _ = self._ask("HEAD", url, _AS_IT_IS)
        except (HungUp, Refusal):  # stock GASS knows no HEAD, and a signed URL is for GET alone
            return Entry()
        connection.skip_body()
        return _status(connection, response)

    def read(self, url: Url, offset: int) -> Iterator[bytes]:
        with self._download(url) as download:
            yield from download.chunks

    @contextmanager
    def _download(self, url: Url, offset: int = 0, version: str = "") -> Iterator[Download]:
        yield (self._rest(url, offset, version) if offset else None) or self._whole(url)

    def _whole(self, url: Url) -> Download:
        connection, response, final = self._ask("GET", url, _AS_IT_IS)
        if final.path == f"{url.path}/":  # what it would send is a page about the folder
            raise a_folder()
        if response.status_code not in (200, 203):
            raise ConnectionError(f"the server answered {response.status_code}, with no file")
        return Download(_status(connection, response), 0, connection.body())

    def _rest(self, url: Url, offset: int, version: str) -> Download | None:
        with suppress(Refusal):
            headers = _AS_IT_IS | {"Range": f"bytes={offset}-"}
            connection, response, _ = self._ask("GET", url, headers)
            status = _status(connection, response)
            if response.status_code == 200:
                return Download(status, 0, connection.body())
            is_rest = (header(response, "content-range") or "").startswith(f"bytes {offset}-")
            if is_rest and can_resume(status, offset, version):
                return Download(status, offset, connection.body())
        return None

    def write(self, url: Url, chunks: Iterable[bytes], entry: Entry) -> None:
        place = url
        for _ in range(MAX_REDIRECTS + 1):
            connection = self._connection(url, place)
            if not (response := self._begin_upload(connection, place, entry)):
                for chunk in chunks:
                    connection.write(chunk)
                if (response := connection.finish()).status_code not in REDIRECTS:
                    break
                if entry.size != 0:
                    raise TransferError("the server redirected too late; name the final URL")
            elif response.status_code not in REDIRECTS:
                raise TransferError("the server answered without taking the file")
            place = self._redirected(place, response)
        else:
            raise _endless()
        connection.skip_body()
        if entry.is_executable and not connection.is_own:
            with suppress(OSError):  # few servers keep modes
                self._ask("PROPPATCH", url, _XML, dav.MAKE_EXECUTABLE)[0].skip_body()

    def _begin_upload(
        self, connection: WebConnection, url: Url, entry: Entry
    ) -> h11.Response | None:
        """Gives an answer, if one comes before the file has been sent."""
        # Stock GASS servers hang up on a length of zero.
        may_be_stock = connection.is_own or url.scheme == "http"
        is_chunked = entry.size is None or (not entry.size and may_be_stock)
        headers = {"Transfer-Encoding": "chunked"} if is_chunked else _length(entry.size or 0)
        headers |= {EXECUTABLE_HEADER: "yes"} if entry.is_executable else {}
        if connection.is_own or self._ignores_expect or entry.size == 0:
            connection.start("PUT", url, headers)
            return None
        connection.start("PUT", url, headers | {"Expect": "100-continue"})
        try:
            return connection.early_answer(_CONTINUE_SECONDS)
        except TimeoutError:
            self._ignores_expect = True
            return None

    def list(self, folder: Url) -> dict[str, Entry]:
        try:
            connection, response, final = self._ask(
                "PROPFIND", as_folder(folder), _XML | {"Depth": "1"}, dav.ASK
            )
            if response.status_code == 207:
                return dav.read_listing(final.path, connection.body())
        except Refusal as refusal:
            if refusal.status not in (400, 405, 501):
                raise
        except HungUp:
            if not self._connections[True][1].is_own:
                raise
        raise TransferError("the server lists no folders, which takes WebDAV; name each file")

    def make_folder(self, folder: Url) -> None:
        """If it will not, the folder is there, or needs no making, or the upload will say why."""
        try:
            self._ask("MKCOL", as_folder(folder), _length(0))[0].skip_body()
        except Refusal as refusal:
            if refusal.status == 409:
                raise FileNotFoundError(str(refusal)) from None
        except HungUp:
            if not self._connections[True][1].is_own:
                raise

    def close(self) -> None:
        for _, connection in self._connections.values():
            connection.close()

    def _ask(self, method: str, url: Url, headers: Mapping[str, str], body: bytes = b"") -> _Answer:
        place = url
        for _ in range(MAX_REDIRECTS + 1):
            connection = self._connection(url, place)
            connection.start(method, place, {**headers, **(_length(len(body)) if body else {})})
            if body:
                connection.write(body)
            if (response := connection.finish()).status_code not in REDIRECTS:
                return connection, response, place
            connection.skip_body()
            place = self._redirected(place, response)
        raise _endless()

    def _connection(self, url: Url, place: Url) -> WebConnection:
        """Only the server that the request has named gets the proxy and the password."""
        is_home = (origin := _origin(place)) == _origin(url)
        kept_origin, kept = self._connections.get(is_home, (None, None))
        if kept and kept_origin == origin and kept.is_reusable:
            return kept
        if kept:
            kept.close()
        connection = WebConnection(
            self._access, url if is_home else place, with_credentials=is_home
        )
        self._connections[is_home] = origin, connection
        return connection

    def _redirected(self, place: Url, response: h11.Response) -> Url:
        location = (dict(response.headers).get(b"location") or b"").partition(b"#")[0]
        text, found = location.decode("utf-8", "surrogateescape"), None
        with suppress(ValueError):
            found = parse_url(
                re.sub(r"^\w+://[^/?]*(?=\?|$)", r"\g<0>/", urljoin(spelt_out(place), text))
            )
        if not isinstance(found, Url) or found.scheme not in WEB_SCHEMES or is_relayed(found):
            raise TransferError(
                f"the server redirects to {quoted(text.partition('?')[0])}, which is no web URL"
            )
        if (place.scheme, found.scheme) == ("https", "http"):
            raise TransferError(
                f"the server redirects from https to http://{found.host}, which is not encrypted; "
                "if that is acceptable, name the http URL yourself"
            )
        try:
            self._access.rules.check(found)
        except TransferError as error:
            raise TransferError(f"the server redirects, but {error}") from None
        return replace(found, user="", password="")


def _status(connection: WebConnection, response: h11.Response) -> Status:
    length = header(response, "content-length")
    if response.status_code == 206:
        length = (header(response, "content-range") or "").rpartition("/")[2]
    tag, date = header(response, "etag") or "", header(response, "last-modified") or ""
    size = whole_number(length)
    # Only our own server is believed in this: the cache would give its file to other URLs.
    tick = whole_number(header(response, TICK_HEADER)) if connection.is_own else None
    # A version that is made of the file's time says nothing of changes within that second.
    modified, now = read_date(date), read_date(header(response, "date"))
    is_young = tick is None and modified is not None and now is not None and 0 <= now - modified < 1
    return Status(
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


def _origin(url: Url) -> object:
    return url.scheme, url.host.lower(), url.port


def _length(size: int) -> dict[str, str]:
    return {"Content-Length": str(size)}


def _endless() -> TransferError:
    return TransferError(f"the server redirects more than {MAX_REDIRECTS} times; check the URL")
