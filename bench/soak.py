"""A soak test: mixed work on one site, by default for twenty minutes, to find leaks."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import gramway
from bench import gauges
from bench.rig import Client, connect
from lab import stock
from lab.ours import OurSite

SAMPLES, MAX_GROWTH = 10, 1.05


class Sample(NamedTuple):
    jobs: int
    megabytes: float
    descriptors: int
    disk_bytes: int


def main(minutes: float = 20) -> int:
    if missing := stock.missing_for_clients():
        print(f"This benchmark {missing}.", file=sys.stderr)
        return 2
    print("| Minute | Jobs | Heap, MB | Descriptors | Disk for each new job, kB |")
    print("|---|---|---|---|---|")
    with gauges.new_site() as site, connect(site) as client:
        start, last, rows = time.monotonic(), _sample(site), []
        for number in range(1, SAMPLES + 1):
            while time.monotonic() < start + minutes * 60 * number / SAMPLES:
                _round(site, client)
            before, last = last, _sample(site)
            disk = (last.disk_bytes - before.disk_bytes) / (last.jobs - before.jobs) / 1000
            rows.append((last.megabytes, last.descriptors, disk))
            figures = f"{last.jobs:,} | {last.megabytes:.1f} | {last.descriptors} | {disk:.1f}"
            print(f"| {minutes * number / SAMPLES:g} | {figures} |", flush=True)
        errors = [line for line in site.log.read_text().splitlines() if " INFO " not in line]
    # The first samples are skipped, since caches are still filling.
    growths = [max(column[-3:]) / max(column[2:5]) for column in zip(*rows, strict=True)]
    print("Growth:", *(f"{growth:.2f}" for growth in growths), f"; at most {MAX_GROWTH}")
    print(*errors, sep="\n", end="")
    return int(max(growths) > MAX_GROWTH or bool(errors))


def _round(site: OurSite, client: gramway.Site) -> None:
    ours, theirs = (Client(site.address, site.environment(stock=flag)) for flag in (False, True))
    source, back = site.folder.with_name("source"), site.folder.with_name("back")
    source.write_bytes(os.urandom(10_000))
    with ThreadPoolExecutor() as threads:
        commands = [
            threads.submit(caller.run, "globus-job-run", site.address, "/bin/echo", "hello")
            for caller in (ours, theirs)
        ]
        staged = client.submit(
            executable="/bin/mv",
            arguments=["in", "out"],
            file_stage_in=[(gramway.local(source), "in")],
            file_stage_out=[("out", gramway.local(back))],
        )
        sleeper = client.submit(executable="/bin/sleep", arguments=600)
        echoes = client.submit_many(["&(executable=/bin/echo)(arguments=hello)"] * 10)
        *_, last = gramway.as_finished(echoes)
        results = [future.result() for future in commands] + [last.output().decode()]
    is_right = results == ["hello\n"] * 3 and staged.wait().exit_code == 0
    if not (is_right and back.read_bytes() == source.read_bytes() and sleeper.cancel().has_ended):
        raise SystemExit("A job had a wrong result.")


def _sample(site: OurSite) -> Sample:
    """Measure the launcher and the gatekeeper. The store's log is reused, so it is left out."""
    gauges.await_jobs(site, "files = 'in use'", 0)
    time.sleep(site.settings.idle_manager_seconds + 1)
    launcher, gatekeeper, *managers = gauges.processes(site)
    if managers:
        raise SystemExit("An idle manager has not exited.")
    store = Path(site.settings.state_folder, "jobs.sqlite")
    return Sample(
        gauges.count_jobs(site, "true"),
        gauges.heap_megabytes(site),
        launcher.num_fds() + gatekeeper.num_fds(),
        gauges.disk_bytes(store, site.settings.jobs_folder, site.home),
    )


if __name__ == "__main__":
    sys.exit(main(*map(float, sys.argv[1:])))
