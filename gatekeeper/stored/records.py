"""Reading the store beside a gatekeeper, or without one. Everybody's jobs are in view."""

import os
import re
import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from gatekeeper.errors import SiteError
from gatekeeper.status import status_of
from gatekeeper.stored import store_file
from gatekeeper.stored.job_rows import HAS_FAILED, select
from gatekeeper.stored.schema import FILE_NAME, MIGRATIONS
from gram.job_json import Json, moment, to_json
from gram.states import State
from jobmanager.job import ID_DIGITS, Job
from rsl.errors import quoted


@dataclass(frozen=True, kw_only=True)
class Filter:
    states: Sequence[State] = ()
    service: str = ""
    identity: str = ""  # this and the next are any part of one, in any letter case
    name: str = ""
    failed: bool = False
    before: float = 1e18  # the time of acceptance


@contextmanager
def open_records(state_folder: Path) -> Iterator["Records"]:
    """Raises `SiteError`."""
    path = state_folder / FILE_NAME
    try:
        if store_file.has_been_served(state_folder):
            store_file.check_present(state_folder)
        path.stat()
        with closing(
            sqlite3.connect(f"{path.as_uri()}?mode=rw", uri=True, isolation_level=None)
        ) as database:
            database.execute("PRAGMA query_only=ON")
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version != len(MIGRATIONS):
                cure = "upgrade gramway" if version > len(MIGRATIONS) else "serve the site once"
                raise SiteError(f"{path} is of another version; {cure}")
            yield Records(database)
    except FileNotFoundError as error:
        if error.filename != str(path):
            raise
        raise SiteError(f"there is no {path} yet; serve the site once") from None
    except sqlite3.Error as error:
        raise store_file.explained(state_folder, error) from None


class Records:
    def __init__(self, database: sqlite3.Connection) -> None:
        self.database = database

    def jobs(self, wanted: Filter, most: int | None) -> list[Job]:
        """The newest first."""
        condition = (
            "state & ? AND ? IN ('', service, replace(service, 'jobmanager-', '')) "
            "AND instr(lower(identity), lower(?)) AND instr(lower(title), lower(?)) "
            f"AND (NOT ? OR {HAS_FAILED}) "
            "AND accepted_at < ? AND NOT is_stand_in ORDER BY accepted_at DESC LIMIT ?"
        )
        texts = wanted.service.lower(), wanted.identity, wanted.name
        states = sum(set(wanted.states or State))
        values = [states, *map(_storable, texts), wanted.failed, wanted.before]
        return list(select(self.database, condition, [*values, -1 if most is None else most]))

    def job(self, name: str) -> Job:
        """By its contact, its id, or the first digits of that."""
        if not (found := re.fullmatch(r"(?:https://.*/)?([0-9]{4,15})/?", name.strip())):
            raise SiteError(
                f"{quoted(name)} is no job; give its contact, or 4 to 15 digits of its id"
            )
        ends = [int(found[1].ljust(ID_DIGITS, filler)) for filler in "09"]
        jobs = list(select(self.database, "id BETWEEN ? AND ? LIMIT 2", ends))
        if len(jobs) != 1:
            cure = "give more digits" if jobs else "it may have expired"
            raise SiteError(f"{'several' if jobs else 'no'} jobs have the id {found[1]}; {cure}")
        return jobs[0]

    def as_json(self, job: Job) -> Json:
        query = "SELECT state, time FROM history WHERE job = ? ORDER BY step"
        history = tuple(
            (State(state), time) for state, time in self.database.execute(query, [job.id])
        )
        return {
            "id": str(job.id),
            "name": job.title,
            "service": job.service,
            **{name: getattr(job, name) for name in ("identity", "project", "count")},
            "folder": job.folder,
            "accepted": moment(job.accepted_at),
            **to_json(job.contact, status_of(job, history)),
            **job.reported_json(),
        }

    def request(self, job: Job) -> str:
        query = "SELECT coalesce(original, rsl) FROM requests WHERE job = ?"
        return "".join(os.fsdecode(text) for (text,) in self.database.execute(query, [job.id]))

    def counts(self) -> dict[tuple[str, State], int]:
        """By service and state."""
        query = "SELECT service, state, count(*) FROM jobs WHERE NOT is_stand_in GROUP BY 1, 2"
        return {(service, State(state)): n for service, state, n in self.database.execute(query)}

    def course(self, start: float, step: float, steps: int) -> dict[State, list[int]]:
        """The jobs in each state as each step ends; of a final state, those that reached it."""
        query = """
            SELECT now.state, before.state,
                max(0, min(:steps, CAST((now.time - :start) / :step + 1 AS INT))), count(*)
            FROM jobs CROSS JOIN history now ON now.job = jobs.id
            LEFT JOIN history before ON before.job = now.job AND before.step = now.step - 1
            WHERE coalesce(ended_at, :start) >= :start AND NOT is_stand_in GROUP BY 1, 2, 3"""
        changes = defaultdict[int, list[int]](lambda: [0] * (steps + 1))
        for state, before, index, count in self.database.execute(
            query, {"start": start, "step": step, "steps": steps}
        ):
            changes[state][index] += count
            if before is not None and not State(before).is_final:
                changes[before][index] -= count
        return {
            state: (changes[state] if state.is_final else list(accumulate(changes[state])))[1:]
            for state in State
        }


def _storable(text: str) -> str:
    return text.encode(errors="replace").decode()
