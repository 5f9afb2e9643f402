"""Making a site's folder."""

import json
import os
import pwd
import re
import secrets
import shutil
import socket
import subprocess
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from adapters import registry
from adapters.service import FORK
from gatekeeper.admin.users import FIRST_USER, issue_user, save_pair, usual_modes
from gatekeeper.config import settings_file
from gatekeeper.config.settings import FILE_NAME, FORMAT, STANDARD_SERVICES, Settings
from gatekeeper.errors import SiteError
from gatekeeper.launcher.accounts import GATEKEEPER_ACCOUNT, job_account, own_account
from gram.contacts import DEFAULT_SERVICE, HOST, SERVICE_NAME
from gsi.ca import Authority
from gsi.listener import listen
from rsl.errors import quoted

_SETTINGS = """\
# Every setting is described in gramway's docs/settings.md. After a change: gramway admin reload
format = {format}
shared = {shared}

# To serve other machines, set `host` to this machine's name and `listen` to "0.0.0.0".
host = "localhost"
listen = "127.0.0.1"
port = {port}
{default}{services}"""

PATH = ("/usr/local/bin", "/usr/bin", "/bin")
_NEEDS = {  # one of each scheduler's commands, and the variables by which they find it
    "slurm": ("sbatch", "SLURM_CONF"),
    "gridengine": ("qsub", "SGE_(ROOT|CELL|QMASTER_PORT|EXECD_PORT)"),
    "condor": ("condor_submit", "CONDOR_CONFIG"),
    "lsf": ("bsub", "LSF_(ENV|SERVER|LIB|BIN)DIR"),
    "perl": ("perl", "PERL5LIB"),
    **dict.fromkeys(["pbs", "openpbs", "torque"], ("qsub", "PBS_(CONF_FILE|SERVER|DEFAULT)")),
}


def create(
    folder: Path, port: int, services: Iterable[str] = (), *, shared: bool = False
) -> Settings:
    """`services` are `NAME` or `NAME=ADAPTER`. The first scheduler becomes the default service.

    Port 0 picks a free one.
    """
    adapters, default = dict(map(_service, services)), ""
    if scheduler := next((name for name, each in adapters.items() if each != FORK), None):
        default = f"\n# For jobs that name no service.\ndefault_service = {toml_value(scheduler)}\n"
        if not shared:  # on a shared site, fork would give every user the head node
            adapters.setdefault(f"{DEFAULT_SERVICE}-{FORK}", FORK)
    else:
        adapters = dict.fromkeys(STANDARD_SERVICES, FORK) | adapters
    sections = "".join(_section(name, adapter, shared) for name, adapter in adapters.items())
    text = _SETTINGS.format(
        format=FORMAT,
        shared=str(shared).lower(),
        port=port or free_port(),
        default=default,
        services=sections,
    )
    with usual_modes():
        make_folder(folder, shared=shared)
        (folder / FILE_NAME).write_text(text)
        settings = settings_file.load(folder)
        _issue_first_credentials(settings)
    return settings


def make_folder(folder: Path, *, shared: bool) -> None:
    if ":" in str(folder.resolve()):
        raise SiteError(f'OpenSSL cannot use a folder with ":" in its path; do not use {folder}')
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise SiteError(f"{folder} is in use already; name a new or empty folder")
    if shared:
        _make_gatekeeper_account()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.chmod(0o755 if shared else 0o700)


def _issue_first_credentials(settings: Settings) -> None:
    # Each CA has a name of its own, so that one trust folder can hold several sites'.
    authority = Authority.create("gramway", f"site-{secrets.token_hex(4)}")
    authority.install(settings.trust_folder)
    authority.credential.save(settings.folder / "ca.pem")
    settings.grid_mapfile.write_text('# "IDENTITY" account\n')
    account = own_account().name
    with ThreadPoolExecutor() as pool:  # making keys is nearly all of the time
        host = pool.submit(authority.issue_host, _host_names())
        issue_user(settings, authority, FIRST_USER, _sudo_account(settings) if settings.shared else account)
        save_pair(host.result(), settings.host_certificate, settings.host_key)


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


def _sudo_account(settings: Settings) -> str | None:
    """Root is never a target, so the first user is whoever ran sudo, or is left unmapped."""
    with suppress(ValueError):
        return job_account(os.environ.get("SUDO_USER", ""), settings.lowest_uid).pw_name
    return None


def _service(text: str) -> tuple[str, str]:
    name, _, adapter = text.partition("=")
    name = name.strip().lower().removeprefix(f"{DEFAULT_SERVICE}-")
    if not re.fullmatch(SERVICE_NAME, name):
        raise SiteError(f"{quoted(name)} will not do for a service; use letters, digits and -")
    try:
        return f"{DEFAULT_SERVICE}-{name}", registry.resolve(adapter.strip() or name, Path.cwd())
    except ValueError as error:
        raise SiteError(f"the adapter of {name} {error}") from None


def _section(name: str, adapter: str, shared: bool) -> str:
    """A shared site's commands inherit nothing, so note what the scheduler needs here and now."""
    text = f'\n[services."{name}"]\nadapter = {toml_value(adapter)}\n'
    needed = command_environment_for(adapter)
    return text + f"command_environment = {toml_value(needed)}\n" * bool(shared and needed)


def command_environment_for(adapter: str) -> dict[str, str]:
    program, pattern = _NEEDS.get(adapter, _NEEDS.get(adapter.partition(":")[0], ("", "")))
    needed = {key: value for key, value in os.environ.items() if re.fullmatch(pattern, key)}
    if (found := shutil.which(program)) and (place := os.path.dirname(found)) not in PATH:
        needed["PATH"] = ":".join([place, *PATH])
    return needed


def toml_value(value: object) -> str:
    if isinstance(value, Mapping):
        pairs = (f"{toml_value(key)} = {toml_value(each)}" for key, each in value.items())
        return f"{{ {', '.join(pairs)} }}"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def free_port() -> int:
    """Below those that the kernel hands out, or some connection may have it when we start."""
    with listen("127.0.0.1", range(10_000, 20_000)) as probe:
        return int(probe.getsockname()[1])


def _host_names() -> list[str]:
    ours = [name for name in [socket.gethostname()] if re.fullmatch(HOST, name)]
    return list(dict.fromkeys(["localhost", *ours, "127.0.0.1", "::1"]))
