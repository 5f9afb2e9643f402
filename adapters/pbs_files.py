"""The files that PBS itself copies for a job: its staging, and the delivery of its output."""

import re
from collections.abc import Mapping
from pathlib import Path

from adapters.base import BatchJob
from adapters.errors import Unsupported
from rsl.errors import quoted

# PBS gives "," and "@" meanings in these, and passes them to a shell on their way to scp.
_PATH = r"[\w.+/=][\w.+/=-]*"
_HOST = r"\w[\w.-]*"
_STAGED = re.compile(rf"(?:(?P<here>{_PATH})@)?(?P<host>{_HOST}):(?P<path>{_PATH})", re.ASCII)
_DELIVERED = re.compile(rf"(?P<host>{_HOST}:)?(?P<path>{_PATH})", re.ASCII)


def copy_flags(job: BatchJob) -> list[tuple[str, str]]:
    """Return the options of qsub that ask for the copies."""
    found = []
    for name, flag in [("pbs_stdout", "-o"), ("pbs_stderr", "-e")]:
        for text in job.attributes.get(name, ())[-1:]:
            place = _matched(name, _DELIVERED, text, "[host:]path")
            path = place["path"] if place["host"] else _inside(job, name, place["path"])
            found.append((flag, f"{place['host'] or ''}{path}"))
    for name in ("pbs_stagein", "pbs_stageout"):
        texts = [part for text in job.attributes.get(name, ()) for part in text.split(",")]
        files = (_matched(name, _STAGED, text, "[name@]host:path") for text in texts)
        if listed := ",".join(
            f"{_inside(job, name, each['here'] or Path(each['path']).name)}"
            f"@{each['host']}:{each['path']}"
            for each in files
        ):
            found.append(("-W", f"{name.removeprefix('pbs_')}={listed}"))
    return found


def copies_in(record: Mapping[str, str]) -> list[str]:
    """Return the attributes by which a job has asked PBS to copy files at its end."""
    fields = {"pbs_stageout": "stageout", "pbs_stdout": "output_path", "pbs_stderr": "error_path"}
    return [
        attribute
        for attribute, field in fields.items()
        if field in record and not record[field].endswith(":/dev/null")
    ]


def _matched(name: str, form: re.Pattern[str], text: str, example: str) -> re.Match[str]:
    if not (found := form.fullmatch(text.strip())):
        cure = f"write {example}, with only letters, digits and . _ + - = /"
        raise Unsupported(name, f"cannot be {quoted(text)}; {cure}")
    return found


def _inside(job: BatchJob, name: str, path: str) -> Path:
    if not re.fullmatch(_PATH, str(whole := job.directory / path), re.ASCII):
        raise Unsupported(name, f"cannot pass {quoted(str(whole))} to PBS; use a plainer directory")
    return whole
