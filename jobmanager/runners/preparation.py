"""Making a job's folders, and putting in them what it needs. Each step can be done again."""

import os
from itertools import takewhile
from pathlib import Path

from gass.meter import ProgressMeter
from gram.errors import Code, GramError
from jobmanager.staging.stage_in import fetch_inputs, prepare_cache
from jobmanager.staging.transfers import Transfers
from jobmanager.workspace import barrier, checks
from jobmanager.workspace.failures import failing_as
from jobmanager.workspace.layout import Workspace
from rsl.printer import pretty


def stays_in_folder(space: Workspace) -> bool:
    """Whether `prepare` is quick, and has no effect anywhere else."""
    given = space.description
    makes_folders = given.scratch or given.cache or given.is_fresh or given.creates_directory
    return not (space.is_remote or given.stages_in or makes_folders or given.save_description)


def prepare(space: Workspace, proxy: str, transfers: Transfers, meter: ProgressMeter) -> None:
    description = space.description
    furnish_folder(space, proxy)
    barrier.furnish(space)
    space.needs_clean_up.touch()
    if description.save_description:
        with failing_as(Code.IO, f"cannot save the job's description in {space.home}"):
            _write_private(
                space, space.home / f"gram_{space.job_id}.rsl", pretty(space.request) + "\n"
            )
    if scratch := description.scratch:
        with failing_as(Code.NO_SCRATCH_DIRECTORY, f"cannot make a folder in {scratch.parent}"):
            space.disk.make_folder(scratch)
    if description.is_fresh or description.creates_directory:
        with failing_as(Code.NO_DIRECTORY, f"cannot make the directory {description.directory}"):
            _make_with_parents(space, description.directory)
    if space.needs_named_cache:
        prepare_cache(space)
    checks.check_directory(space)
    if description.stages_in:
        fetch_inputs(transfers, meter)
    checks.check_staged(space)


def furnish_folder(space: Workspace, proxy: str) -> None:
    """Again whenever the job's proxy or destinations have changed."""
    if space.is_remote:
        _make_remote_folder(space)
    for stream in filter(space.is_spooled, space.streams):
        stream.file.touch()
    if space.description.is_interactive:
        space.disk.make_folder(space.there / "input")
    if proxy:
        _write_private(space, space.proxy, proxy)
    if url := space.redirection.remote_io_url or space.description.remote_io_url:
        _write_private(space, space.remote_io_url, f"{url}\n")


def _make_remote_folder(space: Workspace) -> None:
    if not space.disk.entry(space.home):
        message = f"there is no folder {space.home} on the service's host"
        raise GramError(Code.NO_DIRECTORY, f"{message}; ask the site's admin to set its ssh.home")
    space.has_remote_folder.touch()
    _make_with_parents(space, space.there.parent)
    space.disk.make_folder(space.there)


def _make_with_parents(space: Workspace, folder: Path) -> None:
    missing = takewhile(lambda each: not space.disk.entry(each), [folder, *folder.parents])
    for each in reversed(list(missing)):
        space.disk.make_folder(each)


def _write_private(space: Workspace, path: Path, text: str) -> None:
    space.disk.write(path, [os.fsencode(text)], 0o600)
