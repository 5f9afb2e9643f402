"""The stage-out of a job's results. A file that has been sent is not sent again."""

from pathlib import Path

from gass.batch import Batch
from gass.copier import Transfer
from gass.meter import ProgressMeter
from gram.file_attributes import StageOut
from gram.locations import CacheUrl
from jobmanager.staging.transfers import GATEWAY_SCHEME, Transfers, gateway_url
from jobmanager.workspace.failures import stage_out_failure


def stage_out(transfers: Transfers, meter: ProgressMeter) -> None:
    """Send every file that can be sent, and then raise `GramError` for the first that could not."""
    if not transfers.workspace.stage_out:
        return
    with transfers.copier(meter) as copier:

        def copy(transfer: Transfer) -> None:
            if transfer.destination.scheme == GATEWAY_SCHEME:
                Path(transfer.destination.path).parent.mkdir(0o700, parents=True, exist_ok=True)
            copier.copy(transfer)

        planned = (_transfer(transfers, pair) for pair in transfers.workspace.stage_out)
        failures = Batch(copier, copy, keeps_going=True).run(planned)
    if failures:
        raise stage_out_failure("filestageout", failures)


def _transfer(transfers: Transfers, pair: StageOut) -> Transfer:
    source = transfers.url(pair.source, is_folder=pair.from_folder)
    if isinstance(pair.source, CacheUrl) and (
        stream := transfers.workspace.stream_named(pair.source)
    ):
        source = gateway_url(stream.file)
    destination = transfers.url(pair.destination, is_folder=pair.into_folder)
    return Transfer(source, destination, pair.checksum)
