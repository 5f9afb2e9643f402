"""Whether a site can do its work, from what it knows already. Nothing is asked."""

from dataclasses import dataclass

from gatekeeper.drains import drained_because, is_disk_full
from gatekeeper.host import Host
from gatekeeper.polls import Polls
from gatekeeper.reactor import Reactor
from gatekeeper.settings import Settings
from gram.job_json import Json


@dataclass(frozen=True)
class Health:
    reactor: Reactor
    site: Settings
    host: Host
    polls: Polls

    def report(self) -> Json:
        self.host.context()  # which takes up a new certificate
        faults = ["the disk is full"] * is_disk_full(self.site)
        faults += ["the host certificate has expired"] * (
            self.host.expires_at < self.reactor.seconds()
        )
        services = list(map(self._service, self.site.services))
        is_degraded = any(each["status"] == "failing" for each in services)
        status = "failing" if faults else "degraded" if is_degraded else "ok"
        return {"status": status, "faults": faults, "services": services}

    def _service(self, name: str) -> Json:
        drained, trouble = drained_because(self.site, name), self.polls.trouble_of(name)
        return {
            "name": name,
            "scheduler": self.site.services[name].signature,
            "status": "failing" if trouble else "ok" if drained is None else "drained",
            "reason": trouble or drained or None,
            "drained": drained is not None,
        }
