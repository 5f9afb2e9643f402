"""The tables and summaries of jobs. Text from a job or a site is made safe for a terminal."""

import os
import re
import shutil
import sys
from datetime import UTC, datetime
from pathlib import Path

from clients.jobs.https_job import results_in
from clients.terminal.command import print_error
from clients.terminal.progress import ProgressLine, bar
from gass.relay import format_urls
from gram.attempts import Attempt, attempts_in
from gram.job_json import Json
from gram.moved import Moved, format_moved, staging_progress
from gram.tasks import counts_in
from rsl.errors import printable

TABLE_ROWS = 50  # how many jobs a list shows without -n
SHORT_ID_DIGITS = 8
_COMMAND_WIDTH = 48
_USAGE = {
    "wall_seconds": "{:,.1f} s of wall time",
    "cpu_seconds": "{:,.1f} s of CPU time",
    "peak_megabytes": "{:,.1f} MB of memory",
}


def print_jobs(jobs: list[Json], limit: int | None, *extra_keys: str) -> None:
    """Print a table of the newest `limit` jobs, from a list that has the newest first."""
    print(_table(jobs[:limit][::-1], extra_keys) if jobs else "No jobs.")
    if jobs[:limit] != jobs:
        print_error(f"These are the newest {limit}; -n shows more.")


def _table(jobs: list[Json], extra_keys: tuple[str, ...]) -> str:
    lengths = range(SHORT_ID_DIGITS, 16)
    digits = next(size for size in lengths if len({job["id"][:size] for job in jobs}) == len(jobs))
    heads = ["ID", "STATE", "EXIT", "AGE", "SERVICE", "NAME", *map(str.upper, extra_keys)]
    rows = [[*heads, "WAITING", "COMMAND", "NOTE"]]
    for job in jobs:
        service = job["service"].removeprefix("jobmanager-")
        exit_code = "-" if job["exit_code"] is None else str(job["exit_code"])
        cells = [job["id"][:digits], job["state"], exit_code, _age(job), service, job["name"][:30]]
        cells += [*(job[name] for name in extra_keys), ",".join(results_in(job).waiting) or "-"]
        rows.append([*cells, _shortened(job.get("command", "")), _note(job)])
    return columns(rows)


def columns(cells: list[list[str]], *, is_cut: bool = True) -> str:
    """Align rows of cells. With `is_cut`, lines are cut at the terminal's width."""
    rows = [list(map(printable, row)) for row in cells]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    max_width = shutil.get_terminal_size().columns if is_cut and sys.stdout.isatty() else None
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip()[:max_width] for row in rows)


def _age(job: Json) -> str:
    created = datetime.fromisoformat(job["history"][0]["time"])
    return duration(max(0, (datetime.now(UTC) - created).total_seconds()))


def duration(seconds: float) -> str:
    units = [(86400, "d"), (3600, "h"), (60, "m")]
    size, unit = next((pair for pair in units if seconds >= 2 * pair[0]), (1, "s"))
    return f"{seconds // size:.0f}{unit}"


def _note(job: Json) -> str:
    moved, progress = staging_progress(job), {} if job["state"] == "DONE" else job["progress"]
    if counts := counts_in(job):
        reason = "" if job["state"] == "DONE" else job["reason"]
        return "; ".join(filter(None, [str(counts), reason]))
    return job["reason"] or (format_moved(moved) if moved else _pairs(progress))


def _shortened(command: str) -> str:
    """Shorten a command in its middle, since similar jobs often differ in the last argument."""
    half = _COMMAND_WIDTH // 2
    return (
        command if len(command) <= _COMMAND_WIDTH else f"{command[: half - 3]}...{command[-half:]}"
    )


def fetch_summary(files: list[Path], job: Json) -> str:
    """Describe what `gramway fetch` has downloaded of a job, and what is still unread."""
    results = results_in(job)
    if len(files) == 1:
        summary = f"fetched {files[0]}"
    elif files:
        summary = f"fetched {len(files):,} files into {os.path.commonpath(files)}"
    else:
        summary = "no files are waiting"
        if not (results.expects_fetch or results.is_cleaned):
            summary += "; gramway ls shows the directory in which it ran"
    unread = [kind for kind in results.waiting if kind != "files"]
    return f"{summary}; gramway logs shows its {' and '.join(unread)}" if unread else summary


def _pairs(progress: dict[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in progress.items())


def job_details(job: Json) -> str:
    """Return a job's state, details and history, as `gramway status` prints them."""
    exit_code = "" if job["exit_code"] is None else f", exit code {job['exit_code']}"
    lines = [job["state"] + exit_code + (f": {job['reason']}" if job["reason"] else "")]
    used = (
        form.format(job["usage"][name]) for name, form in _USAGE.items() if name in job["usage"]
    )
    results = results_in(job)
    details = {
        "command:": job.get("command"),
        "tasks:": counts_in(job),
        "input:": job.get("task") and job["task"]["input"],
        "results waiting:": ", ".join(results.waiting),
        "directory:": results.directory,
        "held before": job["state"] in ("DONE", "FAILED") and job["held_before"],
        "progress:": _pairs(job["progress"]),
        "staged in:": job["staged_in"] and format_moved(Moved.of(job["staged_in"])),
        "staged out:": job["staged_out"] and format_moved(Moved.of(job["staged_out"])),
        "scheduler's id:": job["scheduler_id"],
        "used": ", ".join(used),
    }
    lines += [f"  {label} {text}" for label, text in details.items() if text]
    lines += [f"  {subjob['label']}: {subjob['job']}" for subjob in job["subjobs"]]
    for step in job["history"]:
        moment = datetime.fromisoformat(step["time"]).astimezone()
        lines.append(f"  {moment:%Y-%m-%d %H:%M:%S}  {step['state']}")
    for number, attempt in enumerate(attempts := attempts_in(job), start=1):
        moment = datetime.fromtimestamp(attempt.started_at).astimezone()
        is_running = number == len(attempts) and job["state"] in ("ACTIVE", "SUSPENDED")
        lines.append(
            f"  attempt {number} at {moment:%Y-%m-%d %H:%M:%S}: {_outcome(attempt, is_running)}"
        )
    return "\n".join(printable(format_urls(line)) for line in lines)


def _outcome(attempt: Attempt, is_running: bool) -> str:
    parts = [f"{attempt.checkpoints} checkpoint(s)" if attempt.checkpoints else ""]
    if attempt.exit_code is not None:
        parts.append(f"exit code {attempt.exit_code}")
    else:
        parts.append(attempt.reason or ("running" if is_running else "interrupted"))
    if attempt.ended_at:
        parts.append(f"after {duration(attempt.ended_at - attempt.started_at)}")
    return ", ".join(filter(None, parts))


def progress_of(job: Json, line: ProgressLine) -> str:
    """Return the progress line of a job that `gramway wait` is waiting for."""
    if moved := staging_progress(job):
        figures = line.transfer((job["job"], job["state"]), moved, job["reason"] or "")
        return f"{job['state']} {figures}"
    progress, bar_text = dict(job["progress"]), ""
    if match := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]*)?) ?%?", progress.get("percent", "")):
        bar_text = bar(min(float(match[1]), 100))
        del progress["percent"]
    return " ".join(filter(None, [job["state"], bar_text, _pairs(progress), job["reason"]]))
