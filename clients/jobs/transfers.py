"""Copies of files from or to a job's directory. A file gets its name only when it is complete."""

import os
import secrets
from collections.abc import Iterator
from functools import partial
from pathlib import Path, PurePosixPath

from clients.jobs.https_job import HttpsJob
from clients.transport.retry import is_temporary
from gass.files import CHUNK_BYTES, MAX_DEPTH, atomic_write, make_executable
from gram.errors import Code, GramError
from gram.file_attributes import is_safe_path
from gram.messages import OutputRequest
from rsl.errors import quoted


def get(job: HttpsJob, remote: str, local: str) -> None:
    """Download a file. If `remote` ends with a slash, download that folder's contents."""
    if remote.endswith("/"):
        failures = list(_get_folder(job, remote, Path(local), 0))
        if failures:
            others = f" (and {len(failures) - 1} more)" if len(failures) > 1 else ""
            raise GramError(failures[0].code, f"{failures[0]}{others}; the rest has been fetched")
    elif local.endswith("/") or os.path.isdir(local):
        _get_file(job, remote, _create_folder(Path(local)) / PurePosixPath(remote).name)
    else:
        _get_file(job, remote, Path(local))


def _get_folder(job: HttpsJob, remote: str, local: Path, depth: int) -> Iterator[GramError]:
    entries = job.list_folder(remote)
    _create_folder(local)
    for entry in entries:
        name = str(entry["name"])
        try:
            is_plain_name = "/" not in name and is_safe_path(name)
            if not is_plain_name or depth > MAX_DEPTH or (local / name).is_symlink():
                message = f"{quoted(name)} would lead out of {local}; fetch it by name"
                raise GramError(Code.IO, message)
            if entry["leads_to"] == "folder":
                yield from _get_folder(job, f"{remote}{name}/", local / name, depth + 1)
            elif entry["leads_to"] == "file":
                _get_file(job, remote + name, local / name, is_program=entry["executable"])
        except GramError as error:
            if is_temporary(error):
                raise
            yield error


def _create_folder(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise GramError(Code.IO, f"cannot create the folder {folder}: {error.strerror}") from None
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
    if remote.endswith("/") or remote == ".":
        remote = f"{remote.rstrip('/')}/{local.name}"
    try:
        with local.open("rb") as file:
            is_program = local.is_file() and os.access(local, os.X_OK)
            chunks = iter(partial(file.read, CHUNK_BYTES), b"")
            job.write_file(remote, chunks, executable=is_program)
    except OSError as error:
        raise GramError(Code.IO, f"cannot read {local}: {error.strerror}") from None
