"""Measurements of a site under load."""

import sqlite3
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

import gramway
from bench.rig import interleave, milliseconds
from gram.states import State
from lab.ours import OurSite
from lab.schedulers import open_folder

TRUE = "&(executable=/bin/true)"

_TIMEOUT_SECONDS = 1800


class Reading(NamedTuple):
    """One measured value, with its upper limit if it has one."""

    name: str
    value: float
    limit: float | None = None


@contextmanager
def new_site(settings_text: str = "") -> Iterator[OurSite]:
    with open_folder("scale-") as top, OurSite(top, settings_text) as site:
        yield site


def processes(site: OurSite) -> list[psutil.Process]:
    """Return the site's own processes, without those of the jobs."""
    return [psutil.Process(site.launcher.pid), site.gatekeeper(), *site.managers()]


def total(site: OurSite, read: Callable[[psutil.Process], float]) -> float:
    result = 0.0
    for process in processes(site):
        with suppress(psutil.Error):
            result += read(process)
    return result


def megabytes(site: OurSite) -> float:
    """Return the memory of the site's processes. Shared pages count once."""
    return total(site, lambda process: process.memory_full_info().pss) / 1e6


def heap_megabytes(site: OurSite) -> float:
    """Return the memory without mapped files, whose share depends on the host's other work."""

    def read(process: psutil.Process) -> float:
        text = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
        return int(text.split("Pss_Anon:")[1].split()[0]) * 1024

    return total(site, read) / 1e6


def peak_megabytes(process: psutil.Process) -> float:
    return int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1e3


def cpu_percent(site: OurSite, seconds: float) -> float:
    """Return the percentage of one core used by the processes that last the whole period."""
    before = {process: sum(process.cpu_times()[:2]) for process in processes(site)}
    time.sleep(seconds)
    used = total(
        site, lambda child: sum(child.cpu_times()[:2]) - before[child] if child in before else 0
    )
    return used / seconds * 100


def disk_bytes(*folders: Path) -> int:
    """Return the folders' disk usage. `du` may fail on files that vanish, which is ignored."""
    done = subprocess.run(["du", "-scB1", *folders], capture_output=True, text=True)
    return int(done.stdout.split()[-2])


def median_ms(work: Callable[[], object], runs: int = 100) -> float:
    def measure() -> float:
        time.sleep(0.02)  # Let the background work of the previous run finish.
        return milliseconds(work)

    return statistics.median(interleave(runs, measure)[0])


def run_one(site: gramway.Site) -> None:
    if site.submit(TRUE).wait().exit_code != 0:
        raise SystemExit("A job has failed.")


def submit_all(site: gramway.Site, rsl: str, count: int, service: str | None = None) -> None:
    for start in range(0, count, 1000):
        for result in site.submit_many([rsl] * min(1000, count - start), service=service):
            if isinstance(result, gramway.Error):
                raise result


def count_jobs(site: OurSite, condition: str) -> int:
    """Count jobs in the store directly, which adds nothing to the gatekeeper's load."""
    with closing(sqlite3.connect(site.settings.state_folder / "jobs.sqlite")) as store:
        return int(store.execute(f"SELECT count(*) FROM jobs WHERE {condition}").fetchone()[0])


def stored_requests(site: OurSite) -> list[str]:
    """Return the RSL of each job, as its client has sent it."""
    with closing(sqlite3.connect(site.settings.state_folder / "jobs.sqlite")) as store:
        return [text.decode() for (text,) in store.execute("SELECT original FROM requests")]


def await_jobs(site: OurSite, condition: str, count: int) -> None:
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while (actual := count_jobs(site, condition)) != count:
        if time.monotonic() > deadline:
            raise SystemExit(f"{actual} jobs, not {count}, have {condition}.")
        time.sleep(0.1 + abs(count - actual) / 5000)


def cancel_all(site: OurSite) -> float:
    """Cancel the first user's jobs. Return the seconds until their files are removed."""
    owned, start = f"identity = '{site.user().identity}'", time.monotonic()
    count = count_jobs(site, f"{owned} AND ended_at IS NULL")
    subprocess.check_output(["gramway", "cancel", "--all"], env=site.environment())
    await_jobs(site, f"{owned} AND files = 'in use'", 0)
    if count_jobs(site, f"{owned} AND state = {State.FAILED.value} AND failure_code = 8") != count:
        raise SystemExit("Not every job was cancelled.")
    return time.monotonic() - start
