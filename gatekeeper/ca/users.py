"""The users of the site's own CA: adding, renewing and removing them, with their files."""

import os
import pwd
import re
import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple, NoReturn

from cryptography import x509

from gatekeeper.ca import issued
from gatekeeper.ca.key_pairs import read_pair
from gatekeeper.config.settings import Settings
from gatekeeper.errors import SiteError
from gatekeeper.launcher.accounts import acting_as_owner_of, job_account, own_account
from gsi import gridmap, pem
from gsi.ca import CertificateAuthority
from gsi.credential import PublicKey, certificate_pem, format_utc, key_pem
from gsi.files import write_durably, write_private
from gsi.names import one_line
from gsi.proxy import make_proxy
from gsi.trust import TrustFolder
from gsi.trust_files import stem_of
from rsl.errors import did_you_mean, quoted

FIRST_USER = "user"

_EXPIRY_WARNING_TIME = timedelta(days=30)
_USER_NAME = re.compile(r"\w(?:[\w .@'-]*[\w.])?")


class UserRemoval(NamedTuple):
    """The result of removing a user."""

    identity: str
    revoked: int  # the number of certificates that were revoked
    is_banned: bool  # True if a certificate was not found, and so could not be revoked


def add_user(
    settings: Settings, name: str, account: str | None = None, key: PublicKey | None = None
) -> str:
    """Add a user to the CA and the grid-mapfile, and return the identity.

    `key` is the user's own public key. Without it, the site makes a key pair and keeps it.
    """
    _check_name(name)
    account = account_for(settings, name, account)
    authority = _load_authority(settings)
    ca = authority.credential.certificate
    if authority.credential.seconds_left <= 0:
        expiry = format_utc(authority.credential.expires)
        raise SiteError(f"the site's CA expired at {expiry}; make a new site with gramway init")
    if not TrustFolder(settings.trust_folder).has_ca(ca, stem_of(ca)):
        raise SiteError(
            f"{settings.trust_folder} does not hold the site's own CA; copy in the files of "
            f"{settings.folder / 'certificates'}, "
            "or map the user's own certificate in the grid-mapfile"
        )
    with standard_umask():
        return issue_user(settings, authority, name, account, key)


def account_for(settings: Settings, user: str, requested: str | None) -> str:
    """Return the account to which a new user is to be mapped. Raises `SiteError`."""
    if not settings.shared:
        own_name = own_account().name
        if requested not in (None, own_name):
            raise SiteError(f"a personal site runs every job as {own_name}; leave out --account")
        return own_name
    _check_is_admin(settings)
    try:
        return job_account(requested or user, settings.lowest_uid).pw_name
    except ValueError as error:
        hint = "name an ordinary account with --account"
        raise SiteError(f"cannot map to {quoted(requested or user)}: {error}; {hint}") from None


def issue_user(
    settings: Settings,
    authority: CertificateAuthority,
    name: str,
    account: str | None,
    key: PublicKey | None = None,
) -> str:
    """Issue a new user's certificate, write the user's folder, and return the identity."""
    with issued.editing(settings, authority) as record:
        if record.find_name(name):
            raise SiteError(
                f"{settings.folder} has a user {quoted(name)} already; choose another name, "
                "or use gramway renew-user or gramway remove-user"
            )
        pair = None
        if key is None:
            pair = authority.issue_user(name)
            certificate = pair.certificate
        else:
            record.check_not_revoked(key)
            certificate = authority.certify_user(name, key)
        record.users[name] = issued.IssuedUser(site_holds_key=pair is not None)
        record.users[name].add(certificate)
        # The record is saved first, so that it lists every certificate that exists.
        issued.save(settings, authority, record)
        home, identity = home_of(settings, name), one_line(certificate.subject)
        home.mkdir(mode=0o700, parents=True)
        write_durably(home / "usercert.pem", certificate_pem(certificate))
        if pair:
            write_private(home / "userkey.pem", key_pem(pair.key))
            make_proxy(pair).save(home / "proxy.pem")
        if account:
            gridmap.append(settings.grid_mapfile, identity, account)
    if account and settings.shared:
        for path in [*home.iterdir(), home]:
            shutil.chown(path, account, pwd.getpwnam(account).pw_gid)
    return identity


def renew_user(settings: Settings, name: str, key: PublicKey | None = None) -> tuple[str, datetime]:
    """Certify a user's present key, or a new one. Return the name as issued, and the new expiry."""
    authority = _load_authority(settings)
    with issued.editing(settings, authority) as record:
        name = record.find_name(name) or refuse_unknown_user(settings, name)
        if key and record.users[name].site_holds_key:
            raise SiteError(
                f"the site holds the key of {quoted(name)}, which would stay valid; revoke it with "
                "gramway remove-user, and then run gramway add-user with --request"
            )
        return name, _renew(settings, authority, record, name, key)


def renew_due_users(settings: Settings) -> dict[str, datetime]:
    """Renew the CRL, and each certificate that expires soon and whose key the site holds."""
    authority = _load_authority(settings)
    with issued.editing(settings, authority) as record:
        issued.save(settings, authority, record)
        return {
            name: _renew(settings, authority, record, name)
            for name, user in record.users.items()
            if user.site_holds_key
            and expires_soon(user.certificate)
            and home_of(settings, name).is_dir()
        }


def _renew(
    settings: Settings,
    authority: CertificateAuthority,
    record: issued.IssuedRecord,
    name: str,
    key: PublicKey | None = None,
) -> datetime:
    """Issue a new certificate for `key` or the present key, and return its expiry time.

    The present key is taken from the record, since the user could put any key into the folder.
    """
    user, home = record.users[name], home_of(settings, name)
    public_key = key or (user.certificate.public_key() if user.certificate else None)
    if not isinstance(public_key, PublicKey) or not home.is_dir():
        raise SiteError(
            f"the certificate of {quoted(name)} is missing from {home}; "
            "run gramway remove-user, and add the user again"
        )
    record.check_not_revoked(public_key)
    certificate = authority.certify_user(name, public_key)
    user.add(certificate)
    issued.save(settings, authority, record)
    with acting_as_owner_of(home):
        write_durably(home / "usercert.pem", certificate_pem(certificate))
    return certificate.not_valid_after_utc


def remove_user(settings: Settings, name: str) -> UserRemoval:
    """Revoke a user's certificates, and remove the mapping and the files. It is safe to repeat."""
    _check_name(name)
    authority = _load_authority(settings)
    with issued.editing(settings, authority) as record, standard_umask():
        name = record.find_name(name) or name
        identity = one_line(authority.subject_for(name))
        if name not in record.users:
            if not gridmap.GridMap(settings.grid_mapfile).accounts(identity):
                refuse_unknown_user(settings, name)
            record.users[name] = issued.IssuedUser(site_holds_key=True, has_unknown_serial=True)
        user = record.users[name]
        record.revoke(user)
        issued.save(settings, authority, record)
        if user.has_unknown_serial and identity not in gridmap.BanList(settings.ban_list):
            settings.ban_list.touch(0o644)
            gridmap.append(settings.ban_list, identity, "")
        gridmap.remove(settings.grid_mapfile, identity)
        with suppress(FileNotFoundError):
            shutil.rmtree(home_of(settings, name))
        del record.users[name]
        issued.save(settings, authority, record)
    return UserRemoval(identity, len(user.serials), user.has_unknown_serial)


def expiry_warnings(settings: Settings) -> Iterator[str]:
    """Yield a warning for each certificate that expires soon, unless `gramway env` renews it."""
    for name, user in issued.read(settings).users.items():
        is_automatic = user.site_holds_key and not settings.shared
        if not is_automatic and user.certificate and expires_soon(user.certificate):
            yield expiry_warning(settings, name, user.certificate)


def is_own_ca(settings: Settings, ca: x509.Certificate) -> bool:
    with suppress(OSError, ValueError):
        return ca in pem.read_chain((settings.folder / "ca.pem").read_bytes())
    return False


def home_of(settings: Settings, name: str) -> Path:
    """Return the folder that holds a user's certificate, key and proxy."""
    return settings.folder / "users" / name


@contextmanager
def standard_umask() -> Iterator[None]:
    """Use umask 022 for a while, so that others can read public files but write none."""
    old_umask = os.umask(0o022)
    try:
        yield
    finally:
        os.umask(old_umask)


def user_names(settings: Settings) -> list[str]:
    return [path.name for path in settings.folder.glob("users/*")]


def _check_name(name: str) -> None:
    if not _USER_NAME.fullmatch(name) or len(name.encode()) > 64:
        raise SiteError(f"{quoted(name)} is an invalid user name; use up to 64 letters and digits")


def _check_is_admin(settings: Settings) -> None:
    if settings.shared and os.geteuid() != 0:
        raise SiteError(f"{settings.folder} is a shared site; add, renew and remove users as root")


def refuse_unknown_user(settings: Settings, name: str) -> NoReturn:
    hint = did_you_mean(name, user_names(settings))
    hint = hint or f"; add one with: gramway add-user {shlex.quote(str(settings.folder))} NAME"
    raise SiteError(f"the site has no user {quoted(name)}{hint}")


def _load_authority(settings: Settings) -> CertificateAuthority:
    _check_is_admin(settings)
    if not (settings.folder / "ca.pem").exists():
        raise SiteError(
            "the site has no CA of its own; "
            f"map or unmap the user's certificate in {settings.grid_mapfile}"
        )
    return CertificateAuthority(read_pair(settings.folder / "ca.pem"))


def expires_soon(certificate: x509.Certificate | None) -> bool:
    soon = datetime.now(UTC) + _EXPIRY_WARNING_TIME
    return certificate is not None and certificate.not_valid_after_utc < soon


def expiry_warning(settings: Settings, name: str, certificate: x509.Certificate) -> str:
    expiry = certificate.not_valid_after_utc
    verb = "expired" if expiry < datetime.now(UTC) else "expires"
    command = shlex.join(["gramway", "renew-user", str(settings.folder), name])
    return (
        f"the certificate of {quoted(name)} {verb} at {format_utc(expiry)}; "
        f"the site's admin renews it with: {command}"
    )
