"""Jobs as people read them. Whatever a job or a site wrote is made safe for a terminal."""

import re
import shutil
import sys
from datetime import UTC, datetime

from clients.commands.frame import complain
from clients.progress import ProgressLine, bar, in_words, staging_of
from gass.relay import shown
from gram.job_json import Json
from gram.moved import Moved
from rsl.errors import printable

_SHORT_ID_DIGITS = 8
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
    rows = [["ID", "STATE", "AGE", "SERVICE", "NAME", *map(str.upper, more), "NOTE"]]
    for job in jobs:
        service = job["service"].removeprefix("jobmanager-")
        cells = [job["id"][:digits], job["state"], _age(job), service, job["name"][:30]]
        rows.append([*cells, *(job[name] for name in more), _note(job)])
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
    if job["state"] == "DONE":
        return f"exit code {job['exit_code']}"
    moved = staging_of(job)
    return job["reason"] or (in_words(moved) if moved else _pairs(job["progress"]))


def _pairs(progress: dict[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in progress.items())


def story(job: Json) -> str:
    exit_code = "" if job["exit_code"] is None else f", exit code {job['exit_code']}"
    lines = [job["state"] + exit_code + (f": {job['reason']}" if job["reason"] else "")]
    used = (
        form.format(job["usage"][name]) for name, form in _USAGE.items() if name in job["usage"]
    )
    details = {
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
