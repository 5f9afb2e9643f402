"""Everything that a site remembers. Observers hear of a change only once it is on disk."""

import itertools
import logging
import os
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

from cryptography.hazmat.primitives import hashes

from gatekeeper.net.reactor import Reactor
from gatekeeper.store import latest_change, ledger
from gatekeeper.store.database import Database
from gatekeeper.store.job_rows import HAS_FAILED, JobRows, select
from gatekeeper.store.schema import FILE_NAME, MIGRATIONS
from gatekeeper.store.status import Step
from gatekeeper.store.upkeep import Upkeep
from gram.contacts import JobContact
from gram.results import Results
from gram.states import Hold, State
from gsi.credential import Credential
from jobmanager.model import reports
from jobmanager.model.copying import replace
from jobmanager.model.job import Job
from jobmanager.model.record import Files
from jobmanager.model.reports import Report, merged_progress
from rsl.errors import printable

log = logging.getLogger(__name__)


_LAST_STEP = "(SELECT coalesce(max(step), 0) FROM history WHERE job = :job)"
_HAS_RESULTS = (
    f"(((results & {Results.FILES:d}) | removed) & ~collected "
    f"OR (files = '{Files.IN_USE}' AND ended_at NOT NULL))"
)
_UNSENT_NEWS = """
    FROM callbacks JOIN history USING (job)
    WHERE history.step > callbacks.step AND is_notable AND state & mask
"""


@dataclass(frozen=True)
class Callback:
    url: str
    mask: int


class Store:
    def __init__(self, reactor: Reactor, folder: Path) -> None:
        self.observers: list[Callable[[Job], None]] = []
        self.watchers: list[Callable[[Job], None]] = []  # these hear of progress as well
        self.on_change: list[Callable[[Job, Job], None]] = [_log_step]  # given the job before too
        self._rows = JobRows()
        self._database = Database(reactor, folder / FILE_NAME, MIGRATIONS, self._rows.settle)
        self._upkeep = Upkeep(reactor, self._database, folder)
        self.fault, self.check = self._upkeep.fault, self._upkeep.check
        self.make_room = self._upkeep.make_room
        self._select = partial(select, self._database.reader)
        self._read = self._database.reader.execute
        self.latest = latest_change.in_store(self._database.reader)  # of those that are on disk
        self._note = latest_change.Note(folder)
        self._note.write(self.latest)
        # It follows the clock, so that clients' cursors stay valid after a restore.
        self._sequences = itertools.count(max(self.latest + 1, int(time.time() * 1e6)))
        # The same object each time, so that its TLS context is built once.
        self.credential = lru_cache(maxsize=256)(self._credential)

    def close(self) -> None:
        self._upkeep.close()

    # Jobs

    def job(self, job_id: int) -> Job:
        return self._rows.stored(self._database.reader, job_id)

    def submitted_as(self, identity: str, submission_id: str | None) -> Job | None:
        found = list(self._select("submission_id = ? AND identity = ?", [submission_id, identity]))
        return found[0] if found else None

    def request(self, job_id: int) -> tuple[str, str]:
        """The job's RSL, and that of its redirection or else ""."""
        row = self._read("SELECT rsl, redirection FROM requests WHERE job = ?", [job_id]).fetchone()
        return os.fsdecode(row[0]), os.fsdecode(row[1])

    def original_request(self, job_id: int) -> str:
        query = "SELECT coalesce(original, rsl) FROM requests WHERE job = ?"
        return os.fsdecode(self._read(query, [job_id]).fetchone()[0])

    def history(self, job_id: int, most: int) -> list[Step]:
        query = "SELECT state, time, step, is_notable FROM history WHERE job = ?"
        rows = self._read(f"{query} ORDER BY step DESC LIMIT ?", [job_id, most]).fetchall()
        return [Step(State(state), at, step, bool(news)) for state, at, step, news in rows[::-1]]

    def ids_between(self, identity: str, lowest: int, highest: int) -> list[int]:
        """Two at most."""
        query = "SELECT id FROM jobs WHERE id BETWEEN ? AND ? AND +identity = ? LIMIT 2"
        return [job_id for (job_id,) in self._read(query, [lowest, highest, identity])]

    def listed(
        self,
        identity: str,
        states: Sequence[State] = (),
        service: str = "",
        title: str = "",
        before: tuple[float, int] | None = None,
        most: int = 1,
        *,
        failed: bool = False,
        uncollected: bool = False,
    ) -> list[Job]:
        """The newest first. `before` is a job's time of acceptance and its id.

        With `uncollected`, only jobs that may have files waiting, or that have lost results.
        """
        jobs = self._select(
            "identity = ? AND (accepted_at, id) < (?, ?) AND state & ? "
            "AND ? IN ('', service, replace(service, 'jobmanager-', '')) AND ? IN ('', title) "
            f"AND (NOT ? OR {HAS_FAILED}) AND (NOT ? OR {_HAS_RESULTS}) AND NOT is_helper "
            "ORDER BY accepted_at DESC, id DESC LIMIT ?",
            [
                identity,
                *(before or (1e18, 0)),
                sum(set(states or State)),
                service,
                printable(title),
                failed,
                uncollected,
                most,
            ],
        )
        return list(jobs)

    def changed_since(self, identity: str, sequence: int, only: int | None, most: int) -> list[Job]:
        if only:
            return [job] if (job := self.job(only)).sequence > sequence else []
        jobs = self._select(
            "identity = ? AND sequence > ? AND NOT is_helper ORDER BY sequence LIMIT ?",
            [identity, sequence, most],
        )
        return list(jobs)

    def unsettled(self) -> Iterator[Job]:
        """The jobs for which something remains to be done or awaited."""
        return self._select(
            "files = ? OR commit_deadline NOT NULL "
            "OR files = ? AND (discard OR amendments > amendments_applied "
            "OR results & collected & ?)",
            [Files.IN_USE, Files.KEPT, Results.FILES],
        )

    async def add(
        self,
        new: Job,
        rsl: str,
        original: str,
        credential: Credential | None,
        callback: Callback | None,
        subjobs: Sequence[tuple[Job, str]] = (),
    ) -> None:
        """Its `subjobs`, each with its RSL, are stored with it or not at all."""

        def insert(database: sqlite3.Connection) -> list[Job]:
            requests = [(new, rsl, os.fsencode(original)), *((*each, None) for each in subjobs)]
            proxy_id = (
                _insert_credential(database, new.spec.identity, credential) if credential else None
            )
            jobs = [
                job.on_current_clock().with_control(proxy_id=proxy_id) for job, _, _ in requests
            ]
            jobs = [replace(job, sequence=next(self._sequences)) for job in jobs]
            with self._rows.inserting(database, jobs):
                for job, text, sent in requests:
                    query = "INSERT INTO requests (job, rsl, original) VALUES (?, ?, ?)"
                    database.execute(query, [job.id, os.fsencode(text), sent])
                    self._record(database, job, [job.state])
                if callback:
                    _insert_callback(database, new.id, callback)
                if credential:
                    _note_port(database, new)
            return jobs

        for job in await self._database.write(insert):
            self._tell_observers(job)
        self._upkeep.keep_room()

    async def note_progress(self, job_id: int, values: dict[str, str]) -> None:
        """No manager cares, so this is no revision."""

        def update(database: sqlite3.Connection) -> Job:
            before = self._rows.latest(database, job_id)
            if before.state not in (State.ACTIVE, State.SUSPENDED):  # its manager has read the last
                return before
            progress = merged_progress(before.status.progress, values)
            job = replace(before.with_status(progress=progress), sequence=next(self._sequences))
            self._rows.update(database, job, before)
            return job

        self._tell_watchers(await self._database.write(update))

    async def change(self, job_id: int, edit: Callable[[Job], Job]) -> Job:
        """`edit` is given the very latest row, maybe in the writer's thread. It may raise."""
        return await self._update(job_id, lambda _, job: edit(job))

    async def apply(self, job_id: int, report: Report, *, clear: bool = False) -> Job:
        """With `clear`, a job that the report queues may start at once."""

        def edit(database: sqlite3.Connection, job: Job) -> Job:
            job, passed = reports.apply(job, report, time.time())
            job = job.with_approval(time.time()) if clear else job
            self._record(database, job, passed)
            return job

        return await self._update(job_id, edit)

    async def amend(
        self,
        job_id: int,
        credential: Credential | None = None,
        redirect: Callable[[str], str] | None = None,
        first: Callable[[Job], Job] = lambda job: job,
    ) -> Job:
        """`redirect` makes the job's new redirection from its old one. `first` may raise."""

        def edit(database: sqlite3.Connection, job: Job) -> Job:
            job = first(job)
            if credential:
                proxy_id = _insert_credential(database, job.spec.identity, credential)
                job = job.with_control(proxy_id=proxy_id)
            if redirect:
                query = "SELECT redirection FROM requests WHERE job = ?"
                text = redirect(os.fsdecode(database.execute(query, [job_id]).fetchone()[0]))
                query = "UPDATE requests SET redirection = ? WHERE job = ?"
                database.execute(query, [os.fsencode(text), job_id])
                job = job.with_control(redirections=job.control.redirections + 1)
            return job.with_control(amendments=job.control.amendments + 1)

        return await self._update(job_id, edit, is_slow=bool(redirect))  # that parses RSL

    async def _update(
        self, job_id: int, edit: Callable[[sqlite3.Connection, Job], Job], *, is_slow: bool = False
    ) -> Job:
        def update(database: sqlite3.Connection) -> tuple[Job, Job]:
            before = self._rows.latest(database, job_id)
            job = edit(database, before.on_current_clock())
            if job == before:
                return before, before
            job = replace(job, revision=job.revision + 1, sequence=next(self._sequences))
            self._rows.update(database, job, before)
            return before, job

        before, job = await self._database.write(update, is_slow=is_slow)
        if job is not before:
            for note in self.on_change:
                note(before, job)
            self._tell_observers(job)
        return job

    def _record(self, database: sqlite3.Connection, job: Job, passed: Sequence[State]) -> None:
        database.executemany(
            f"INSERT INTO history VALUES (:job, {_LAST_STEP} + 1, :state, :time, :is_notable)",
            [
                {
                    "job": job.id,
                    "state": state,
                    "time": time.time(),
                    "is_notable": state is job.state and job.is_notable,
                }
                for state in passed
            ],
        )

    def _tell_observers(self, job: Job) -> None:
        if job.sequence > self.latest:
            self._note.write(job.sequence)
        for observer in self.observers:
            observer(job)
        self._tell_watchers(job)

    def _tell_watchers(self, job: Job) -> None:
        self.latest = max(self.latest, job.sequence)
        for watcher in self.watchers:
            watcher(job)

    # Expiry

    def held_since(self, moment: float) -> list[int]:
        """Return the jobs that ended before then, and are still held before their clean-up."""
        return self._ended_before(moment, f"files = '{Files.IN_USE}' AND holds & {Hold.CLEAN_UP:d}")

    def collected_before(self, moment: float) -> list[int]:
        """Return the jobs that have kept files, of which none has been waiting since then."""
        is_collected = "NOT results & ~collected AND coalesce(collected_at, 0) < :time"
        return self._ended_before(moment, f"files = '{Files.KEPT}' AND {is_collected}")

    def uncollected_since(self, moment: float) -> list[int]:
        """Return the jobs that ended before then, and may have results waiting."""
        return self._ended_before(moment, "results & ~collected") + self.held_since(moment)

    def _ended_before(self, moment: float, condition: str) -> list[int]:
        query = f"SELECT id FROM jobs WHERE ended_at < :time AND NOT discard AND {condition}"
        return [job_id for (job_id,) in self._read(query, {"time": moment})]

    async def forget(self, ended_before: float, removed_before: float) -> int:
        """Delete the jobs that ended before then and have no files, and what only they needed.

        A job whose results were removed stays longer, so that its owner can learn of that.
        Return the number of deleted jobs.
        """

        def delete(database: sqlite3.Connection) -> int:
            condition = (
                "ended_at < ? AND coalesce(collected_at, 0) < ? AND coalesce(removed_at, 0) < ? "
                "AND files = ? AND id NOT IN (SELECT parent FROM jobs WHERE parent)"
            )
            expired = condition, [ended_before, ended_before, removed_before, Files.GONE]
            ledger.carry_over(database, *expired)
            latest = latest_change.in_store(database)
            if count := self._rows.delete(database, *expired):
                database.execute("UPDATE forgotten SET sequence = ?", [latest])
            database.execute(
                "DELETE FROM credentials "
                "WHERE NOT EXISTS (SELECT 1 FROM jobs WHERE proxy_id = credentials.id)"
            )
            database.execute(
                "DELETE FROM contact_ports WHERE identity NOT IN (SELECT identity FROM credentials)"
            )
            return count

        return await self._database.write(delete, is_slow=True)

    def expiry_clock(self) -> tuple[float, float]:
        now, doubted_seconds = self._read("SELECT * FROM expiry_clock").fetchone()
        return now, doubted_seconds

    async def set_expiry_clock(self, now: float, doubted_seconds: float) -> None:
        query = "UPDATE expiry_clock SET now = ?, doubted_seconds = ?"
        await self._database.write(lambda db: db.execute(query, [now, doubted_seconds]).rowcount)

    # Credentials and ports

    def proxy_pem(self, proxy_id: str | None) -> str:
        """Return a stored proxy, or "" for the `proxy_id` of a job that has none."""
        rows = self._read("SELECT pem FROM credentials WHERE id = ?", [proxy_id])
        return "".join(pem for (pem,) in rows)

    def _credential(self, credential: str) -> Credential:
        return Credential.from_pem(self.proxy_pem(credential).encode())

    def contact_ports(self) -> dict[str, tuple[int, str]]:
        """For each identity, its port and its longest-lived credential."""
        rows = self._read(
            "SELECT identity, port, id, max(expires) "
            "FROM contact_ports JOIN credentials USING (identity) GROUP BY identity"
        )
        return {identity: (port, credential) for identity, port, credential, _ in rows}

    # Callbacks

    def callback_urls(self, job_id: int) -> list[str]:
        return [url for (url,) in self._read("SELECT url FROM callbacks WHERE job = ?", [job_id])]

    def jobs_with_news(self) -> list[int]:
        return [job_id for (job_id,) in self._read(f"SELECT DISTINCT job {_UNSENT_NEWS}")]

    def news(self, job_id: int, url: str) -> list[tuple[int, State]]:
        """The steps of the history that a callback has yet to hear of."""
        query = f"SELECT history.step, state {_UNSENT_NEWS} AND job = ? AND url = ? ORDER BY 1"
        return [(step, State(state)) for step, state in self._read(query, [job_id, url])]

    async def add_callback(self, job_id: int, callback: Callback) -> None:
        await self._database.write(lambda database: _insert_callback(database, job_id, callback))

    async def take_over_callbacks(
        self, job_id: int, callback: Callback | None, *, keep_others: bool
    ) -> None:
        """For a restart: whoever is left hears the latest news again."""

        def change(database: sqlite3.Connection) -> None:
            if not keep_others:
                database.execute("DELETE FROM callbacks WHERE job = ?", [job_id])
            if callback:
                _insert_callback(database, job_id, callback)
            database.execute(
                "UPDATE callbacks SET step = min(step, (SELECT coalesce(max(step), 1) - 1 "
                "FROM history WHERE job = :job AND is_notable)) WHERE job = :job",
                {"job": job_id},
            )

        await self._database.write(change)

    async def advance_callback(self, job_id: int, url: str, step: int) -> None:
        query = "UPDATE callbacks SET step = max(step, ?) WHERE job = ? AND url = ?"
        await self._database.write(lambda db: db.execute(query, [step, job_id, url]).rowcount)

    async def remove_callback(self, job_id: int, url: str) -> bool:
        query = "DELETE FROM callbacks WHERE job = ? AND url = ?"
        return await self._database.write(lambda db: db.execute(query, [job_id, url]).rowcount > 0)


def _log_step(before: Job, job: Job) -> None:
    if job.state is before.state:
        return
    if job.state.is_final:
        outcome = (
            job.status.reason if job.status.failure_code else f"exit code {job.status.exit_code}"
        )
        log.info("job %d: %s: %s", job.id, job.state.name, outcome)
    elif job.is_notable:
        known_as = (
            f" as {job.status.scheduler_id}" if job.is_batch and job.status.scheduler_id else ""
        )
        log.info("job %d: %s%s", job.id, job.state.name, known_as)


def _insert_credential(database: sqlite3.Connection, identity: str, credential: Credential) -> str:
    """Store a proxy unless it is there already, and return its id."""
    name = credential.certificate.fingerprint(hashes.SHA256()).hex()
    if not database.execute("SELECT 1 FROM credentials WHERE id = ?", [name]).fetchone():
        row = [name, identity, credential.expires.timestamp(), credential.to_pem().decode()]
        database.execute("INSERT INTO credentials VALUES (?, ?, ?, ?)", row)
    return name


def _note_port(database: sqlite3.Connection, job: Job) -> None:
    database.execute(
        "INSERT INTO contact_ports VALUES (:identity, :port) "
        "ON CONFLICT (identity) DO UPDATE SET port = :port WHERE port != :port",
        {"identity": job.spec.identity, "port": JobContact.parse(job.spec.contact).port},
    )


def _insert_callback(database: sqlite3.Connection, job_id: int, callback: Callback) -> None:
    database.execute(
        f"INSERT INTO callbacks VALUES (:job, :url, :mask, {_LAST_STEP}) "
        "ON CONFLICT (job, url) DO UPDATE SET mask = :mask",
        {"job": job_id, **vars(callback)},
    )
