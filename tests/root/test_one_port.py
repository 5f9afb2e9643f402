"""Our commands from a network of their own, whose one way out leads to the gatekeeper's port."""

import os
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest

from lab.ours import SYSTEM_PATH
from support.cases import cases, run_case
from support.processes import Process, eventually, run


@pytest.fixture(scope="module")
def inside(common_site, tmp_path_factory):
    """A prefix for commands. Two socats carry the port over a socket in the file system."""
    if os.geteuid() or not all(shutil.which(each, path=SYSTEM_PATH) for each in ("socat", "ip")):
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
def test_cases(site, inside, case):
    run_case(case, site.environment(), inside)


def test_staging_works_there_and_would_not_over_gram(site, inside):
    Path("in").write_text("b\na\n")
    command = [
        *inside,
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
