"""Making a site's folder, and the identities that its own CA issues."""

import os
import pwd
import re
import secrets
import shutil
import socket
import subprocess
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from gatekeeper import settings
from gatekeeper.accounts import GATEKEEPER_ACCOUNT, acting_as_owner_of, job_account, own_account
from gatekeeper.errors import SiteError
from gram.contacts import DEFAULT_SERVICE, HOST, SERVICE_NAME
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

_SETTINGS = """\
# Every setting is described in gramway's docs/site.md. Restart `gramway serve` after a change.
format = {format}
shared = {shared}

# To serve other machines, set `host` to this machine's name and `listen` to "0.0.0.0".
host = "localhost"
listen = "127.0.0.1"
port = {port}
{services}"""


def create(
    folder: Path, port: int, services: Iterable[str] = (), *, shared: bool = False
) -> settings.Settings:
    """`services` are `NAME` or `NAME=ADAPTER`. Port 0 picks a free one."""
    sections = "".join(
        f'\n[services."{name}"]\nadapter = "{adapter}"\n'
        for name, adapter in (settings.STANDARD_SERVICES | dict(map(_service, services))).items()
    )
    if ":" in str(folder.resolve()):
        raise SiteError(f'OpenSSL cannot use a folder with ":" in its path; do not use {folder}')
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise SiteError(f"{folder} is in use already; name a new or empty folder")
    if shared:
        _make_gatekeeper_account()
    text = _SETTINGS.format(
        format=settings.FORMAT,
        shared=str(shared).lower(),
        port=port or _free_port(),
        services=sections,
    )
    with _usual_modes():
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.chmod(0o755 if shared else 0o700)
        (folder / settings.FILE_NAME).write_text(text)
        site = settings.load(folder)
        _issue_first_credentials(site)
    return site


def _issue_first_credentials(site: settings.Settings) -> None:
    # Each CA has a name of its own, so that one trust folder can hold several sites'.
    authority = Authority.create("gramway", f"site-{secrets.token_hex(4)}")
    authority.install(site.trust_folder)
    authority.credential.save(site.folder / "ca.pem")
    site.grid_mapfile.write_text('# "IDENTITY" account\n')
    account = own_account().name
    with ThreadPoolExecutor() as pool:  # making keys is nearly all of the time
        host = pool.submit(authority.issue_host, _host_names())
        _issue_user(site, authority, FIRST_USER, _sudo_account(site) if site.shared else account)
        _save_pair(host.result(), site.host_certificate, site.host_key)


def add_user(site: settings.Settings, name: str, account: str | None = None) -> str:
    """Issue a certificate and a proxy, map them, and return the identity."""
    if not _USER_NAME.fullmatch(name) or len(name.encode()) > 64:
        raise SiteError(f"{quoted(name)} will not do as a name; use up to 64 letters and digits")
    if name.lower() in map(str.lower, _users(site)):
        raise SiteError(f"{site.folder} has a user {quoted(name)} already; choose another name")
    account = account_for(site, name, account)
    authority = Authority(_read_pair(site.folder / "ca.pem"))
    try:
        TrustFolder(site.trust_folder).verify(authority.credential.chain)
    except GsiError:
        raise SiteError(
            f"{site.trust_folder} does not hold the site's own CA; copy in the files of "
            f"{site.folder / 'certificates'}, or map the user's own certificate in the grid-mapfile"
        ) from None
    with _usual_modes():
        return _issue_user(site, authority, name, account)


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


def _issue_user(
    site: settings.Settings, authority: Authority, name: str, account: str | None
) -> str:
    user = authority.issue_user(name)
    identity = one_line(user.certificate.subject)
    home = site.folder / "users" / name
    home.mkdir(mode=0o700, parents=True)
    _save_pair(user, home / "usercert.pem", home / "userkey.pem")
    make_proxy(user).save(home / "proxy.pem")
    if account:
        gridmap.append(site.grid_mapfile, identity, account)
    if account and site.shared:
        for path in [*home.iterdir(), home]:
            shutil.chown(path, account, pwd.getpwnam(account).pw_gid)
    return identity


def client_environment(site: settings.Settings, name: str = FIRST_USER) -> dict[str, str]:
    """What commands need to reach the site as one of its users. Renews the proxy if need be."""
    if name not in (users := _users(site)):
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
def _usual_modes() -> Iterator[None]:
    """Whatever the admin's umask, public files must be readable and none writable by others."""
    before = os.umask(0o022)
    try:
        yield
    finally:
        os.umask(before)


def _make_gatekeeper_account() -> None:
    if os.geteuid() != 0:
        raise SiteError("only root can make a shared site; use sudo, or leave out --shared")
    options = ["--system", "--user-group", "--home-dir", "/nonexistent", "--shell", "/bin/false"]
    useradd = shutil.which("useradd", path="/usr/sbin:/sbin:/usr/bin") or "useradd"
    if not _exists(GATEKEEPER_ACCOUNT):
        done = subprocess.run(
            [useradd, *options, GATEKEEPER_ACCOUNT], capture_output=True, text=True
        )
        if not _exists(GATEKEEPER_ACCOUNT):
            said = done.stderr.strip()
            raise SiteError(
                f"cannot add the account {GATEKEEPER_ACCOUNT} ({said}); add it yourself"
            )


def _exists(account: str) -> bool:
    with suppress(KeyError):
        return bool(pwd.getpwnam(account))
    return False


def _sudo_account(site: settings.Settings) -> str | None:
    """Root is never a target, so the first user is whoever ran sudo, or is left unmapped."""
    with suppress(ValueError):
        return job_account(os.environ.get("SUDO_USER", ""), site.lowest_uid).pw_name
    return None


def _users(site: settings.Settings) -> list[str]:
    return [path.name for path in site.folder.glob("users/*")]


def _will_last(proxy: Path) -> bool:
    try:
        return read_proxy(proxy).seconds_left > _RENEW_BELOW_SECONDS
    except GsiError:
        return False


def _service(text: str) -> tuple[str, str]:
    name, _, adapter = text.partition("=")
    name = name.strip().lower().removeprefix(f"{DEFAULT_SERVICE}-")
    if not re.fullmatch(SERVICE_NAME, name):
        raise SiteError(f"{quoted(name)} will not do for a service; use letters, digits and -")
    try:
        return f"{DEFAULT_SERVICE}-{name}", settings.check_adapter(adapter or name)
    except ValueError as error:
        raise SiteError(f"the adapter of {name} {error}, as in --service {name}=fork") from None


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def _host_names() -> list[str]:
    ours = [name for name in [socket.gethostname()] if re.fullmatch(HOST, name)]
    return list(dict.fromkeys(["localhost", *ours, "127.0.0.1", "::1"]))


def _save_pair(credential: Credential, certificate: Path, key: Path) -> None:
    write_private(key, key_pem(credential.key))
    certificate.write_bytes(certificate_pem(credential.certificate))
    certificate.chmod(0o644)  # stock tools refuse one that others can write


def _read_pair(*paths: Path) -> Credential:
    try:
        return pair_from_pem(b"\n".join(path.read_bytes() for path in paths), *paths)
    except OSError as error:
        raise SiteError(f"cannot read {error.filename}: {error.strerror}; restore it") from None
