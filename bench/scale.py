"""A benchmark of one site under heavy loads. Each load also runs at a tenth of its size."""

import argparse
import multiprocessing
import os
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import gramway
from bench import gauges
from bench.gauges import TRUE, Reading, median_ms
from bench.rig import connect, milliseconds
from bench.slurm_queue import slurm
from bench.table import rounded
from clients.jobs.requests import as_one_job
from clients.jobs.submission import JobPlan, Submission
from gatekeeper.ca import users
from gram.states import State
from lab import schedulers
from lab.ours import OurSite
from rsl.parser import parse

_SLEEP = "&(executable=/bin/sleep)(arguments=7200)"
_TICK = "&(executable=/bin/sh)(arguments=-c 'while date +%s%N; do sleep 1; done')"


def waiting(count: int) -> Iterator[Reading]:
    """Measure pending jobs. The site has one slot, which another identity's job has taken."""
    with gauges.new_site("fork_slots = 1") as site, ExitStack() as stack:
        users.add_user(site.settings, "other")
        client = stack.enter_context(connect(site))
        stack.callback((blocker := connect(site, "other").submit(_SLEEP)).cancel)
        probes: dict[str, Callable[[], object]]
        probes = {"Status": client.submit(TRUE).status, "Submit": partial(client.submit, TRUE)}
        empty = {name: median_ms(probe) for name, probe in probes.items()}
        start, pending = time.monotonic(), f"state = {State.PENDING.value}"
        gauges.submit_all(client, TRUE, count - gauges.count_jobs(site, "true") + 1)
        gauges.await_jobs(site, pending, count)
        yield Reading("Until all are pending, s", time.monotonic() - start)
        yield Reading("The gatekeeper's peak memory, MB", gauges.peak_megabytes(site.gatekeeper()))
        yield Reading("Memory, MB", gauges.megabytes(site), 300)
        time.sleep(site.settings.idle_manager_seconds + 1)
        yield Reading("CPU when idle, %", gauges.cpu_percent(site, 20), 1)
        for name, probe in probes.items():
            yield Reading(f"{name}, relative to an empty site", median_ms(probe) / empty[name], 2)
        site.kill()
        restart = milliseconds(site.start) + milliseconds(blocker.status)
        yield Reading("From a restart to a reply, s", restart / 1000, 10)
        yield Reading("`gramway cancel --all`, s", gauges.cancel_all(site), 30)


def running(count: int) -> Iterator[Reading]:
    """Measure running jobs. A fifth of them print the time each second to a connected client."""
    with gauges.new_site() as site, connect(site) as client, ThreadPoolExecutor(count) as threads:
        reader, writer = os.pipe()
        delays = list[float]()
        threading.Thread(target=_record_delays, args=[reader, delays], daemon=True).start()
        request, user = as_one_job(parse(_TICK)), site.user()
        plan = JobPlan(contact=site.contact, request=request, consoles=(writer, 2), cancel_on=())

        def stream() -> None:
            with Submission(user, plan) as submission:
                submission.submit()
                submission.follow()

        start = time.monotonic()
        streams = [threads.submit(stream) for _ in range(count // 5)]
        try:
            gauges.submit_all(client, _SLEEP, count - len(streams))
            gauges.await_jobs(site, f"state = {State.ACTIVE.value}", count)
            yield Reading("Until all are running, s", time.monotonic() - start)
            time.sleep(site.settings.idle_manager_seconds + 1)
            delays.clear()
            since = time.monotonic()
            yield Reading("CPU, %", gauges.cpu_percent(site, 20))
            yield Reading("Lines a second", len(delays) / (time.monotonic() - since))
            yield Reading("Median delay of a line, ms", statistics.median(delays), 50)
            yield Reading("99th percentile, ms", statistics.quantiles(delays, n=100)[-1])
            yield Reading("Memory, MB", gauges.megabytes(site))
            yield Reading("Another job, ms", median_ms(partial(gauges.run_one, client), 30))
        finally:
            cancel_seconds = gauges.cancel_all(site)
        yield Reading("`gramway cancel --all`, s", cancel_seconds, 5)
        for future in streams:
            future.result()
        os.close(writer)


def _record_delays(reader: int, delays: list[float]) -> None:
    with open(reader, "rb") as lines:
        for line in lines:
            delays.append((time.time_ns() - int(line)) / 1e6)


def identities(count: int) -> Iterator[Reading]:
    """Measure many identities at once. Each connects, delegates and runs ten jobs."""
    with gauges.new_site() as site, ExitStack() as stack, ThreadPoolExecutor(count) as threads:
        names = [f"user{number}" for number in range(count)]
        for name in names:
            users.add_user(site.settings, name)

        def run_jobs(name: str) -> gramway.Site:
            client = connect(site, name)
            jobs = gramway.as_finished(client.submit_many([TRUE] * 10))
            if [job.last_status.exit_code for job in jobs] != [0] * 10:
                raise SystemExit("A job has failed.")
            return client

        start = time.monotonic()
        clients = list(map(stack.enter_context, threads.map(run_jobs, names)))
        yield Reading("Until all jobs are done, s", time.monotonic() - start)
        yield Reading("Memory, MB", gauges.megabytes(site))
        yield Reading("The gatekeeper's descriptors", site.gatekeeper().num_fds())
        yield Reading("Another job, ms", median_ms(partial(gauges.run_one, clients[0]), 30))


def flood(count: int) -> Iterator[Reading]:
    """Measure one job's time while another process floods the site on eight connections."""
    with gauges.new_site() as site:
        users.add_user(site.settings, "other")
        with connect(site, "other") as client:
            probe = partial(gauges.run_one, client)
            usual, times = median_ms(probe), list[float]()
            (flooder := multiprocessing.Process(target=_flood, args=[site, count])).start()
            while gauges.count_jobs(site, f"identity = '{site.user().identity}'") < 50:
                time.sleep(0.01)
            while flooder.is_alive():
                times.append(milliseconds(probe))
                flooder.join(0.05)
        if flooder.exitcode:
            raise SystemExit("The flood has failed.")
        yield Reading("Another identity's job with no flood, ms", usual)
        yield Reading("Median in the flood, relative", statistics.median(times) / usual, 3)
        yield Reading("95th percentile, relative", statistics.quantiles(times, n=20)[-1] / usual, 5)


def _flood(site: OurSite, count: int) -> None:
    with connect(site) as client, ThreadPoolExecutor(8) as threads:
        batches = threads.map(client.submit_many, [[TRUE] * (count // 8)] * 8)
        list(gramway.as_finished(job for batch in batches for job in batch))


LOADS: dict[str, tuple[Callable[[int], Iterator[Reading]], int]] = {
    "waiting": (waiting, 100_000),
    "running": (running, 1000),
    "identities": (identities, 200),
    "slurm": (slurm, 5000),
    "flood": (flood, 20_000),
}


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench.scale", description=__doc__)
    parser.add_argument("loads", nargs="*", metavar="LOAD", help=f"any of {', '.join(LOADS)}")
    parser.add_argument("--tenth", action="store_true", help="run only the smaller size")
    args = parser.parse_args()
    if unknown := set(args.loads) - set(LOADS):
        parser.error(f"there is no load {unknown.pop()}; choose from {', '.join(LOADS)}")
    if "slurm" in (names := args.loads or list(LOADS)) and (missing := schedulers.missing()):
        parser.exit(2, f"This benchmark {missing}.\n")
    are_met = [_report(name, args.tenth) for name in names]
    return 0 if all(are_met) else 1


def _report(name: str, only_tenth: bool) -> bool:
    load, size = LOADS[name]
    sizes, is_met = [size // 10, size][: 1 if only_tenth else 2], True
    print(f"\n| {name} | {' | '.join(f'{count:,}' for count in sizes)} | At most |")
    print("|---" * (len(sizes) + 2) + "|", flush=True)
    for readings in zip(*[list(load(count)) for count in sizes], strict=True):
        limit, figures = (readings[0].limit, " | ".join(rounded(item.value) for item in readings))
        is_missed = limit is not None and any(item.value > limit for item in readings)
        target = "" if limit is None else f"**{limit:g}: missed**" if is_missed else f"{limit:g}"
        print(f"| {readings[0].name} | {figures} | {target} |", flush=True)
        is_met &= not is_missed
    return is_met


if __name__ == "__main__":
    sys.exit(main())
