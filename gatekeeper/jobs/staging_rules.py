"""The check of a request's URLs against the site's rules, so that a refusal comes at once."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from gass.errors import TransferError
from gass.relay import is_relayed
from gass.storage_token import StorageToken
from gatekeeper.auth.rights import rights_of_token
from gatekeeper.auth.token_check import InvalidToken, UnverifiedToken
from gatekeeper.config.settings import Settings
from gram.attributes import Attributes
from gram.contacts import CallbackContact
from gram.description import JobDescription, Redirection
from gram.errors import Code, GramError
from gram.file_attributes import StageOut
from gram.locations import CACHE_SCHEME, FILE_SCHEME, CacheUrl, Location, Url

# Other schemes would use the account's rights, and not the caller's.
_CONFINED_SCHEMES = ("https", "http", "ftp", "gsiftp")

_Transfers = JobDescription | Redirection


def check_urls(
    attributes: Attributes, description: _Transfers, settings: Settings, *, is_confined: bool
) -> None:
    """Refuse a request that names a source or destination which the rules do not allow."""
    rules = settings.staging_for(is_confined=is_confined)
    for name, location in _urls(description):
        try:
            if isinstance(location, Url):
                rules.check(location)
            else:
                rules.check_scheme(FILE_SCHEME if isinstance(location, Path) else CACHE_SCHEME)
        except TransferError as error:
            attributes.refuse(name, f"cannot use {location}: {error}")
        if is_confined and _uses_account_rights(location):
            problem = f"cannot use {location}, which would act with the account's own rights"
            hint = f"use {', '.join(_CONFINED_SCHEMES)}"
            attributes.refuse(name, f"{problem}; {hint}", Code.NOT_THE_OWNER)


def check_storage_token(attributes: Attributes, description: JobDescription, text: str) -> None:
    """Refuse a job that needs a storage token but has none, or whose token no server would see."""
    if not text:
        for name in (name for name in ("storage_token", "storage_hosts") if name in attributes):
            hint = "give one with --storage-token, to a site that is reached by HTTPS"
            attributes.refuse(name, f"needs a token, but none came with the request; {hint}")
        return
    urls = [url for _, url in _urls(description) if isinstance(url, Url) and url.scheme == "https"]
    servers = [url for url in urls if not is_relayed(url)]
    if (
        servers
        and not description.storage_hosts
        and not any(map(StorageToken(text).is_for, servers))
    ):
        raise GramError(
            Code.BAD_OTHER_ATTRIBUTE,
            f"the storage token has no audience that names {servers[0].host}:{servers[0].port}; "
            "name each server that may see it with --storage-host or the attribute storage_hosts",
        )


def check_fit_for_storage(token: str, settings: Settings) -> None:
    """Refuse a storage token that has expired, or with which a job could log in to this site."""
    if error := StorageToken(token).expiry_error():
        raise GramError(Code.BAD_OTHER_ATTRIBUTE, f"{error}; get a new one")
    with suppress(InvalidToken):
        if rights_of_token(
            UnverifiedToken.parse(token, settings.issuers.values()).claimed_caller()
        ):
            raise GramError(
                Code.BAD_OTHER_ATTRIBUTE,
                "the storage token would also let the job log in to this site; get one that has "
                "only storage scopes, or only the storage server as its audience",
            )


def check_callback(
    settings: Settings, contact: CallbackContact, address: str | None = None
) -> None:
    """Refuse a callback to a host that the site's rules deny.

    The site's own addresses are allowed, since the listener must prove that it is the job's owner.
    """
    try:
        settings.staging.check_host(Url(contact.host, contact.port, "/"), address)
    except TransferError:
        raise GramError(
            Code.CALLBACK_REFUSED,
            f"the site's rules allow no callback to {contact.host}; ask its admin to allow that "
            "host, or use gramway's commands, which need no callback",
        ) from None


def _uses_account_rights(location: Location) -> bool:
    if isinstance(location, CacheUrl):
        return location.job_stream is not None
    return isinstance(location, Url) and location.scheme not in _CONFINED_SCHEMES


def _urls(description: _Transfers) -> Iterator[tuple[str, Location]]:
    """Yield each location that the rules apply to, with the name of its attribute."""
    stdout, stderr = description.stdout or (), description.stderr or ()
    yield from (("stdout", url) for url in stdout if isinstance(url, Url))
    yield from (("stderr", url) for url in stderr if isinstance(url, Url))
    yield from _outputs("file_stage_out", description.stage_out, (*stdout, *stderr))
    if isinstance(description, JobDescription):
        inputs = [("executable", description.executable), ("stdin", description.stdin)]
        yield from ((name, source) for name, source in inputs if not isinstance(source, Path))
        if isinstance(description.image, Url):
            yield "container_image", description.image
        yield from (("file_stage_in", pair.source) for pair in description.stage_in)
        yield from (("file_stage_in_shared", pair.source) for pair in description.stage_in_shared)
        yield from _outputs("file_sync_out", description.sync_out, ())


def _outputs(
    name: str, pairs: Iterable[StageOut], own_streams: tuple[Location, ...]
) -> Iterator[tuple[str, Location]]:
    for pair in pairs:
        yield name, pair.destination
        if isinstance(pair.source, CacheUrl) and pair.source not in own_streams:
            yield name, pair.source
