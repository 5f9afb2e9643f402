"""The identities that a site's own CA issues, and their files."""

import os
import pwd
import re
import shlex
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple, NoReturn

from cryptography import x509

from gatekeeper.admin import issued
from gatekeeper.config.settings import Settings
from gatekeeper.errors import SiteError
from gatekeeper.launcher.accounts import acting_as_owner_of, job_account, own_account
from gsi import gridmap, pem
from gsi.ca import Authority
from gsi.credential import Credential, PublicKey, certificate_pem, key_pem, moment, read_proxy
from gsi.errors import GsiError
from gsi.files import write_durably, write_private
from gsi.names import one_line
from gsi.proxy import make_proxy
from gsi.trust import TrustFolder
from gsi.trust_files import stem_of
from rsl.errors import did_you_mean, quoted

FIRST_USER = "user"

_RENEW_BELOW_SECONDS = 6 * 3600
_CERTIFICATE_NOTICE = timedelta(days=30)
_USER_NAME = re.compile(r"\w(?:[\w .@'-]*[\w.])?")


class Removal(NamedTuple):
    identity: str
    revoked: int  # how many certificates
    is_banned: bool  # because a certificate could not be found, and so not revoked


def add_user(
    settings: Settings, name: str, account: str | None = None, key: PublicKey | None = None
) -> str:
    """Certify the user's own key or else a new one, map the identity, and return it."""
    _check_name(name)
    account = account_for(settings, name, account)
    authority = _authority(settings)
    ca = authority.credential.certificate
    if authority.credential.seconds_left <= 0:
        when = moment(authority.credential.expires)
        raise SiteError(f"the site's CA expired at {when}; make a new site with gramway init")
    if not TrustFolder(settings.trust_folder).has_ca(ca, stem_of(ca)):
        raise SiteError(
            f"{settings.trust_folder} does not hold the site's own CA; copy in the files of "
            f"{settings.folder / 'certificates'}, or map the user's own certificate in the grid-mapfile"
        )
    with usual_modes():
        return issue_user(settings, authority, name, account, key)


def account_for(settings: Settings, user: str, wanted: str | None) -> str:
    """The account that a new user is to be mapped to."""
    if not settings.shared:
        if wanted not in (None, ours := own_account().name):
            raise SiteError(f"a personal site runs every job as {ours}; leave out --account")
        return ours
    _check_is_admin(settings)
    try:
        return job_account(wanted or user, settings.lowest_uid).pw_name
    except ValueError as error:
        hint = "name an ordinary one with --account"
        raise SiteError(f"cannot map to {quoted(wanted or user)}: {error}; {hint}") from None


def issue_user(
    settings: Settings,
    authority: Authority,
    name: str,
    account: str | None,
    key: PublicKey | None = None,
) -> str:
    with issued.editing(settings, authority) as record:
        if record.name_like(name):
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
        issued.save(settings, authority, record)  # first, so that no certificate escapes the record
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


def renew_user(
    settings: Settings, name: str, key: PublicKey | None = None
) -> tuple[str, datetime]:
    """Certify a user's present key, or a new one. Return the name as issued, and the new expiry."""
    authority = _authority(settings)
    with issued.editing(settings, authority) as record:
        name = record.name_like(name) or _no_such_user(settings, name)
        if key and record.users[name].site_holds_key:
            raise SiteError(
                f"the site holds the key of {quoted(name)}, which would stay valid; revoke it with "
                "gramway remove-user, and then run gramway add-user with --request"
            )
        return name, _renew(settings, authority, record, name, key)


def renew_due_users(settings: Settings) -> dict[str, datetime]:
    """Renew each certificate that is near its end and whose key the site holds, and the CRL."""
    authority = _authority(settings)
    with issued.editing(settings, authority) as record:
        issued.save(settings, authority, record)
        return {
            name: _renew(settings, authority, record, name)
            for name, user in record.users.items()
            if user.site_holds_key and _is_due(user.certificate) and home_of(settings, name).is_dir()
        }


def _renew(
    settings: Settings,
    authority: Authority,
    record: issued.Record,
    name: str,
    key: PublicKey | None = None,
) -> datetime:
    """The present key is taken from the record, since the user's folder could hold any other."""
    user, home = record.users[name], home_of(settings, name)
    wanted = key or (user.certificate.public_key() if user.certificate else None)
    if not isinstance(wanted, PublicKey) or not home.is_dir():
        raise SiteError(
            f"the certificate of {quoted(name)} is missing from {home}; "
            "run gramway remove-user, and add the user again"
        )
    record.check_not_revoked(wanted)
    user.add(certificate := authority.certify_user(name, wanted))
    issued.save(settings, authority, record)
    with acting_as_owner_of(home):
        write_durably(home / "usercert.pem", certificate_pem(certificate))
    return certificate.not_valid_after_utc


def remove_user(settings: Settings, name: str) -> Removal:
    """Revoke a user's certificates, and remove the mapping and the files. It can be repeated."""
    _check_name(name)
    authority = _authority(settings)
    with issued.editing(settings, authority) as record, usual_modes():
        name = record.name_like(name) or name
        identity = one_line(authority.subject_for(name))
        if name not in record.users:
            if not gridmap.GridMap(settings.grid_mapfile).accounts(identity):
                _no_such_user(settings, name)
            record.users[name] = issued.IssuedUser(site_holds_key=True, has_unknown_serial=True)
        record.revoke(user := record.users[name])
        issued.save(settings, authority, record)
        if user.has_unknown_serial and identity not in gridmap.BanList(settings.ban_list):
            settings.ban_list.touch(0o644)
            gridmap.append(settings.ban_list, identity, "")
        gridmap.remove(settings.grid_mapfile, identity)
        with suppress(FileNotFoundError):
            shutil.rmtree(home_of(settings, name))
        del record.users[name]
        issued.save(settings, authority, record)
    return Removal(identity, len(user.serials), user.has_unknown_serial)


def expiry_warnings(settings: Settings) -> Iterator[str]:
    """Tell of each certificate that is near its end, unless `gramway env` will renew it."""
    for name, user in issued.read(settings).users.items():
        is_automatic = user.site_holds_key and not settings.shared
        if not is_automatic and (certificate := user.certificate) and _is_due(certificate):
            yield _expiry_warning(settings, name, certificate)


def is_own_ca(settings: Settings, ca: x509.Certificate) -> bool:
    with suppress(OSError, ValueError):
        return ca in pem.read_chain((settings.folder / "ca.pem").read_bytes())
    return False


def home_of(settings: Settings, name: str) -> Path:
    return settings.folder / "users" / name


def client_environment(
    settings: Settings, name: str = FIRST_USER, warn: Callable[[str], object] = lambda _: None
) -> dict[str, str]:
    """Return what commands need to reach the site as one of its users.

    Where the site holds the key, this renews the proxy if need be, and the certificate if it can.
    """
    if not (users := _users(settings)) and not (settings.folder / "ca.pem").exists():
        raise SiteError(
            "the site has no CA of its own, and so no users' files; run grid-proxy-init with "
            f"your own certificate, and export GRAMWAY_SITE={settings.contact}"
        )
    if name not in users:
        _no_such_user(settings, name)
    if not os.access(home := home_of(settings, name), os.R_OK):
        raise SiteError(f"{quoted(name)} is another account's user; name yours with --user")
    variables = {
        "X509_CERT_DIR": str(settings.trust_folder),
        "X509_USER_PROXY": str(home / "proxy.pem"),
        "GRAMWAY_SITE": settings.contact,
    }
    user = issued.read(settings).users.get(name)
    if user and not user.site_holds_key:
        variables["X509_USER_CERT"] = str(home / "usercert.pem")
        if (certificate := user.certificate) and _is_due(certificate):
            warn(_expiry_warning(settings, name, certificate))
        if not _will_last(home, 0):
            warn(f"{quoted(name)} has no current proxy; run grid-proxy-init with the user's key")
    elif not _will_last(home, _RENEW_BELOW_SECONDS):
        _renew_proxy(settings, name, user, warn)
    if os.geteuid() == 0 and (owner := home.stat().st_uid) != 0:
        warn(
            f"the proxy of {quoted(name)} belongs to another account (uid {owner}), so root's "
            "commands will refuse it; use these settings in a shell of that account"
        )
    return variables


def _renew_proxy(
    settings: Settings,
    name: str,
    user: issued.IssuedUser | None,
    warn: Callable[[str], object],
) -> None:
    home = home_of(settings, name)

    def read_pair() -> Credential:
        with acting_as_owner_of(home):
            return _read_pair(home / "usercert.pem", home / "userkey.pem")

    if _is_due((pair := read_pair()).certificate):
        recorded = user.certificate if user else None
        is_ours = recorded and recorded.public_key() == pair.certificate.public_key()
        if is_ours and os.access(settings.folder / "ca.pem", os.R_OK):
            renew_user(settings, name)
            pair = read_pair()
        elif pair.seconds_left <= 0:
            raise SiteError(_expiry_warning(settings, name, pair.certificate))
        else:
            warn(_expiry_warning(settings, name, pair.certificate))
    with acting_as_owner_of(home):
        make_proxy(pair).save(home / "proxy.pem")


def pair_from_pem(files: Mapping[Path, bytes]) -> Credential:
    try:
        return Credential.from_pem(b"".join(map(pem.tidy, files.values())))
    except (ValueError, GsiError):
        raise SiteError(
            f"there is no PEM certificate with its unencrypted key in "
            f"{' and '.join(map(str, files))}; install a matching pair"
        ) from None


@contextmanager
def usual_modes() -> Iterator[None]:
    """Whatever the admin's umask, public files must be readable and none writable by others."""
    before = os.umask(0o022)
    try:
        yield
    finally:
        os.umask(before)


def _users(settings: Settings) -> list[str]:
    return [path.name for path in settings.folder.glob("users/*")]


def _check_name(name: str) -> None:
    if not _USER_NAME.fullmatch(name) or len(name.encode()) > 64:
        raise SiteError(f"{quoted(name)} will not do as a name; use up to 64 letters and digits")


def _check_is_admin(settings: Settings) -> None:
    if settings.shared and os.geteuid() != 0:
        raise SiteError(f"{settings.folder} is a shared site; add, renew and remove users as root")


def _no_such_user(settings: Settings, name: str) -> NoReturn:
    hint = did_you_mean(name, _users(settings))
    hint = hint or f"; add one with: gramway add-user {shlex.quote(str(settings.folder))} NAME"
    raise SiteError(f"the site has no user {quoted(name)}{hint}")


def _authority(settings: Settings) -> Authority:
    _check_is_admin(settings)
    if not (settings.folder / "ca.pem").exists():
        raise SiteError(
            "the site has no CA of its own; "
            f"map or unmap the user's certificate in {settings.grid_mapfile}"
        )
    return Authority(_read_pair(settings.folder / "ca.pem"))


def _is_due(certificate: x509.Certificate | None) -> bool:
    soon = datetime.now(UTC) + _CERTIFICATE_NOTICE
    return certificate is not None and certificate.not_valid_after_utc < soon


def _expiry_warning(settings: Settings, name: str, certificate: x509.Certificate) -> str:
    end = certificate.not_valid_after_utc
    verb = "expired" if end < datetime.now(UTC) else "expires"
    command = shlex.join(["gramway", "renew-user", str(settings.folder), name])
    return (
        f"the certificate of {quoted(name)} {verb} at {moment(end)}; "
        f"the site's admin renews it with: {command}"
    )


def _will_last(home: Path, seconds: float) -> bool:
    try:
        with acting_as_owner_of(home):
            return read_proxy(home / "proxy.pem").seconds_left > seconds
    except GsiError:
        return False


def save_pair(credential: Credential, certificate: Path, key: Path) -> None:
    write_private(key, key_pem(credential.key))
    certificate.write_bytes(certificate_pem(credential.certificate))
    certificate.chmod(0o644)  # stock tools refuse one that others can write


def _read_pair(*paths: Path) -> Credential:
    try:
        return pair_from_pem({path: path.read_bytes() for path in paths})
    except OSError as error:
        raise SiteError(f"cannot read {error.filename}: {error.strerror}; restore it") from None
