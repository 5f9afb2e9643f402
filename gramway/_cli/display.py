"""Jobs as people read them. Whatever a job or a site wrote is made safe for a terminal."""

import os
import re
import shutil
import sys
from datetime import UTC, datetime
from pathlib import Path

from clients.jobs.https_job import results_in
from clients.terminal.command import complain
from clients.terminal.progress import ProgressLine, bar
from gass.relay import shown
from gram.job_json import Json
from gram.moved import Moved, in_words, staging_of
from rsl.errors import printable

_SHORT_ID_DIGITS = 8
_COMMAND_WIDTH = 48
_USAGE = {
    "wall_seconds": "{:,.1f} s of wall time",
    "cpu_seconds": "{:,.1f} s of CPU time",
    "peak_megabytes": "{:,.1f} MB of memory",
}


def print_jobs(jobs: list[Json], most: int | None, *more: str) -> None:
    """They are given with the newest first. `more` are further keys to show."""
    print(_table(jobs[:most][::-1], more) if jobs else "No jobs.")
    if jobs[:most] != jobs:
        complain(f"These are the newest {most}; -n shows more.")


def _table(jobs: list[Json], more: tuple[str, ...]) -> str:
    digits = next(
        length
        for length in range(_SHORT_ID_DIGITS, 16)
        if len({job["id"][:length] for job in jobs}) == len(jobs)
    )
    heads = ["ID", "STATE", "EXIT", "AGE", "SERVICE", "NAME", *map(str.upper, more)]
    rows = [[*heads, "WAITING", "COMMAND", "NOTE"]]
    for job in jobs:
        service = job["service"].removeprefix("jobmanager-")
        exit_code = "-" if job["exit_code"] is None else str(job["exit_code"])
        cells = [job["id"][:digits], job["state"], exit_code, _age(job), service, job["name"][:30]]
        cells += [*(job[name] for name in more), ",".join(results_in(job).waiting) or "-"]
        rows.append([*cells, _shortened(job.get("command", "")), _note(job)])
    return columns(rows)


def columns(cells: list[list[str]], *, is_cut: bool = True) -> str:
    rows = [list(map(printable, row)) for row in cells]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    room = shutil.get_terminal_size().columns if is_cut and sys.stdout.isatty() else None
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip()[:room] for row in rows)


def _age(job: Json) -> str:
    born = datetime.fromisoformat(job["history"][0]["time"])
    seconds = max(0, (datetime.now(UTC) - born).total_seconds())
    units = [(86400, "d"), (3600, "h"), (60, "m")]
    size, unit = next((each for each in units if seconds >= 2 * each[0]), (1, "s"))
    return f"{seconds // size:.0f}{unit}"


def _note(job: Json) -> str:
    moved, progress = staging_of(job), {} if job["state"] == "DONE" else job["progress"]
    return job["reason"] or (in_words(moved) if moved else _pairs(progress))


def _shortened(command: str) -> str:
    """Keep both ends, since the jobs of a sweep often differ only in their last argument."""
    half = _COMMAND_WIDTH // 2
    return (
        command if len(command) <= _COMMAND_WIDTH else f"{command[: half - 3]}...{command[-half:]}"
    )


def fetched(files: list[Path], job: Json) -> str:
    """Say what `gramway fetch` has brought of a job, and what is still unread."""
    if len(files) == 1:
        words = f"fetched {files[0]}"
    elif files:
        words = f"fetched {len(files):,} files into {os.path.commonpath(files)}"
    else:
        words = "no files are waiting"
        if not ((results := results_in(job)).expects_fetch or results.is_cleaned):
            words += "; gramway ls shows the directory in which it ran"
    unread = [each for each in results_in(job).waiting if each != "files"]
    return f"{words}; gramway logs shows its {' and '.join(unread)}" if unread else words


def _pairs(progress: dict[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in progress.items())


def story(job: Json) -> str:
    exit_code = "" if job["exit_code"] is None else f", exit code {job['exit_code']}"
    lines = [job["state"] + exit_code + (f": {job['reason']}" if job["reason"] else "")]
    used = (
        form.format(job["usage"][name]) for name, form in _USAGE.items() if name in job["usage"]
    )
    results = results_in(job)
    details = {
        "command:": job.get("command"),
        "results waiting:": ", ".join(results.waiting),
        "directory:": results.directory,
        "held before": job["state"] in ("DONE", "FAILED") and job["held_before"],
        "progress:": _pairs(job["progress"]),
        "staged in:": job["staged_in"] and in_words(Moved.of(job["staged_in"])),
        "staged out:": job["staged_out"] and in_words(Moved.of(job["staged_out"])),
        "scheduler's id:": job["scheduler_id"],
        "used": ", ".join(used),
    }
    lines += [f"  {label} {text}" for label, text in details.items() if text]
    lines += [f"  {each['label']}: {each['job']}" for each in job["subjobs"]]
    for step in job["history"]:
        moment = datetime.fromisoformat(step["time"]).astimezone()
        lines.append(f"  {moment:%Y-%m-%d %H:%M:%S}  {step['state']}")
    return "\n".join(printable(shown(line)) for line in lines)


def progress_of(job: Json, line: ProgressLine) -> str:
    if moved := staging_of(job):
        figures = line.transfer((job["job"], job["state"]), moved, job["reason"] or "")
        return f"{job['state']} {figures}"
    progress, drawn = dict(job["progress"]), ""
    if found := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]*)?) ?%?", progress.get("percent", "")):
        drawn = bar(min(float(found[1]), 100))
        del progress["percent"]
    return " ".join(filter(None, [job["state"], drawn, _pairs(progress), job["reason"]]))
