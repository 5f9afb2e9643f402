"""The sites that `speed` compares, and the means of timing them."""

import os
import random
import shlex
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

import gramway
from lab import schedulers, stock
from lab.network import inside
from lab.ours import OurSite


@dataclass(frozen=True)
class Client:
    """Debian's commands or ours, and the site that they call."""

    address: str
    environment: dict[str, str]

    def run(self, *words: str | Path) -> str:
        return subprocess.check_output(
            words, env=self.environment, stdin=subprocess.DEVNULL, text=True
        )

    def timed(self, *words: str | Path, runs_a_job: bool = True) -> Callable[[], float]:
        """In milliseconds, with its output thrown away."""

        def call() -> None:
            nowhere = subprocess.DEVNULL
            subprocess.run(words, env=self.environment, stdin=nowhere, stdout=nowhere, check=True)

        def measure() -> float:
            if runs_a_job and self.address == stock.ADDRESS:
                time.sleep(random.random())  # or we would keep step with its poll for ended jobs
            return milliseconds(call)

        return measure


@dataclass(frozen=True)
class Rig:
    top: Path
    site: OurSite
    stock: Client
    stock_at_ours: Client
    ours: Client
    library: gramway.Site
    driver: Path
    ssh: list[str]


@contextmanager
def rig() -> Iterator[Rig]:
    """All in the stock site's network, which has the tuning that suits stock best."""
    with ExitStack() as stack:
        top = stack.enter_context(schedulers.open_folder("speed-"))
        theirs = stack.enter_context(stock.StockSite())
        stack.enter_context(inside(theirs.account))
        site = stack.enter_context(OurSite(top))
        sshd = stack.enter_context(schedulers.sshd(uses_pam=False))
        ssh = ["ssh", "-F", "none", "-p", str(sshd.port), "-l", theirs.account]
        ssh += ["-i", str(key := top / "key"), "-o", f"UserKnownHostsFile={sshd.known_hosts}"]
        key.touch(0o600)
        key.write_bytes(sshd.client_key.read_bytes())
        subprocess.run(
            ["/usr/sbin/usermod", "-p", "*", "-s", "/bin/sh", theirs.account], check=True
        )
        yield Rig(
            top=top,
            site=site,
            stock=Client(stock.ADDRESS, theirs.environment()),
            stock_at_ours=Client(site.address, site.environment(stock=True)),
            ours=Client(site.address, site.environment()),
            library=stack.enter_context(connect(site)),
            driver=_build_driver(top),
            ssh=ssh,
        )


def connect(site: OurSite, user: str = "user") -> gramway.Site:
    given = site.environment(user)
    return gramway.connect(
        site.address, proxy=given["X509_USER_PROXY"], trust=given["X509_CERT_DIR"]
    )


def _build_driver(top: Path) -> Path:
    asked = ["pkg-config", "--cflags", "--libs", "globus-gram-client", "globus-common"]
    flags = shlex.split(subprocess.check_output(asked, text=True))
    source, program = Path(__file__).with_name("driver.c"), top / "driver"
    subprocess.run(["cc", "-O2", "-o", program, source, *flags], check=True)
    return program


def milliseconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return (time.perf_counter() - start) * 1000


def in_turns(runs: int, *works: Callable[[], float], warm_ups: int = 1) -> list[list[float]]:
    """The figures of each. Taking turns lets drift in the machine's speed hit all alike."""
    rounds = [[work() for work in works] for _ in range(warm_ups + runs)]
    return [list(each) for each in zip(*rounds[warm_ups:], strict=True)]


def others_cpu_seconds() -> float:
    """All that the machine has spent, but on this process and the commands that it has run.

    So it misses no process of a site's, however short-lived, nor the kernel's work for them.
    """
    machine, ours = psutil.cpu_times(), os.times()
    unused = machine.idle + machine.iowait + machine.steal
    return time.monotonic() * (os.cpu_count() or 1) - unused - sum(ours[:4])


def await_quiet() -> None:
    """Neither site may be measured while the other is busy. No event tells of that."""
    for _ in range(120):
        before = others_cpu_seconds()
        time.sleep(0.5)
        if others_cpu_seconds() - before < 0.05:
            return
    raise SystemExit("The machine is busy with something else.")
