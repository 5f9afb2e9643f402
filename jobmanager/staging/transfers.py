"""The means by which one manager moves a job's files."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache
from pathlib import Path

from adapters.errors import Unavailable
from gass.access import StorageAccess, proxy_variables
from gass.copier import Copier
from gass.journal import TransferJournal
from gass.local import LocalStorage
from gass.meter import ProgressMeter
from gass.retry_policy import RetryPolicy
from gass.storage_pool import StoragePool
from gram.locations import FILE_SCHEME, CacheUrl, Location, Url, as_folder, file_url
from gsi.credential import Credential
from gsi.trust import TrustFolder
from jobmanager.workspace.layout import Workspace

HERE = "gateway"  # the scheme of this host's files, where `file` is the job's own host
_WEB_PROXIES = proxy_variables()  # the launcher's, which imports this before it forks a manager


class Transfers:
    def __init__(self, space: Workspace, proxy: Callable[[], str]) -> None:
        self.space, self._proxy = space, proxy

    @cached_property
    def access(self) -> StorageAccess:
        assignment = self.space.assignment
        return StorageAccess(
            credential=lambda: _credential(self._proxy()),
            identity=assignment.job.spec.identity,
            trust=TrustFolder(Path(assignment.trust_folder), require_crls=assignment.require_crls),
            writer=self.space.job_id,
            rules=assignment.staging,
            relay_address=assignment.relay_address,
            web_proxies=_WEB_PROXIES | proxy_variables(assignment.environment),
            sends_proxy_to_web=self.space.description.stages_with_proxy,
        )

    @cached_property
    def _journal(self) -> TransferJournal:
        return TransferJournal(self.space.journal)

    @contextmanager
    def copier(
        self,
        meter: ProgressMeter | None = None,
        *,
        seconds: float | None = None,
        unreached_seconds: float = float("inf"),
    ) -> Iterator[Copier]:
        """It tries for `seconds`, by default as long as the site says."""
        rules = self.access.rules
        patience = RetryPolicy(
            seconds=rules.retry_seconds if seconds is None else seconds,
            stall_seconds=rules.stall_seconds,
            unreached_seconds=float("inf") if self._journal else unreached_seconds,
        )
        own = {FILE_SCHEME: lambda: self.space.disk.storage(), HERE: LocalStorage}
        with StoragePool(self.access, own) as storages:
            yield Copier(storages, patience, self._journal, meter or ProgressMeter())

    def url(self, location: Location, *, is_folder: bool = False) -> Url:
        if isinstance(location, CacheUrl):
            url = here(self.space.kept_file(location))
            return as_folder(url) if location.name.endswith("/") else url
        url = file_url(location) if isinstance(location, Path) else location
        return as_folder(url) if is_folder else url

    def abandon_unfinished(self) -> None:
        """What a cancel has left of files that were on their way."""
        if self.space.journal.exists():
            with self.copier(seconds=0) as copier, suppress(Unavailable):
                for destination in self._journal.unfinished():
                    copier.abandon(destination)


def here(path: Path) -> Url:
    return file_url(path, HERE)


@lru_cache(maxsize=1)
def _credential(pem: str) -> Credential | None:
    """The same object each time, so that its TLS context is built once."""
    return Credential.from_pem(pem.encode()) if pem else None
