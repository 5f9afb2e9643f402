"""One request at three sites, each in a network of its own: fork, a real Slurm, and fork."""

import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest

from lab import schedulers, stock
from lab.network import Network, entering
from support.clusters import QUICK, section
from support.harness import Harness
from support.processes import Pipe, Process, eventually
from support.rsl import q

pytestmark = [pytest.mark.timeout(180), pytest.mark.xdist_group("three sites")]

# Each process shares its address, connects directly to the next process, and accepts a connection.
RING = """
import os, pathlib, socket, subprocess
from gramway import peers
pathlib.Path(f"started.{peers.rank()}").touch()
address = subprocess.check_output("ip -o -4 address show eth0", shell=True, text=True).split()[3]
listener = socket.create_server((address.split("/")[0], 0))
places = [text.split() for text in peers.exchange("%s %d" % listener.getsockname())]
host, port = places[(peers.rank() + 1) % peers.size()]
socket.create_connection((host, int(port))).sendall(os.environb[b"GRAMWAY_SUBJOB_LABEL"])
connection, (caller, _) = listener.accept()
print(peers.rank(), "heard", connection.recv(99).decode(), "from", caller, flush=True)
peers.barrier()
"""
# This client stops just before or just after its last check of the subjobs, until it reads a line.
STEPWISE = """
import sys, gramway
from clients.coallocation import coallocator
name = "_check_and_decide" if sys.argv[2] == "before" else "_decide"
step = getattr(coallocator.Coallocator, name)
def stop(*arguments):
    input("stopped\\n")
    return step(*arguments)
setattr(coallocator.Coallocator, name, stop)
with gramway.coallocate(sys.argv[1]) as request:
    print(request.wait(), *(sub.reason for sub in request.subjobs.values()), sep="\\n")
"""


class Grid:
    def __init__(self, stack):
        self.network = stack.enter_context(Network())
        top = stack.enter_context(schedulers.open_folder("grid-"))
        self.sites = {}
        for name in ("east", "middle", "west"):
            enter = entering(namespace := self.network.new_namespace())
            address, service = self.network.join(namespace), {"adapter": "fork"}
            if name == "middle":
                self.slurm = stack.enter_context(schedulers.cluster("slurm", enter))
                self.nodes = self.network.join(self.slurm.namespace)
                service = {
                    "adapter": "slurm",
                    "command_environment": self.slurm.environment,
                    **QUICK,
                }
            self.sites[name] = Harness(
                top / name, "cancel_grace_seconds = 1", enter, sections=section("it", **service)
            )
            self.sites[name].move_to(address)
        self.home = self.sites["east"]
        for site in self.sites.values():
            site.let_in(self.home)
            stack.enter_context(site)

    def request(self, program="(executable=/bin/touch)(arguments=started)", outside="", **more):
        subjobs = "".join(
            f"(&(resourceManagerContact={site.address}/it)(label={name}){more.get(name, '')})"
            for name, site in self.sites.items()
        )
        return f"&{program}(directory={q(Path.cwd())}){outside}(+{subjobs})"

    def spawn(self, *command):
        pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
        return self.home.spawn(*self.network.enter, *command, **pipes)

    @contextmanager
    def full_queue(self):
        command = [
            "sbatch",
            "--parsable",
            "--exclusive",
            "-N3",
            "-o/dev/null",
            "--wrap",
            "sleep 600",
        ]
        blocker = self.slurm.run(*command).strip()
        eventually(lambda: self.queue() == ["RUNNING"])
        try:
            yield
        finally:
            self.slurm.run("scancel", blocker)

    def queue(self):
        return sorted(self.slurm.run("squeue", "-h", "-o%T").split())

    def scripts_at(self, site):
        folder = str(self.sites[site].settings.jobs_folder)
        lines = (process.info["cmdline"] or () for process in psutil.process_iter(["cmdline"]))
        return [line for line in lines if any(folder in word for word in line)]

    def read_until(self, client, *lines):
        awaited = set(lines)
        while awaited:
            line = client.stdout.readline()
            assert line, client.stderr.read()
            awaited.discard(line.strip())

    def await_all_but_slurm(self, client):
        self.read_until(client, "east: CHECKED_IN", "west: CHECKED_IN")
        eventually(lambda: self.queue() == ["PENDING", "RUNNING"])
        assert self.scripts_at("east")

    def check_nothing_is_left(self, queue=()):
        eventually(lambda: self.queue() == list(queue))
        for name, site in self.sites.items():
            eventually(lambda name=name: not self.scripts_at(name))
            eventually(lambda site=site: not list(site.settings.jobs_folder.glob("*/proxy")))
            site.check_log()


@pytest.fixture(scope="module")
def grid():
    if missing := schedulers.missing():
        pytest.skip(missing)
    with ExitStack() as stack:
        yield Grid(stack)


def started():
    return list(Path().glob("started*"))


def test_no_program_starts_while_slurm_is_full_and_later_all_exchange_messages(grid):
    program = f"(executable={sys.executable})(arguments=-c {q(RING)})"
    rsl = grid.request(program, "(lease=2)(stdout=heard)", middle="(count=2)(host_count=2)")
    with grid.full_queue():
        client = grid.spawn("globusrun", rsl)
        grid.await_all_but_slurm(client)
        with pytest.raises(subprocess.TimeoutExpired):
            client.wait(3)  # This is longer than a lease.
        assert not started()
    assert (client.communicate()[1], client.returncode) == ("", 0)
    east, west = (grid.sites[name].settings.host for name in ("east", "west"))
    assert sorted(Path("heard").read_text().splitlines()) == [
        f"0 heard west from {west}",
        f"1 heard east from {east}",
        f"2 heard middle from {grid.nodes}",
        f"3 heard middle from {grid.nodes}",
    ]
    grid.check_nothing_is_left()


@pytest.mark.parametrize(
    ("mistake", "status", "message"),
    [
        ({"west": "(count=x)"}, 14, "west: count is"),
        ({"middle": "(queue=absent)"}, 17, "middle failed: Slurm refused the job"),
        ({"west": "(executable=/absent)"}, 5, "west failed: the executable /absent"),
    ],
)
def test_a_refusal_leaves_nothing_at_any_site(grid, mistake, status, message):
    client = grid.spawn("globusrun", grid.request(**mistake))
    assert (message in client.communicate()[1], client.returncode) == (True, status)
    grid.check_nothing_is_left()
    assert not started()


@pytest.mark.parametrize(
    ("outside", "signum", "status"),
    [
        ("(barrier_timeout=0.08)", None, 111),
        ("", signal.SIGINT, 8),
        ("(lease=2)", signal.SIGKILL, -9),
    ],
    ids=["a time-out", "Ctrl-C", "a killed client"],
)
def test_a_time_out_or_a_killed_client_leaves_nothing_at_any_site(grid, outside, signum, status):
    with grid.full_queue():
        client = grid.spawn("globusrun", grid.request(outside=outside))
        grid.await_all_but_slurm(client)
        signum and client.send_signal(signum)
        stderr = client.communicate()[1]
        assert client.returncode == status, stderr
        assert signum or "middle timed out before reaching the barrier" in stderr
        grid.check_nothing_is_left(queue=["RUNNING"])
    assert not started()


def test_a_request_continues_after_sites_restart_at_the_barrier_or_the_release(grid):
    client = grid.spawn(sys.executable, "-c", STEPWISE, grid.request(), "after")
    grid.read_until(client, "stopped")
    east, middle = grid.sites["east"], grid.sites["middle"]
    middle.kill(), middle.start(), east.kill()
    assert not started()
    print(file=client.stdin, flush=True)
    eventually(started)  # the others have been released
    east.start()
    assert client.communicate() == ("0\nNone\nNone\nNone\n", "")
    grid.check_nothing_is_left()


def test_no_program_starts_if_a_site_has_gone_down_since_it_checked_in(grid):
    client = grid.spawn(sys.executable, "-c", STEPWISE, grid.request(outside="(lease=1)"), "before")
    grid.read_until(client, "stopped")
    grid.sites["west"].kill()
    status, *_, west = client.communicate("\n")[0].splitlines()
    grid.sites["west"].start()
    assert (status, "it was lost before the release" in west) == ("12", True)
    grid.check_nothing_is_left()
    assert not started()


def test_a_release_that_cannot_reach_a_site_fails_and_cancels_the_rest(grid):
    program = '(executable=/bin/sh)(arguments=-c "touch started.$GRAMWAY_SUBJOB_LABEL; sleep 600")'
    client = grid.spawn(sys.executable, "-c", STEPWISE, grid.request(program, "(lease=2)"), "after")
    grid.read_until(client, "stopped")
    grid.sites["west"].kill()
    status, east, _, west = client.communicate("\n")[0].splitlines()
    assert (status, east) == ("12", "it was cancelled with the rest")
    assert "the release did not reach its site" in west
    grid.sites["west"].start()
    grid.check_nothing_is_left()
    assert sorted(path.suffix for path in started()) == [".east", ".middle"]


def test_a_multi_request_can_include_a_stock_site():
    if missing := stock.missing_for_site():
        pytest.skip(missing)
    with (
        stock.StockSite() as stock_site,
        schedulers.open_folder("mixed-") as top,
        Harness(top / "it", "fork_slots = 1", stock_site.enter) as site,
    ):
        top.chmod(0o777)
        site.let_in_others(stock_site.folder / "certificates", "/O=Lab/CN=Lab User")
        environment = stock_site.environment() | {"PATH": site.environment()["PATH"]}
        script = f"touch {top}/started.$0; echo $GLOBUS_DUROC_SUBJOB_INDEX"

        def request(program="/bin/sh"):
            subjobs = (
                f"(&(resourceManagerContact={site.address})(label=new)(executable={program}))"
                f"(&(resourceManagerName={stock.ADDRESS})(label=old)(subjobStartType=strict-barrier))"
            )
            shared = f"(executable=/bin/sh)(arguments=-c {q(script)} $(LOGNAME))(lease=3)"
            command = [*stock_site.enter, "globusrun", "-o", "-prefix", f"&{shared}(+{subjobs})"]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            return Process(command, env=environment, **pipes)

        refused = request("/absent")
        assert "old: failed, because it was cancelled with the rest" in refused.communicate()[1]
        go = Pipe("go")
        site.command(*stock_site.enter, "gramway", "submit", "/bin/cat", go.path, check=True)
        client = request()  # This request has to wait for our site's only slot.
        with pytest.raises(subprocess.TimeoutExpired):
            client.wait(7)  # stock's own wait for a commit is no longer than a lease
        assert not list(top.glob("started*"))
        go.send()
        output, stderr = client.communicate()
        assert (sorted(output.splitlines()), stderr) == (["new: 0", "old: 1"], "")
