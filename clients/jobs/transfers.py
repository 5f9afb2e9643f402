"""Copying files from or to a job's directory. Each appears under its name only when whole."""

import os
import secrets
from collections.abc import Iterator
from functools import partial
from pathlib import Path, PurePosixPath

from clients.jobs.https_job import HttpsJob
from clients.transport.retry import is_temporary
from gass.files import atomic_write, make_executable
from gass.http import CHUNK_BYTES
from gass.storage import MAX_DEPTH
from gram.errors import Code, GramError
from gram.file_attributes import is_safe_path
from gram.messages import OutputRequest
from rsl.errors import quoted


def get(job: HttpsJob, remote: str, local: str) -> None:
    """With a slash at its end, `remote` is a folder, whose contents go into `local`."""
    if remote.endswith("/"):
        failures = list(_get_folder(job, remote, Path(local), 0))
        if failures:
            others = f" (and {len(failures) - 1} more)" * (len(failures) > 1)
            raise GramError(failures[0].code, f"{failures[0]}{others}; the rest has been fetched")
    elif local.endswith("/") or os.path.isdir(local):
        _get_file(job, remote, _made(Path(local)) / PurePosixPath(remote).name)
    else:
        _get_file(job, remote, Path(local))


def _get_folder(job: HttpsJob, remote: str, local: Path, depth: int) -> Iterator[GramError]:
    entries = job.list_folder(remote)
    _made(local)
    for entry in entries:
        name = str(entry["name"])
        try:
            if (
                "/" in name
                or not is_safe_path(name)
                or depth > MAX_DEPTH
                or (local / name).is_symlink()
            ):
                raise GramError(
                    Code.IO, f"{quoted(name)} would lead out of {local}; fetch it by name"
                )
            if entry["leads_to"] == "folder":
                yield from _get_folder(job, f"{remote}{name}/", local / name, depth + 1)
            elif entry["leads_to"] == "file":
                _get_file(job, remote + name, local / name, is_program=entry["executable"])
        except GramError as error:
            if is_temporary(error):
                raise
            yield error


def _made(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise GramError(Code.IO, f"cannot make the folder {folder}: {error.strerror}") from None
    return folder


def _get_file(job: HttpsJob, remote: str, local: Path, is_program: bool = False) -> None:
    try:
        with atomic_write(local, writer=secrets.token_hex()) as file:
            file.writelines(job.read_file(remote, OutputRequest("")))
            if is_program:
                make_executable(file)
    except OSError as error:
        raise GramError(Code.IO, f"cannot write {local}: {error.strerror}") from None


def put(job: HttpsJob, local: Path, remote: str) -> None:
    remote = (
        f"{remote.rstrip('/')}/{local.name}" if remote.endswith("/") or remote == "." else remote
    )
    try:
        with local.open("rb") as file:
            is_program = local.is_file() and os.access(local, os.X_OK)
            job.write_file(
                remote, iter(partial(file.read, CHUNK_BYTES), b""), executable=is_program
            )
    except OSError as error:
        raise GramError(Code.IO, f"cannot read {local}: {error.strerror}") from None
