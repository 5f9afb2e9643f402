"""The crash test: many jobs run while the site's processes are killed at random.

    python -m bench.crashes [JOBS [KILLS [SEED]]]     with SLURM=1, on a real Slurm

With TOKENS=1 the user has no proxy. Their tokens last for 20 s, and their issuer is down from the
site's first fetch of its keys on.

Each job stages a file in and out, streams output, and exits with a code of its own. Its client
stays connected throughout. The test fails on any job that ran twice, was lost or had a wrong
outcome, and on any process, descriptor, port or folder that is left over.
"""

import os
import random
import sqlite3
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil

from clients.jobs.file_grants import FileAccess
from clients.jobs.requests import as_one_job
from clients.jobs.submission import JobPlan, Submission
from clients.transport.https_client import check_access
from clients.transport.retry import with_retries
from clients.transport.user import User
from gatekeeper.store.schema import FILE_NAME
from gram.errors import GramError
from gram.states import State
from gsi.files import write_private
from lab.issuer import LabIssuer, PublicCa, map_all, served_issuer
from lab.ours import OurSite
from lab.schedulers import cluster
from rsl.parser import parse
from rsl.tree import Boolean

CLIENTS = 8

_TOKEN_SECONDS = 20

_REQUEST = """&(directory="{work}")(executable=/bin/sh)
(arguments=-c "echo {number} >>runs; seq $(cat in{number}); sleep {pause}; echo end;
               mv in{number} out{number}; exit {code}")
(file_stage_in=($(GLOBUSRUN_GASS_URL)#"{work}/source{number}" in{number}))
(file_stage_out=(out{number} $(GLOBUSRUN_GASS_URL)#"{work}/back{number}"))
(file_clean_up=out{number})(two_phase={two_phase})"""


def plan_for(site: OurSite, request: Boolean, stdout: int, stderr: int) -> JobPlan:
    """Return the plan of `gramway run`, but for any thread, and with these descriptors."""
    files, consoles = FileAccess.NAMED, (stdout, stderr)
    return JobPlan(
        contact=site.contact, request=request, files=files, consoles=consoles, cancel_on=()
    )


def run_job(site: OurSite, user: User, work: Path, number: int, rng: random.Random) -> str | None:
    """Run one job, and return what went wrong, or None."""
    lines, code = rng.randrange(1, 20_000), rng.randrange(256)
    details = {"pause": rng.choice([0, 0, 0.05, 0.5]), "two_phase": rng.choice([0, 0, 60])}
    request = as_one_job(parse(_REQUEST.format(work=work, number=number, code=code, **details)))
    (work / f"source{number}").write_text(str(lines))
    with tempfile.TemporaryFile() as out:
        try:
            with Submission(
                user, plan_for(site, request, out.fileno(), out.fileno())
            ) as submission:
                with_retries(submission.submit)  # A user would also retry while the site is down.
                status = submission.follow()
        except GramError as error:
            return f"lost: {error}"
        out.seek(0)
        output = out.read().decode()
    if (status.state, status.exit_code) != (State.DONE, code):
        return f"wrong outcome: {status}"
    if output != "".join(f"{line}\n" for line in range(1, lines + 1)) + "end\n":
        return "wrong output"
    return None if (work / f"back{number}").read_text() == str(lines) else "wrong file"


def kill_one(site: OurSite, rng: random.Random) -> str | None:
    """Kill a random process of the site. Return its kind, or None if there was none to kill."""
    (kind,) = rng.choices(["manager", "gatekeeper", "launcher", "all"], weights=[5, 3, 1, 1])
    if kind in ("launcher", "all"):
        site.kill() if kind == "all" else site.launcher.kill()
        site.stop()
        site.start()
        return kind
    if candidates := site.managers() if kind == "manager" else site.processes("gatekeeper"):
        with suppress(psutil.NoSuchProcess):
            rng.choice(candidates).kill()
            return kind
    return None


def kill_throughout(
    site: OurSite, jobs: list[Future[str | None]], count: int, rng: random.Random
) -> Counter[str]:
    kills: Counter[str] = Counter()
    marks = sorted(rng.sample(range(len(jobs) - 2 * CLIENTS), count))
    for mark in marks:
        wait([jobs[mark]])
        time.sleep(rng.uniform(0, 0.1))  # The kill should hit any step of the other jobs.
        while not (kind := kill_one(site, rng)):
            pass
        kills[kind] += not jobs[-1].done()
    return kills


def leftovers(site: OurSite, descriptors: int) -> list[str]:
    gatekeeper, leaks = site.gatekeeper(), []
    expected = {os.getpid(), site.launcher.pid, gatekeeper.pid}
    for process in psutil.process_iter(["cmdline"]):
        command_line = " ".join(process.info["cmdline"] or ())
        with suppress(psutil.Error):
            is_ours = str(site.folder) in command_line or str(site.folder) in str(process.environ())
            leaks += [f"process {command_line}"] if is_ours and process.pid not in expected else []
    if gatekeeper.num_fds() > descriptors:
        leaks.append(f"{gatekeeper.num_fds() - descriptors} descriptors")
    usual_ports = 1 if site.settings.issuers else 2  # Only a proxy's owner gets a job port.
    if len(ports := gatekeeper.net_connections()) != usual_ports:
        leaks.append(f"sockets {ports}")
    return leaks + [f"folder {path}" for path in site.settings.jobs_folder.iterdir()]


def wait_until_clean(check: Callable[[], list[str]], seconds: float = 30) -> list[str]:
    """Repeat `check` until it finds nothing or time runs out. Clean-up sends no event."""
    deadline = time.monotonic() + seconds
    while (problems := check()) and time.monotonic() < deadline:
        time.sleep(0.5)
    return problems


@contextmanager
def token_user(site: OurSite, issuer: LabIssuer) -> Iterator[User]:
    """Yield a user whose token a thread keeps replacing, as an agent does."""
    file, done = site.home / "token", threading.Event()

    def renew() -> None:
        token = issuer.token(f"https://{site.address}", exp=time.time() + _TOKEN_SECONDS)
        write_private(file, token.encode())

    def keep_renewing() -> None:
        while not done.wait(_TOKEN_SECONDS / 4):
            renew()

    renew()
    with ThreadPoolExecutor(1) as agent:
        agent.submit(keep_renewing)
        try:
            yield User.from_environment(site.settings.trust_folder, file)
        finally:
            done.set()


@contextmanager
def site_and_user() -> Iterator[tuple[OurSite, User]]:
    if not os.environ.get("TOKENS"):
        with crash_site() as site:
            yield site, site.user()
        return
    with ExitStack() as stack:
        ca = PublicCa(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        issuer = stack.enter_context(served_issuer(ca))
        site = stack.enter_context(crash_site(issuer.section(f'ca_file = "{ca.file}"') + map_all()))
        user = stack.enter_context(token_user(site, issuer))
        check_access(user, site.contact)
        issuer.is_down = True
        yield site, user


@contextmanager
def crash_site(sections: str = "") -> Iterator[OurSite]:
    with ExitStack() as stack:
        site = OurSite(Path(stack.enter_context(tempfile.TemporaryDirectory())), sections=sections)
        if os.environ.get("SLURM"):
            site.extra_environment = stack.enter_context(cluster("slurm")).environment
            text = (file := site.folder / "gramway.toml").read_text()
            file.write_text(text.replace('adapter = "fork"', 'adapter = "slurm"'))
        yield stack.enter_context(site)


def main(count: int = 2000, kill_count: int = 220, seed: int = 1) -> int:
    rng, start = random.Random(seed), time.monotonic()
    with site_and_user() as (site, user):
        work = site.home
        errors = [run_job(site, user, work, 0, random.Random(seed))]
        wait_until_clean(lambda: leftovers(site, sys.maxsize))
        descriptors = site.gatekeeper().num_fds()
        with ThreadPoolExecutor(CLIENTS) as pool:
            jobs = [
                pool.submit(run_job, site, user, work, number, random.Random(rng.random()))
                for number in range(1, count)
            ]
            kills = kill_throughout(site, jobs, kill_count, rng)
        errors += [job.result() for job in jobs]
        left = wait_until_clean(partial(leftovers, site, descriptors))
        runs = Counter((work / "runs").read_text().split())
        with closing(sqlite3.connect(site.settings.state_folder / FILE_NAME)) as store:
            (stored,) = store.execute("SELECT count(*) FROM jobs").fetchone()
        problems: dict[str, Sequence[object]] = {
            "run twice": [number for number, times in runs.items() if times > 1],
            "never run": [number for number in range(count) if str(number) not in runs],
            "stored twice": [stored - count] if stored != count else [],
            "lost or wrong": [f"{n}: {error}" for n, error in enumerate(errors) if error],
            "left over": left,
            "tracebacks in the log": [
                line for line in site.log.read_text().splitlines() if "Traceback" in line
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
