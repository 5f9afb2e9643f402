"""Putting a job's files in place, and sending its results. Each step can be done again."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gass.client import Client
from gass.files import whole_file
from gass.http import CHUNK_BYTES
from gram.description import StageIn, StageOut
from gram.errors import Code, Detail, GramError
from gram.locations import Kept, Url
from gram.messages import MAX_DETAIL
from gsi.files import write_private
from jobmanager import checks
from jobmanager.workspace import Workspace
from rsl.printer import pretty


def cause(error: OSError) -> str:
    return error.strerror or str(error)


@contextmanager
def failing_as(code: Code, what: str, detail: Detail | None = None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise GramError(code, f"{what}: {cause(error)}", detail=detail) from None


def stage_in(space: Workspace, client: Client) -> None:
    description = space.description
    _furnish_folder(space)
    if description.scratch:
        _make_scratch(description.scratch)
    checks.check_directory(space)
    _stage_inputs(space, client)
    for transfer in description.stage_in:
        with failing_as(Code.STAGING_IN, _not_staged(transfer), _detail("filestagein", transfer)):
            _copy_in(space, transfer, client)
    for number, transfer in enumerate(description.stage_in_shared):
        entry = space.cache_entry(str(number), transfer.source)
        detail = _detail("filestagein", transfer)
        content = _store(space, StageIn(transfer.source, entry), client, Code.STAGING_IN, detail)
        with failing_as(Code.STAGING_IN, _not_staged(transfer), detail):
            space.cache.share(entry, content, transfer.destination)
    checks.check_staged(space)


def write_remote_io_url(space: Workspace) -> None:
    if url := space.redirection.remote_io_url or space.description.remote_io_url:
        write_private(space.remote_io_url, os.fsencode(f"{url}\n"))


def _furnish_folder(space: Workspace) -> None:
    space.needs_clean_up.touch()
    for stream in filter(space.is_spooled, space.streams):
        stream.file.touch()
    write_remote_io_url(space)
    if space.description.save_description:
        with failing_as(Code.IO, f"cannot save the job's description in {space.home}"):
            text = os.fsencode(pretty(space.request) + "\n")
            write_private(space.home / f"gram_{space.job_id}.rsl", text)


def _make_scratch(scratch: Path) -> None:
    with failing_as(Code.NO_SCRATCH_DIRECTORY, f"cannot make a folder in {scratch.parent}"):
        with suppress(FileExistsError):
            scratch.mkdir(mode=0o700)
        status = scratch.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid():
            raise OSError(f"someone else has taken the name {scratch.name}")


def _stage_inputs(space: Workspace, client: Client) -> None:
    for kind, source, entry, code in [
        ("executable", space.description.executable, space.executable, Code.STAGING_EXECUTABLE),
        ("stdin", space.description.stdin, space.stdin, Code.STAGING_STDIN),
    ]:
        if isinstance(source, Url):
            transfer = StageIn(source, entry)
            _store(space, transfer, client, code, _detail(kind, transfer))


def _store(space: Workspace, transfer: StageIn, client: Client, code: Code, detail: Detail) -> str:
    with failing_as(Code.CACHE_UNUSABLE, f"cannot use the cache {space.cache_root}"):
        space.cache.prepare()
    with failing_as(code, f"cannot fetch {transfer.source}", detail):
        return space.cache.store(transfer.destination, _read(transfer.source, client))


def _copy_in(space: Workspace, transfer: StageIn, client: Client) -> None:
    _write(transfer.destination, _read(transfer.source, client), space)
    if transfer.destination == space.executable:  # a transfer carries no mode
        transfer.destination.chmod(transfer.destination.stat().st_mode | stat.S_IXUSR)


def stage_out(space: Workspace, client: Client) -> None:
    """Send every file that can be sent, and then report the first that could not."""
    failures = []
    for transfer in space.description.stage_out:
        try:
            _copy_out(space, transfer, client)
        except OSError as error:
            failures.append((transfer, error))
    if failures:
        (transfer, first), others = failures[0], len(failures) - 1
        raise GramError(
            Code.STAGING_OUT,
            f"{_not_staged(transfer)}: {cause(first)}{f' (and {others} more)' if others else ''}; "
            "the files stay at the site",
            detail=_detail("filestageout", transfer),
        )


def _copy_out(space: Workspace, transfer: StageOut, client: Client) -> None:
    source = transfer.source
    if isinstance(source, Kept):
        source = (space.stdout if source in space.description.stdout else space.stderr).file
    if isinstance(transfer.destination, Path):
        _write(transfer.destination, _read(source, client), space)
    else:
        with source.open("rb") as file:
            client.upload(file, transfer.destination)


def _not_staged(transfer: StageIn | StageOut) -> str:
    return f"cannot copy {transfer.source} to {transfer.destination}"


def _detail(kind: str, transfer: StageIn | StageOut) -> Detail:
    return Detail(kind, str(transfer.source)[:MAX_DETAIL], str(transfer.destination)[:MAX_DETAIL])


def _read(source: Path | Url, client: Client) -> Iterator[bytes]:
    if isinstance(source, Url):
        yield from client.download(source)
        return
    with source.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            yield chunk


def _write(path: Path, chunks: Iterator[bytes], space: Workspace) -> None:
    with whole_file(path, writer=space.job_id) as file:
        file.writelines(chunks)
