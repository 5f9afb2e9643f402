"""A DAG's journal: JSON lines that record each step, and reach the disk before it takes effect."""

import fcntl
import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from clients.results.plan import OutputPlan
from gram.errors import Code, GramError
from gram.job_json import Json

FORMAT = 3
TOP = ""  # the name of the record for the outermost DAG, which has no SUBDAG node


@dataclass
class NodeRecord:
    """The state of a node's current attempt."""

    attempt: int = 0
    is_done: bool = False
    has_failed: bool = False  # It stays failed until its DAG ends, or the user interrupts the run.
    pre: int | None = None  # the exit status of its PRE script
    jobs: list[Json] = field(default_factory=list)  # the jobs that were sent, or about to be
    result: int | None = None  # the combined result of the node's jobs, or its sub-DAG's status
    # The rest describes the DAG that a SUBDAG node runs, or the outermost DAG.
    is_open: bool = False  # whether the DAG has started
    abort_status: int | None = None  # the exit status that ABORT-DAG-ON has given it
    dag_status: int = 0  # the value of $DAG_STATUS after that abort
    is_final_started: bool = False

    @property
    def is_in_flight(self) -> bool:
        return bool(self.jobs) and self.result is None


class DagJournal:
    """An open journal. Its methods raise `GramError`.

    It holds a lock, which keeps a second command from running the same DAG.
    """

    def __init__(self, path: Path) -> None:
        self._is_dirty = False
        self._together: list[Json] | None = None
        self._file = open(path, "a+b", opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise GramError(
                Code.NOT_NOW, "another command is running this DAG; stop that first"
            ) from None
        self._file.seek(0)
        complete, newline, _ = self._file.read().rpartition(b"\n")  # A crash may cut the last line.
        self.records, self._header = _replay(path, complete)
        self._file.truncate(len(complete + newline))
        if not complete:
            self.clear()
        elif self._header["format"] != FORMAT:  # The lines that follow have the new format.
            self._append({"format": FORMAT})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def clear(self) -> None:
        self._file.truncate(0)
        self.records, self._header = {}, {"format": FORMAT, "relay": secrets.token_hex(16)}
        self._append(self._header)
        self.sync()

    @property
    def relay_name(self) -> str:
        return str(self._header["relay"])

    def in_flight(self) -> list[str]:
        """Return the names of the nodes that have jobs but no result yet."""
        return [name for name, record in self.records.items() if record.is_in_flight]

    def abandon(self) -> None:
        """Drop the records of unfinished jobs, so that the jobs are submitted again."""
        for name in self.in_flight():
            self.update(name, jobs=[])

    @property
    def was_private(self) -> bool:
        """True if the last command used a private site, so that its jobs ended with it."""
        return bool(self._header.get("is_private"))

    def begin(self, *, is_private: bool) -> None:
        if is_private != self.was_private:
            self._header["is_private"] = is_private
            self._append({"is_private": is_private})

    @property
    def results(self) -> list[Json]:
        """Return what earlier commands have stored with `add_results`."""
        return list(self._header.get("results", []))

    def add_results(self, node: str, places: dict[str, str]) -> None:
        self._append({"by": node, "places": places})

    def record_of(self, node: str) -> NodeRecord:
        return self.records.setdefault(node, NodeRecord())

    def update(self, node: str, **changes: Any) -> None:
        """Change a node's record.

        `attempt` starts a new record. `index` and `job` change one job in the record.
        """
        entry = {"node": node, **changes}
        _apply(self.records, entry)
        self._append(entry)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Write the updates of a block as one line, so that a kill keeps all of them or none."""
        entries = self._together = []
        try:
            yield
        finally:
            self._together = None
        if entries:
            self._append({"together": entries})

    def _append(self, entry: Json) -> None:
        if self._together is not None:
            self._together.append(entry)
            return
        self._file.write(json.dumps(entry).encode() + b"\n")
        self._is_dirty = True

    def flush(self) -> None:
        """Write out buffered lines. They then survive a kill, but maybe not a power failure."""
        self._file.flush()

    def sync(self) -> None:
        if self._is_dirty:
            self._file.flush()
            os.fdatasync(self._file.fileno())
            self._is_dirty = False


def records_in(path: Path) -> dict[str, NodeRecord]:
    """Return the records of a journal's nodes, without locking or changing the file."""
    records = _replay(path, path.read_bytes().rpartition(b"\n")[0])[0] if path.exists() else {}
    records.pop(TOP, None)
    return records


def _replay(path: Path, data: bytes) -> tuple[dict[str, NodeRecord], Json]:
    records: dict[str, NodeRecord] = {}
    if not data:
        return records, {}
    try:
        head, *entries = map(json.loads, data.split(b"\n"))
        for entry in [head, *entries]:
            if "places" in entry:
                head.setdefault("results", []).append(entry)
            elif "together" in entry:
                for update in entry["together"]:
                    _apply(records, update)
            elif "node" not in entry:
                head.update(entry)
                if head["format"] not in range(1, FORMAT + 1):
                    raise GramError(Code.IO, f"{path} is from a later gramway; upgrade gramway")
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


def _apply(records: dict[str, NodeRecord], entry: Json) -> None:
    changes = dict(entry)
    node = changes.pop("node")
    if node not in records or "attempt" in changes:
        records[node] = NodeRecord()
    if "index" in changes:
        records[node].jobs[changes["index"]] |= changes["job"]
    else:
        vars(records[node]).update(changes)
