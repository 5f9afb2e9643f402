"""Making a site's folder."""

import os
import pwd
import re
import secrets
import shutil
import socket
import subprocess
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from gatekeeper import settings, settings_file
from gatekeeper.accounts import GATEKEEPER_ACCOUNT, job_account, own_account
from gatekeeper.errors import SiteError
from gatekeeper.users import FIRST_USER, issue_user, save_pair, usual_modes
from gram.contacts import DEFAULT_SERVICE, HOST, SERVICE_NAME
from gsi.ca import Authority
from rsl.errors import quoted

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
    with usual_modes():
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.chmod(0o755 if shared else 0o700)
        (folder / settings.FILE_NAME).write_text(text)
        site = settings_file.load(folder)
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
        issue_user(site, authority, FIRST_USER, _sudo_account(site) if site.shared else account)
        save_pair(host.result(), site.host_certificate, site.host_key)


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


def _service(text: str) -> tuple[str, str]:
    name, _, adapter = text.partition("=")
    name = name.strip().lower().removeprefix(f"{DEFAULT_SERVICE}-")
    if not re.fullmatch(SERVICE_NAME, name):
        raise SiteError(f"{quoted(name)} will not do for a service; use letters, digits and -")
    try:
        return f"{DEFAULT_SERVICE}-{name}", settings_file.check_adapter(adapter or name)
    except ValueError as error:
        raise SiteError(f"the adapter of {name} {error}, as in --service {name}=fork") from None


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def _host_names() -> list[str]:
    ours = [name for name in [socket.gethostname()] if re.fullmatch(HOST, name)]
    return list(dict.fromkeys(["localhost", *ours, "127.0.0.1", "::1"]))
