"""A benchmark of the load that one account's pending jobs put on a real Slurm and on the site.

Slurm's commands are wrapped, so that every call is counted.
"""

import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from bench import gauges
from bench.gauges import Reading
from bench.rig import connect
from lab import schedulers
from lab.ours import OurSite

WATCH_SECONDS, MAX_CALLS_PER_POLL = 60, 2

_REQUEST = "&(executable=/bin/true)(start_time=2099-01-01T00:00Z)"


def slurm(count: int) -> Iterator[Reading]:
    with schedulers.cluster("slurm") as cluster, schedulers.open_folder("scale-") as top:
        site = OurSite(top, sections='[services.slurm]\nadapter = "slurm"\n')
        site.extra_environment = cluster.environment | {"PATH": f"{_wrappers(top)}:/usr/bin:/bin"}
        with site, connect(site) as client:
            start = time.monotonic()
            gauges.submit_all(client, _REQUEST, count, "slurm")
            gauges.await_jobs(site, "phase = 'pending'", count)
            yield Reading("Until all are pending in Slurm, s", time.monotonic() - start)
            if len(cluster.run("squeue", "-h", "-t", "pending").splitlines()) != count:
                raise SystemExit("Slurm does not list all of the jobs.")
            before = len((top / "calls").read_text().splitlines())
            yield Reading("CPU without the polls, %", gauges.cpu_percent(site, WATCH_SECONDS))
            calls = (top / "calls").read_text().splitlines()[before:]
            polls = Counter(line.split()[1] for line in calls)
            yield Reading("Polls a minute", len(polls) * 60 / WATCH_SECONDS)
            yield Reading("Most calls to Slurm in a poll", max(polls.values()), MAX_CALLS_PER_POLL)
            yield Reading("Memory, MB", gauges.megabytes(site))
            yield Reading("`gramway cancel --all`, s", gauges.cancel_all(site))
            yield Reading("Jobs left in Slurm", len(cluster.run("squeue", "-h").splitlines()), 0)


def _wrappers(top: Path) -> Path:
    """Write wrappers that log each command and its parent process. A poll is one process."""
    (folder := top / "bin").mkdir()
    for name in ("sbatch", "squeue", "sacct", "scancel", "scontrol"):
        text = f'#!/bin/sh\necho {name} $PPID >>{top}/calls\nexec /usr/bin/{name} "$@"\n'
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    return folder
