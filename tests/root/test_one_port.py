"""Our commands in a separate network, from which only the gatekeeper's port can be reached."""

import os
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest

from lab.ours import SYSTEM_PATH
from support.cases import cases, run_case
from support.processes import Process, eventually, run


@pytest.fixture(scope="module")
def in_network(common_site, tmp_path_factory):
    """Yield the prefix that runs a command in the network. Two socats forward the port into it."""
    if os.geteuid() or not all(shutil.which(name, path=SYSTEM_PATH) for name in ("socat", "ip")):
        pytest.skip("needs root, ip and socat")
    port, folder = common_site.contact.port, tmp_path_factory.mktemp("bridge")
    outer = ["socat", "UNIX-LISTEN:bridge,fork", f"TCP4:127.0.0.1:{port},nodelay"]
    inner = f"socat TCP4-LISTEN:{port},bind=127.0.0.1,fork,nodelay,backlog=64 UNIX:bridge"
    with ExitStack() as stack:
        for command in (outer, ["unshare", "-n", "sh", "-c", f"ip link set lo up; exec {inner}"]):
            started = Process(command, cwd=folder, env={"PATH": SYSTEM_PATH})
            stack.enter_context(started)
            stack.callback(started.terminate)
        eventually(lambda: Path(f"/proc/{started.pid}/comm").read_text() == "socat\n")
        prefix = ["nsenter", f"--net=/proc/{started.pid}/ns/net"]
        ping = [*prefix, "globusrun", "-a", "-r", common_site.address]
        eventually(lambda: run(*ping, env=common_site.environment()).returncode == 0)
        yield prefix


@pytest.mark.parametrize("case", cases("jobs.jsonl"), ids=lambda case: case["name"])
def test_each_recorded_case_works_through_one_port(site, in_network, case):
    run_case(case, site.environment(), in_network)


def test_staging_through_one_port_works_over_https_but_not_over_gram(site, in_network):
    Path("in").write_text("b\na\n")
    command = [
        *in_network,
        "gramway",
        "run",
        "--in",
        "in",
        "--out",
        "out",
        "/usr/bin/sort",
        "-oout",
        "in",
    ]
    assert site.command(*command, env={"GRAMWAY_PROTOCOL": "gram"}).returncode == 135
    assert site.command(*command).returncode == 0
    assert Path("out").read_text() == "a\nb\n"
