"""Access by the admin's commands to the gatekeeper's state folder, store and audit log."""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from urllib.parse import unquote

from gatekeeper.auth.account_leases import AccountLeases
from gatekeeper.auth.audit import AuditEntry, AuditLog
from gatekeeper.config.settings import Settings
from gatekeeper.errors import SiteError
from gatekeeper.launcher.accounts import acting_as_owner_of, own_account
from gatekeeper.launcher.permissions import check_state_is_kept
from gatekeeper.store.records import Filter, Records, open_records
from gsi import gridmap
from gsi.tokens import identity_of
from rsl.errors import is_plain_text, quoted

log = logging.getLogger(__name__)


@contextmanager
def as_gatekeeper(settings: Settings) -> Iterator[None]:
    """Act as the owner of the state folder, so that root does not trust the files in it."""
    if not settings.state_folder.exists():
        check_state_is_kept(settings)
        raise SiteError(f"the site has never been served; run gramway serve {settings.folder}")
    if not os.access(settings.state_folder, os.W_OK):
        raise SiteError(
            f"permission denied for {settings.state_folder}; run this as the site's owner"
        )
    with acting_as_owner_of(settings.state_folder):
        yield


@contextmanager
def records_of(settings: Settings) -> Iterator[Records]:
    with as_gatekeeper(settings), open_records(settings.state_folder) as records:
        yield records


def leases_of(settings: Settings) -> AccountLeases:
    with as_gatekeeper(settings) if settings.state_folder.exists() else nullcontext():
        return AccountLeases(settings.state_folder)


def checked_identity(settings: Settings, text: str) -> str:
    """Return the identity that an admin has typed. An issuer's name may stand for its URL."""
    identity = settings.with_issuer_url(text.strip())
    name, comma, subject = identity.partition(",")
    if comma and name.startswith("https://"):
        identity = identity_of(name.strip(), unquote(subject.strip()))
    if not (is_plain_text(identity) and gridmap.is_writable(identity)):
        raise SiteError(f"{quoted(identity)} is not a valid identity; {gridmap.IDENTITY_HINT}")
    return identity


def service_to_filter_by(settings: Settings, records: Records, name: str) -> str:
    """Return the full name of a service. The name of a removed service counts if it has jobs."""
    is_full_name = not name or records.jobs(Filter(service=name), 1)
    return name if is_full_name else settings.service_by_short_name(name)


def audit_action(settings: Settings, action: str, jobs: Iterable[int | None] = (None,)) -> None:
    """Record an admin's action in the audit log, once for each job. A failure is only a warning."""
    if not settings.state_folder.exists():
        return
    admin = os.environ.get("SUDO_USER") or own_account().name
    try:
        with acting_as_owner_of(settings.state_folder):
            audit = AuditLog(settings.audit_log)
            for job in jobs:
                audit.record(AuditEntry("admin", action=action, account=admin, job=job))
    except SiteError as error:
        log.warning("Warning: %s", error)
