"""Whether a site can do its work, from what it knows already. No scheduler is asked."""

import time
from dataclasses import dataclass

from gass.files import can_make_files_in
from gatekeeper.auth.authorization import Authorizer
from gatekeeper.auth.host_credential import Host
from gatekeeper.config.drains import ALL_ARE_DRAINED, drain_reason, is_disk_full
from gatekeeper.config.settings import Settings
from gatekeeper.polling.polls import Polls
from gatekeeper.polling.start_failures import StartFailures
from gatekeeper.store.store import Store
from gram.job_json import Json
from gsi.masking import without_secrets


@dataclass(frozen=True)
class Health:
    site: Settings
    host: Host
    access: Authorizer
    store: Store
    polls: Polls
    start_failures: StartFailures

    def report(self) -> Json:
        """A service's `reason` may be about a user's job. No other text is."""
        self.host.context()  # which takes up a new certificate
        services = list(map(self._service, self.site.services))
        faults = list(
            filter(None, [self.store.fault(), self.access.fault(), self._jobs_folder_fault()])
        )
        if is_disk_full(self.site):
            faults.append("the disk is full")
        if self.host.expires_at < time.time():
            faults.append("the host certificate has expired")
        if all(each["drained"] for each in services):
            faults.append(ALL_ARE_DRAINED)
        is_degraded = any(each["status"] == "failing" for each in services)
        status = "failing" if faults else "degraded" if is_degraded else "ok"
        return {"status": status, "faults": faults, "services": services}

    def _jobs_folder_fault(self) -> str:
        """On a shared site each account has its own, and we learn of a fault from its jobs."""
        folder = self.site.jobs_folder
        if self.site.shared or can_make_files_in(folder):
            return ""
        return f"the jobs' folder {folder} is not writable; fix it, or change jobs_folder"

    def _service(self, name: str) -> Json:
        drained = drain_reason(self.site, name)
        troubles = {
            "its scheduler cannot be asked": self.polls.trouble_of(name),
            "it cannot start jobs": self.start_failures.trouble_of(name),
        }
        cause = next(filter(troubles.get, troubles), None)
        return {
            "name": name,
            "scheduler": self.site.services[name].signature,
            "status": "failing" if cause else "ok" if drained is None else "drained",
            "cause": cause,
            "reason": without_secrets(troubles[cause]) if cause else drained or None,
            "drained": drained is not None,
        }
