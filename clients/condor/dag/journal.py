"""What a workflow has done, as lines of JSON that are on disk before their effect."""

import fcntl
import json
import os
import secrets
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from clients.results.plan import OutputPlan
from gram.errors import Code, GramError
from gram.job_json import Json

FORMAT = 2


@dataclass
class Record:
    """Of a node's present attempt."""

    attempt: int = 0
    is_done: bool = False
    has_failed: bool = False  # in the last run, so that the next begins it anew
    pre: int | None = None  # the exit status of its PRE script
    jobs: list[Json] = field(default_factory=list)  # each as it was, or was about to be, sent
    result: int | None = None  # of all its jobs


class Journal:
    """Raises `GramError`. Its lock keeps a second command from running the same workflow."""

    def __init__(self, path: Path) -> None:
        self._is_dirty = False
        self._file = open(path, "a+b", opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise GramError(
                Code.NOT_NOW, "another command is running this DAG; stop that first"
            ) from None
        self._file.seek(0)
        whole, newline, _ = self._file.read().rpartition(b"\n")  # a crash may have torn the last
        self.records, self._about = _replay(path, whole)
        self._file.truncate(len(whole + newline))
        if not whole:
            self.clear()
        elif self._about["format"] != FORMAT:  # for the lines that follow
            self._append({"format": FORMAT})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def clear(self) -> None:
        self._file.truncate(0)
        self.records, self._about = {}, {"format": FORMAT, "relay": secrets.token_hex(16)}
        self._append(self._about)
        self.sync()

    @property
    def relay_name(self) -> str:
        return str(self._about["relay"])

    def in_flight(self) -> list[str]:
        return [name for name, each in self.records.items() if each.jobs and each.result is None]

    def abandon(self) -> None:
        """Have the jobs that are in flight sent anew."""
        for name in self.in_flight():
            self.note(name, jobs=[])

    @property
    def was_private(self) -> bool:
        """Whether the last command's site, and so each of its jobs, has ended with it."""
        return bool(self._about.get("is_private"))

    def begin(self, *, is_private: bool) -> None:
        if is_private != self.was_private:
            self._about |= (entry := {"is_private": is_private})
            self._append(entry)

    @property
    def results(self) -> list[Json]:
        """Return what earlier commands have stored with `note_results`."""
        return list(self._about.get("results", []))

    def note_results(self, node: str, places: dict[str, str]) -> None:
        self._append({"by": node, "places": places})

    def of(self, node: str) -> Record:
        return self.records.setdefault(node, Record())

    def note(self, node: str, **changes: Any) -> None:
        """`attempt` begins a new record. `index` and `job` change one of its jobs."""
        _apply(self.records, entry := {"node": node, **changes})
        self._append(entry)

    def _append(self, entry: Json) -> None:
        self._file.write(json.dumps(entry).encode() + b"\n")
        self._is_dirty = True

    def flush(self) -> None:
        """Enough for what must outlast a kill, but could be done again after a power cut."""
        self._file.flush()

    def sync(self) -> None:
        if self._is_dirty:
            self._file.flush()
            os.fdatasync(self._file.fileno())
            self._is_dirty = False


def records_in(path: Path) -> dict[str, Record]:
    """For one who only looks."""
    return _replay(path, path.read_bytes().rpartition(b"\n")[0])[0] if path.exists() else {}


def _replay(path: Path, data: bytes) -> tuple[dict[str, Record], Json]:
    records: dict[str, Record] = {}
    if not data:
        return records, {}
    try:
        head, *entries = map(json.loads, data.split(b"\n"))
        for entry in [head, *entries]:
            if "places" in entry:
                head.setdefault("results", []).append(entry)
            elif "node" not in entry:
                head.update(entry)
                if head["format"] not in (1, FORMAT):
                    raise GramError(Code.IO, f"{path} is of a later gramway; upgrade this one")
            else:
                _apply(records, _from_format_1(entry) if head["format"] == 1 else entry)
        return records, head | {"relay": str(head["relay"])}
    except (ValueError, LookupError, TypeError):
        raise GramError(
            Code.IO, f"{path} is damaged; remove it, and mark finished nodes DONE"
        ) from None


def _from_format_1(entry: Json) -> Json:
    for job in [*entry.get("jobs", []), entry.get("job", {})]:
        if "homecoming" in job:
            plan = job.pop("homecoming")
            job |= {"outputs": plan and vars(OutputPlan.from_format_1(plan)), "inputs": None}
    return entry


def _apply(records: dict[str, Record], entry: Json) -> None:
    changes = dict(entry)
    if (node := changes.pop("node")) not in records or "attempt" in changes:
        records[node] = Record()
    if "index" in changes:
        records[node].jobs[changes["index"]] |= changes["job"]
    else:
        vars(records[node]).update(changes)
