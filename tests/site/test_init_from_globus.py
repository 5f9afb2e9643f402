"""`gramway init --from-globus`."""

import shutil
from pathlib import Path

import pytest

from gatekeeper.config import settings_file
from support.harness import Harness
from support.processes import run

MANAGER = "stderr_log,local_cred {} /usr/sbin/globus-job-manager globus-job-manager"
MANAGER += " -conf /etc/globus/jm.conf -type {}\n"
FILES = {
    "sysconfig/globus-gatekeeper": "# ours\nexport GLOBUS_GATEKEEPER_PORT='2120'\n"
    "GLOBUS_GATEKEEPER_KERBEROS_ENABLED=true\nGLOBUS_GATEKEEPER_PIDFILE=/run/x\n",
    "grid-security/ban-mapfile": '"/O=A/CN=C"\n',
    "grid-services/jobmanager.dpkg-old": MANAGER.format("-", "fork"),
    "grid-services/jobmanager-bare": "stderr_log - /usr/sbin/globus-job-manager\n",
    "globus/jm.conf": "-globus-tcp-port-range 40000,40100\n-extra-envvars A=1,B,port=1\n"
    "-globus-gatekeeper-host $(hostname)\n"
    "-scratch-dir-base /s\n",
    "globus/globus-sge.conf": 'qsub="/opt/sge/bin/qsub"\nsge_root=undefined\n'
    "sge_config=/etc/sge\nmpirun=/opt/mpirun\nsun_mprun=no\ndefault_pe=mpi\n",
    "sge": "SGE_ROOT=/opt/sge\nOTHER=1\n",
    "globus/gram/sge.rvf": "Attribute: queue\nValues: a b\nDefault: a\n\nAttribute: colour\n",
    "globus/gram/job-manager.rvf": "Attribute queue\n",
    "grid-services/available/sge": MANAGER.format("-", "sge"),
    "grid-services/jobmanager-loadl": MANAGER.format("-", "loadleveler"),
    "grid-services/jobmanager-portal": MANAGER.format("portal", "fork"),
    "grid-services/gsiftp": "stderr_log - /usr/sbin/in.ftpd in.ftpd\n",
    "grid-security/gsi-authz.conf": "globus_mapping liblcas_lcmaps_gt4_mapping.so lcmaps_callout\n",
    "grid-security/grid-mapfile": '"/O=A/CN=B" .atlas\nbroken\n"/atlas/*" other\n',
}


@pytest.fixture
def etc_copy(tmp_path):
    source_site = Harness(tmp_path / "donor")
    shutil.copytree(source_site.folder, "old/etc/grid-security")
    for name, text in FILES.items():
        Path("old/etc", name).parent.mkdir(parents=True, exist_ok=True)
        Path("old/etc", name).write_text(text)
    Path("old/etc/grid-services/jobmanager").symlink_to("/etc/grid-services/available/link")
    Path("old/etc/grid-services/available/link").symlink_to("/etc/grid-services/available/sge")
    Path("old/etc/grid-services/jobmanager-gone").symlink_to("available/none")
    return Path("old").absolute()


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_globus_settings_are_converted_or_listed_as_not_converted(etc_copy, line_end):
    for name, text in FILES.items():
        (etc_copy / "etc" / name).write_text(text, newline=line_end)
    done = run("gramway", "init", "new", "--from-globus", etc_copy)
    settings = settings_file.load(Path("new"))
    assert (settings.host, settings.port, settings.job_ports) == (
        "localhost",
        2120,
        range(40000, 40101),
    )
    assert settings.environment == {"GLOBUS_TCP_PORT_RANGE": "40000,40100", "A": "1"}
    assert settings.host_key == etc_copy / "etc/grid-security/hostkey.pem"
    assert {name: service.adapter for name, service in settings.services.items()} == {
        "jobmanager": "gridengine",
        "jobmanager-bare": "fork",
        "jobmanager-loadl": "perl:loadleveler",
    }
    sge = settings.services["jobmanager"]
    assert sge.command_environment == {
        "PATH": "/opt/sge/bin:/usr/local/bin:/usr/bin:/bin",
        "SGE_ROOT": "/opt/sge",
    }
    assert sge.mpi_launcher == "/opt/mpirun -np {count}"
    assert settings.policies["jobmanager"].rules["queue"].choices == ("a", "b")
    listed = done.stdout.partition("Not carried over")[2]
    expected = [
        "Kerberos",
        "-extra-envvars B",
        "-scratch-dir-base /s",
        "DEFAULT_PE mpi",
        "$RSL_COLOUR",
    ]
    expected += ["job-manager.rvf:1", "every job as portal", "gsiftp: this service", "LCMAPS"]
    expected += ["grid-mapfile:2", "the account .atlas", "VOMS lines"]
    expected += ["ban-mapfile", "a leftover", "a broken link", "$(hostname)", "port: no variable"]
    expected += ["loadleveler.pm", "fork.pm", "the account other"]
    assert "grid-proxy-init" in run("gramway", "env", "new").stderr
    assert [text for text in expected if text not in listed] == []
    assert ("PIDFILE" in listed, "SUN_MPRUN" in listed) == (False, False)


def test_files_of_this_host_that_replace_files_missing_from_the_copy_are_listed(etc_copy):
    key = (etc_copy / "etc/grid-security/hostkey.pem").rename(Path("key").absolute())
    (etc_copy / "etc/grid-security/hostkey.pem").symlink_to(key)
    (mapfile := Path("mapfile").absolute()).touch()
    with (etc_copy / "etc/sysconfig/globus-gatekeeper").open("a") as file:
        file.write(f"GRIDMAP={mapfile}\n")
    lines = run("gramway", "init", "new", "--from-globus", etc_copy).stdout.splitlines()
    assert [line.split(":")[0].split()[-1] for line in lines if "copy lacks" in line] == [
        str(key),
        str(mapfile),
    ]


def test_globus_library_variables_are_used_and_an_empty_file_is_ignored(etc_copy):
    (etc_copy / "etc/globus/jm.conf").write_text("# nothing\n")
    (etc_copy / "etc/grid-security/certificates").rename(etc_copy / "etc/cas")
    with (etc_copy / "etc/sysconfig/globus-gatekeeper").open("a") as file:
        file.write("export X509_CERT_DIR=/etc/cas GLOBUS_TCP_PORT_RANGE=5000,5001\n")
    run("gramway", "init", "new", "--from-globus", etc_copy, check=True)
    settings = settings_file.load(Path("new"))
    assert (settings.trust_folder, settings.job_ports) == (etc_copy / "etc/cas", range(5000, 5002))


def test_unusable_globus_settings_leave_the_site_folder_empty(etc_copy):
    (etc_copy / "etc/globus/gram/sge.rvf").write_text("Attribute: count\nDefault: many\n")
    assert "no usable site" in run("gramway", "init", "new", "--from-globus", etc_copy).stderr
    assert list(Path("new").iterdir()) == []


def test_a_missing_or_broken_globus_installation_creates_no_site_folder(etc_copy):
    assert "there is no none" in run("gramway", "init", "new", "--from-globus", "none").stderr
    (etc_copy / "etc/globus/jm.conf").write_text("\n-a 'b\n")
    assert "jm.conf:2: a quote" in run("gramway", "init", "new", "--from-globus", etc_copy).stderr
    (etc_copy / "etc/grid-security/hostkey.pem").unlink()
    assert (
        "hostkey.pem; name GRAM5's"
        in run("gramway", "init", "new", "--from-globus", etc_copy).stderr
    )
    assert not Path("new").exists()
