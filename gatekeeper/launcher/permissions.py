"""Checks of the owners and modes of a site's files, before it is served. They raise `SiteError`."""

import os
import pwd
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import adapters
from adapters.registry import file_of
from gatekeeper.config.drains import is_disk_full
from gatekeeper.config.settings import FILE_NAME, Settings
from gatekeeper.errors import SiteError
from gatekeeper.launcher import served
from gatekeeper.launcher.accounts import GATEKEEPER_ACCOUNT
from gatekeeper.store import schema, store_file
from gram.site_code import split_class

_PACKAGES = (
    *("common", "rsl", "gsi", "gram", "gass", "duroc", "adapters"),
    *("jobmanager", "gatekeeper", "clients", "gramway"),
)
_MAX_LINKS = 40


def check(settings: Settings) -> pwd.struct_passwd | None:
    """Check all of a site's files. Return the gatekeeper's account on a shared site, else None."""
    gatekeeper_account = check_shared(settings) if settings.shared else None
    if gatekeeper_account is None:
        _check_personal(settings)
    _check_state_folder(settings, gatekeeper_account)
    if not settings.trust_folder.is_dir():
        raise SiteError(
            f"folder not found: {settings.trust_folder}; restore it, or set trust_folder"
        )
    return gatekeeper_account


def check_change(old: Settings, new: Settings) -> None:
    """Refuse a reload that would change a setting which cannot be tested while the site runs."""
    for name in ("shared", "state_folder", "listen", "port"):
        if getattr(old, name) != getattr(new, name):
            raise SiteError(f"a reload cannot change {name}; stop the site, and serve it again")
    # During the reload, another program could take the space that is reserved for the store.
    if is_disk_full(new):
        raise SiteError(
            "the disk is too full for a reload; free some space, or lower min_free_megabytes"
        )


def check_state_is_kept(settings: Settings) -> None:
    """Raise if the state folder with which the site was last served has gone, or is not mounted."""
    if not store_file.has_or_had_store(settings.state_folder) and served.has_had_store(settings):
        raise store_file.unusable(settings.state_folder, "has gone with its folder")


def make_state_folder(settings: Settings, owner: pwd.struct_passwd | None) -> None:
    """Create the state folder if need be. On a shared site, give it to the gatekeeper's account."""
    settings.state_folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if owner:
        os.chown(settings.state_folder, owner.pw_uid, owner.pw_gid, follow_symlinks=False)
        settings.state_folder.chmod(0o700)


def _check_state_folder(settings: Settings, gatekeeper_account: pwd.struct_passwd | None) -> None:
    """Check that the state folder is private, since it holds proxies and the admin's socket."""
    folder = settings.state_folder
    if not folder.exists():
        return
    if gatekeeper_account and folder.stat().st_uid != gatekeeper_account.pw_uid:
        names = [name for name in os.listdir(folder) if not name.startswith("drained.")]
        if names and schema.FILE_NAME not in names:
            raise SiteError(f"{folder} holds other files; give state_folder a folder of its own")
    is_protected = gatekeeper_account or folder.resolve().is_relative_to(settings.folder)
    if not is_protected and folder.stat().st_mode & 0o077:
        raise SiteError(f"other accounts can read users' proxies; run chmod 700 {folder}")


def _check_personal(settings: Settings) -> None:
    """Check that a personal site's folder is private, and create its jobs and cache folders."""
    status = settings.folder.stat()
    if status.st_uid != os.geteuid():
        raise SiteError(f"{settings.folder} belongs to another account; serve it as its owner")
    if status.st_mode & 0o077:
        raise SiteError(f"other accounts can read the site's keys; run chmod 700 {settings.folder}")

    for folder in (settings.jobs_folder, settings.cache_folder):
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise SiteError(f"cannot make {folder}: {error.strerror}; change {FILE_NAME}") from None


def check_shared(settings: Settings) -> pwd.struct_passwd:
    """Check that only root can change what a shared site runs. Return the gatekeeper's account."""
    if os.geteuid() != 0:
        raise SiteError(f"{settings.folder} is a shared site; serve it as root")
    code = Path(adapters.__file__).resolve().parent.parent
    packages = [code / name for name in _PACKAGES]
    python = [Path(sys.executable), Path(os.__file__)]
    site_files = [settings.folder / FILE_NAME, settings.grid_mapfile]
    site_files += [settings.host_certificate, settings.host_key]
    trust_files = [settings.trust_folder, *settings.trust_folder.glob("*")]
    sources = {path for package in packages for path in package.rglob("*")}
    for folder in filter(Path.is_dir, map(Path, [*sys.path, sys.prefix])):
        sources |= {folder, *folder.glob("*.pth"), *folder.glob("pyvenv.cfg")}
    sources |= set(map(Path, filter(None, map(_file_of, sys.modules.copy().values()))))
    # Adapters, plugins and RVF files decide what runs under every account.
    site_code = [*filter(None, map(file_of, settings.services.values()))]
    site_code += [
        Path(split_class(plugin)[0])
        for plugin in settings.staging.plugins.values()
        if plugin[0] == "/"
    ]
    site_code += [file for policy in settings.policies.values() for file in policy.files]
    issuers = settings.issuers.values()
    issuer_files = [path for item in issuers for path in (item.keys_file, item.ca_file) if path]
    if any(entry.fqan for entry in settings.map):
        trust_files += [settings.vomsdir, *settings.vomsdir.rglob("*")]
    trust_files += issuer_files
    state = [settings.ban_list, settings.state_folder.parent]
    for path in [*site_files, *site_code, *state, *trust_files, *python, *sources]:
        check_only_root_writes(path)
    for path in [
        settings.folder / FILE_NAME,
        settings.trust_folder,
        *python,
        *packages,
        *site_code,
        *issuer_files,
    ]:
        _check_all_can_read(path)
    for key in filter(Path.exists, [settings.host_key, settings.folder / "ca.pem"]):
        if key.stat().st_mode & 0o007:
            raise SiteError(f"{key} is accessible to other accounts; run chmod 600 {key}")
    return _find_gatekeeper_account()


def _file_of(module: object) -> str | None:
    return vars(module).get("__file__") if isinstance(module, ModuleType) else None


def check_only_root_writes(path: Path) -> None:
    """Check that only root can change a file or any folder above it.

    Whoever can write to such a folder can replace the file.
    """
    steps = list(_path_steps(path))
    for step, status in steps:
        # In a sticky folder such as /tmp, others can add files, but cannot replace root's.
        is_sticky = status.st_mode & stat.S_ISVTX and step != steps[-1][0]
        if status.st_uid != 0:
            raise SiteError(
                f"{step} does not belong to root, so its owner could take over the site "
                f"through {path}; run chown root {step}"
            )
        if status.st_mode & 0o022 and not is_sticky and not stat.S_ISLNK(status.st_mode):
            raise SiteError(
                f"{step} is writable by accounts other than root, which could take over the site "
                f"through {path}; "
                f"run chmod go-w {step}"
            )


def _check_all_can_read(path: Path) -> None:
    for step, status in _path_steps(path):
        needed = stat.S_IXOTH if stat.S_ISDIR(status.st_mode) else stat.S_IROTH
        if not status.st_mode & needed:
            raise SiteError(
                f"other accounts cannot read {path}, because of the mode of {step}; keep the "
                "site, gramway and its Python where all can read them, such as in /opt"
            )


def _path_steps(path: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Yield each folder, link and file that the kernel visits to resolve a path, if it exists."""
    current, remaining, links = Path("/"), list(reversed(path.absolute().parts)), 0
    while remaining and links <= _MAX_LINKS:
        step = Path(os.path.normpath(current / remaining.pop()))
        try:
            status = step.lstat()
        except (FileNotFoundError, NotADirectoryError):
            return
        yield step, status
        if stat.S_ISLNK(status.st_mode):
            links += 1
            remaining += reversed(step.readlink().parts)
        else:
            current = step


def _find_gatekeeper_account() -> pwd.struct_passwd:
    try:
        entry = pwd.getpwnam(GATEKEEPER_ACCOUNT)
    except KeyError:
        hint = f"useradd --system {GATEKEEPER_ACCOUNT}"
        raise SiteError(f"the gatekeeper's account does not exist; run {hint}") from None
    if entry.pw_uid == 0 or entry.pw_gid == 0:
        raise SiteError(f"{GATEKEEPER_ACCOUNT} has root's uid or group; give it its own")
    return entry
