"""PBS jobs on several hosts, with mock commands."""

import os
import signal
from pathlib import Path

import pytest

from clients.jobs.handle import wait_for_end
from support.clusters import section
from support.fakes import mock_pbs
from support.gram import output_of
from support.processes import eventually
from support.rsl import KEPT, sh


@pytest.mark.parametrize(("kill", "last"), [(signal.SIGKILL, ""), (signal.SIGTERM, "saved\n")])
def test_processes_on_other_hosts_get_the_prologue_and_keep_their_output(
    new_site, tmp_path, kill, last
):
    """As on a real node, pbsdsh is not on the PATH, passes on no variables, and exits on TERM."""
    prologue = 'export MODULE="it\'s\non two lines" PATH=/opt/x:$PATH EMPTY= SAME=1'
    commands = mock_pbs(tmp_path / "pbs") | {"SAME": "1"}
    service = section("it", adapter="pbs", command_environment=commands, prologue=prologue)
    script = (
        "trap 'sleep 0.5; echo saved; exit' TERM; echo oops >&2; sleep 99 &"
        'echo "$MODULE ${PATH%%:*} ${EMPTY+set} $SAME $PBS_NODENUM"; : >up.$GRAMWAY_RANK; wait'
    )
    site = new_site(sections=service)
    job = site.submit(sh(script, f"(count=4)(host_count=2){KEPT}"), service="it")
    eventually(lambda: len(list(Path().glob("up.*"))) == 4)
    os.killpg(int(Path("pbs/pid").read_text()), kill)
    wait_for_end(job)
    assert output_of(job) == f"it's\non two lines /opt/x set 1 1\n{last}" * 4
    assert output_of(job, "stderr").count("oops\n") == 4
