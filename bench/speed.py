"""A comparison of gramway with stock GRAM5, ARC CE and OpenSSH, on the same work in one run.

The gramway site has its default settings, so every step is synced to disk.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import gramway
from bench import kept
from bench.rig import Client, Rig, await_idle, interleave, milliseconds, new_rig, site_cpu_seconds
from bench.table import HEAD, RATE, Row, plot
from lab import arc, stock

TRUE = "&(executable=/bin/true)"
QUIET = f"{TRUE}(stdout=/dev/null)(stderr=/dev/null)"  # stock's default; our library keeps both
LARGE, SMALL_FILES, MANY_JOBS = 256 << 20, 200, 5000


def commands(rig: Rig) -> Iterator[Row]:
    theirs, at_ours, ours, ours_by_token, run, run_by_token, ssh, tuned_ssh = interleave(
        30,
        *(
            client.timed("globus-job-run", client.address, "/bin/true")
            for client in (rig.stock, rig.stock_at_ours, rig.ours, rig.by_token)
        ),
        *(client.timed("gramway", "run", "/bin/true") for client in (rig.ours, rig.by_token)),
        rig.ours.timed(*rig.ssh, "127.0.0.1", "true"),
        rig.ours.timed(*rig.ssh, "-o", "KexAlgorithms=curve25519-sha256", "127.0.0.1", "true"),
    )
    yield Row("Stock `globus-job-run /bin/true`", theirs, at_ours, 4)
    for work, figures in {
        "Our `globus-job-run`": ours,
        "Our `globus-job-run` by token": ours_by_token,
        "`gramway run`": run,
        "`gramway run` by token": run_by_token,
    }.items():
        yield Row(work, theirs, figures, 7)
        yield Row(work, ssh, figures, 1, peer="`ssh`")
    yield Row("`gramway run`", tuned_ssh, run, peer="`ssh`, curve25519")


def starts(rig: Rig) -> Iterator[Row]:
    """Compare the commands that run no job with a Python that only imports what any client must."""
    (job := rig.library.submit(TRUE)).wait()
    works = {"status": ["status", job.contact], "jobs": ["jobs"], "--help": ["--help"]}
    python, *figures = interleave(
        30,
        rig.ours.timed(sys.executable, "-c", "import ssl, argparse, json"),
        *(rig.ours.timed("gramway", *arguments) for arguments in works.values()),
    )
    for name, values in zip(works, figures, strict=True):
        yield Row(f"`gramway {name}`", python, values, 0.5, peer="Python")


def queries(rig: Rig) -> Iterator[Row]:
    both = rig.stock, rig.stock_at_ours
    pings = (user.timed("globusrun", "-a", "-r", user.address, runs_a_job=False) for user in both)
    theirs, ours = interleave(60, *pings)
    yield Row("Stock ping", theirs, ours, 1)
    rsl = "&(executable=/bin/sleep)(arguments=600)"
    jobs = {
        user.run("globusrun", "-q", "-b", "-r", user.address, rsl).strip(): user for user in both
    }
    theirs, ours = interleave(
        60,
        *(owner.timed("globus-job-status", job, runs_a_job=False) for job, owner in jobs.items()),
    )
    for job, client in jobs.items():
        client.run("globusrun", "-k", job)
    yield Row("Stock status", theirs, ours, 1)


def warm(rig: Rig) -> Iterator[Row]:
    theirs, ours = list[float](), list[float]()
    for _ in range(3):
        seconds = rig.stock.run(rig.driver, rig.stock.address, "11", "0").split()[1:]
        theirs += [float(value) * 1000 for value in seconds]
        ours += interleave(50, partial(milliseconds, partial(run_all, rig.library, 1)))[0]
    yield Row("Submit to Done, from a warm client", theirs, ours, 25)


def run_all(site: gramway.Site, count: int, rsl: str = TRUE) -> None:
    if count == 1:
        ended = [site.submit(rsl).wait()]
    else:
        ended = [job.last_status for job in gramway.as_finished(site.submit_many([rsl] * count))]
    if [status.exit_code for status in ended] != [0] * count:
        raise SystemExit("A job has failed.")


def rates(rig: Rig) -> Iterator[Row]:
    def by_driver(client: Client, count: int) -> float:
        return float(client.run(rig.driver, client.address, str(count), "8"))

    def by_two_drivers(client: Client, count: int) -> float:
        half = partial(client.run, rig.driver, client.address, str(count // 2), "4")
        with ThreadPoolExecutor(2) as threads:
            return max(float(run.result()) for run in [threads.submit(half), threads.submit(half)])

    def by_library(rsl: str, count: int) -> float:
        return milliseconds(partial(run_all, rig.library, count, rsl)) / 1000

    works: list[tuple[Callable[[int], float], int]] = [
        (partial(by_driver, rig.stock), 200),
        (partial(by_driver, rig.stock_at_ours), 500),
        (partial(by_library, QUIET), MANY_JOBS),
        (partial(by_library, TRUE), MANY_JOBS),
        (partial(by_two_drivers, rig.stock_at_ours), 500),
    ]
    rate, cpu = [list[float]() for _ in works], [list[float]() for _ in works]
    await_idle()
    for _ in range(3):
        for index, (work, count) in enumerate(works):
            before = site_cpu_seconds()
            rate[index].append(count / work(count))
            await_idle()  # Include the clean-up.
            cpu[index].append((site_cpu_seconds() - before) * 1000 / count)
    yield Row("Completed jobs, stock library, 8 at a time", rate[0], rate[1], unit=RATE)
    yield Row("Completed jobs, two stock clients, 4 at a time", rate[0], rate[4], 10, unit=RATE)
    yield Row("Completed jobs, our library", rate[0], rate[2], 25, unit=RATE)
    yield Row("The same, keeping their output", rate[0], rate[3], 25, unit=RATE)
    yield Row("Server CPU a job, stock library", cpu[0], cpu[1], 20)
    yield Row("Server CPU a job, our library", cpu[0], cpu[2], 20)
    yield Row("The same, keeping its output", cpu[0], cpu[3], 30)


def transfers(rig: Rig) -> Iterator[Row]:
    (top := rig.top / "files").mkdir(0o777)
    sizes = {"large": LARGE} | dict.fromkeys(map(str, range(SMALL_FILES)), 1024)
    for name, size in sizes.items():
        (top / name).write_bytes(os.urandom(size))
    url, small = f"$(GLOBUSRUN_GASS_URL){top}", list(sizes)[1:]

    def staging(direction: str, names: list[str]) -> str:
        pair = f"({url}/{{0}} {{0}})" if direction == "in" else f"({top}/{{0}} {url}/{{0}}.back)"
        return f"(file_stage_{direction}={''.join(map(pair.format, names))})"

    def compare(runs: int, flag: str, rsl: str, returned: list[str]) -> list[list[float]]:
        def run(client: Client) -> float:
            elapsed = client.timed("globusrun", "-q", flag, "-r", client.address, rsl)()
            for name in returned:
                subprocess.run(["cmp", top / name, top / f"{name}.back"], check=True)
                (top / f"{name}.back").unlink()
            os.sync()  # Otherwise the next run would wait for this run's writes.
            return elapsed

        return interleave(runs, partial(run, rig.stock), partial(run, rig.ours), warm_ups=0)

    check_size = f"&(executable=/bin/sh)(arguments=-c 'test $(wc -c <large) = {LARGE} && rm large')"
    cat = f"&(executable=/bin/cat)(arguments={top}/large)"
    for client in (rig.stock, rig.ours):
        client.run("sh", "-c", f'globusrun -q -o -r {client.address} "{cat}" | cmp - {top}/large')
    all_small = TRUE + staging("in", small) + staging("out", small)
    for work, target, (theirs, ours) in [
        ("256 MiB of stdout", 1.5, compare(7, "-o", cat, [])),
        ("256 MiB staged in", 1.5, compare(7, "-s", check_size + staging("in", ["large"]), [])),
        ("256 MiB staged out", 1.5, compare(7, "-w", TRUE + staging("out", ["large"]), ["large"])),
        (f"{SMALL_FILES} files of 1 KiB, in and out", 20, compare(3, "-w", all_small, small)),
    ]:
        yield Row(work, theirs, ours, target)


def lines(rig: Rig) -> Iterator[Row]:
    program = "for _ in $(seq 30); do date +%s%N; sleep 0.1; done"

    def delays(client: Client) -> list[float]:
        arguments = ["globusrun", "-o", "-r", client.address]
        arguments.append(f"&(executable=/bin/sh)(arguments=-c '{program}')")
        with subprocess.Popen(arguments, env=client.environment, stdout=subprocess.PIPE) as command:
            return [(time.time_ns() - int(line)) / 1e6 for line in command.stdout or ()]

    yield Row("A printed line reaching the client", delays(rig.stock), delays(rig.ours), limit=50)


GROUPS = {
    group.__name__: group
    for group in (commands, starts, queries, warm, lines, transfers, rates, kept.kept)
}


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench.speed", description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"any of {', '.join(GROUPS)}")
    parser.add_argument("--plot", type=Path, metavar="FILE.svg", help="also write a plot")
    args = parser.parse_args()
    if unknown := set(args.groups) - set(GROUPS):
        parser.error(f"there is no group {unknown.pop()}; choose from {', '.join(GROUPS)}")
    if missing := stock.missing_for_site() or stock.missing_for_library() or arc.missing():
        parser.exit(2, f"This benchmark {missing}.\n")
    rows = []
    print(HEAD)
    with new_rig() as rig:
        for row in (row for name in args.groups or GROUPS for row in GROUPS[name](rig)):
            print(row, flush=True)
            rows.append(row)
    if args.plot:
        plot(rows, args.plot)
    return 0 if all(row.is_met for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
