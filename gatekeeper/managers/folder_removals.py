"""The clean-up of jobs that leave only their folders. One manager removes many folders at once."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field

from gatekeeper.net.reactor import spawn
from gatekeeper.store.errors import try_to_store
from gatekeeper.store.store import Store
from jobmanager.model.job import Job
from jobmanager.model.protocol import Action, Observation
from jobmanager.model.record import Files
from jobmanager.model.reports import Report

_FOLDERS_AT_ONCE = 500
_GONE = Report(files=Files.GONE)

_Owner = tuple[str, str]  # an identity and an account
_Poll = Callable[[Action, Mapping[int, object]], Awaitable[tuple[dict[int, Observation], str]]]


@dataclass(frozen=True)
class FolderRemovals:
    """The folders that wait to be removed. Each owner has at most one manager for that."""

    _store: Store
    _poll: _Poll
    _on_end: Callable[[int], None]  # It gets each job's id, whether or not its folder is gone.
    _waiting: dict[_Owner, dict[int, str]] = field(default_factory=dict)

    def add(self, job: Job) -> None:
        owner = job.spec.identity, job.spec.account
        is_first = owner not in self._waiting
        self._waiting.setdefault(owner, {})[job.id] = job.spec.folder
        if is_first:
            spawn(self._remove_all(owner))

    async def _remove_all(self, owner: _Owner) -> None:
        waiting = self._waiting[owner]
        try:
            while waiting:
                folders = dict(
                    waiting.popitem() for _ in range(min(len(waiting), _FOLDERS_AT_ONCE))
                )
                try:
                    removed, _ = await self._poll(Action.REMOVE_FOLDERS, folders)
                    await try_to_store(self._store.apply(job_id, _GONE) for job_id in removed)
                finally:
                    for job_id in folders:
                        self._on_end(job_id)
        finally:
            del self._waiting[owner]
