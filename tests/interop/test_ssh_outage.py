"""A service whose SSH host cannot be reached."""

import socket
import subprocess

import pytest

from support.processes import require_programs

pytestmark = pytest.mark.timeout(240)


def test_a_job_says_why_it_is_delayed_while_its_host_is_retried(new_site, tmp_path):
    require_programs("ssh-keygen")
    subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", tmp_path / "key"], check=True)
    with socket.create_server(("127.0.0.1", 0)) as host:
        port = host.getsockname()[1]
        (tmp_path / "known").write_text(f"[127.0.0.1]:{port} {(tmp_path / 'key.pub').read_text()}")
        files = f'key="{tmp_path}/key", known_hosts="{tmp_path}/known", home="{tmp_path}"'
        service = f'adapter="fork"\nssh={{host="127.0.0.1", port={port}, {files}}}'
        site = new_site(sections=f"\n[services.far]\n{service}\n")
        job = site.submit("&(executable=/bin/true)", service="far")
        host.accept()[0].close()
        with host.accept()[0]:
            assert "the job is delayed" in job.status().reason
