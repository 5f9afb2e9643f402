"""Everything that a site remembers. Observers hear of a change only once it is on disk."""

import logging
import os
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from pathlib import Path

from cryptography.hazmat.primitives import hashes

from gatekeeper.database import Database
from gatekeeper.reactor import Reactor
from gatekeeper.schema import MIGRATIONS
from gram.contacts import JobContact
from gram.states import State
from gsi.credential import Credential
from jobmanager.job import Files, Job, Report

log = logging.getLogger(__name__)

FILE_NAME = "jobs.sqlite"

_COLUMNS = [field.name for field in fields(Job)]
_INSERT = f"INSERT INTO jobs ({', '.join(_COLUMNS)}) VALUES (:{', :'.join(_COLUMNS)})"
_LAST_STEP = "(SELECT coalesce(max(step), 0) FROM history WHERE job = :job)"
_UNSENT_NEWS = """
    FROM callbacks JOIN history USING (job)
    WHERE history.step > callbacks.step AND is_news AND state & mask
"""


class NoSuchJob(LookupError):
    pass


@dataclass(frozen=True)
class Callback:
    url: str
    mask: int


def credential_id(credential: Credential) -> str:
    return credential.certificate.fingerprint(hashes.SHA256()).hex()


class Store:
    def __init__(self, reactor: Reactor, folder: Path) -> None:
        self.observers: list[Callable[[Job], None]] = []
        self._clock = reactor.seconds
        self._database = Database(reactor, folder / FILE_NAME, MIGRATIONS)
        self._read = self._database.reader.execute
        # The same object each time, so that its TLS context is built once.
        self.credential = lru_cache(maxsize=256)(self._credential)

    def close(self) -> None:
        self._database.close()

    # Jobs

    def job(self, job_id: int) -> Job:
        return _select(self._database.reader, job_id)

    def submitted_as(self, identity: str, submission_id: str | None) -> Job | None:
        query = "SELECT * FROM jobs WHERE submission_id = ? AND identity = ?"
        row = self._read(query, [submission_id, identity]).fetchone()
        return Job.from_plain(row) if row else None

    def request(self, job_id: int) -> tuple[str, str]:
        """The job's RSL, and that of its redirection or else ""."""
        row = self._read("SELECT rsl, redirection FROM requests WHERE job = ?", [job_id]).fetchone()
        return os.fsdecode(row[0]), os.fsdecode(row[1])

    def history(self, job_id: int) -> tuple[tuple[State, float], ...]:
        rows = self._read("SELECT state, time FROM history WHERE job = ? ORDER BY step", [job_id])
        return tuple((State(state), time) for state, time in rows)

    def unsettled(self) -> Iterator[Job]:
        """The jobs for which something remains to be done or awaited."""
        rows = self._read(
            "SELECT id FROM jobs WHERE files = ? OR commit_by NOT NULL "
            "OR files = ? AND (discard OR amendments > amendments_applied)",
            [Files.IN_USE, Files.KEPT],
        )
        return (self.job(job_id) for (job_id,) in rows.fetchall())

    async def add(
        self, job: Job, rsl: str, credential: Credential, callback: Callback | None
    ) -> None:
        def insert(database: sqlite3.Connection) -> None:
            _insert_credential(database, job.identity, credential)
            database.execute(_INSERT, vars(job))
            database.execute(
                "INSERT INTO requests (job, rsl) VALUES (?, ?)", [job.id, os.fsencode(rsl)]
            )
            self._record(database, job, [job.state])
            if callback:
                _insert_callback(database, job.id, callback)
            port = JobContact.parse(job.contact).port
            database.execute("REPLACE INTO contact_ports VALUES (?, ?)", [job.identity, port])

        await self._database.write(insert)
        self._tell_observers(job)

    async def change(self, job_id: int, edit: Callable[[Job], Job]) -> Job:
        """`edit` is given the very latest row, in the writer's thread. It may raise."""
        return await self._update(job_id, lambda _, job: edit(job))

    async def apply(self, job_id: int, report: Report, *, clear: bool = False) -> Job:
        """With `clear`, a job that the report queues may start at once."""

        def edit(database: sqlite3.Connection, job: Job) -> Job:
            job, passed = job.after(report, self._clock())
            job = job.cleared(self._clock()) if clear else job
            self._record(database, job, passed)
            return job

        job = await self._update(job_id, edit)
        if report.events and job.state.is_final:
            outcome = job.reason if job.failure_code else f"exit code {job.exit_code}"
            log.info("job %d: %s: %s", job.id, job.state.name, outcome)
        return job

    async def amend(
        self,
        job_id: int,
        credential: Credential | None = None,
        redirect: Callable[[str], str] | None = None,
    ) -> Job:
        """`redirect` makes the job's new redirection from its old one."""

        def edit(database: sqlite3.Connection, job: Job) -> Job:
            if credential:
                _insert_credential(database, job.identity, credential)
                job = replace(job, credential=credential_id(credential))
            if redirect:
                query = "SELECT redirection FROM requests WHERE job = ?"
                text = redirect(os.fsdecode(database.execute(query, [job_id]).fetchone()[0]))
                query = "UPDATE requests SET redirection = ? WHERE job = ?"
                database.execute(query, [os.fsencode(text), job_id])
                job = replace(job, redirections=job.redirections + 1)
            return replace(job, amendments=job.amendments + 1)

        return await self._update(job_id, edit)

    async def _update(self, job_id: int, edit: Callable[[sqlite3.Connection, Job], Job]) -> Job:
        def update(database: sqlite3.Connection) -> tuple[Job, bool]:
            before = _select(database, job_id)
            if (job := edit(database, before)) == before:
                return job, False
            job = replace(job, revision=job.revision + 1)
            changed = [name for name in _COLUMNS if getattr(job, name) != getattr(before, name)]
            assignments = ", ".join(f"{name} = :{name}" for name in changed)
            database.execute(f"UPDATE jobs SET {assignments} WHERE id = :id", vars(job))
            return job, True

        job, has_changed = await self._database.write(update)
        if has_changed:
            self._tell_observers(job)
        return job

    def _record(self, database: sqlite3.Connection, job: Job, passed: Sequence[State]) -> None:
        database.executemany(
            f"INSERT INTO history VALUES (:job, {_LAST_STEP} + 1, :state, :time, :is_news)",
            [
                {
                    "job": job.id,
                    "state": state,
                    "time": self._clock(),
                    "is_news": state is job.state and job.is_newsworthy,
                }
                for state in passed
            ],
        )

    def _tell_observers(self, job: Job) -> None:
        for observer in self.observers:
            observer(job)

    # Expiry

    def ended_before(self, time: float) -> list[int]:
        rows = self._read("SELECT id FROM jobs WHERE ended_at < ? AND NOT discard", [time])
        return [job_id for (job_id,) in rows]

    async def forget(self, ended_before: float) -> None:
        """Delete the jobs that ended before then and have no files, and what only they needed."""

        def delete(database: sqlite3.Connection) -> None:
            database.execute(
                "DELETE FROM jobs WHERE ended_at < ? AND files = ?", [ended_before, Files.GONE]
            )
            database.execute(
                "DELETE FROM credentials WHERE id NOT IN (SELECT credential FROM jobs)"
            )
            database.execute(
                "DELETE FROM contact_ports WHERE identity NOT IN (SELECT identity FROM credentials)"
            )

        await self._database.write(delete)

    # Credentials and ports

    def proxy_pem(self, credential: str) -> str:
        return str(
            self._read("SELECT pem FROM credentials WHERE id = ?", [credential]).fetchone()[0]
        )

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
                "FROM history WHERE job = :job AND is_news)) WHERE job = :job",
                {"job": job_id},
            )

        await self._database.write(change)

    async def advance_callback(self, job_id: int, url: str, step: int) -> None:
        query = "UPDATE callbacks SET step = max(step, ?) WHERE job = ? AND url = ?"
        await self._database.write(lambda db: db.execute(query, [step, job_id, url]).rowcount)

    async def remove_callback(self, job_id: int, url: str) -> bool:
        query = "DELETE FROM callbacks WHERE job = ? AND url = ?"
        return await self._database.write(lambda db: db.execute(query, [job_id, url]).rowcount > 0)


def _select(database: sqlite3.Connection, job_id: int) -> Job:
    fits = 0 <= job_id < 1 << 63
    if not (
        row := fits and database.execute("SELECT * FROM jobs WHERE id = ?", [job_id]).fetchone()
    ):
        raise NoSuchJob(job_id)
    return Job.from_plain(row)


def _insert_credential(database: sqlite3.Connection, identity: str, credential: Credential) -> None:
    row = [credential_id(credential), identity, credential.expires.timestamp()]
    database.execute(
        "INSERT OR IGNORE INTO credentials VALUES (?, ?, ?, ?)",
        [*row, credential.to_pem().decode()],
    )


def _insert_callback(database: sqlite3.Connection, job_id: int, callback: Callback) -> None:
    database.execute(
        f"INSERT INTO callbacks VALUES (:job, :url, :mask, {_LAST_STEP}) "
        "ON CONFLICT (job, url) DO UPDATE SET mask = :mask",
        {"job": job_id, **vars(callback)},
    )
