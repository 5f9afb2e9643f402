"""Fetching a job's program and its input. Each step can be done again."""

from dataclasses import replace
from pathlib import Path

from gass.batch import Batch
from gass.cached_fetch import fetch_once
from gass.copier import Copier, Transfer
from gass.meter import ProgressMeter
from gram.checksums import Checksum
from gram.errors import Code
from gram.file_attributes import StageIn
from gram.locations import FILE_SCHEME, Location
from jobmanager.staging.transfers import Transfers, here
from jobmanager.workspace.checks import unusable_cache
from jobmanager.workspace.failures import cause, transfer_failure
from jobmanager.workspace.input_record import record_inputs
from jobmanager.workspace.layout import Workspace

_UNREACHED_SECONDS = 10.0  # a wrong address is likelier than an outage, and nothing is lost yet


def fetch_inputs(transfers: Transfers, meter: ProgressMeter) -> None:
    """Raises `GramError`."""
    with transfers.copier(meter, unreached_seconds=_UNREACHED_SECONDS) as copier:
        _Fetch(transfers, copier).run()


def prepare_cache(space: Workspace) -> None:
    """Make the cache's folders. Raises `GramError`."""
    try:
        space.cache.prepare()
    except OSError as error:
        raise unusable_cache(space, cause(error)) from None


class _Fetch:
    def __init__(self, transfers: Transfers, copier: Copier) -> None:
        self._transfers, self._space, self._copier = transfers, transfers.space, copier
        self._staged: list[Path] = []

    def run(self) -> None:
        space, description = self._space, self._space.description
        if space.is_fetched(description.executable):
            prepare_cache(space)
            self._input("executable", description.executable, description.executable_checksum)
        if space.is_fetched(description.stdin):
            prepare_cache(space)
            self._input("stdin", description.stdin, description.stdin_checksum)
        self._files(description.stage_in, Batch(self._copier, self._copy))
        if description.stage_in_shared:
            prepare_cache(space)
            self._files(description.stage_in_shared, Batch(self._copier, self._share))
        if space.own_directory or description.results:
            record_inputs(space, self._staged)
        if space.is_remote:  # it has its own copies
            space.cache.release()
        space.cache.trim()

    def _input(self, kind: str, source: Location, checksum: Checksum | None) -> None:
        space, is_program = self._space, kind == "executable"
        place = space.executable if is_program else space.stdin
        url = self._transfers.url
        transfer = Transfer(url(source), url(place), checksum, is_program)
        self._copier.meter.update(transfer.destination, 0, None)
        try:
            space.disk.make_folder(place.parent)
            if is_program:
                self._through_cache(transfer, kind)
            else:
                self._copier.copy(transfer)
        except OSError as error:
            code = Code.STAGING_EXECUTABLE if is_program else Code.STAGING_STDIN
            raise transfer_failure(code, kind, transfer, error, f"cannot fetch {source}") from None

    def _files(self, pairs: tuple[StageIn, ...], batch: Batch) -> None:
        url = self._transfers.url
        wanted = (
            Transfer(
                url(each.source, is_folder=each.from_folder),
                url(each.destination, is_folder=each.into_folder),
                each.checksum,
            )
            for each in pairs
        )
        for failure in batch.run(wanted):
            raise transfer_failure(Code.STAGING_IN, "filestagein", *failure)

    def _copy(self, transfer: Transfer) -> None:
        is_program = Path(transfer.destination.path) == self._space.executable
        self._copier.copy(replace(transfer, is_executable=True) if is_program else transfer)
        self._staged.append(Path(transfer.destination.path))

    def _share(self, transfer: Transfer) -> None:
        link = Path(transfer.destination.path)
        if content := self._through_cache(transfer, str(link)):
            self._space.cache.link(link, content)
        self._staged.append(link)

    def _through_cache(self, transfer: Transfer, slot: str) -> Path | None:
        """The cache is this host's, so a job on another gets a copy, and there is no content."""
        space, copier = self._space, self._copier
        if space.is_remote and transfer.source.scheme == FILE_SCHEME:
            self._copy(transfer)
            return None
        entry = here(space.cache.entry(slot, transfer.source.name))
        fetch = replace(transfer, destination=entry, inside=None)
        content = fetch_once(space.cache, copier, fetch, transfer.destination)
        if not space.is_remote:
            return content
        copier.copy(replace(transfer, source=entry, checksum=None))  # as runnable as a link's
        return None
