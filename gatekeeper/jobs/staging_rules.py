"""Holding a request's URLs to the site's rules, so that its owner hears of a refusal at once."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from gass.storage import TransferError
from gatekeeper.config.settings import Settings
from gram.attributes import Attributes
from gram.contacts import CallbackContact
from gram.description import JobDescription, Redirection
from gram.errors import Code, GramError
from gram.file_attributes import StageIn, StageOut
from gram.locations import CACHE_SCHEME, FILE_SCHEME, CacheUrl, Location, Url

# The others work with what the account has, and not with what the caller has.
_FOR_CONFINED = ("https", "http", "ftp", "gsiftp")


def check_urls(
    given: Attributes, asked: JobDescription | Redirection, site: Settings, *, is_confined: bool
) -> None:
    rules = site.staging_for(is_confined=is_confined)
    for name, location in _urls(asked):
        try:
            if isinstance(location, Url):
                rules.check(location)
            else:
                rules.check_scheme(FILE_SCHEME if isinstance(location, Path) else CACHE_SCHEME)
        except TransferError as error:
            given.refuse(name, f"cannot use {location}: {error}")
        if is_confined and _is_the_account_s(location):
            complaint = f"cannot use {location}, which would act with the account's own rights"
            cure = f"use {', '.join(_FOR_CONFINED)}"
            given.refuse(name, f"{complaint}; {cure}", Code.NOT_THE_OWNER)


def check_callback(site: Settings, contact: CallbackContact, address: str | None = None) -> None:
    """Its listener must be the job's owner in any case, so the site's own addresses will do."""
    try:
        site.staging.check_host(Url(contact.host, contact.port, "/"), address)
    except TransferError:
        raise GramError(
            Code.CALLBACK_REFUSED,
            f"the site's rules allow no callback to {contact.host}; ask its admin to allow that "
            "host, or use gramway's commands, which need no callback",
        ) from None


def _is_the_account_s(location: Location) -> bool:
    if isinstance(location, CacheUrl):
        return location.job_stream is not None
    return isinstance(location, Url) and location.scheme not in _FOR_CONFINED


def _urls(asked: JobDescription | Redirection) -> Iterator[tuple[str, Location]]:
    streams = {"stdout": asked.stdout or (), "stderr": asked.stderr or ()}
    for name, destinations in streams.items():
        yield from ((name, each) for each in destinations if isinstance(each, Url))
    own = (*streams["stdout"], *streams["stderr"])
    yield from _far_ends("file_stage_out", asked.stage_out, own)
    if isinstance(asked, JobDescription):
        for name, source in {"executable": asked.executable, "stdin": asked.stdin}.items():
            yield from [(name, source)] * (not isinstance(source, Path))
        yield from _far_ends("file_stage_in", asked.stage_in, ())
        yield from _far_ends("file_stage_in_shared", asked.stage_in_shared, ())
        yield from _far_ends("file_sync_out", asked.sync_out, ())


def _far_ends(
    name: str, pairs: Iterable[StageIn | StageOut], own_streams: tuple[Location, ...]
) -> Iterator[tuple[str, Location]]:
    for pair in pairs:
        yield name, pair.source if isinstance(pair, StageIn) else pair.destination
        if isinstance(pair, StageOut) and isinstance(pair.source, CacheUrl):
            yield from [(name, pair.source)] * (pair.source not in own_streams)
