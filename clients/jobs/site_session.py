"""Handing jobs to one gramway site on kept connections, and serving their files."""

import secrets
import threading
from collections.abc import Iterator
from functools import partial

from clients.jobs import requests
from clients.jobs.file_grants import Files, Grants
from clients.jobs.submission import maybe_submitted
from clients.terminal.progress import Tell
from clients.transport.https_client import Api, refusal_in
from clients.transport.relay import Relay
from clients.transport.retry import is_passing, patiently
from gass.snapshots import Snapshot, Snapshots
from gram.errors import Code, GramError
from gram.job_json import Json
from rsl.printer import unparse
from rsl.tree import Boolean

_BATCH_JOBS, _BATCH_BYTES = 500, 2 << 20
_SHARED = ("account", "service")
_RETRY_SECONDS = 30.0  # a submission has an id, so a repeat is harmless


class Desk:
    """Any thread may use it. Its methods raise `GramError`."""

    def __init__(
        self, api: Api, snapshots: Snapshots, tell: Tell, relay_name: str | None = None
    ) -> None:
        """With the `relay_name` of an earlier one, it serves that one's jobs."""
        self.api, self._relay_name = api, relay_name
        self._grants = Grants({}, tell, snapshots.get)
        self._relay: Relay | None = None
        self._lock = threading.Lock()

    def close(self) -> None:
        with self._lock:
            relay, self._relay = self._relay, None
        if relay:
            relay.close()
        self.api.close()

    def serving(
        self, request: Boolean, inputs: Snapshot | None, *, stays: bool = True, checks: bool = True
    ) -> Boolean:
        """The request with our URL. Those of an old job's files that are gone, it may not need."""
        if not requests.uses_gass_url(request):
            return request
        with self._lock:
            self._grants.add(request, Files.NAMED, stays=stays, checks=checks)
            self._relay = self._relay or Relay(self.api, self._grants.serve, self._relay_name)
            return requests.with_gass_url(
                request, self._relay.url + (inputs.prefix if inputs else "")
            )

    def submission(self, request: Boolean, service: str, key: str | None = None) -> Json:
        """The site keeps output that goes nowhere else."""
        name, _, account = service.partition("@")
        account = account or requests.account_in(request) or ""
        return {
            "rsl": unparse(requests.with_kept_streams(request)),
            "service": name,
            "submission_id": key or secrets.token_hex(16),
            "proxy": "limited",
            **({"account": account} if account else {}),
        }

    def submit(self, asked: Json) -> Json:
        """The job's status."""
        return self._started(self._send("/jobs", asked, asked, _RETRY_SECONDS))

    def submit_many(
        self, asked: list[Json], seconds: float = _RETRY_SECONDS, *, may_repeat: bool = False
    ) -> Iterator[Json | GramError]:
        """Yield a status or an error for each job, even if the site refuses a whole batch.

        `seconds` is how long to wait for a site that cannot be reached.
        """
        outage: GramError | None = None
        for batch in _batches(asked):
            try:
                if outage:
                    raise outage
                answer = self._send("/batches", {"jobs": batch}, batch[0], seconds, may_repeat)
            except GramError as error:
                if is_passing(error):  # the later batches need not wait for the site again
                    outage = error
                yield from [error] * len(batch)
                continue
            for result in answer["results"]:
                try:
                    yield self._started(result)
                except GramError as error:
                    yield error

    def _send(
        self, path: str, body: Json, first: Json, seconds: float, may_repeat: bool = False
    ) -> Json:
        def send() -> Json:
            nonlocal may_repeat
            try:
                return self.api.submit(path, body, first.get("account"), limited=True)
            except GramError as error:
                may_repeat |= error.code == Code.CONNECTION_BROKE
                raise

        try:
            try:
                return send()
            except GramError as error:
                if not is_passing(error) or not (seconds or may_repeat):
                    raise
            return patiently(send, max(seconds, _RETRY_SECONDS))
        except GramError as error:
            # Only a refusal of one job by itself says that an earlier try has left nothing.
            is_in_doubt = may_repeat and (body is not first or is_passing(error))
            raise maybe_submitted(error) if is_in_doubt else error from None

    def _started(self, answer: Json) -> Json:
        if "error" in answer:
            raise refusal_in(answer)
        if "dry_run" in answer:
            raise GramError(Code.DRY_RUN, "it was a dry run; the request is good")
        if not answer["two_phase"] or answer["state"] != "UNSUBMITTED":
            return answer
        try:
            commit = partial(
                self.api.ask, "POST", f"/jobs/{answer['id']}/commit", {"phase": "start"}
            )
            return dict(patiently(commit, _RETRY_SECONDS))
        except GramError as error:
            raise maybe_submitted(error) from None


def _batches(asked: list[Json]) -> Iterator[list[Json]]:
    batch: list[Json] = []
    size = 0
    for each in asked:
        is_full = len(batch) >= _BATCH_JOBS or size + len(each["rsl"]) > _BATCH_BYTES
        # The site refuses a whole batch for its account, or for its first job's service.
        is_other = any(each.get(key) != first.get(key) for first in batch[:1] for key in _SHARED)
        if batch and (is_full or is_other):
            yield batch
            batch, size = [], 0
        batch.append(each)
        size += len(each["rsl"])
    yield from [batch] * bool(batch)
