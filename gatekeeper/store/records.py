"""Read-only access to the jobs of all users, whether or not a gatekeeper is running."""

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
from urllib.parse import unquote

from gatekeeper.errors import SiteError
from gatekeeper.store import store_file
from gatekeeper.store.job_rows import HAS_FAILED, history, select
from gatekeeper.store.schema import FILE_NAME, MIGRATIONS
from gatekeeper.store.status import json_of
from gram.job_json import Json, format_iso_time
from gram.states import State
from gsi.masking import without_secrets
from gsi.names import fields
from jobmanager.model.job import ID_DIGITS, Job
from rsl.errors import quoted

# The jobs that are DONE, and whose program has exited non-zero or was killed by a signal.
DONE_BUT_FAILED = "DONE, failed"

_CONTACT_OR_DIGITS = re.compile(r"(?:https://.*/)?([0-9]{1,15})/?")
_SPEC_FIELDS = ("identity", "project", "count", "folder")  # that only an admin sees
_FEWEST_DIGITS = 4  # that can name one job


@dataclass(frozen=True, kw_only=True)
class Filter:
    """The conditions that a listed job must meet. An empty field matches every job."""

    states: Sequence[State] = ()
    service: str = ""
    identity: str = ""  # any part of the identity, in any letter case
    name: str = ""  # any part of the job's name, in any letter case
    id: str = ""  # a contact, or the first digits of an id
    failed: bool = False
    before: tuple[float, int] | None = None  # a job's time of acceptance, and its id


@contextmanager
def open_records(state_folder: Path) -> Iterator["Records"]:
    """Open the store for reading. Raises `SiteError`."""
    path = state_folder / FILE_NAME
    try:
        if store_file.has_been_served(state_folder):
            store_file.check_present(state_folder)
        if not path.exists():
            raise SiteError(f"there is no {path} yet; serve the site once")
        with closing(store_file.connect_existing(state_folder)) as database:
            database.execute("PRAGMA query_only=ON")
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version != len(MIGRATIONS):
                hint = "upgrade gramway" if version > len(MIGRATIONS) else "serve the site once"
                raise SiteError(f"{path} is from another version of gramway; {hint}")
            yield Records(database)
    except sqlite3.Error as error:
        raise store_file.as_site_error(state_folder, error) from None


class Records:
    """The queries of the admin's commands and of the status page."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self.database = database
        database.create_function("folded", 1, _folded, deterministic=True)
        database.create_function("folded_identity", 1, _folded_identity, deterministic=True)

    def jobs(self, job_filter: Filter, limit: int | None, skip: int = 0) -> list[Job]:
        """Return the jobs that match, the newest first. Raises `SiteError`."""
        condition, values = _condition(job_filter)
        condition += " ORDER BY accepted_at DESC, id DESC LIMIT ? OFFSET ?"
        values += [-1 if limit is None else limit, skip]
        return list(select(self.database, condition, values))

    def count(self, job_filter: Filter) -> int:
        """Return how many jobs match. Raises `SiteError`."""
        condition, values = _condition(job_filter)
        query = f"SELECT count(*) FROM jobs WHERE {condition}"
        return int(self.database.execute(query, values).fetchone()[0])

    def job(self, name: str) -> Job:
        """Return the job with this contact or id, or with an id that starts with these digits."""
        digits = _digits_of(name, _FEWEST_DIGITS)
        jobs = list(select(self.database, "id BETWEEN ? AND ? LIMIT 2", _id_range(digits)))
        if len(jobs) != 1:
            hint = "give more digits" if jobs else "it may have expired"
            raise SiteError(f"{'several' if jobs else 'no'} jobs have the id {digits}; {hint}")
        return jobs[0]

    def as_json(self, job: Job, extra: Json | None = None, delay: str = "") -> Json:
        """Return a job as an admin sees it. `extra` adds to the stored fields, or replaces them."""
        details = {
            **json_of(job, history(self.database, job.id), delay),
            **{name: getattr(job.spec, name) for name in _SPEC_FIELDS},
            "accepted": format_iso_time(job.status.accepted_at),
            "progress_read_at": None,
            "refused_order": job.status.order_error or None,
            **(extra or {}),
        }
        state = State[details["state"]]
        has_failed = state is State.FAILED or (state is State.DONE and bool(details["exit_code"]))
        return dict(_masked(details), failed=has_failed)

    def counts(self) -> dict[tuple[str, State], int]:
        """Return the number of jobs for each service and state."""
        query = "SELECT service, state, count(*) FROM jobs WHERE NOT is_helper GROUP BY 1, 2"
        return {(service, State(state)): n for service, state, n in self.database.execute(query)}

    def failed_counts(self) -> dict[str, int]:
        """Return, by service, how many jobs are FAILED or have exited non-zero."""
        query = f"SELECT service, count(*) FROM jobs WHERE {HAS_FAILED} AND NOT is_helper"
        return dict(self.database.execute(f"{query} GROUP BY 1"))

    def counts_by_account(self) -> dict[str, tuple[int, int]]:
        """Return how many jobs of each account have not ended, and how many have results."""
        query = (
            "SELECT account, sum(ended_at IS NULL), sum(results & ~collected != 0 AND NOT discard) "
            "FROM jobs WHERE NOT is_helper GROUP BY 1"
        )
        return {account: (jobs, results) for account, jobs, results in self.database.execute(query)}

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        """Make all queries inside this context see the store as it was at one moment."""
        with self.database:
            self.database.execute("BEGIN")
            yield

    def counts_over_time(self, start: float, step: float, steps: int) -> dict[str, list[int]]:
        """Return the number of jobs in each state at the end of each step of time.

        For a final state, it is the number of jobs that reached the state during the step.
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
        for name in (state.name for state in State if not state.is_final):
            changes[name] = list(accumulate(changes[name]))
        return {name: counts[1:] for name, counts in changes.items()}


def _masked(value: Any) -> Any:
    """Return a value of JSON's types without the passwords, tokens and keys in its texts."""
    if isinstance(value, dict):
        return {key: _masked(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_masked, value))
    return without_secrets(value) if isinstance(value, str) else value


def _condition(job_filter: Filter) -> tuple[str, list[object]]:
    """Return the filter as SQL, and the values of its parameters."""
    service = _storable(job_filter.service.lower())
    identity, name = _storable(job_filter.identity), _storable(job_filter.name)
    # `fields` removes a subject's escapes only if the text starts with the issuer.
    unquoted = identity if identity.startswith(("/", "https://")) else unquote(identity)
    id_range = _id_range(_digits_of(job_filter.id, 1)) if job_filter.id else []
    table: list[tuple[object, str, Sequence[object]]] = [
        (True, "NOT is_helper", ()),
        (job_filter.states, "state & ?", [sum(set(job_filter.states))]),
        (service, "? IN (service, replace(service, 'jobmanager-', ''))", [service]),
        (id_range, "id BETWEEN ? AND ?", id_range),
        (job_filter.failed, HAS_FAILED, ()),
        (job_filter.before, "(accepted_at, id) < (?, ?)", job_filter.before or ()),
        (identity, "instr(folded_identity(identity), ?)", [_folded_identity(unquoted)]),
        (name, "instr(folded(title), ?)", [_folded(name)]),
    ]
    parts = {sql: values for is_set, sql, values in table if is_set}
    return " AND ".join(parts), [value for values in parts.values() for value in values]


def _digits_of(name: str, fewest: int) -> str:
    match = _CONTACT_OR_DIGITS.fullmatch(name.strip())
    if not match or len(match[1]) < fewest:
        hint = f"give its contact, or {fewest} to {ID_DIGITS} digits of its id"
        raise SiteError(f"{quoted(name)} is not a job; {hint}")
    return match[1]


def _id_range(digits: str) -> list[int]:
    return [int(digits.ljust(ID_DIGITS, filler)) for filler in "09"]


def _folded(text: str) -> str:
    """Return a form that ignores letter case, kinds of space, and how accents are encoded."""
    folded = unicodedata.normalize("NFKC", unicodedata.normalize("NFKD", text).casefold())
    return folded.replace("i\u0307", "i").replace("\u0131", "i")  # These are Turkish forms of i.


@lru_cache(maxsize=1024)
def _folded_identity(identity: str) -> str:
    """Fold an identity, which is stored with escapes for the bytes of non-ASCII letters."""
    parts = (b"/%s=%s" % (label, value) if label else value for label, value in fields(identity))
    return _folded(b"".join(parts).decode(errors="replace"))


def _storable(text: str) -> str:
    return text.encode(errors="replace").decode()
