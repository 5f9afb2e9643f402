"""Sending a job's results. What has been sent is not sent again."""

from pathlib import Path

from gass.batch import Batch
from gass.copier import Transfer
from gass.meter import ProgressMeter
from gram.file_attributes import StageOut
from gram.locations import CacheUrl
from jobmanager.staging.transfers import HERE, Transfers, here
from jobmanager.workspace.failures import unsent
from jobmanager.workspace.layout import Workspace


def results_of(space: Workspace) -> tuple[StageOut, ...]:
    return *space.description.stage_out, *space.redirection.stage_out, *space.named_streams


def send_results(transfers: Transfers, meter: ProgressMeter) -> None:
    """Send every file that can be sent, and then raise `GramError` for the first that could not."""
    if not (pairs := results_of(transfers.space)):
        return
    with transfers.copier(meter) as copier:

        def copy(transfer: Transfer) -> None:
            if transfer.destination.scheme == HERE:
                Path(transfer.destination.path).parent.mkdir(0o700, parents=True, exist_ok=True)
            copier.copy(transfer)

        failures = Batch(copier, copy, keeps_going=True).run(
            _transfer(transfers, each) for each in pairs
        )
    if failures:
        raise unsent("filestageout", failures)


def _transfer(transfers: Transfers, pair: StageOut) -> Transfer:
    source = transfers.url(pair.source, is_folder=pair.from_folder)
    if isinstance(pair.source, CacheUrl) and (stream := transfers.space.stream_named(pair.source)):
        source = here(stream.file)
    return Transfer(
        source, transfers.url(pair.destination, is_folder=pair.into_folder), pair.checksum
    )
