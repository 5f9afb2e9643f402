"""The fetching of a job's program and input files. Each step is safe to repeat."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import filterfalse, groupby
from pathlib import Path

from gass.batch import Batch, TransferFailure
from gass.cached_fetch import fetch_once
from gass.copier import Copier, Transfer
from gass.meter import ProgressMeter
from gram.checksums import Checksum
from gram.errors import Code
from gram.file_attributes import StageIn
from gram.locations import FILE_SCHEME, Location, Url
from gram.task_description import describe_task, is_for_each_task
from jobmanager.staging.images import fetch_image
from jobmanager.staging.mirror import Mirror, can_mirror
from jobmanager.staging.transfers import Transfers, gateway_url
from jobmanager.workspace.checks import unusable_cache
from jobmanager.workspace.disk import DiskEntry
from jobmanager.workspace.failures import cause, transfer_failure
from jobmanager.workspace.input_record import record_inputs
from jobmanager.workspace.layout import Workspace

# This is short, since a server that was never reached probably has a wrong address.
_UNREACHED_SECONDS = 10.0


def fetch_inputs(transfers: Transfers, meter: ProgressMeter) -> None:
    """Fetch the job's executable, stdin and input files. Raises `GramError`."""
    with transfers.copier(meter, unreached_seconds=_UNREACHED_SECONDS) as copier:
        _InputFetcher(transfers, copier).run()


def prepare_cache(workspace: Workspace) -> None:
    """Make the cache's folders. Raises `GramError`."""
    try:
        workspace.cache.prepare()
    except OSError as error:
        raise unusable_cache(workspace, cause(error)) from None


class _InputFetcher:
    """The stage-in of one job's inputs, which notes the path of each staged file."""

    def __init__(self, transfers: Transfers, copier: Copier) -> None:
        self._transfers, self._workspace, self._copier = transfers, transfers.workspace, copier
        self._staged: list[Path] = []
        self._mirrored: dict[Path, DiskEntry] = {}

    def run(self) -> None:
        workspace, description = self._workspace, self._workspace.description
        if workspace.is_fetched(description.executable):
            self._fetch_input("executable", description.executable, description.executable_checksum)
        if workspace.is_fetched(description.stdin):
            self._fetch_input("stdin", description.stdin, description.stdin_checksum)
        if isinstance(description.image, Url):
            fetch_image(workspace, self._copier, description.image)
        if description.array:
            self._fetch_files(filterfalse(is_for_each_task, description.stage_in), self._copy)
            self._fetch_inputs_of_tasks()
        else:
            self._fetch_files(description.stage_in, self._copy)
        if description.stage_in_shared:
            prepare_cache(workspace)
            self._fetch_files(description.stage_in_shared, self._share)
        if workspace.own_directory or description.results:
            record_inputs(workspace, self._staged, self._mirrored)
        if workspace.is_remote:  # The job has its own copies.
            workspace.cache.release()
        workspace.cache.trim()

    def _fetch_input(self, kind: str, source: Location, checksum: Checksum | None) -> None:
        workspace, is_program = self._workspace, kind == "executable"
        prepare_cache(workspace)
        path = workspace.executable if is_program else workspace.stdin
        url = self._transfers.url
        transfer = Transfer(url(source), url(path), checksum, is_program)
        self._copier.meter.update(transfer.destination, 0, None)
        try:
            workspace.disk.make_folder(path.parent)
            if is_program:
                self._through_cache(transfer, kind)
            else:
                self._copier.copy(transfer)
        except OSError as error:
            code = Code.STAGING_EXECUTABLE if is_program else Code.STAGING_STDIN
            raise transfer_failure(code, kind, transfer, error, f"cannot fetch {source}") from None

    def _fetch_inputs_of_tasks(self) -> None:
        """Fetch each task's own inputs. They are not recorded, since its worker removes them."""
        description = self._workspace.description
        if not any(map(is_for_each_task, description.stage_in)):
            return
        tasks = (describe_task(description, index) for index in self._workspace.array.indices)
        pairs = [pair for task in tasks for pair in task.stage_in]
        places = {
            pair.destination if pair.into_folder else pair.destination.parent for pair in pairs
        }
        folders = {folder for place in places for folder in (place, *place.parents)}
        inner = (folder for folder in folders if description.directory in folder.parents)
        self._workspace.disk.make_folders(sorted(inner))
        batch = Batch(self._copier, self._copier.copy, excluded=description.excluded)
        for failure in batch.run(map(self._transfers.transfer_for, pairs)):
            raise transfer_failure(Code.STAGING_IN, "filestagein", *failure)

    def _fetch_files(self, pairs: Iterable[StageIn], copy: Callable[[Transfer], None]) -> None:
        workspace, transfers = self._workspace, map(self._transfers.transfer_for, pairs)
        for is_mirrored, group in groupby(transfers, partial(can_mirror, workspace)):
            batch = Batch(self._copier, copy, excluded=workspace.description.excluded)
            for failure in self._copy_by_mirror(group) if is_mirrored else batch.run(group):
                raise transfer_failure(Code.STAGING_IN, "filestagein", *failure)

    def _copy_by_mirror(self, folders: Iterable[Transfer]) -> Iterator[TransferFailure]:
        for folder in folders:
            try:
                self._mirrored |= Mirror(self._workspace, self._copier, folder).copy_to_job()
            except OSError as error:
                yield TransferFailure(folder, error)

    def _copy(self, transfer: Transfer) -> None:
        is_program = Path(transfer.destination.path) == self._workspace.executable
        self._copier.copy(replace(transfer, is_executable=True) if is_program else transfer)
        self._staged.append(Path(transfer.destination.path))

    def _share(self, transfer: Transfer) -> None:
        link = Path(transfer.destination.path)
        if content := self._through_cache(transfer, str(link)):
            self._workspace.cache.link(link, content)
        self._staged.append(link)

    def _through_cache(self, transfer: Transfer, slot: str) -> Path | None:
        """Fetch a file through the cache, and return the path of the cached content.

        The cache is on this host. So a job on another host gets a copy, and the result is None.
        """
        workspace, copier = self._workspace, self._copier
        if workspace.is_remote and transfer.source.scheme == FILE_SCHEME:
            self._copy(transfer)
            return None
        entry = gateway_url(workspace.cache.entry(slot, transfer.source.name))
        fetch = replace(transfer, destination=entry, inside=None)
        content = fetch_once(workspace.cache, copier, fetch, transfer.destination)
        if not workspace.is_remote:
            return content
        # The copy is executable if a link to the cache would be.
        copier.copy(replace(transfer, source=entry, checksum=None))
        return None
