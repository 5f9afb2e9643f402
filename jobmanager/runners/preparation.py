"""The creation of a job's folders and of the files in them. Each step is safe to repeat."""

from pathlib import Path

from gass.meter import ProgressMeter
from gram.errors import Code, GramError
from gram.script_outputs import folder_of
from jobmanager.link import Link
from jobmanager.staging.stage_in import fetch_inputs, prepare_cache
from jobmanager.staging.transfers import Transfers
from jobmanager.workspace import barrier, checks
from jobmanager.workspace.failures import failing_as
from jobmanager.workspace.layout import Workspace
from rsl.printer import pretty


def stays_in_folder(workspace: Workspace) -> bool:
    """True if `prepare` is quick and changes nothing outside the job's folder."""
    description = workspace.description
    makes_directory = description.is_fresh or description.creates_directory
    makes_folders = makes_directory or description.scratch or description.cache
    writes_files = description.stages_in or description.save_description
    return not (workspace.is_remote or makes_folders or writes_files)


def prepare(transfers: Transfers, meter: ProgressMeter) -> None:
    """Make the job's folders, stage its inputs in, and check its files."""
    workspace, description = transfers.workspace, transfers.workspace.description
    update_folder(workspace, transfers.link)
    barrier.make_files(workspace)
    if description.clean_up or description.clean_up_folders:
        workspace.needs_clean_up.touch()
    if description.save_description:
        with failing_as(Code.IO, f"cannot save the job's description in {workspace.home}"):
            path = workspace.home / f"gram_{workspace.job.id}.rsl"
            _write_private(workspace, path, pretty(workspace.request) + "\n")
    if scratch := description.scratch:
        with failing_as(Code.NO_SCRATCH_DIRECTORY, f"cannot make a folder in {scratch.parent}"):
            workspace.disk.make_folder(scratch)
    if description.is_fresh or description.creates_directory:
        with failing_as(Code.NO_DIRECTORY, f"cannot make the directory {description.directory}"):
            if description.is_fresh or not workspace.disk.entry(description.directory):
                _make_with_parents(workspace, description.directory)
            _make_output_folders(workspace)
    if description.script:
        workspace.disk.write_text(workspace.executable, description.script, 0o700)
    if workspace.needs_named_cache:
        prepare_cache(workspace)
    if checks.are_due(workspace) and not description.is_fresh:
        checks.check_directory(workspace)
    if description.stages_in:
        fetch_inputs(transfers, meter)
    if checks.are_due(workspace):
        with workspace.disk.cached():
            checks.check_files(workspace)


def update_folder(workspace: Workspace, link: Link) -> None:
    """Write the files that the script needs. Call it again after each amendment."""
    if workspace.is_remote:
        _make_remote_folder(workspace)
    for stream in filter(workspace.is_spooled, workspace.streams):
        stream.file.touch()
    if workspace.description.is_interactive:
        workspace.disk.make_folder(workspace.run_folder / "input")
    if link.proxy:
        _write_private(workspace, workspace.proxy, link.proxy)
    if link.storage_token:
        _write_private(workspace, workspace.storage_token, f"{link.storage_token}\n")
    if url := workspace.redirection.remote_io_url or workspace.description.remote_io_url:
        _write_private(workspace, workspace.remote_io_url, f"{url}\n")


def _make_remote_folder(workspace: Workspace) -> None:
    if not workspace.disk.entry(workspace.home):
        message = f"the folder {workspace.home} was not found on the service's host"
        raise GramError(Code.NO_DIRECTORY, f"{message}; ask the site's admin to correct ssh.home")
    workspace.has_remote_folder.touch()
    _make_with_parents(workspace, workspace.run_folder)


def _make_output_folders(workspace: Workspace) -> None:
    """Make the folders for a batch script's output files, without which it could not start."""
    for name in filter(None, map(folder_of, workspace.resources.script_outputs)):
        if not workspace.disk.entry(folder := workspace.description.directory / name):
            _make_with_parents(workspace, folder)


def _make_with_parents(workspace: Workspace, folder: Path) -> None:
    try:
        workspace.disk.make_folder(folder)
    except OSError:
        if not workspace.disk.entry(folder.parent) and folder.parent != folder:
            _make_with_parents(workspace, folder.parent)
        workspace.disk.make_folder(folder)  # Another job may have just made the parent.


def _write_private(workspace: Workspace, path: Path, text: str) -> None:
    workspace.disk.write_text(path, text, 0o600)
