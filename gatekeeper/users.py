"""The identities that a site's own CA issues, and their files."""

import os
import pwd
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gatekeeper import settings
from gatekeeper.accounts import acting_as_owner_of, job_account, own_account
from gatekeeper.errors import SiteError
from gsi import gridmap
from gsi.ca import Authority
from gsi.credential import Credential, certificate_pem, key_pem, read_proxy
from gsi.errors import GsiError
from gsi.files import write_private
from gsi.names import one_line
from gsi.proxy import make_proxy
from gsi.trust import TrustFolder
from rsl.errors import did_you_mean, quoted

FIRST_USER = "user"

_RENEW_BELOW_SECONDS = 6 * 3600
_USER_NAME = re.compile(r"\w(?:[\w .@'-]*[\w.])?")


def add_user(site: settings.Settings, name: str, account: str | None = None) -> str:
    """Issue a certificate and a proxy, map them, and return the identity."""
    if not _USER_NAME.fullmatch(name) or len(name.encode()) > 64:
        raise SiteError(f"{quoted(name)} will not do as a name; use up to 64 letters and digits")
    if name.lower() in map(str.lower, _users(site)):
        raise SiteError(f"{site.folder} has a user {quoted(name)} already; choose another name")
    account = account_for(site, name, account)
    if not (site.folder / "ca.pem").exists():
        raise SiteError(
            f"the site has no CA of its own; map the user's certificate in {site.grid_mapfile}"
        )
    authority = Authority(_read_pair(site.folder / "ca.pem"))
    try:
        TrustFolder(site.trust_folder).verify(authority.credential.chain)
    except GsiError:
        raise SiteError(
            f"{site.trust_folder} does not hold the site's own CA; copy in the files of "
            f"{site.folder / 'certificates'}, or map the user's own certificate in the grid-mapfile"
        ) from None
    with usual_modes():
        return issue_user(site, authority, name, account)


def account_for(site: settings.Settings, user: str, wanted: str | None) -> str:
    """The account that a new user is to be mapped to."""
    if not site.shared:
        if wanted not in (None, ours := own_account().name):
            raise SiteError(f"a personal site runs every job as {ours}; leave out --account")
        return ours
    if os.geteuid() != 0:
        raise SiteError(f"{site.folder} is a shared site; add users as root")
    try:
        return job_account(wanted or user, site.lowest_uid).pw_name
    except ValueError as error:
        cure = "name an ordinary one with --account"
        raise SiteError(f"cannot map to {quoted(wanted or user)}: {error}; {cure}") from None


def issue_user(
    site: settings.Settings, authority: Authority, name: str, account: str | None
) -> str:
    user = authority.issue_user(name)
    identity = one_line(user.certificate.subject)
    home = site.folder / "users" / name
    home.mkdir(mode=0o700, parents=True)
    save_pair(user, home / "usercert.pem", home / "userkey.pem")
    make_proxy(user).save(home / "proxy.pem")
    if account:
        gridmap.append(site.grid_mapfile, identity, account)
    if account and site.shared:
        for path in [*home.iterdir(), home]:
            shutil.chown(path, account, pwd.getpwnam(account).pw_gid)
    return identity


def client_environment(site: settings.Settings, name: str = FIRST_USER) -> dict[str, str]:
    """What commands need to reach the site as one of its users. Renews the proxy if need be."""
    if not (users := _users(site)) and not (site.folder / "ca.pem").exists():
        raise SiteError(
            "the site has no CA of its own, and so no users' files; run grid-proxy-init with "
            f"your own certificate, and export GRAMWAY_SITE={site.contact}"
        )
    if name not in users:
        cure = did_you_mean(name, users) or f"; add one with: gramway add-user {site.folder} NAME"
        raise SiteError(f"the site has no user {quoted(name)}{cure}")
    home = site.folder / "users" / name
    if not os.access(home, os.R_OK):
        raise SiteError(f"{quoted(name)} is another account's user; name yours with --user")
    with acting_as_owner_of(home):
        if not _will_last(home / "proxy.pem"):
            user = _read_pair(home / "usercert.pem", home / "userkey.pem")
            make_proxy(user).save(home / "proxy.pem")
    return {
        "X509_CERT_DIR": str(site.trust_folder),
        "X509_USER_PROXY": str(home / "proxy.pem"),
        "GRAMWAY_SITE": site.contact,
    }


def pair_from_pem(data: bytes, *origins: Path) -> Credential:
    try:
        return Credential.from_pem(data)
    except (ValueError, GsiError):
        raise SiteError(
            f"there is no PEM certificate with its unencrypted key in "
            f"{' and '.join(map(str, origins))}; install a matching pair"
        ) from None


@contextmanager
def usual_modes() -> Iterator[None]:
    """Whatever the admin's umask, public files must be readable and none writable by others."""
    before = os.umask(0o022)
    try:
        yield
    finally:
        os.umask(before)


def _users(site: settings.Settings) -> list[str]:
    return [path.name for path in site.folder.glob("users/*")]


def _will_last(proxy: Path) -> bool:
    try:
        return read_proxy(proxy).seconds_left > _RENEW_BELOW_SECONDS
    except GsiError:
        return False


def save_pair(credential: Credential, certificate: Path, key: Path) -> None:
    write_private(key, key_pem(credential.key))
    certificate.write_bytes(certificate_pem(credential.certificate))
    certificate.chmod(0o644)  # stock tools refuse one that others can write


def _read_pair(*paths: Path) -> Credential:
    try:
        return pair_from_pem(b"\n".join(path.read_bytes() for path in paths), *paths)
    except OSError as error:
        raise SiteError(f"cannot read {error.filename}: {error.strerror}; restore it") from None
