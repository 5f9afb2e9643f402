"""The crash campaign: many jobs, with the site's processes killed at random all the while.

    python -m bench.crashes [JOBS [KILLS [SEED]]]     with SLURM=1, on a real Slurm

Each job stages a file in and out, streams output, and exits with a code of its own. Its client
stays with it throughout. The campaign fails on any job that ran twice, was lost or had a wrong
outcome, and on any process, descriptor, port or folder that is left over.
"""

import os
import random
import sqlite3
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil

from clients.jobs.file_grants import Files
from clients.jobs.requests import as_one_job
from clients.jobs.submission import Plan, Submission
from clients.transport.retry import patiently
from clients.transport.user import User
from gatekeeper.store.schema import FILE_NAME
from gram.errors import GramError
from gram.states import State
from lab.ours import OurSite
from lab.schedulers import cluster
from rsl.parser import parse

CLIENTS = 8

_REQUEST = """&(directory="{work}")(executable=/bin/sh)
(arguments=-c "echo {number} >>runs; seq $(cat in{number}); sleep {pause}; echo end;
               mv in{number} out{number}; exit {code}")
(file_stage_in=($(GLOBUSRUN_GASS_URL)#"{work}/source{number}" in{number}))
(file_stage_out=(out{number} $(GLOBUSRUN_GASS_URL)#"{work}/back{number}"))
(file_clean_up=out{number})(two_phase={two_phase})"""


def run_job(site: OurSite, user: User, work: Path, number: int, dice: random.Random) -> str | None:
    """Returns what went wrong, if anything did."""
    lines, code = dice.randrange(1, 20_000), dice.randrange(256)
    details = {"pause": dice.choice([0, 0, 0.05, 0.5]), "two_phase": dice.choice([0, 0, 60])}
    request = as_one_job(parse(_REQUEST.format(work=work, number=number, code=code, **details)))
    (work / f"source{number}").write_text(str(lines))
    with tempfile.TemporaryFile() as out:
        consoles = (out.fileno(), out.fileno())
        plan = Plan(
            contact=site.contact,
            request=request,
            files=Files.NAMED,
            consoles=consoles,
            cancel_on=(),
        )
        try:
            with Submission(user, plan) as submission:
                patiently(submission.submit)  # as a user would, when told that the site is down
                status = submission.follow()
        except GramError as error:
            return f"lost: {error}"
        out.seek(0)
        shown = out.read().decode()
    if (status.state, status.exit_code) != (State.DONE, code):
        return f"wrong outcome: {status}"
    if shown != "".join(f"{line}\n" for line in range(1, lines + 1)) + "end\n":
        return "wrong output"
    return None if (work / f"back{number}").read_text() == str(lines) else "wrong file"


def kill_one(site: OurSite, dice: random.Random) -> str | None:
    """Returns what was killed, if anything was there to kill."""
    (kind,) = dice.choices(["manager", "gatekeeper", "launcher", "all"], weights=[5, 3, 1, 1])
    if kind in ("launcher", "all"):
        site.kill() if kind == "all" else site.launcher.kill()
        site.stop()
        site.start()
        return kind
    if victims := site.managers() if kind == "manager" else site.processes("gatekeeper"):
        with suppress(psutil.NoSuchProcess):
            dice.choice(victims).kill()
            return kind
    return None


def kill_throughout(
    site: OurSite, jobs: list[Future[str | None]], wanted: int, dice: random.Random
) -> Counter[str]:
    kills: Counter[str] = Counter()
    marks = sorted(dice.sample(range(len(jobs) - 2 * CLIENTS), wanted))
    for mark in marks:
        wait([jobs[mark]])
        time.sleep(dice.uniform(0, 0.1))  # to land anywhere in other jobs' steps
        while not (kind := kill_one(site, dice)):
            pass
        kills[kind] += not jobs[-1].done()
    return kills


def leftovers(site: OurSite, descriptors: int) -> list[str]:
    gatekeeper, found = site.gatekeeper(), []
    expected = {os.getpid(), site.launcher.pid, gatekeeper.pid}
    for process in psutil.process_iter(["cmdline"]):
        words = " ".join(process.info["cmdline"] or ())
        with suppress(psutil.Error):
            is_ours = str(site.folder) in words or str(site.folder) in str(process.environ())
            found += [f"process {words}"] * (is_ours and process.pid not in expected)
    if gatekeeper.num_fds() > descriptors:
        found.append(f"{gatekeeper.num_fds() - descriptors} descriptors")
    if len(ports := gatekeeper.net_connections()) != 2:  # its own, and the one identity's
        found.append(f"sockets {ports}")
    return found + [f"folder {path}" for path in site.settings.jobs_folder.iterdir()]


def once_quiet(look: Callable[[], list[str]], seconds: float = 30) -> list[str]:
    """Clean-up comes after a job's end, and announces itself to nobody."""
    deadline = time.monotonic() + seconds
    while (found := look()) and time.monotonic() < deadline:
        time.sleep(0.5)
    return found


@contextmanager
def _site() -> Iterator[OurSite]:
    with ExitStack() as stack:
        site = OurSite(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        if os.environ.get("SLURM"):
            site.extra_environment = stack.enter_context(cluster("slurm")).environment
            text = (file := site.folder / "gramway.toml").read_text()
            file.write_text(text.replace('adapter = "fork"', 'adapter = "slurm"'))
        yield stack.enter_context(site)


def main(count: int = 2000, wanted_kills: int = 220, seed: int = 1) -> int:
    dice, start = random.Random(seed), time.monotonic()
    with _site() as site:
        user, work = site.user(), site.home
        faults = [run_job(site, user, work, 0, random.Random(seed))]
        once_quiet(lambda: leftovers(site, sys.maxsize))
        descriptors = site.gatekeeper().num_fds()
        with ThreadPoolExecutor(CLIENTS) as pool:
            jobs = [
                pool.submit(run_job, site, user, work, number, random.Random(dice.random()))
                for number in range(1, count)
            ]
            kills = kill_throughout(site, jobs, wanted_kills, dice)
        faults += [job.result() for job in jobs]
        left = once_quiet(partial(leftovers, site, descriptors))
        runs = Counter((work / "runs").read_text().split())
        with closing(sqlite3.connect(site.settings.state_folder / FILE_NAME)) as store:
            (stored,) = store.execute("SELECT count(*) FROM jobs").fetchone()
        problems: dict[str, Sequence[object]] = {
            "run twice": [number for number, times in runs.items() if times > 1],
            "never run": [number for number in range(count) if str(number) not in runs],
            "stored twice": [stored - count] * (stored != count),
            "lost or wrong": [f"{n}: {fault}" for n, fault in enumerate(faults) if fault],
            "left over": left,
            "crashes of our own": [
                x for x in site.log.read_text().splitlines() if "Traceback" in x
            ],
        }
    print(
        f"{count} jobs and {kills.total()} kills in {time.monotonic() - start:.0f} s: {dict(kills)}"
    )
    for name, cases in problems.items():
        print(f"  {name}: {len(cases)}", *cases[:5], sep="\n    ")
    return 1 if any(problems.values()) else 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
