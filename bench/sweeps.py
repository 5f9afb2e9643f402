"""A benchmark of arrays and of the executor, beside their peers in the same run.

    python -m bench.sweeps [ROUNDS]

gramway's site syncs every step to disk, and its times include starting the command or connecting.
HyperQueue's and executorlib's workers are running before their clocks start, as the site is.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import executorlib
import psutil
from hyperqueue import Job as HyperQueueJob
from hyperqueue.cluster import LocalCluster, WorkerConfig

import gramway
from bench.table import HEAD, Row
from lab import schedulers
from lab.ours import OurSite

SLOTS, LOCAL_TASKS, SLURM_TASKS, RANGE_TASKS, CALLS = 2, 2000, 1000, 1_000_000, 10_000

Work = Callable[[], object]


def timed(work: Work) -> float:
    start = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - start)


def in_turns(rounds: int, *measures: Callable[[], float]) -> list[list[float]]:
    """Take each measure once in every round, and return the figures of each."""
    figures = [[measure() for measure in measures] for _ in range(rounds)]
    return list(map(list, zip(*figures, strict=True)))


def command(site: OurSite, *words: str) -> str:
    return subprocess.check_output(
        words,
        env=site.environment() | site.extra_environment,
        text=True,
        stdin=subprocess.DEVNULL,
        cwd=site.home,
    ).strip()


def timer(site: OurSite, *words: str) -> Callable[[], float]:
    return lambda: timed(lambda: command(site, *words))


def hyperqueue() -> float:
    """Time the same tasks, with no files for their output, which would slow HyperQueue down."""
    with LocalCluster(worker_config=WorkerConfig(cores=SLOTS)) as cluster:
        client = cluster.client()

        def run(count: int) -> None:
            job = HyperQueueJob()
            for _ in range(count):
                job.program(["/bin/true"], stdout=None, stderr=None)
            client.wait_for_jobs([client.submit(job)])

        run(1)
        return timed(lambda: run(LOCAL_TASKS))


def local_tasks(site: OurSite, rounds: int) -> list[Row]:
    ours = timer(site, "gramway", "run", "--array", f"1-{LOCAL_TASKS}%{SLOTS}", "/bin/true")
    xargs = timer(site, "sh", "-c", f"seq {LOCAL_TASKS} | xargs -n1 -P{SLOTS} /bin/true")
    figures = in_turns(rounds, ours, hyperqueue, xargs)
    work = f"{LOCAL_TASKS:,} tasks on two local slots"
    return [
        Row(work, figures[1], figures[0], target=1, peer="HyperQueue"),
        Row(work, figures[2], figures[0], target=0.5, peer="`xargs -P2`"),
    ]


def large_range(site: OurSite, rounds: int) -> list[Row]:
    def megabytes_in_use() -> tuple[float, float]:
        paths = (path for path in site.folder.rglob("*") if path.is_file())
        processes = [psutil.Process(site.launcher.pid), site.gatekeeper(), *site.managers()]
        memory = sum(process.memory_full_info().pss for process in processes)
        return sum(path.stat().st_size for path in paths) / 1e6, memory / 1e6

    def life_of(*flags: str) -> list[float]:
        before, start = megabytes_in_use(), time.perf_counter()
        job = command(site, "gramway", "submit", *flags, "/bin/sleep", "600")
        accepted, after = 1000 * (time.perf_counter() - start), megabytes_in_use()
        times = [timer(site, "gramway", verb, job)() for verb in ("status", "cancel")]
        return [
            accepted,
            *times,
            *(max(0.1, new - old) for new, old in zip(after, before, strict=True)),
        ]

    lives = [(life_of(), life_of("--array", f"1-{RANGE_TASKS}")) for _ in range(3 * rounds)]
    single, array = (list(zip(*side, strict=True)) for side in zip(*lives, strict=True))
    return [
        Row(f"Submitting {RANGE_TASKS:,} tasks", single[0], array[0], limit=1000, peer="One job"),
        Row("Their `status`", single[1], array[1], target=0.9, peer="One job"),
        Row("Their `cancel`", single[2], array[2], target=0.9, peer="One job"),
        Row("The site's disk for them", single[3], array[3], limit=20, unit=" MB", peer="One job"),
        Row(
            "The site's memory for them", single[4], array[4], limit=20, unit=" MB", peer="One job"
        ),
    ]


@contextmanager
def slurm_site(**settings: str) -> Iterator[OurSite]:
    """Yield a site on a new Slurm. Each call of sbatch adds a line to `calls` in its home."""
    with tempfile.TemporaryDirectory() as top, schedulers.cluster("slurm", **settings) as slurm:
        site = OurSite(Path(top), sections='\n[services.jobmanager-slurm]\nadapter = "slurm"\n')
        real, wrapper = shutil.which("sbatch", path=slurm.environment["PATH"]), Path(top, "sbatch")
        wrapper.write_text(f'#!/bin/sh\necho . >>{site.home}/calls\nexec {real} "$@"\n')
        wrapper.chmod(0o755)
        path = f"{top}:{Path(sys.executable).parent}:{slurm.environment['PATH']}"
        site.extra_environment = slurm.environment | {"PATH": path}
        with site:
            yield site


def on_slurm(site: OurSite, rounds: int) -> list[Row]:
    run = "gramway", "run", "-r", f"{site.address}/jobmanager-slurm", "--array", f"1-{SLURM_TASKS}"

    def native() -> None:
        """`sbatch --wait` would look at the array only every 32 seconds."""
        options = f"--array=1-{SLURM_TASKS}", "--output=/dev/null", "--wrap=/bin/true"
        job = command(site, "sbatch", "--parsable", *options)
        while command(site, "squeue", "--noheader", f"--jobs={job}"):
            time.sleep(0.5)

    ours, packed = timer(site, *run, "/bin/true"), timer(site, *run, "--pack", "100", "/bin/true")
    figures = in_turns(rounds, lambda: timed(native), ours, packed)
    if (calls := len((site.home / "calls").read_text().split())) != 3 * rounds:
        raise SystemExit(f"{3 * rounds} arrays took {calls} calls of sbatch.")
    version = command(site, "sinfo", "--version").split()[-1].rpartition(".")[0]
    work, peer = f"{SLURM_TASKS:,} tasks on Slurm {version}", "`sbatch --array`"
    return [
        Row(work, figures[0], figures[1], target=0.77, peer=peer),
        Row("The same with `--pack 100`", figures[0], figures[2], target=5, peer=peer),
    ]


def calls(site: OurSite, rounds: int) -> list[Row]:
    def check(results: Iterable[int]) -> None:
        if list(results) != list(range(CALLS)):
            raise SystemExit("An executor returned wrong results.")

    def ours() -> None:
        proxy, trust = site.environment()["X509_USER_PROXY"], site.settings.trust_folder
        with gramway.Executor(site.address, proxy=proxy, trust=trust, max_workers=SLOTS) as pool:
            check(pool.map(lambda number: number, range(CALLS)))

    def theirs() -> float:
        # This is its fast mode. By default it would start a Python for each call.
        with executorlib.SingleNodeExecutor(max_workers=SLOTS, block_allocation=True) as pool:
            list(pool.map(abs, range(SLOTS)))
            return timed(lambda: check(pool.map(lambda number: number, range(CALLS))))

    figures = in_turns(rounds, theirs, lambda: timed(ours))
    return [
        Row(
            f"`map` of {CALLS:,} calls on fork",
            figures[0],
            figures[1],
            target=1,
            peer="executorlib",
        )
    ]


def main(rounds: int = 3) -> int:
    if missing := schedulers.missing():
        raise SystemExit(f"This benchmark {missing}.")
    with tempfile.TemporaryDirectory() as top:
        os.environ["XDG_STATE_HOME"] = f"{top}/state"
        with OurSite(Path(top)) as site:
            rows = local_tasks(site, 2 * rounds + 1) + large_range(site, rounds)
            rows += calls(site, 2 * rounds + 1)
        for settings in ({"DEBIAN13": "1"}, {}):
            with slurm_site(**settings) as site:
                rows += on_slurm(site, rounds)
    print(HEAD, *rows, sep="\n")
    return 0 if all(row.is_met for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
