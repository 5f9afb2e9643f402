"""The home folders of accounts on SSH hosts. A manager asks the host, and the answer is kept."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from twisted.internet.defer import DeferredLock

from gatekeeper.config.settings import Settings
from gatekeeper.jobs.admission import placeholder_job
from gatekeeper.launcher.accounts import Account
from gatekeeper.managers.pool import Managers
from gatekeeper.store.store import Store
from gram.errors import Code, GramError, NotSubmitted
from jobmanager.model.protocol import Action, ServiceDetails


@dataclass(frozen=True)
class SshHomes:
    settings: Settings
    store: Store
    managers: Managers
    _known: dict[tuple[str, str], Path] = field(default_factory=dict)  # by service and account
    _locks: defaultdict[object, DeferredLock] = field(
        default_factory=lambda: defaultdict(DeferredLock)
    )

    async def find(
        self, identity: str, account: Account, services: Iterable[str]
    ) -> dict[str, Path | GramError]:
        """Return the account's home, or the error, for each service that has to be asked."""
        homes: dict[str, Path | GramError] = {}
        for name in services:
            if (ssh := self.settings.services[name].ssh) and not ssh.home:
                async with self._locks[name, account.name]:
                    homes[name] = await self._find(identity, account, name)
        return homes

    async def _find(self, identity: str, account: Account, service: str) -> Path | GramError:
        key, job = (
            (service, account.name),
            placeholder_job(self.settings, identity, account, service),
        )
        try:
            if key not in self._known:
                async with self.managers.action(Action.HOME, job, "") as manager:
                    reply = await manager.message()
                if not (isinstance(reply, ServiceDetails) and reply.home.startswith("/")):
                    raise ValueError("the host has named none")
                self._known[key] = Path(reply.home)
            return self._known[key]
        except (GramError, OSError, ValueError) as error:
            if home := self.store.latest_home(job):  # The job can wait until the host is back.
                return Path(home)
            return NotSubmitted(
                Code.NOT_NOW, f"cannot find your home folder for {service}: {error}"
            )
