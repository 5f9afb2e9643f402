"""The credential, journal and copiers with which one manager transfers a job's files."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache
from pathlib import Path

from adapters.errors import Unavailable
from gass.access import StorageAccess, proxy_variables
from gass.copier import Copier, Transfer
from gass.journal import TransferJournal
from gass.meter import ProgressMeter
from gass.retry_policy import RetryPolicy
from gass.schemes.local import LocalStorage
from gass.storage_pool import StoragePool
from gass.storage_token import StorageToken
from gram.file_attributes import StageIn, StageOut
from gram.locations import FILE_SCHEME, CacheUrl, Location, Url, as_folder, file_url
from gsi.credential import Credential
from gsi.trust import TrustFolder
from jobmanager.link import Link
from jobmanager.workspace.layout import Workspace

GATEWAY_SCHEME = "gateway"  # the scheme for files on this host; `file` means the job's host
_WEB_PROXIES = proxy_variables()  # from the launcher, which imports this before it forks


class Transfers:
    """The source of copiers for one job. The link has the job's latest credentials."""

    def __init__(self, workspace: Workspace, link: Link) -> None:
        self.workspace, self.link = workspace, link

    @cached_property
    def access(self) -> StorageAccess:
        assignment = self.workspace.assignment
        return StorageAccess(
            credential=lambda: _credential(self.link.proxy),
            storage_token=lambda: StorageToken(
                self.link.storage_token, self.workspace.description.storage_hosts
            ),
            identity=assignment.job.spec.identity,
            trust=TrustFolder(Path(assignment.trust_folder), require_crls=assignment.require_crls),
            writer=self.workspace.job.id,
            rules=assignment.staging,
            relay_address=assignment.relay_address,
            web_proxies=_WEB_PROXIES | proxy_variables(assignment.environment),
            sends_proxy_to_web=self.workspace.description.stages_with_proxy,
        )

    @cached_property
    def _journal(self) -> TransferJournal:
        return TransferJournal(self.workspace.journal)

    @contextmanager
    def copier(
        self,
        meter: ProgressMeter | None = None,
        *,
        seconds: float | None = None,
        unreached_seconds: float = float("inf"),
    ) -> Iterator[Copier]:
        """Yield a copier that retries for `seconds`, by default for the site's `retry_seconds`."""
        rules = self.access.rules
        policy = RetryPolicy(
            seconds=rules.retry_seconds if seconds is None else seconds,
            stall_seconds=rules.stall_seconds,
            unreached_seconds=float("inf") if self._journal else unreached_seconds,
        )
        schemes = {FILE_SCHEME: lambda: self.workspace.disk.storage(), GATEWAY_SCHEME: LocalStorage}
        with StoragePool(self.access, schemes) as storages:
            yield Copier(storages, policy, self._journal, meter or ProgressMeter())

    def url(self, location: Location, *, is_folder: bool = False) -> Url:
        if isinstance(location, CacheUrl):
            url = gateway_url(self.workspace.kept_file(location))
            return as_folder(url) if location.name.endswith("/") else url
        url = file_url(location) if isinstance(location, Path) else location
        return as_folder(url) if is_folder else url

    def transfer_for(self, pair: StageIn | StageOut) -> Transfer:
        source = self.url(pair.source, is_folder=pair.from_folder)
        destination = self.url(pair.destination, is_folder=pair.into_folder)
        return Transfer(source, destination, pair.checksum)

    def abandon_unfinished(self) -> None:
        """Remove the partial files that a cancel has left."""
        if self.workspace.journal.exists():
            with self.copier(seconds=0) as copier, suppress(Unavailable):
                for destination in self._journal.unfinished():
                    copier.abandon(destination)


def gateway_url(path: Path) -> Url:
    return file_url(path, GATEWAY_SCHEME)


@lru_cache(maxsize=1)
def _credential(pem: str) -> Credential | None:
    """Parse a proxy. The result is cached, so that its TLS context is built only once."""
    return Credential.from_pem(pem.encode()) if pem else None
