"""The files that PBS itself copies for a job, to stage them or to deliver the job's output."""

import re
from collections.abc import Mapping
from pathlib import Path

from adapters.base import BatchJob
from adapters.errors import Unsupported
from rsl.errors import quoted

# In these paths and hosts, "," and "@" are special to PBS, which also passes them through a shell.
_PATH = r"[\w.+/=][\w.+/=-]*"
_HINT = "use only letters, digits and . _ + - = /"
_HOST = r"\w[\w.-]*"
_STAGED = re.compile(rf"(?:(?P<local>{_PATH})@)?(?P<host>{_HOST}):(?P<path>{_PATH})", re.ASCII)
_DELIVERED = re.compile(rf"(?P<host>{_HOST}:)?(?P<path>{_PATH})", re.ASCII)


def copy_flags(job: BatchJob) -> list[tuple[str, str]]:
    """Return the options of qsub that request the copies."""
    options = []
    for name, flag in [("pbs_stdout", "-o"), ("pbs_stderr", "-e")]:
        for text in job.attributes.get(name, ())[-1:]:
            target = _parse(name, _DELIVERED, text, "[host:]path")
            host, path = target["host"], target["path"]
            options.append((flag, host + path if host else _in_job_directory(job, name, path)))
    for name in ("pbs_stagein", "pbs_stageout"):
        texts = [part for text in job.attributes.get(name, ()) for part in text.split(",")]
        if texts:
            files = ",".join(_staged_file(job, name, text) for text in texts)
            options.append(("-W", f"{name.removeprefix('pbs_')}={files}"))
    return options


def _staged_file(job: BatchJob, name: str, text: str) -> str:
    """Return a file to stage in the form that qsub takes: `LOCAL@HOST:PATH`."""
    file = _parse(name, _STAGED, text, "[name@]host:path")
    local = _in_job_directory(job, name, file["local"] or Path(file["path"]).name)
    return f"{local}@{file['host']}:{file['path']}"


def copies_in(record: Mapping[str, str]) -> list[str]:
    """Return the attributes by which a job has requested that PBS copy files at its end."""
    fields = {"pbs_stageout": "stageout", "pbs_stdout": "output_path", "pbs_stderr": "error_path"}
    return [
        attribute
        for attribute, field in fields.items()
        if field in record and not record[field].endswith(":/dev/null")
    ]


def _parse(name: str, pattern: re.Pattern[str], text: str, example: str) -> re.Match[str]:
    if not (match := pattern.fullmatch(text.strip())):
        raise Unsupported(name, f"cannot be {quoted(text)}; write {example}, and {_HINT}")
    return match


def _in_job_directory(job: BatchJob, name: str, path: str) -> str:
    full_path = str(job.directory / path)
    if not re.fullmatch(_PATH, full_path, re.ASCII):
        raise Unsupported(name, f"cannot pass {quoted(full_path)} to PBS; {_HINT} in the directory")
    return full_path
