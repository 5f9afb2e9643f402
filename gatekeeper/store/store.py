"""The gatekeeper's job store. Observers are notified of a change only once it is on disk."""

import itertools
import json
import logging
import os
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path

from gatekeeper.config.mapping import Caller
from gatekeeper.net.reactor import Reactor
from gatekeeper.store import accounting, job_rows, store_file
from gatekeeper.store.callback_rows import Callback, CallbackRows, insert_callback
from gatekeeper.store.credential_rows import (
    delete_unused,
    insert_caller,
    insert_contact_port,
    insert_proxy,
    insert_storage_token,
)
from gatekeeper.store.database import Database
from gatekeeper.store.errors import retry_until_stored
from gatekeeper.store.maintenance import StoreMaintenance
from gram.results import Results
from gram.states import Hold, State
from gsi.credential import Credential
from jobmanager.model import reports
from jobmanager.model.copying import replace
from jobmanager.model.job import Job
from jobmanager.model.lifecycle import Event
from jobmanager.model.record import Files
from rsl.errors import printable

log = logging.getLogger(__name__)

Position = tuple[float, int]  # a job's place in a list: its time of acceptance, and its id

_NEWEST = 1e18, 0
_FAILED = reports.Report(events=(Event.FAILED,))
_HAS_RESULTS = (
    f"(((results & {Results.FILES:d}) | removed) & ~collected "
    f"OR (files = '{Files.IN_USE}' AND ended_at NOT NULL))"
)


class Store:
    """The one place where a running gatekeeper reads and changes its jobs."""

    def __init__(self, reactor: Reactor, folder: Path) -> None:
        self.observers: list[Callable[[Job], None]] = []
        self.progress_observers: list[Callable[[Job], None]] = []  # also called for new progress
        self.on_change: list[Callable[[Job, Job], None]] = [_log_step]  # with the old and new job
        self._reactor, self._rows = reactor, job_rows.JobRows()
        self._database = Database(reactor, folder, self._rows.end_batch)
        self.maintenance = StoreMaintenance(reactor, self._database, folder)
        self.callbacks = CallbackRows(self._database)
        self._select = partial(job_rows.select, self._database.reader)
        self.history = partial(job_rows.history, self._database.reader)
        self.original_request = partial(job_rows.original_request, self._database.reader)
        self._read = self._database.reader.execute
        self.latest_sequence = store_file.latest_sequence(self._database.reader)  # on disk
        self._latest_change = store_file.LatestChangeFile(folder)
        self._latest_change.write(self.latest_sequence)
        # Sequence numbers follow the clock, so that clients' cursors stay valid after a restore.
        self._sequences = itertools.count(max(self.latest_sequence + 1, int(time.time() * 1e6)))
        # The cache returns the same object each time, so that its TLS context is built once.
        self.credential = lru_cache(maxsize=256)(self._credential)

    # Reading jobs

    def job(self, job_id: int) -> Job:
        return self._rows.stored(self._database.reader, job_id)

    def submitted_as(self, identity: str, submission_id: str | None) -> Job | None:
        jobs = self._select("submission_id = ? AND identity = ?", [submission_id, identity])
        return next(jobs, None)

    def request(self, job_id: int) -> tuple[str, str]:
        """Return the job's RSL, and the RSL of its redirection or ""."""
        row = self._read("SELECT rsl, redirection FROM requests WHERE job = ?", [job_id]).fetchone()
        return os.fsdecode(row[0]), os.fsdecode(row[1])

    def ids_between(self, identity: str, lowest: int, highest: int) -> list[int]:
        """Return at most two of an identity's job ids in a range."""
        query = "SELECT id FROM jobs WHERE id BETWEEN ? AND ? AND +identity = ? LIMIT 2"
        return [job_id for (job_id,) in self._read(query, [lowest, highest, identity])]

    def list_jobs(
        self,
        identity: str,
        states: Sequence[State] = (),
        service: str = "",
        title: str = "",
        before: Position | None = None,
        limit: int = 1,
        *,
        failed: bool = False,
        uncollected: bool = False,
    ) -> list[Job]:
        """Return an identity's jobs, newest first.

        `uncollected` selects the jobs that may have files to fetch, or whose results were deleted.
        """
        condition = (
            "identity = ? AND (accepted_at, id) < (?, ?) AND state & ? "
            "AND ? IN ('', service, replace(service, 'jobmanager-', '')) AND ? IN ('', title) "
            f"AND (NOT ? OR {job_rows.HAS_FAILED}) AND (NOT ? OR {_HAS_RESULTS}) AND NOT is_helper "
            "ORDER BY accepted_at DESC, id DESC LIMIT ?"
        )
        filters = sum(set(states or State)), service, printable(title), failed, uncollected
        return list(self._select(condition, [identity, *(before or _NEWEST), *filters, limit]))

    def unfinished_jobs(self, identity: str, before: Position | None, limit: int) -> list[Position]:
        """Return the positions of an identity's jobs that have not ended, newest first."""
        query = (
            "SELECT accepted_at, id FROM jobs WHERE identity = ? AND (accepted_at, id) < (?, ?) "
            "AND +ended_at IS NULL AND NOT is_helper ORDER BY accepted_at DESC, id DESC LIMIT ?"
        )
        return self._read(query, [identity, *(before or _NEWEST), limit]).fetchall()

    def changed_since(
        self, identity: str, sequence: int, job_id: int | None, limit: int
    ) -> list[Job]:
        """Return the identity's jobs, or just one job, if they have changed after `sequence`."""
        if job_id:
            job = self.job(job_id)
            return [job] if job.sequence > sequence else []
        condition = "identity = ? AND sequence > ? AND NOT is_helper ORDER BY sequence LIMIT ?"
        return list(self._select(condition, [identity, sequence, limit]))

    def latest_home(self, like: Job) -> str:
        """Return the home folder of the owner's latest job on the same account and host, or ""."""
        spec = like.spec
        jobs = self._select(
            "identity = ? AND account = ? AND service = ? AND adapter = ? "
            "ORDER BY accepted_at DESC LIMIT 1",
            [spec.identity, spec.account, spec.service, spec.adapter],
        )
        return next((job.spec.home for job in jobs), "")

    def jobs_with_files(self, account: str) -> list[Job]:
        return list(self._select("account = ? AND files != ?", [account, Files.GONE]))

    def open_jobs(self) -> Iterator[Job]:
        """Yield the jobs for which the site still has something to do or to wait for."""
        return self._select(
            "files = ? OR commit_deadline NOT NULL "
            "OR files = ? AND (discard OR amendments > amendments_applied "
            "OR results & collected & ?)",
            [Files.IN_USE, Files.KEPT, Results.FILES],
        )

    # Changing jobs

    async def add(
        self,
        new_job: Job,
        rsl: str,
        original: str,
        proxy: Credential | None,
        callback: Callback | None,
        subjobs: Sequence[tuple[Job, str]] = (),
        *,
        caller: Caller,
        storage_token: str = "",
    ) -> None:
        """Store a new job and its subjobs, each with its RSL, in one transaction."""
        requests = [(new_job, rsl, os.fsencode(original)), *((*sub, None) for sub in subjobs)]

        def insert(database: sqlite3.Connection) -> list[Job]:
            insert_caller(database, caller, new_job.spec.account)
            proxy_id = insert_proxy(database, new_job, proxy) if proxy else None
            token_id = insert_storage_token(database, storage_token) if storage_token else None
            jobs = [
                job.on_current_clock().with_control(proxy_id=proxy_id, storage_token_id=token_id)
                for job, *_ in requests
            ]
            jobs = [replace(job, sequence=next(self._sequences)) for job in jobs]
            with self._rows.inserting(database, jobs):
                for job, evaluated, as_sent in requests:
                    query = "INSERT INTO requests (job, rsl, original) VALUES (?, ?, ?)"
                    database.execute(query, [job.id, os.fsencode(evaluated), as_sent])
                    job_rows.add_to_history(database, job, [job.state])
                if callback:
                    insert_callback(database, new_job.id, callback)
                if proxy:
                    insert_contact_port(database, new_job)
            return jobs

        for job in await self._database.write(insert):
            self._notify_observers(job)
        self.maintenance.top_up_space()

    async def update_progress(self, job_id: int, values: dict[str, str]) -> None:
        """Store a running job's progress. Managers do not need it, so it is no new revision."""

        def update(database: sqlite3.Connection) -> Job:
            before = self._rows.latest(database, job_id)
            if before.state not in (State.ACTIVE, State.SUSPENDED):
                return before  # Its manager has read the final values.
            progress = reports.merged_progress(before.status.progress, values)
            job = replace(before.with_status(progress=progress), sequence=next(self._sequences))
            self._rows.update(database, job, before)
            return job

        self._notify_progress_observers(await self._database.write(update))

    async def change(self, job_id: int, edit: Callable[[Job], Job]) -> Job:
        """Store the result of `edit` on the latest job. `edit` may raise, or run in a thread."""
        return await self._update(job_id, lambda _, job: edit(job))

    async def change_with_retries(self, job_id: int, edit: Callable[[Job], Job]) -> None:
        """Change a job, and retry for as long as the disk is full or the store is locked."""
        await retry_until_stored(self._reactor, job_id, lambda: self.change(job_id, edit))

    async def apply(self, job_id: int, report: reports.Report, *, approve: bool = False) -> Job:
        """Store a manager's report. With `approve`, also approve a waiting job's submission."""

        def edit(database: sqlite3.Connection, job: Job) -> Job:
            job, entered_states = reports.apply(job, report, time.time())
            job = job.with_approval(time.time()) if approve else job
            job_rows.add_to_history(database, job, entered_states)
            return job

        return await self._update(job_id, edit)

    async def amend(
        self,
        job_id: int,
        proxy: Credential | None = None,
        redirect: Callable[[str], str] | None = None,
        first: Callable[[Job], Job] = lambda job: job,
        storage_token: str = "",
    ) -> Job:
        """Give a job a new proxy, a new storage token or new destinations for its output.

        `redirect` makes the new redirection from the old one. `first` edits the job before that,
        and may raise.
        """

        def edit(database: sqlite3.Connection, job: Job) -> Job:
            job = first(job)
            if proxy:
                job = job.with_control(proxy_id=insert_proxy(database, job, proxy))
            if storage_token:
                token_id = insert_storage_token(database, storage_token)
                job = job.with_control(storage_token_id=token_id)
            if redirect:
                query = "SELECT redirection FROM requests WHERE job = ?"
                text = redirect(os.fsdecode(database.execute(query, [job_id]).fetchone()[0]))
                query = "UPDATE requests SET redirection = ? WHERE job = ?"
                database.execute(query, [os.fsencode(text), job_id])
                job = job.with_control(redirections=job.control.redirections + 1)
            return job.with_control(amendments=job.control.amendments + 1)

        return await self._update(job_id, edit, is_slow=bool(redirect))  # It parses RSL.

    async def _update(
        self, job_id: int, edit: Callable[[sqlite3.Connection, Job], Job], *, is_slow: bool = False
    ) -> Job:
        def update(database: sqlite3.Connection) -> tuple[Job, Job]:
            before = self._rows.latest(database, job_id)
            job = edit(database, before.on_current_clock())
            if job.fails_without_manager:
                job, entered_states = reports.apply(job, _FAILED, time.time())
                job_rows.add_to_history(database, job, entered_states)
            if job == before:
                return before, before
            job = replace(job, revision=job.revision + 1, sequence=next(self._sequences))
            self._rows.update(database, job, before)
            return before, job

        before, job = await self._database.write(update, is_slow=is_slow)
        if job is not before:
            for observer in self.on_change:
                observer(before, job)
            self._notify_observers(job)
        return job

    def _notify_observers(self, job: Job) -> None:
        if job.sequence > self.latest_sequence:
            self._latest_change.write(job.sequence)
        for observer in self.observers:
            observer(job)
        self._notify_progress_observers(job)

    def _notify_progress_observers(self, job: Job) -> None:
        self.latest_sequence = max(self.latest_sequence, job.sequence)
        for observer in self.progress_observers:
            observer(job)

    # Expiry

    def held_since(self, cutoff: float) -> list[int]:
        """Return the jobs that ended before `cutoff`, and are still held before their clean-up."""
        return self._ended_before(cutoff, f"files = '{Files.IN_USE}' AND holds & {Hold.CLEAN_UP:d}")

    def collected_before(self, cutoff: float) -> list[int]:
        """Return the jobs that still have files, and whose results were collected by `cutoff`."""
        is_collected = "NOT results & ~collected AND coalesce(collected_at, 0) < :time"
        return self._ended_before(cutoff, f"files = '{Files.KEPT}' AND {is_collected}")

    def uncollected_since(self, cutoff: float) -> list[int]:
        """Return the jobs that ended before `cutoff`, and may have results to fetch."""
        return self._ended_before(cutoff, "results & ~collected") + self.held_since(cutoff)

    def _ended_before(self, cutoff: float, condition: str) -> list[int]:
        query = f"SELECT id FROM jobs WHERE ended_at < :time AND NOT discard AND {condition}"
        return [job_id for (job_id,) in self._read(query, {"time": cutoff})]

    async def delete_expired(self, ended_before: float, removed_before: float) -> int:
        """Delete the old jobs that have no files, and unused proxies. Return the number of jobs.

        A job whose results were removed stays longer, so that its owner can learn of that.
        """

        def delete(database: sqlite3.Connection) -> int:
            condition = (
                "ended_at < ? AND coalesce(collected_at, 0) < ? AND coalesce(removed_at, 0) < ? "
                "AND files = ? AND id NOT IN (SELECT parent FROM jobs WHERE parent)"
            )
            values = [ended_before, ended_before, removed_before, Files.GONE]
            accounting.add_to_daily_totals(database, condition, values)
            latest = store_file.latest_sequence(database)
            if count := self._rows.delete(database, condition, values):
                database.execute("UPDATE forgotten SET sequence = ?", [latest])
            delete_unused(database)
            return count

        return await self._database.write(delete, is_slow=True)

    def expiry_clock(self) -> tuple[float, ...]:
        return tuple(self._read("SELECT now, doubted_seconds FROM expiry_clock").fetchone())

    async def set_expiry_clock(self, now: float, doubted_seconds: float) -> None:
        query = "UPDATE expiry_clock SET now = ?, doubted_seconds = ?"
        await self._database.execute(query, now, doubted_seconds)

    # Credentials and contact ports

    def caller(self, identity: str, account: str) -> Caller:
        """Return an identity as it was when it last submitted a job under an account."""
        query = "SELECT caller FROM callers WHERE identity = ? AND account = ?"
        row = self._read(query, [identity, account]).fetchone()
        return Caller.from_json(json.loads(row[0])) if row else Caller(identity)

    def storage_token(self, job: Job) -> str:
        """Return a job's token for storage, or "" if it has none."""
        if not (token_id := job.control.storage_token_id):
            return ""
        rows = self._read("SELECT token FROM storage_tokens WHERE id = ?", [token_id])
        return "".join(token for (token,) in rows)

    def proxy_pem(self, proxy_id: str | None) -> str:
        """Return a stored proxy, or "" for the `proxy_id` of a job that has none."""
        rows = self._read("SELECT pem FROM credentials WHERE id = ?", [proxy_id])
        return "".join(pem for (pem,) in rows)

    def _credential(self, proxy_id: str) -> Credential:
        return Credential.from_pem(self.proxy_pem(proxy_id).encode())

    def contact_ports(self) -> dict[str, tuple[int, str]]:
        """Return, for each identity, its port and the id of its proxy that expires last."""
        rows = self._read(
            "SELECT identity, port, id, max(expires) "
            "FROM contact_ports JOIN credentials USING (identity) GROUP BY identity"
        )
        return {identity: (port, proxy_id) for identity, port, proxy_id, _ in rows}


def _log_step(before: Job, job: Job) -> None:
    if job.state is before.state:
        return
    status = job.status
    if job.state.is_final:
        outcome = status.reason if status.failure_code else f"exit code {status.exit_code}"
        log.info("job %d: %s: %s", job.id, job.state.name, outcome)
    elif job.is_notable:
        known_as = f" as {status.scheduler_id}" if job.is_batch and status.scheduler_id else ""
        log.info("job %d: %s%s", job.id, job.state.name, known_as)
