"""The sites that `speed` compares, and helpers for timing them."""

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
from lab.issuer import LabIssuer
from lab.network import inside
from lab.ours import OurSite


@dataclass(frozen=True)
class Client:
    """The stock commands or gramway's, with the site that they call."""

    address: str
    environment: dict[str, str]

    def run(self, *command: str | Path) -> str:
        return subprocess.check_output(
            command, env=self.environment, stdin=subprocess.DEVNULL, text=True
        )

    def timed(self, *command: str | Path, runs_a_job: bool = True) -> Callable[[], float]:
        """Return a function that runs a command, discards its output and returns milliseconds."""

        def call() -> None:
            nowhere = subprocess.DEVNULL
            subprocess.run(command, env=self.environment, stdin=nowhere, stdout=nowhere, check=True)

        def measure() -> float:
            if runs_a_job and self.address == stock.ADDRESS:
                time.sleep(random.random())  # Avoid a fixed phase with the stock site's poll.
            return milliseconds(call)

        return measure


@dataclass(frozen=True)
class Rig:
    """The running sites and the clients that a benchmark uses."""

    top: Path
    site: OurSite
    issuer: LabIssuer  # The site takes its tokens.
    stock: Client
    stock_at_ours: Client
    ours: Client
    by_token: Client  # These are gramway's commands too, for a user who has no proxy.
    library: gramway.Site
    driver: Path
    ssh: list[str]


@contextmanager
def new_rig() -> Iterator[Rig]:
    """Start all sites in the stock site's network, which is tuned in the stock site's favour."""
    with ExitStack() as stack:
        top = stack.enter_context(schedulers.open_folder("speed-"))
        theirs = stack.enter_context(stock.StockSite())
        stack.enter_context(inside(theirs.account))
        issuer = LabIssuer()
        site = stack.enter_context(OurSite(top, sections=issuer.settings(top)))
        sshd = stack.enter_context(schedulers.sshd(uses_pam=False))
        ssh = ["ssh", "-F", "none", "-p", str(sshd.port), "-l", theirs.account]
        ssh += ["-i", str(key := top / "key"), "-o", f"UserKnownHostsFile={sshd.known_hosts}"]
        key.touch(0o600)
        key.write_bytes(sshd.client_key.read_bytes())
        subprocess.run(
            ["/usr/sbin/usermod", "-p", "*", "-s", "/bin/sh", theirs.account], check=True
        )
        token = issuer.token(f"https://{site.address}")
        token_variables = {"X509_USER_PROXY": str(top / "no-proxy"), "BEARER_TOKEN": token}
        yield Rig(
            top=top,
            site=site,
            issuer=issuer,
            stock=Client(stock.ADDRESS, theirs.environment()),
            stock_at_ours=Client(site.address, site.environment(stock=True)),
            ours=Client(site.address, site.environment()),
            by_token=Client(site.address, site.environment() | token_variables),
            library=stack.enter_context(connect(site)),
            driver=_build_driver(top),
            ssh=ssh,
        )


def connect(site: OurSite, user: str = "user") -> gramway.Site:
    environment = site.environment(user)
    return gramway.connect(
        site.address, proxy=environment["X509_USER_PROXY"], trust=environment["X509_CERT_DIR"]
    )


def _build_driver(top: Path) -> Path:
    command = ["pkg-config", "--cflags", "--libs", "globus-gram-client", "globus-common"]
    flags = shlex.split(subprocess.check_output(command, text=True))
    source, program = Path(__file__).with_name("driver.c"), top / "driver"
    subprocess.run(["cc", "-O2", "-o", program, source, *flags], check=True)
    return program


def milliseconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return (time.perf_counter() - start) * 1000


def interleave(runs: int, *works: Callable[[], float], warm_ups: int = 1) -> list[list[float]]:
    """Return each function's measurements. They alternate, so a drift in speed affects all."""
    rounds = [[work() for work in works] for _ in range(warm_ups + runs)]
    return [list(values) for values in zip(*rounds[warm_ups:], strict=True)]


def site_cpu_seconds() -> float:
    """Return the machine's CPU time, without this process and the commands that it has run.

    This includes even a site's shortest processes, and the kernel's work for them.
    """
    machine, ours = psutil.cpu_times(), os.times()
    unused = machine.idle + machine.iowait + machine.steal
    return time.monotonic() * (os.cpu_count() or 1) - unused - sum(ours[:4])


def await_idle() -> None:
    """Poll until the machine is idle, so that no site is measured while another is busy."""
    for _ in range(120):
        before = site_cpu_seconds()
        time.sleep(0.5)
        if site_cpu_seconds() - before < 0.05:
            return
    raise SystemExit("The machine is busy with something else.")
