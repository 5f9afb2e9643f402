"""The site's health report, from what the gatekeeper already knows. No scheduler is polled."""

import time
from dataclasses import dataclass

from gass.files import can_make_files_in
from gatekeeper.auth.authentication import Authenticator
from gatekeeper.auth.authorization import Authorizer
from gatekeeper.auth.host_credential import HostCredential
from gatekeeper.config.drains import ALL_ARE_DRAINED, drain_reason, is_disk_full
from gatekeeper.config.settings import Settings
from gatekeeper.polling.polls import Polls
from gatekeeper.polling.start_failures import StartFailures
from gatekeeper.store.store import Store
from gram.job_json import Json
from gsi.masking import without_secrets


@dataclass(frozen=True)
class Health:
    """The source of the health report, for the admin socket and the status page."""

    settings: Settings
    host: HostCredential
    authenticator: Authenticator
    authorizer: Authorizer
    store: Store
    polls: Polls
    start_failures: StartFailures

    def report(self) -> Json:
        """Return the report. Only a service's `reason` may hold details of a user's job."""
        self.host.context()  # This loads a new host certificate, if there is one.
        services = list(map(self._service, self.settings.services))
        checks = [
            self.store.maintenance.error(),
            self.authorizer.site_error(),
            self._jobs_folder_error(),
            "the disk is full" if is_disk_full(self.settings) else "",
            "the host certificate has expired" if self.host.expires_at < time.time() else "",
            ALL_ARE_DRAINED if all(service["drained"] for service in services) else "",
        ]
        errors = [error for error in checks if error]
        # An issuer whose keys are missing shuts out only its own users.
        issuers = self.authenticator.issuer_keys.values()
        issuer_errors = [error for keys in issuers if (error := keys.error())]
        is_degraded = issuer_errors or any(service["status"] == "failing" for service in services)
        status = "failing" if errors else "degraded" if is_degraded else "ok"
        return {"status": status, "faults": errors + issuer_errors, "services": services}

    def _jobs_folder_error(self) -> str:
        """Check a personal site's jobs folder. On a shared site, each account has its own."""
        folder = self.settings.jobs_folder
        if self.settings.shared or can_make_files_in(folder):
            return ""
        return f"the jobs' folder {folder} is not writable; fix it, or change jobs_folder"

    def _service(self, name: str) -> Json:
        drained = drain_reason(self.settings, name)
        errors = {
            "the scheduler cannot be queried": self.polls.error_for_service(name),
            "the service cannot start jobs": self.start_failures.error_for_service(name),
        }
        cause = next(filter(errors.get, errors), None)
        return {
            "name": name,
            "scheduler": self.settings.services[name].signature,
            "status": "failing" if cause else "ok" if drained is None else "drained",
            "cause": cause,
            "reason": without_secrets(errors[cause]) if cause else drained or None,
            "drained": drained is not None,
        }
