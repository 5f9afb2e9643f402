"""WebDAV's listings, with no I/O. Our GASS server gives them too, which is how folders move."""

import posixpath
from collections.abc import Iterable, Iterator, Mapping
from typing import cast
from xml.etree.ElementTree import Element, ParseError, XMLPullParser

from gass.http import http_date, read_date, whole_number
from gass.storage import MAX_FILES, Entry, TransferError, too_many_files
from gram.locations import decode_path, encode_path
from rsl.errors import quoted

MAX_LISTING_BYTES = 256 << 20

_HEAD = '<?xml version="1.0" encoding="utf-8"?>\n'
_SPACES = 'xmlns:D="DAV:" xmlns:A="http://apache.org/dav/props/"'  # Apache's has the execute bit
_WANTED = "<D:resourcetype/><D:getcontentlength/><D:getlastmodified/><A:executable/>"

ASK = f"{_HEAD}<D:propfind {_SPACES}><D:prop>{_WANTED}</D:prop></D:propfind>".encode()
MAKE_EXECUTABLE = (
    f"{_HEAD}<D:propertyupdate {_SPACES}><D:set><D:prop><A:executable>T</A:executable>"
    "</D:prop></D:set></D:propertyupdate>"
).encode()


def write_listing(folder: str, entries: Mapping[str, Entry]) -> Iterator[bytes]:
    """`folder` is a path as it was asked for."""
    yield f"{_HEAD}<D:multistatus {_SPACES}>".encode()
    for name, entry in [("", Entry(is_folder=True)), *entries.items()]:
        facts = {
            "D:resourcetype": "<D:collection/>" * entry.is_folder,
            "D:getcontentlength": entry.size,
            "D:getlastmodified": entry.modified and http_date(entry.modified),
            "A:executable": "FT"[entry.is_executable],
        }
        known = "".join(f"<{key}>{text}</{key}>" for key, text in facts.items() if text is not None)
        href = encode_path(f"{folder.rstrip('/')}/{name}")
        yield (
            f"<D:response><D:href>{href}</D:href><D:propstat><D:prop>{known}</D:prop>"
            "<D:status>HTTP/1.1 200 OK</D:status></D:propstat></D:response>\n"
        ).encode()
    yield b"</D:multistatus>\n"


def read_listing(folder: str, chunks: Iterable[bytes]) -> dict[str, Entry]:
    """The names are the server's word. Whoever uses them must check them."""
    entries: dict[str, Entry] = {}
    ways = {folder.rstrip("/"), posixpath.normpath(f"/{folder.lstrip('/')}").rstrip("/")}
    for response in _responses(chunks):
        href = (response.findtext("{DAV:}href") or "").strip()
        path = decode_path("/" + href.split("/", 3)[-1] if "://" in href[:8] else href).rstrip("/")
        if path in ways:
            if not _entry(response).is_folder:
                raise TransferError("it is a file, not a folder; remove the / at its end")
        elif (parts := path.rpartition("/"))[0] in ways or not parts[1]:
            entries[parts[2]] = _entry(response)
        else:
            raise TransferError(f"the server's listing names {quoted(href)}, which is not in it")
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
                raise ParseError("it declares entities, or is not UTF-8")
            if (size := size + len(chunk)) > MAX_LISTING_BYTES:
                raise ParseError(f"it is longer than {MAX_LISTING_BYTES >> 20} MiB")
            tail = (tail + chunk)[-8:]
            parser.feed(chunk)
            for _, element in cast(Iterable[tuple[str, Element]], parser.read_events()):
                if element.tag == "{DAV:}response":
                    yield element
                    element.clear()
        parser.close()
    except (ParseError, LookupError, ValueError) as error:
        raise TransferError(f"the server's listing cannot be read ({error})") from None


def _entry(response: Element) -> Entry:
    def text(tag: str) -> str:
        return next(filter(None, (each.text for each in response.iter(tag))), "").strip()

    return Entry(
        size=whole_number(text("{DAV:}getcontentlength")),
        is_folder=response.find(".//{DAV:}collection") is not None,
        is_executable=text("{http://apache.org/dav/props/}executable") == "T",
        modified=read_date(text("{DAV:}getlastmodified")),
    )
