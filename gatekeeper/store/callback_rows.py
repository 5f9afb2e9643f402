"""The stored callbacks of each job, and how far in the job's history each has been notified."""

import sqlite3
from dataclasses import dataclass

from gatekeeper.store.database import Database
from gatekeeper.store.job_rows import LAST_STEP
from gram.states import State

_UNSENT_STEPS = """
    FROM callbacks JOIN history USING (job)
    WHERE history.step > callbacks.step AND is_notable AND state & mask
"""


@dataclass(frozen=True)
class Callback:
    url: str
    mask: int  # the states to send to the URL


class CallbackRows:
    def __init__(self, database: Database) -> None:
        self._database, self._read = database, database.reader.execute

    def urls(self, job_id: int) -> list[str]:
        return [url for (url,) in self._read("SELECT url FROM callbacks WHERE job = ?", [job_id])]

    def jobs_with_unsent_steps(self) -> list[int]:
        return [job_id for (job_id,) in self._read(f"SELECT DISTINCT job {_UNSENT_STEPS}")]

    def unsent_steps(self, job_id: int, url: str) -> list[tuple[int, State]]:
        """Return the steps of the job's history that have not been sent to the URL yet."""
        query = f"SELECT history.step, state {_UNSENT_STEPS} AND job = ? AND url = ? ORDER BY 1"
        return [(step, State(state)) for step, state in self._read(query, [job_id, url])]

    async def add(self, job_id: int, callback: Callback) -> None:
        await self._database.write(lambda database: insert_callback(database, job_id, callback))

    async def restart(self, job_id: int, callback: Callback | None, *, keep_others: bool) -> None:
        """Set the callbacks of a restarted job. Each of them is sent the latest state again."""

        def change(database: sqlite3.Connection) -> None:
            if not keep_others:
                database.execute("DELETE FROM callbacks WHERE job = ?", [job_id])
            if callback:
                insert_callback(database, job_id, callback)
            database.execute(
                "UPDATE callbacks SET step = min(step, (SELECT coalesce(max(step), 1) - 1 "
                "FROM history WHERE job = :job AND is_notable)) WHERE job = :job",
                {"job": job_id},
            )

        await self._database.write(change)

    async def advance(self, job_id: int, url: str, step: int) -> None:
        """Record that no step up to this one remains to be sent to the URL."""
        query = "UPDATE callbacks SET step = max(step, ?) WHERE job = ? AND url = ?"
        await self._database.execute(query, step, job_id, url)

    async def remove(self, job_id: int, url: str) -> bool:
        """Remove a callback. Return False if the job does not have it."""
        query = "DELETE FROM callbacks WHERE job = ? AND url = ?"
        return await self._database.execute(query, job_id, url) > 0


def insert_callback(database: sqlite3.Connection, job_id: int, callback: Callback) -> None:
    database.execute(
        f"INSERT INTO callbacks VALUES (:job, :url, :mask, {LAST_STEP}) "
        "ON CONFLICT (job, url) DO UPDATE SET mask = :mask",
        {"job": job_id, **vars(callback)},
    )
