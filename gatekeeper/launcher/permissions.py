"""What must hold of a site's files before it is served. Each check raises `SiteError`."""

import os
import pwd
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import adapters
from adapters.registry import file_of
from gatekeeper.config import served
from gatekeeper.config.settings import FILE_NAME, Settings
from gatekeeper.errors import SiteError
from gatekeeper.launcher.accounts import GATEKEEPER_ACCOUNT
from gatekeeper.scheduling.drains import is_disk_full
from gatekeeper.store import schema, store_file
from gram.site_code import split_class

_OUR_PACKAGES = (
    *("common", "rsl", "gsi", "gram", "gass", "duroc", "adapters"),
    *("jobmanager", "gatekeeper", "clients", "gramway"),
)
_MAX_LINKS = 40


def check(settings: Settings) -> pwd.struct_passwd | None:
    """Returns the gatekeeper's account, if it has one of its own."""
    keeper = check_shared(settings) if settings.shared else None
    if keeper is None:
        _check_personal(settings)
    _check_state_folder(settings, keeper)
    if not settings.trust_folder.is_dir():
        raise SiteError(f"there is no folder {settings.trust_folder}; restore it, or set trust_folder")
    return keeper


def check_change(old: Settings, new: Settings) -> None:
    """A reload cannot try these out first."""
    for name in ("shared", "state_folder", "listen", "port"):
        if getattr(old, name) != getattr(new, name):
            raise SiteError(f"a reload cannot change {name}; stop the site, and serve it again")
    if is_disk_full(new):  # another program could take the store's spare room meanwhile
        raise SiteError("the disk is too full for a reload; make room, or lower min_free_megabytes")


def check_state_is_kept(settings: Settings) -> None:
    """Raise if the state folder with which the site was last served has gone, or is not mounted."""
    if not store_file.has_or_had_store(settings.state_folder) and served.has_had_store(settings):
        raise store_file.unusable(settings.state_folder, "has gone with its folder")


def make_state_folder(settings: Settings, keeper: pwd.struct_passwd | None) -> None:
    settings.state_folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if keeper:
        os.chown(settings.state_folder, keeper.pw_uid, keeper.pw_gid, follow_symlinks=False)
        settings.state_folder.chmod(0o700)


def _check_state_folder(settings: Settings, keeper: pwd.struct_passwd | None) -> None:
    """It holds proxies and the admin's socket. A shared site's is given to the gatekeeper."""
    if not (folder := settings.state_folder).exists():
        return
    if keeper and folder.stat().st_uid != keeper.pw_uid:
        names = [name for name in os.listdir(folder) if not name.startswith("drained.")]
        if names and schema.FILE_NAME not in names:
            raise SiteError(f"{folder} holds other files; give state_folder a folder of its own")
    is_sheltered = keeper or folder.resolve().is_relative_to(settings.folder)
    if not is_sheltered and folder.stat().st_mode & 0o077:
        raise SiteError(f"other accounts can get at users' proxies; run chmod 700 {folder}")


def _check_personal(settings: Settings) -> None:
    status = settings.folder.stat()
    if status.st_uid != os.geteuid():
        raise SiteError(f"{settings.folder} belongs to another account; serve it as its owner")
    if status.st_mode & 0o077:
        raise SiteError(f"other accounts can get at the site's keys; run chmod 700 {settings.folder}")

    for folder in (settings.jobs_folder, settings.cache_folder):
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise SiteError(f"cannot make {folder}: {error.strerror}; change {FILE_NAME}") from None


def check_shared(settings: Settings) -> pwd.struct_passwd:
    """Returns the gatekeeper's account."""
    if os.geteuid() != 0:
        raise SiteError(f"{settings.folder} is a shared site; serve it as root")
    code = Path(adapters.__file__).resolve().parent.parent
    packages = [code / name for name in _OUR_PACKAGES]
    python = [Path(sys.executable), Path(os.__file__)]
    ours = [settings.folder / FILE_NAME, settings.grid_mapfile, settings.host_certificate, settings.host_key]
    trusted = [settings.trust_folder, *settings.trust_folder.glob("*")]
    sources = {path for package in packages for path in package.rglob("*")}
    for folder in filter(Path.is_dir, map(Path, [*sys.path, sys.prefix])):
        sources |= {folder, *folder.glob("*.pth"), *folder.glob("pyvenv.cfg")}
    sources |= {Path(file) for each in sys.modules.copy().values() if (file := _file_of(each))}
    # They decide what runs under every account.
    kits = [*filter(None, map(file_of, settings.services.values()))]
    kits += [Path(split_class(each)[0]) for each in settings.staging.plugins.values() if each[0] == "/"]
    kits += [file for policy in settings.policies.values() for file in policy.files]
    for path in [
        *ours,
        *kits,
        settings.ban_list,
        settings.state_folder.parent,
        *trusted,
        *python,
        *sources,
    ]:
        check_only_root_writes(path)
    for path in [settings.folder / FILE_NAME, settings.trust_folder, *python, *packages, *kits]:
        _check_all_can_read(path)
    for key in filter(Path.exists, [settings.host_key, settings.folder / "ca.pem"]):
        if key.stat().st_mode & 0o007:
            raise SiteError(f"other accounts can get at {key}; run chmod 600 {key}")
    return _gatekeeper_account()


def _file_of(module: object) -> str | None:
    return vars(module).get("__file__") if isinstance(module, ModuleType) else None


def check_only_root_writes(path: Path) -> None:
    """Whoever can write any folder on the way to a file can replace the file."""
    way = list(_way_to(path))
    for step, status in way:
        # In a folder such as /tmp others can add a name, but not touch one that is root's.
        is_guarded = status.st_mode & stat.S_ISVTX and step != way[-1][0]
        if status.st_uid != 0:
            raise SiteError(
                f"{step} does not belong to root, so its owner could take over the site "
                f"through {path}; run chown root {step}"
            )
        if status.st_mode & 0o022 and not is_guarded and not stat.S_ISLNK(status.st_mode):
            raise SiteError(
                f"others than root can write {step}, and so take over the site through {path}; "
                f"run chmod go-w {step}"
            )


def _check_all_can_read(path: Path) -> None:
    for step, status in _way_to(path):
        needed = stat.S_IXOTH if stat.S_ISDIR(status.st_mode) else stat.S_IROTH
        if not status.st_mode & needed:
            raise SiteError(
                f"other accounts cannot get at {path}, because of the mode of {step}; keep the "
                "site, gramway and its Python where all can read them, such as in /opt"
            )


def _way_to(path: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Each folder, link and file that the kernel passes on the way, as far as they exist."""
    here, ahead, links = Path("/"), list(reversed(path.absolute().parts)), 0
    while ahead and links <= _MAX_LINKS:
        step = Path(os.path.normpath(here / ahead.pop()))
        try:
            status = step.lstat()
        except (FileNotFoundError, NotADirectoryError):
            return
        yield step, status
        if stat.S_ISLNK(status.st_mode):
            links += 1
            ahead += reversed(step.readlink().parts)
        else:
            here = step


def _gatekeeper_account() -> pwd.struct_passwd:
    try:
        entry = pwd.getpwnam(GATEKEEPER_ACCOUNT)
    except KeyError:
        hint = f"useradd --system {GATEKEEPER_ACCOUNT}"
        raise SiteError(f"the gatekeeper's account does not exist; run {hint}") from None
    if entry.pw_uid == 0 or entry.pw_gid == 0:
        raise SiteError(f"{GATEKEEPER_ACCOUNT} has root's uid or group; give it its own")
    return entry
