"""The crash test for arrays: many of them run while the site's processes are killed at random.

    python -m bench.array_crashes [ARRAYS [KILLS [SEED]]]     with SLURM=1, on a real Slurm

Each task gets a file of its own, prints lines, makes a result, and may fail. Its client streams the
output and fetches results as tasks end. The test fails on any task that ran twice or never, on any
wrong outcome, output or result, and on any process or folder that is left over.
"""

import itertools
import os
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path

from bench.crashes import crash_site, kill_one, leftovers, plan_for, wait_until_clean
from clients.jobs.defaults import with_defaults
from clients.jobs.https_job import HttpsJob
from clients.jobs.requests import as_one_job
from clients.jobs.submission import Submission
from clients.jobs.tasks import tasks_of
from clients.results import pending
from clients.results.fetch import EarlyFetcher, FetchOptions, fetch_results
from clients.results.plan import OutputPlan
from clients.transport.https_client import HttpsClient
from clients.transport.retry import with_retries
from gram.errors import GramError
from lab.ours import OurSite
from rsl.parser import parse
from rsl.tree import Boolean

CLIENTS = 3

_REQUEST = """&(executable=/bin/sh)(array="0-{last}{limit}")(pack={pack})
(arguments=-c "echo $0 >>'{work}/runs'; seq -f $0:%g $(cat in); sleep {pause}; cp in out-$0;
               exit $(($0 % 7))" {{}})
(file_stage_in=($(GLOBUSRUN_GASS_URL)#"{work}/in-{{}}" in))(results=out-{{}})"""


def run_array(site: OurSite, work: Path, rng: random.Random, size: int) -> list[str]:
    """Run one array in the new folder `work`, and return what went wrong."""
    work.mkdir()
    lines = [rng.choice([0, 1, 30, 3000]) for _ in range(size)]
    for index, count in enumerate(lines):
        (work / f"in-{index}").write_text(str(count))
    details = {"limit": rng.choice(["", "%3"]), "pack": rng.choice([1, 4, size])}
    text = _REQUEST.format(work=work, last=size - 1, pause=rng.choice([0, 0.05]), **details)
    try:
        job, output = _run(site, with_defaults(as_one_job(parse(text))), work)
        codes = with_retries(lambda: [task.exit_code for task in tasks_of(job)])
        with_retries(job.clean)
    except GramError as error:
        return [f"lost: {error}"]
    runs = Counter((work / "runs").read_text().split())
    printed = [[f"{index}:{n + 1}" for n in range(count)] for index, count in enumerate(lines)]
    # The output of each task must be whole, so a stable sort by task restores it.
    checks = {
        "run twice": max(runs.values()) == 1,
        "never run": len(runs) == size,
        "wrong outcome": codes == [index % 7 for index in range(size)],
        "wrong output": sorted(output.split(), key=lambda line: int(line.partition(":")[0]))
        == [line for task in printed for line in task],
        "wrong results": {path.name: path.read_text() for path in work.glob("out-*")}
        == {f"out-{index}": str(count) for index, count in enumerate(lines)},
    }
    return [name for name, has_passed in checks.items() if not has_passed]


def _run(site: OurSite, request: Boolean, work: Path) -> tuple[HttpsJob, str]:
    """Do what `gramway run` does, and return the job and its output."""
    with tempfile.TemporaryFile("w+") as out:
        plan = plan_for(site, request, out.fileno(), sys.stderr.fileno())
        with Submission(site.user(), plan) as submission:
            outputs = OutputPlan.of(request, work)
            with_retries(submission.submit)  # A user would also retry while the site is down.
            assert outputs
            job = HttpsJob(HttpsClient(site.user(), site.contact), submission.job.contact)
            pending.save(job.contact, outputs)
            submission.follow(watcher_for=lambda _: EarlyFetcher(job, print).update)
        with_retries(job.status)
        if error := fetch_results(job, FetchOptions(is_attached=True)).error:
            raise error
        out.seek(0)
        return job, out.read()


def run_campaign(
    site: OurSite, count: int, size: int, kill_count: int, seed: int
) -> tuple[list[str], Counter[str]]:
    """Run at least `count` arrays, and more until the kills are over. Return problems and kills."""
    rng, kills, problems = random.Random(seed), Counter[str](), list[str]()
    numbers = itertools.count()

    def run_arrays() -> None:
        while (number := next(numbers)) < count or kills.total() < kill_count:
            work = site.home / f"array{number}"
            errors = run_array(site, work, random.Random(f"{seed} {number}"), size)
            problems.extend(f"array {number}: {error}" for error in errors)

    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(run_arrays) for _ in range(CLIENTS)]
        while kills.total() < kill_count and wait(clients, rng.uniform(0.2, 1.2)).not_done:
            if kind := kill_one(site, rng):
                kills[kind] += 1
    for client in clients:
        client.result()
    problems += wait_until_clean(partial(leftovers, site, sys.maxsize))
    problems += [f"folder {path}" for path in site.home.glob("gramway-jobs/*")]
    return problems + [
        line for line in site.log.read_text().splitlines() if "Traceback" in line
    ], kills


def main(count: int = 200, kill_count: int = 200, seed: int = 1) -> int:
    start, size = time.monotonic(), 20 if os.environ.get("SLURM") else 100
    with crash_site() as site:
        os.environ["XDG_STATE_HOME"] = str(site.home / "state")
        problems, kills = run_campaign(site, count, size, kill_count, seed)
        arrays = len(list(site.home.glob("array*")))
    seconds = time.monotonic() - start
    print(f"{arrays} arrays of {size} tasks and {kills.total()} kills in {seconds:.0f} s")
    print(f"  kills: {dict(kills)}")
    print(f"  problems: {len(problems)}", *problems[:20], sep="\n    ")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
