"""The site index, which is a file that lists sites under short names."""

import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple, Self

from clients.lines import lines_of
from gram.contacts import HOST, ServiceContact, host_and_port, is_ssh
from gram.errors import Code, GramError
from gram.locations import Url, is_url, parse_url
from gsi.credential import current_proxy
from gsi.errors import GsiError
from gsi.names import one_line
from gsi.proxy import identity_of
from gsi.trust import TrustFolder
from rsl.errors import RslError, quoted
from rsl.source import SourceText

VARIABLE = "GRAMWAY_INDEX"
MAX_SITES = 1000
MAX_BYTES = 1 << 20

_NAME = r"[A-Za-z][\w-]{,63}"  # It has no dot or colon, so few host names can clash with it.
_STALL_SECONDS = 10
_CACHE_SECONDS = 60


class IndexEntry(NamedTuple):
    """A site's name and contact."""

    name: str
    contact: ServiceContact
    names_service: bool = True  # whether the user wrote a service in the contact

    @classmethod
    def of(cls, contact: ServiceContact) -> Self:
        return cls(host_and_port(contact.host, contact.port), contact)


def has_index() -> bool:
    return bool(os.environ.get(VARIABLE, "").strip())


def current_index() -> Mapping[str, IndexEntry]:
    """Return the user's index by lower-case name, or {} if there is none. Raises `GramError`."""
    if not has_index():
        return {}
    location = os.environ[VARIABLE].strip()
    try:
        if is_url(location):
            return _download_index(location, int(time.monotonic() / _CACHE_SECONDS))
        return read_index(SourceText.read(os.path.expanduser(location)))
    except RslError as error:
        raise GramError(Code.BAD_SERVICE_CONTACT, f"the index is unusable: {error}") from None


def contact_named(text: str) -> ServiceContact:
    """Return the contact for a contact string or an index's `NAME[/SERVICE]`.

    Raises `GramError`.
    """
    return entry_named(text).contact


def entry_named(text: str) -> IndexEntry:
    match = re.fullmatch(rf"({_NAME})(/[^:]*)?", text.strip(), re.ASCII)
    entry = current_index().get(match[1].lower()) if match else None
    if not entry:
        return IndexEntry.of(ServiceContact.parse(text))._replace(names_service=_has_service(text))
    if not _has_service(text):
        return entry
    return IndexEntry(entry.name, entry.contact.with_service(ServiceContact.parse(text).service))


def read_index(source: SourceText) -> dict[str, IndexEntry]:
    entries: dict[str, IndexEntry] = {}
    code = Code.BAD_SERVICE_CONTACT
    for line in lines_of(source):
        if not (text := re.split(r"(?:^|\s)#", line.text)[0].strip()):
            continue
        if not (match := re.fullmatch(rf"({_NAME})(?:\s*=\s*|\s+)(\S.*)", text, re.ASCII)):
            hint = "write a name of letters, digits, - and _, then a space and a contact"
            raise line.error(f"{quoted(text)} lists no site; {hint}", code)
        name = match[1].lower()
        if name in entries:
            raise line.error(f"{name} is listed twice; rename one", code)
        if len(entries) >= MAX_SITES:
            raise line.error(f"an index lists at most {MAX_SITES} sites; split it", code)
        try:
            contact = ServiceContact.parse(re.sub("(?i)^https://", "", match[2]))
        except GramError as error:
            raise line.error(str(error), code) from None
        host = contact.host if is_ssh(contact.host) else contact.host.lower()
        contact = contact._replace(host=host, service=contact.service.lower())
        entries[name] = IndexEntry(name, contact, _has_service(match[2]))
    if not entries:
        raise GramError(code, f"{source.name} lists no site; add a line with a name and a contact")
    return entries


def _has_service(contact: str) -> bool:
    """True if a contact names a service. An SSH site's default service counts as named."""
    pattern = rf"(?i)\s*(?:https://)?+{HOST}(?::\d*)?/\w"
    return is_ssh(contact) or ("/" in contact and bool(re.match(pattern, contact)))


@lru_cache(maxsize=1)
def _download_index(text: str, _period: int) -> dict[str, IndexEntry]:
    """Download an index. `_period` changes with time, which makes the cached copy expire."""
    from gass.access import StorageAccess
    from gass.rules import StagingRules
    from gass.storage_pool import StoragePool

    try:
        url = parse_url(text)
        if not isinstance(url, Url):
            return read_index(SourceText.read(str(url)))
    except ValueError as error:
        raise RslError(f"{VARIABLE} {error}") from None
    proxy, data = None, bytearray()
    with suppress(GsiError):  # A user of tokens has no proxy.
        proxy = current_proxy()
    access = StorageAccess(
        credential=lambda: proxy,
        identity=one_line(identity_of(proxy.chain)) if proxy else "nobody",
        trust=TrustFolder.default(may_be_empty=True),
        writer=os.getpid(),
        rules=StagingRules(stall_seconds=_STALL_SECONDS),
    )
    try:
        with (
            StoragePool(access) as storages,
            storages.use(url) as storage,
            storage._download(url) as download,
        ):
            for chunk in download.chunks:
                data += chunk
                if len(data) > MAX_BYTES:
                    raise OSError(f"the index is longer than {MAX_BYTES >> 20} MiB")
    except OSError as error:
        raise RslError(f"cannot fetch {url}: {error.strerror or error}; check the URL") from None
    return read_index(SourceText.of(str(url), bytes(data)))
