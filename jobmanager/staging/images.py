"""The images that jobs have sent, which stay on the jobs' host so that each is sent only once.

They are not in the site's cache, since that may be on another host. Each version has a folder:

    images/KEY/image    the file, or the unpacked folder
    images/KEY/ready    exists once that is whole; its time is that of its last use
    images/KEY/JOB_ID   exists for each job that has used it
"""

import fcntl
import hashlib
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gass.cached_fetch import settled_at, source_name
from gass.copier import Copier, Transfer
from gram.containers import PACKED_SUFFIX
from gram.errors import Code
from gram.locations import Url, file_url
from jobmanager.workspace.disk import COPY_SECONDS
from jobmanager.workspace.failures import transfer_failure
from jobmanager.workspace.layout import Workspace

KEEP_DAYS = 7  # An image that no job has needed for this long is deleted.

_UNPACK = 'mkdir "$0" && tar -xpf "$0.tar" -C "$0" && rm "$0.tar"'
_KEY_DIGITS = 32


def fetch_image(workspace: Workspace, copier: Copier, source: Url) -> None:
    """Put the image on the job's host unless it is there, and note its path. Raises `GramError`."""
    top = workspace.run_folder.parent / "images"
    try:
        latest = copier.stat(source)
        # Without a version, nothing shows that another job's copy is current.
        version = latest._exact_version or workspace.job.id
        names = workspace.job.spec.identity, source_name(source, latest), version
        folder = top / hashlib.sha256(repr(names).encode()).hexdigest()[:_KEY_DIGITS]
        with _locked(workspace, folder, fcntl.LOCK_EX):
            workspace.disk.make_folders([top, folder])
            if not all(workspace.disk.entry(folder / name) for name in ("ready", "image")):
                time.sleep(max(0, settled_at(source, latest) - time.monotonic()))
                if _download(workspace, copier, source, folder / "image") != latest.version:
                    raise OSError("it has changed during the transfer; submit the job again")
            workspace.disk.write_text(workspace.image_note, str(folder / "image"), 0o600)
            for name in (str(workspace.job.id), "ready"):
                workspace.disk.write(folder / name, [])
    except OSError as error:
        transfer, action = Transfer(source, file_url(top)), f"cannot fetch the image {source}"
        raise transfer_failure(
            Code.STAGING_IN, "container_image", transfer, error, action
        ) from None
    is_key = re.compile(f"[0-9a-f]{{{_KEY_DIGITS}}}").fullmatch
    for name in filter(is_key, workspace.disk.names_if_any(top)):
        with suppress(OSError), _locked(workspace, top / name, fcntl.LOCK_EX | fcntl.LOCK_NB):
            _remove_if_unused(workspace, top / name)


def _download(workspace: Workspace, copier: Copier, source: Url, image: Path) -> str:
    """Fetch the image, unpack it if it is a folder, and return the version that has arrived."""
    if not source.name.endswith(PACKED_SUFFIX):
        return copier.copy(Transfer(source, file_url(image))).version
    workspace.disk.remove_tree(image)
    version = copier.copy(Transfer(source, file_url(f"{image}.tar"))).version
    workspace.disk.run(_UNPACK, image, seconds=COPY_SECONDS)
    return version


def _remove_if_unused(workspace: Workspace, folder: Path) -> None:
    disk, jobs_folder = workspace.disk, workspace.run_folder.parent
    last_use = disk.entry(folder / "ready") or disk.entry(folder)
    if last_use and last_use.modified < time.time() - KEEP_DAYS * 86400:
        notes = (jobs_folder / name / workspace.image_note.name for name in disk.names(folder))
        if not any(map(disk.entry, notes)):  # A job's clean-up removes its note.
            disk.remove(folder / "ready")
            disk.remove_tree(folder)


@contextmanager
def _locked(workspace: Workspace, folder: Path, mode: int) -> Iterator[None]:
    """Keep the account's other managers away from one image. The lock is on this host."""
    (locks := workspace.folder.parent / "image-locks").mkdir(0o700, exist_ok=True)
    with (locks / folder.name).open("a") as lock:
        fcntl.flock(lock, mode)
        yield
