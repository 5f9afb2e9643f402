"""Reading the store beside a gatekeeper, or without one. Everybody's jobs are in view."""

import os
import re
import sqlite3
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any

from gatekeeper.errors import SiteError
from gatekeeper.store import store_file
from gatekeeper.store.job_rows import HAS_FAILED, select
from gatekeeper.store.schema import FILE_NAME, MIGRATIONS
from gatekeeper.store.status import Step, json_of
from gram.job_json import Json, format_iso_time
from gram.states import State
from gsi.masking import without_secrets
from gsi.names import fields
from jobmanager.model.job import ID_DIGITS, Job
from rsl.errors import quoted

# The jobs that are DONE, and whose program has exited non-zero or was killed by a signal.
DONE_BUT_FAILED = "DONE, failed"

_CONTACT_OR_DIGITS = re.compile(r"(?:https://.*/)?([0-9]{1,15})/?")
_FEWEST_DIGITS = 4  # with which one job is named


@dataclass(frozen=True, kw_only=True)
class Filter:
    states: Sequence[State] = ()
    service: str = ""
    identity: str = ""  # this and the next are any part of one, in any letter case
    name: str = ""
    id: str = ""  # a contact, or the first digits of an id
    failed: bool = False
    before: tuple[float, int] | None = None  # a job's time of acceptance, and its id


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
        raise store_file.as_site_error(state_folder, error) from None


class Records:
    def __init__(self, database: sqlite3.Connection) -> None:
        self.database = database
        database.create_function("folded", 1, _folded, deterministic=True)
        database.create_function("folded_identity", 1, _folded_identity, deterministic=True)

    def jobs(self, wanted: Filter, most: int | None, skip: int = 0) -> list[Job]:
        """Return the jobs that match, the newest first. Raises `SiteError`."""
        condition, values = _condition(wanted)
        condition += " ORDER BY accepted_at DESC, id DESC LIMIT ? OFFSET ?"
        return list(select(self.database, condition, [*values, -1 if most is None else most, skip]))

    def count(self, wanted: Filter) -> int:
        """Return how many jobs match. Raises `SiteError`."""
        condition, values = _condition(wanted)
        query = f"SELECT count(*) FROM jobs WHERE {condition}"
        return int(self.database.execute(query, values).fetchone()[0])

    def job(self, name: str) -> Job:
        """By its contact, its id, or the first digits of that."""
        digits = _digits_of(name, _FEWEST_DIGITS)
        jobs = list(select(self.database, "id BETWEEN ? AND ? LIMIT 2", _id_range(digits)))
        if len(jobs) != 1:
            cure = "give more digits" if jobs else "it may have expired"
            raise SiteError(f"{'several' if jobs else 'no'} jobs have the id {digits}; {cure}")
        return jobs[0]

    def as_json(self, job: Job, more: Json | None = None) -> Json:
        """Return what an admin is told of a job. `more` adds to what is stored, or replaces it."""
        query = "SELECT state, time, step, is_notable FROM history WHERE job = ? ORDER BY step"
        steps = [Step(State(row[0]), *row[1:]) for row in self.database.execute(query, [job.id])]
        facts = {
            **json_of(job, steps),
            **{
                name: getattr(job.spec, name) for name in ("identity", "project", "count", "folder")
            },
            "accepted": format_iso_time(job.status.accepted_at),
            "progress_read_at": None,
            "refused_order": job.status.order_error or None,
            **(more or {}),
        }
        state = State[facts["state"]]
        has_failed = state is State.FAILED or (state is State.DONE and bool(facts["exit_code"]))
        return dict(_masked(facts), failed=has_failed)

    def request(self, job: Job) -> str:
        query = "SELECT coalesce(original, rsl) FROM requests WHERE job = ?"
        return "".join(os.fsdecode(text) for (text,) in self.database.execute(query, [job.id]))

    def counts(self) -> dict[tuple[str, State], int]:
        """By service and state."""
        query = "SELECT service, state, count(*) FROM jobs WHERE NOT is_helper GROUP BY 1, 2"
        return {(service, State(state)): n for service, state, n in self.database.execute(query)}

    def failed_counts(self) -> dict[str, int]:
        """Return, by service, how many jobs are FAILED or have exited non-zero."""
        query = f"SELECT service, count(*) FROM jobs WHERE {HAS_FAILED} AND NOT is_helper"
        return dict(self.database.execute(f"{query} GROUP BY 1"))

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        """Have all queries inside this see the store as it was at one moment."""
        self.database.execute("BEGIN")
        try:
            yield
        finally:
            self.database.rollback()

    def course(self, start: float, step: float, steps: int) -> dict[str, list[int]]:
        """The jobs in each state as each step ends; of a final state, those that reached it.

        The keys are the states' names, and `DONE_BUT_FAILED`, whose jobs are not under DONE.
        """
        query = """
            SELECT now.state, before.state, coalesce(exit_code, 0) != 0,
                max(0, min(:steps, CAST((now.time - :start) / :step + 1 AS INT))), count(*)
            FROM jobs CROSS JOIN history now ON now.job = jobs.id
            LEFT JOIN history before ON before.job = now.job AND before.step = now.step - 1
            WHERE coalesce(ended_at, :start) >= :start AND NOT is_helper GROUP BY 1, 2, 3, 4"""
        changes = {name: [0] * (steps + 1) for name in (*State.__members__, DONE_BUT_FAILED)}
        for state, before, is_non_zero, index, count in self.database.execute(
            query, {"start": start, "step": step, "steps": steps}
        ):
            name = DONE_BUT_FAILED if state == State.DONE and is_non_zero else State(state).name
            changes[name][index] += count
            if before is not None and not State(before).is_final:
                changes[State(before).name][index] -= count
        for name in (each.name for each in State if not each.is_final):
            changes[name] = list(accumulate(changes[name]))
        return {name: counts[1:] for name, counts in changes.items()}


def _masked(value: Any) -> Any:
    """Return a value of JSON's types without the passwords, tokens and keys in its texts."""
    if isinstance(value, dict):
        return {key: _masked(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_masked, value))
    return without_secrets(value) if isinstance(value, str) else value


def _condition(wanted: Filter) -> tuple[str, list[object]]:
    """Return the filter as SQL, and the values of its parameters."""
    parts: dict[str, Sequence[object]] = {"NOT is_helper": ()}
    if wanted.states:
        parts["state & ?"] = [sum(set(wanted.states))]
    if wanted.service:
        service = _storable(wanted.service.lower())
        parts["? IN (service, replace(service, 'jobmanager-', ''))"] = [service]
    if wanted.id:
        parts["id BETWEEN ? AND ?"] = _id_range(_digits_of(wanted.id, 1))
    if wanted.failed:
        parts[HAS_FAILED] = ()
    if wanted.before:
        parts["(accepted_at, id) < (?, ?)"] = wanted.before
    if wanted.identity:
        identity = _folded_identity(_storable(wanted.identity))
        parts["instr(folded_identity(identity), ?)"] = [identity]
    if wanted.name:
        parts["instr(folded(title), ?)"] = [_folded(_storable(wanted.name))]
    return " AND ".join(parts), [value for values in parts.values() for value in values]


def _digits_of(name: str, fewest: int) -> str:
    found = _CONTACT_OR_DIGITS.fullmatch(name.strip())
    if not found or len(found[1]) < fewest:
        cure = f"give its contact, or {fewest} to {ID_DIGITS} digits of its id"
        raise SiteError(f"{quoted(name)} is no job; {cure}")
    return found[1]


def _id_range(digits: str) -> list[int]:
    return [int(digits.ljust(ID_DIGITS, filler)) for filler in "09"]


def _folded(text: str) -> str:
    """Return a form that ignores letter case, kinds of space, and how accents are encoded."""
    folded = unicodedata.normalize("NFKC", unicodedata.normalize("NFKD", text).casefold())
    return folded.replace("i\u0307", "i").replace("\u0131", "i")  # Turkish has two more of these


@lru_cache(maxsize=1024)
def _folded_identity(identity: str) -> str:
    """An identity is stored with escapes for the bytes of each letter that is not ASCII."""
    parts = (b"/%s=%s" % (label, value) if label else value for label, value in fields(identity))
    return _folded(b"".join(parts).decode(errors="replace"))


def _storable(text: str) -> str:
    return text.encode(errors="replace").decode()
