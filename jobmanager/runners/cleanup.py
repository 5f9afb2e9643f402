"""The removal of an ended job's files, except its results. Each step is safe to repeat."""

import enum
from contextlib import suppress
from pathlib import Path

from gram.arrays import task_folder
from gram.errors import Code
from gram.locations import matches
from gram.results import EVERYTHING, Results
from gram.states import State
from gram.task_description import is_for_each_task
from jobmanager.actions.results import ResultFiles
from jobmanager.actions.task_results import may_have_nothing
from jobmanager.model.job import Job
from jobmanager.model.record import Files
from jobmanager.model.reports import Report
from jobmanager.runners.manager_run import ManagerRun
from jobmanager.staging.streams import is_delivered
from jobmanager.workspace.disk import COPY_SECONDS
from jobmanager.workspace.failures import cause
from jobmanager.workspace.layout import Stream, Workspace
from jobmanager.workspace.ledger import open_ledger


class _Kept(enum.Enum):
    """How long the files that a job has made are kept."""

    NOTHING = enum.auto()
    UNTIL_EXPIRY = enum.auto()  # The owner has not requested them.
    UNTIL_FETCHED = enum.auto()


def clean_up(run: ManagerRun) -> Report:
    """Keep only what the owner has not received, unless the job is to be discarded."""
    workspace, job = run.workspace, run.job
    run.transfers.abandon_unfinished()
    if job.has_unsent_results and not job.control.discard:  # Everything is kept for a retry.
        _release_inputs(workspace)
        with suppress(OSError):  # The disk may be full.
            workspace.kept_for_retry.touch()
        workspace.disk.remove(workspace.proxy)
        if job.control.storage_token_id:
            workspace.disk.remove(workspace.storage_token)
        kept = _Kept.UNTIL_FETCHED if job.may_have_files else _Kept.UNTIL_EXPIRY
        return _report(workspace, job, kept)
    kept = _Kept.NOTHING
    # A host that was never reached has none of the job's files, and may never reply.
    if not workspace.is_remote or workspace.has_remote_folder.exists():
        kept = _clean_up_job_host(run, job)
    streams = [] if job.control.discard else _kept_streams(workspace)
    kept_paths = {stream.file for stream in streams}
    if not job.control.discard and workspace.ledger.exists():
        kept_paths.add(workspace.ledger)
    if kept is not _Kept.NOTHING:
        kept_paths |= {workspace.inputs, workspace.has_remote_folder}
    if not kept_paths:
        workspace.local_disk.remove_tree(workspace.folder)
        return Report(files=Files.GONE)
    for path in set(workspace.folder.iterdir()) - kept_paths - {workspace.folder / "lock"}:
        if path.is_dir() and not path.is_symlink():
            workspace.local_disk.remove_tree(path)
        elif not path.name.startswith("sent."):
            path.unlink()
    return _report(workspace, job, kept)


def _report(workspace: Workspace, job: Job, kept: _Kept) -> Report:
    results = Results.FILES if kept is _Kept.UNTIL_FETCHED else Results(0)
    for stream in _kept_streams(workspace):
        if not job.spec.is_helper and not _has_reached_owner(workspace, job, stream):
            results |= Results[stream.file.name.upper()]  # The two streams may share one file.
    return Report(files=Files.KEPT, results=results, keeps_directory=kept is not _Kept.NOTHING)


def _clean_up_job_host(run: ManagerRun, job: Job) -> _Kept:
    workspace, description = run.workspace, run.workspace.description
    # If the results were not sent, even the files that the request wants deleted are kept, unless
    # the owner has cancelled the job.
    is_cancelled = job.status.failure_code == Code.USER_CANCELLED
    keeps_all = _may_have_run(workspace, job) and job.has_unsent_files and not is_cancelled
    keeps_all = _leave_checkpoint(workspace, job) or keeps_all
    if not keeps_all:
        _remove_named_files(run, job)
    _release_inputs(workspace)
    if workspace.is_remote:
        workspace.disk.remove_tree(workspace.run_folder)
    with workspace.disk.cached():
        kept = (
            _decide_what_to_keep(workspace, job, keeps_all) if job.was_approved else _Kept.NOTHING
        )
    if description.is_fresh and kept is _Kept.NOTHING:
        workspace.disk.remove_tree(description.directory)
    needs_scratch = kept is not _Kept.NOTHING and (keeps_all or description.results)
    if description.scratch and not needs_scratch:
        workspace.disk.remove_tree(description.scratch)
    return kept


def _leave_checkpoint(workspace: Workspace, job: Job) -> bool:
    """Move the checkpoint of a job that has not succeeded to its directory. Return True if so."""
    restarts, disk = workspace.description.restarts, workspace.disk
    has_succeeded = job.state is State.DONE and job.status.exit_code == restarts.success_code
    if not restarts.checkpoint_code or has_succeeded or job.control.discard:
        return False
    target = workspace.description.directory / f"gramway-checkpoint-{job.id}.tar"
    if disk.entry(workspace.checkpoint):
        with suppress(OSError):  # The directory may be gone.
            disk.run(
                'rm -f "$1" && mv "$0" "$1"', workspace.checkpoint, target, seconds=COPY_SECONDS
            )
    return bool(disk.entry(target))


def _may_have_run(workspace: Workspace, job: Job) -> bool:
    """True if the job has run, or comes from a backup and its directory exists."""
    place = workspace.description.scratch or workspace.description.directory
    return job.has_run or (job.status.is_restored and bool(workspace.disk.entry(place)))


def _decide_what_to_keep(workspace: Workspace, job: Job, keeps_all: bool) -> _Kept:
    """Decide how long the job's files are kept. If they were not requested, remove the inputs."""
    description = workspace.description
    keeps_scratch = keeps_all and description.scratch is not None
    if job.control.discard or not (description.is_fresh or description.results or keeps_scratch):
        return _Kept.NOTHING
    files = ResultFiles(workspace)
    if description.array:
        return _decide_for_array(workspace, job, keeps_all)
    if job.has_collected_files:
        if keeps_scratch:
            return _Kept.UNTIL_EXPIRY
        if not (description.is_fresh and job.status.has_skipped_files):
            return _Kept.NOTHING
        return _Kept.NOTHING if files.remove_inputs() else _Kept.UNTIL_EXPIRY
    if _may_have_run(workspace, job) and (description.results or keeps_scratch):
        is_gone = not keeps_scratch and _remove_empty_directory(workspace)
        return _Kept.NOTHING if is_gone else _Kept.UNTIL_FETCHED
    if job.state is State.DONE and description.stage_out:
        if not files.count_others(files.select(files.staged_out_names())):
            return _Kept.NOTHING
        files.remove_inputs()
        return _Kept.UNTIL_EXPIRY
    # A slow network disk may leave a file out of a listing, but will not remove that file's folder.
    has_new_files = any(files.new_files()) or not files.remove_inputs()
    return _Kept.UNTIL_FETCHED if has_new_files else _Kept.NOTHING


def _remove_empty_directory(workspace: Workspace) -> bool:
    """Remove a fresh directory that is the only result, if it is empty. That saves a fetch."""
    description, service = workspace.description, workspace.assignment.service
    is_only_result = description.is_fresh and description.results.keys() == {EVERYTHING}
    # At an SSH site, a later job may use the directory of the job that it depends on.
    if is_only_result and service and not service.uses_own_login:
        with suppress(OSError):
            return workspace.disk.remove_if_empty(description.directory)
    return False


def _decide_for_array(workspace: Workspace, job: Job, keeps_all: bool) -> _Kept:
    """Decide as for any job, and remove the inputs. Each task that has run has removed its own."""
    description, disk = workspace.description, workspace.disk
    if not workspace.ledger.exists():  # No task has started.
        return _Kept.NOTHING
    with open_ledger(workspace) as ledger:
        has_unfetched = bool(ledger.unfetched(0, 1, only_with_files=may_have_nothing(workspace)))
        if description.is_fresh and any(map(is_for_each_task, description.stage_in)):
            unused = [task_folder(task.index) for task in ledger.without_outcome(0)]
            disk.remove_trees([description.directory / name for name in unused])
    is_wanted = description.results or not description.stage_out or keeps_all
    if has_unfetched and is_wanted and not job.has_collected_files:
        return _Kept.UNTIL_FETCHED
    if description.is_fresh and disk.entry(description.directory):
        return _Kept.NOTHING if ResultFiles(workspace).remove_inputs() else _Kept.UNTIL_EXPIRY
    return _Kept.NOTHING


def _kept_streams(workspace: Workspace) -> list[Stream]:
    return [
        stream
        for stream in filter(workspace.is_spooled, workspace.streams)
        if stream.file.exists() and stream.file.stat().st_size
        if stream.kept or not is_delivered(workspace, stream)
    ]


def _has_reached_owner(workspace: Workspace, job: Job, stream: Stream) -> bool:
    """Return True if the stream has been copied or staged out to a place that the owner named."""
    if workspace.resources.script_outputs and workspace.description.results:
        return True  # The batch script's own output files hold the same, and are results.
    sharing = [other for other in workspace.streams if other.file == stream.file]
    if any(other.copies and is_delivered(workspace, other) for other in sharing):
        return True
    staged = (workspace.stream_named(pair.source) for pair in workspace.stage_out)
    return job.state is State.DONE and any(other in sharing for other in staged)


def _remove_named_files(run: ManagerRun, job: Job) -> None:
    """Carry out `file_clean_up`, once: later its names may belong to other files.

    A file that is also named as a result is removed when it has been fetched.
    """
    workspace, description = run.workspace, run.workspace.description
    if not (description.clean_up or description.clean_up_folders):
        return
    is_at_end = job.status.files is Files.IN_USE and workspace.needs_clean_up.exists()
    is_unwanted = job.has_collected_files or job.control.discard

    def is_due(path: Path) -> bool:
        if job.has_run and _holds_results(workspace, path):
            return (is_at_end and is_unwanted) or job.has_files_to_remove
        return is_at_end

    # If the job never ran, only staged copies are removed, so a typing error deletes no input.
    staged = {transfer.destination for transfer in description.stage_in}
    for path in filter(is_due, description.clean_up):
        try:
            if job.has_run or path in staged:
                workspace.disk.remove(path)
        except OSError as error:
            run.log("WARN", f"cannot remove {path}: {cause(error)}")
    for folder in filter(is_due, description.clean_up_folders if job.has_run else ()):
        with suppress(OSError):  # A link in the path may lead anywhere.
            parent = workspace.disk.real_path(folder.parent)
            if parent.is_relative_to(workspace.disk.real_path(description.directory)):
                workspace.disk.remove_tree(folder)
    workspace.needs_clean_up.unlink(missing_ok=True)


def _holds_results(workspace: Workspace, path: Path) -> bool:
    """Return True if the path is one of the named results, lies in one, or contains one."""
    for result in workspace.description.results.values():
        siblings = (other for other in (path, *path.parents) if other.parent == result.parent)
        is_matched = any(matches(other.name, result.name) for other in siblings)
        overlaps = is_matched or result.is_relative_to(path) or path.is_relative_to(result)
        if overlaps and result != workspace.own_directory:
            return True
    return False


def _release_inputs(workspace: Workspace) -> None:
    with suppress(OSError):
        workspace.cache.release()
