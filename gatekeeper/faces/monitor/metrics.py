"""A site's metrics, for Prometheus. No label holds a user's text."""

import shutil

import prometheus_client as prometheus

from gatekeeper.auth.host_credential import HostCredential
from gatekeeper.config.settings import Settings
from gram.job_json import Json
from gram.states import State
from gsi.trust import TrustFolder
from jobmanager.model.job import Job

_WAIT_BUCKETS = (0.1, 1, 10, 60, 600, 3600, 6 * 3600, 86400)


class Metrics:
    def __init__(self, settings: Settings, host: HostCredential, trust: TrustFolder) -> None:
        self._settings, self._host, self._trust = settings, host, trust
        self._registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(namespace="gramway_gatekeeper", registry=registry)

        def gauge(name: str, description: str, *labels: str) -> prometheus.Gauge:
            return prometheus.Gauge(f"gramway_{name}", description, labels, registry=registry)

        def counter(name: str, description: str, *labels: str) -> prometheus.Counter:
            return prometheus.Counter(f"gramway_{name}", description, labels, registry=registry)

        self._jobs = gauge("jobs", "Jobs in the store", "service", "state")
        self._ended = counter(
            "jobs_ended", "Jobs that have become DONE or FAILED", "service", "state"
        )
        self._requests = counter("requests", "Requests, as in the audit log", "decision")
        self._waits = prometheus.Histogram(
            "gramway_job_wait_seconds",
            "The time from a job's acceptance to its start",
            ["service"],
            registry=registry,
            buckets=_WAIT_BUCKETS,
        )
        self._is_up = gauge(
            "service_up",
            "0 if the service cannot reach its scheduler or cannot start jobs",
            "service",
        )
        self._is_drained = gauge(
            "service_drained", "1 if the admin has drained the service", "service"
        )
        self._expiry = gauge(
            "host_certificate_expiry_timestamp_seconds", "When the host certificate expires"
        )
        self._crl_expiry = gauge(
            "crl_expiry_timestamp_seconds",
            "When the first CRL of an unexpired CA expires. It is 0 if one is unusable, or is "
            "required and missing, and +Inf if there is none.",
        )
        self._free = gauge("disk_free_bytes", "Free space on the store's disk")
        # Each counter starts at 0, or Prometheus's rate() would miss the first job.
        for name in settings.services:
            for state in (State.DONE, State.FAILED):
                self._ended.labels(name, state.name)

    def count_change(self, before: Job, job: Job) -> None:
        """Update the metrics for a change to a job."""
        if job.spec.is_helper or job.state is before.state:
            return
        if job.state.is_final:
            self._ended.labels(job.spec.service, job.state.name).inc()
        if job.status.started_at and not before.status.started_at:
            self._waits.labels(job.spec.service).observe(
                max(0, job.status.started_at - job.status.accepted_at)
            )

    def count_request(self, decision: str) -> None:
        self._requests.labels(decision).inc()

    def text(self, counts: dict[tuple[str, State], int], health: Json) -> bytes:
        """Return the current metrics in Prometheus's text format."""
        self._jobs.clear()
        zeros = {(name, state): 0 for name in self._settings.services for state in State}
        for (service, state), count in (zeros | counts).items():
            self._jobs.labels(service, state.name).set(count)
        for service in health["services"]:
            self._is_up.labels(service["name"]).set(service["status"] != "failing")
            self._is_drained.labels(service["name"]).set(service["drained"])
        self._expiry.set(self._host.expires_at)
        self._crl_expiry.set(self._trust.soonest_crl_expiry())
        self._free.set(shutil.disk_usage(self._settings.state_folder).free)
        return prometheus.generate_latest(self._registry)
