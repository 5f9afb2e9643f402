"""The creation of a site's folder, with its gramway.toml, its CA and its first user."""

import json
import os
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
from gatekeeper.ca.key_pairs import save_pair
from gatekeeper.ca.users import FIRST_USER, issue_user, standard_umask
from gatekeeper.config import settings_file
from gatekeeper.config.settings import FILE_NAME, FORMAT, STANDARD_SERVICES, Settings
from gatekeeper.errors import SiteError
from gatekeeper.launcher.accounts import GATEKEEPER_ACCOUNT, job_account, own_account, uid_of
from gram.contacts import DEFAULT_SERVICE, HOST, SERVICE_NAME
from gsi.ca import CertificateAuthority
from gsi.listener import listen
from rsl.errors import quoted

PATH = ("/usr/local/bin", "/usr/bin", "/bin")
# For each scheduler: one of its commands, and a pattern for the variables that its commands need.
_SCHEDULER_ENVIRONMENTS = {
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
    """Create a site, and return its settings. Port 0 picks a free port.

    Each of `services` is `NAME` or `NAME=ADAPTER`. The first scheduler becomes the default service.
    """
    adapters, default = dict(map(_parse_service, services)), ""
    if scheduler := next((name for name, adapter in adapters.items() if adapter != FORK), None):
        default = f"\n# For jobs that name no service.\ndefault_service = {toml_value(scheduler)}\n"
        # On a shared site, fork would let every user run jobs on the head node.
        if not shared:
            adapters.setdefault(f"{DEFAULT_SERVICE}-{FORK}", FORK)
    else:
        adapters = dict.fromkeys(STANDARD_SERVICES, FORK) | adapters
    sections = "".join(_service_section(*service, shared) for service in adapters.items())
    text = f"""\
# Every setting is described in gramway's docs/settings.md. After a change: gramway admin reload
format = {FORMAT}
shared = {toml_value(shared)}

# To serve other machines, set `host` to this machine's name and `listen` to "0.0.0.0".
host = "localhost"
listen = "127.0.0.1"
port = {port or free_port()}
{default}{sections}"""
    with standard_umask():
        make_folder(folder, shared=shared)
        (folder / FILE_NAME).write_text(text)
        settings = settings_file.load(folder)
        _issue_first_credentials(settings)
    return settings


def make_folder(folder: Path, *, shared: bool) -> None:
    """Create an empty folder for a site. For a shared site, also add the gatekeeper's account."""
    if ":" in str(folder.resolve()):
        raise SiteError(f'OpenSSL cannot use a folder with ":" in its path; do not use {folder}')
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise SiteError(
            f"{folder} already exists and is not an empty folder; name a new or empty folder"
        )
    if shared:
        _make_gatekeeper_account()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.chmod(0o755 if shared else 0o700)


def _issue_first_credentials(settings: Settings) -> None:
    """Create the site's CA, the host's certificate and the first user."""
    # Each CA has a name of its own, so that one trust folder can hold several sites'.
    authority = CertificateAuthority.create("gramway", f"site-{secrets.token_hex(4)}")
    authority.install(settings.trust_folder)
    authority.credential.save(settings.folder / "ca.pem")
    settings.grid_mapfile.write_text('# "IDENTITY" account\n')
    account = _sudo_account(settings) if settings.shared else own_account().name
    with ThreadPoolExecutor() as pool:  # Making keys takes nearly all of the time.
        host = pool.submit(authority.issue_host, _host_names())
        issue_user(settings, authority, FIRST_USER, account)
        save_pair(host.result(), settings.host_certificate, settings.host_key)


def _make_gatekeeper_account() -> None:
    if os.geteuid() != 0:
        raise SiteError("only root can make a shared site; use sudo, or leave out --shared")
    options = ["--system", "--user-group", "--home-dir", "/nonexistent", "--shell", "/bin/false"]
    useradd = shutil.which("useradd", path="/usr/sbin:/sbin:/usr/bin") or "useradd"
    if uid_of(GATEKEEPER_ACCOUNT) is None:
        command = [useradd, *options, GATEKEEPER_ACCOUNT]
        result = subprocess.run(command, capture_output=True, text=True)
        if uid_of(GATEKEEPER_ACCOUNT) is None:
            raise SiteError(
                f"cannot add the account {GATEKEEPER_ACCOUNT} ({result.stderr.strip()}); "
                "add it yourself"
            )


def _sudo_account(settings: Settings) -> str | None:
    """Return the account that ran sudo, if it may run jobs. The first user is mapped to it.

    Otherwise the first user stays unmapped, since jobs never run as root.
    """
    with suppress(ValueError):
        return job_account(os.environ.get("SUDO_USER", ""), settings.lowest_uid).pw_name
    return None


def _parse_service(text: str) -> tuple[str, str]:
    name, _, adapter = text.partition("=")
    name = name.strip().lower().removeprefix(f"{DEFAULT_SERVICE}-")
    if not re.fullmatch(SERVICE_NAME, name):
        raise SiteError(f"{quoted(name)} is an invalid service name; use letters, digits and -")
    try:
        return f"{DEFAULT_SERVICE}-{name}", registry.resolve(adapter.strip() or name, Path.cwd())
    except ValueError as error:
        raise SiteError(f"the adapter of {name} {error}") from None


def _service_section(name: str, adapter: str, shared: bool) -> str:
    """Return the section of gramway.toml for a service.

    On a shared site the scheduler's commands inherit no variables, so the section records them.
    """
    text = f'\n[services."{name}"]\nadapter = {toml_value(adapter)}\n'
    needed = command_environment_for(adapter)
    if shared and needed:
        text += f"command_environment = {toml_value(needed)}\n"
    return text


def command_environment_for(adapter: str) -> dict[str, str]:
    """Return the variables of this process that an adapter's commands need, perhaps with `PATH`."""
    program, pattern = _SCHEDULER_ENVIRONMENTS.get(adapter.partition(":")[0], ("", ""))
    needed = {key: value for key, value in os.environ.items() if re.fullmatch(pattern, key)}
    program_folder = os.path.dirname(shutil.which(program) or "")
    if program_folder and program_folder not in PATH:
        needed["PATH"] = ":".join([program_folder, *PATH])
    return needed


def toml_value(value: object) -> str:
    if isinstance(value, Mapping):
        pairs = (f"{toml_value(key)} = {toml_value(item)}" for key, item in value.items())
        return f"{{ {', '.join(pairs)} }}"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def free_port() -> int:
    """Return a free port below the kernel's ephemeral range.

    A connection could take a port inside that range before the site starts.
    """
    with listen("127.0.0.1", range(10_000, 20_000)) as probe:
        return int(probe.getsockname()[1])


def _host_names() -> list[str]:
    own_names = [name for name in [socket.gethostname()] if re.fullmatch(HOST, name)]
    return list(dict.fromkeys(["localhost", *own_names, "127.0.0.1", "::1"]))
