"""The failures that the checks report and that only root can cause."""

import os

import pytest

from support.checks import assert_failed_step, check
from support.harness import Harness
from support.processes import run


def test_check_reports_an_unknown_host_name(site):
    if os.geteuid():
        pytest.skip("needs root, for a network with no name server in it")
    assert_failed_step(
        check(site, "nowhere.invalid", prefix=["unshare", "--net"]),
        "name",
        "host nowhere.invalid not found",
    )


@pytest.fixture
def idle(tmp_path):
    return Harness(tmp_path / "idle")


def test_admin_check_reports_a_full_disk(idle):
    if os.geteuid():
        pytest.skip("needs root, to mount a small disk")
    idle.settings.state_folder.mkdir()
    script = 'mount -t tmpfs -o size=64k none "$1/state"; cat /dev/zero >"$1/state/x"'
    script += '; gramway admin check "$1"'
    assert_failed_step(
        run("unshare", "--mount", "sh", "-c", script, "sh", idle.folder), "store", "so full"
    )
