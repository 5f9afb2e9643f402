"""What a user's commands remember between them: outputs to fetch, and the last cluster's number."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from gass.files import whole_file
from gram.contacts import JobContact
from gram.errors import Code, GramError
from gram.job_json import Json

FORMAT = 1


def folder() -> Path:
    base = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(base, "gramway")


def next_cluster() -> int:
    (folder() / "outputs").mkdir(0o700, parents=True, exist_ok=True)
    with (folder() / "cluster.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        number = int(_read(folder() / "cluster.json").get("last", 0)) + 1
        _write(folder() / "cluster.json", last=number)
    return number


def expect(job: JobContact, homecoming: Json) -> None:
    _write(_file(job), job=str(job), homecoming=homecoming)


def expected_of(job: JobContact) -> Json | None:
    return _read(_file(job)).get("homecoming")


def all_expected() -> Iterator[JobContact]:
    """The oldest first."""
    records = filter(None, map(_read, (folder() / "outputs").glob("*.json")))
    for record in sorted(
        records, key=lambda each: (each["homecoming"]["cluster"], each["homecoming"]["process"])
    ):
        yield JobContact.parse(record["job"])


def forget(job: JobContact) -> None:
    with suppress(FileNotFoundError):
        _file(job).unlink()


def _file(job: JobContact) -> Path:
    return folder() / "outputs" / f"{job.host.lower()}-{job.first}-{job.second}.json"


def _write(path: Path, **values: object) -> None:
    with whole_file(path, os.getpid(), 0o600) as file:
        file.write(json.dumps({"format": FORMAT, **values}).encode())


def _read(path: Path) -> dict[str, Any]:
    try:
        record = dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (ValueError, TypeError):
        raise GramError(Code.IO, f"{path} is damaged; remove it") from None
    if record.get("format") != FORMAT:
        raise GramError(Code.IO, f"{path} is of a later gramway; upgrade this one")
    return record
