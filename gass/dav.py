"""The reading and writing of WebDAV listings, with no I/O. The GASS server uses them too."""

import posixpath
from collections.abc import Iterable, Iterator, Mapping
from typing import cast
from xml.etree.ElementTree import Element, ParseError, XMLPullParser

from gass.errors import TransferError
from gass.http import http_date, read_date, whole_number
from gass.storage import MAX_FILES, NOT_A_FOLDER, Entry, too_many_files
from gram.locations import decode_path, encode_path
from rsl.errors import quoted

MAX_LISTING_BYTES = 256 << 20
XML_HEADERS = {"Content-Type": 'application/xml; charset="utf-8"'}

_PROLOG = '<?xml version="1.0" encoding="utf-8"?>\n'
# Apache's namespace has the execute bit.
_NAMESPACES = 'xmlns:D="DAV:" xmlns:A="http://apache.org/dav/props/"'
_FIELDS = "<D:resourcetype/><D:getcontentlength/><D:getlastmodified/><A:executable/>"

PROPFIND = f"{_PROLOG}<D:propfind {_NAMESPACES}><D:prop>{_FIELDS}</D:prop></D:propfind>".encode()
MAKE_EXECUTABLE = (
    f"{_PROLOG}<D:propertyupdate {_NAMESPACES}><D:set><D:prop><A:executable>T</A:executable>"
    "</D:prop></D:set></D:propertyupdate>"
).encode()


def write_listing(folder: str, entries: Mapping[str, Entry]) -> Iterator[bytes]:
    """Yield a folder's listing as XML. `folder` is the path as the client requested it."""
    yield f"{_PROLOG}<D:multistatus {_NAMESPACES}>".encode()
    for name, entry in [("", Entry(is_folder=True)), *entries.items()]:
        fields = {
            "D:resourcetype": "<D:collection/>" if entry.is_folder else "",
            "D:getcontentlength": entry.size,
            "D:getlastmodified": entry.modified and http_date(entry.modified),
            "A:executable": "T" if entry.is_executable else "F",
            "D:getetag": (entry.version and f'"{entry.version}"') or None,
        }
        xml = "".join(f"<{key}>{text}</{key}>" for key, text in fields.items() if text is not None)
        href = encode_path(f"{folder.rstrip('/')}/{name}")
        yield (
            f"<D:response><D:href>{href}</D:href><D:propstat><D:prop>{xml}</D:prop>"
            "<D:status>HTTP/1.1 200 OK</D:status></D:propstat></D:response>\n"
        ).encode()
    yield b"</D:multistatus>\n"


def read_listing(folder: str, chunks: Iterable[bytes]) -> dict[str, Entry]:
    """Return the entries of a listing. The caller must check the names, which a server chose."""
    entries: dict[str, Entry] = {}
    own_paths = {folder.rstrip("/"), posixpath.normpath(f"/{folder.lstrip('/')}").rstrip("/")}
    for response in _responses(chunks):
        href = (response.findtext("{DAV:}href") or "").strip()
        path = decode_path("/" + href.split("/", 3)[-1] if "://" in href[:8] else href).rstrip("/")
        parent, slash, name = path.rpartition("/")
        if path in own_paths:
            if not _entry(response).is_folder:
                raise TransferError(NOT_A_FOLDER)
        elif parent in own_paths or not slash:
            entries[name] = _entry(response)
        else:
            raise TransferError(f"the server lists {quoted(href)}, which is outside the folder")
        if len(entries) > MAX_FILES:
            raise too_many_files()
    return entries


def _responses(chunks: Iterable[bytes]) -> Iterator[Element]:
    parser: XMLPullParser[Element] = XMLPullParser(["end"])
    size, tail = 0, b""
    try:
        for chunk in chunks:
            # Entities could make a short text expand without end. A NUL would hide them.
            if b"<!ENTITY" in tail + chunk or b"\0" in chunk:
                raise ParseError("the XML declares entities, or is not UTF-8")
            size += len(chunk)
            if size > MAX_LISTING_BYTES:
                raise ParseError(f"the XML is longer than {MAX_LISTING_BYTES >> 20} MiB")
            tail = (tail + chunk)[-8:]
            parser.feed(chunk)
            for _, element in cast(Iterable[tuple[str, Element]], parser.read_events()):
                if element.tag == "{DAV:}response":
                    yield element
                    element.clear()
        parser.close()
    except (ParseError, LookupError, ValueError) as error:
        raise TransferError(f"the server's listing is invalid ({error})") from None


def _entry(response: Element) -> Entry:
    def text(tag: str) -> str:
        return next(filter(None, (element.text for element in response.iter(tag))), "").strip()

    return Entry(
        size=whole_number(text("{DAV:}getcontentlength")),
        is_folder=response.find(".//{DAV:}collection") is not None,
        is_executable=text("{http://apache.org/dav/props/}executable") == "T",
        version=text("{DAV:}getetag"),
        modified=read_date(text("{DAV:}getlastmodified")),
    )
