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
def copy(tmp_path):
    donor = Harness(tmp_path / "donor")
    shutil.copytree(donor.folder, "old/etc/grid-security")
    for name, text in FILES.items():
        Path("old/etc", name).parent.mkdir(parents=True, exist_ok=True)
        Path("old/etc", name).write_text(text)
    Path("old/etc/grid-services/jobmanager").symlink_to("/etc/grid-services/available/link")
    Path("old/etc/grid-services/available/link").symlink_to("/etc/grid-services/available/sge")
    Path("old/etc/grid-services/jobmanager-gone").symlink_to("available/none")
    return Path("old").absolute()


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_settings_are_carried_over_or_listed(copy, line_end):
    for name, text in FILES.items():
        (copy / "etc" / name).write_text(text, newline=line_end)
    done = run("gramway", "init", "new", "--from-globus", copy)
    site = settings_file.load(Path("new"))
    assert (site.host, site.port, site.job_ports) == ("localhost", 2120, range(40000, 40101))
    assert site.environment == {"GLOBUS_TCP_PORT_RANGE": "40000,40100", "A": "1"}
    assert site.host_key == copy / "etc/grid-security/hostkey.pem"
    assert {name: each.adapter for name, each in site.services.items()} == {
        "jobmanager": "gridengine",
        "jobmanager-bare": "fork",
        "jobmanager-loadl": "perl:loadleveler",
    }
    sge = site.services["jobmanager"]
    assert sge.command_environment == {
        "PATH": "/opt/sge/bin:/usr/local/bin:/usr/bin:/bin",
        "SGE_ROOT": "/opt/sge",
    }
    assert sge.mpi_launcher == "/opt/mpirun -np {count}"
    assert site.policies["jobmanager"].rules["queue"].choices == ("a", "b")
    listed = done.stdout.partition("Not carried over")[2]
    expected = [
        "Kerberos",
        "-extra-envvars B",
        "-scratch-dir-base /s",
        "DEFAULT_PE mpi",
        "$RSL_COLOUR",
    ]
    expected += ["job-manager.rvf:1", "every job as portal", "gsiftp: this service", "LCMAPS"]
    expected += ["grid-mapfile:2", "no pool accounts", "VOMS lines"]
    expected += ["ban-mapfile", "a leftover", "a broken link", "$(hostname)", "port: no variable"]
    expected += ["loadleveler.pm", "fork.pm", "the account other"]
    assert "grid-proxy-init" in run("gramway", "env", "new").stderr
    assert [words for words in expected if words not in listed] == []
    assert ("PIDFILE" in listed, "SUN_MPRUN" in listed) == (False, False)


def test_files_of_this_host_that_stand_in_for_a_copy_s_are_listed(copy):
    key = (copy / "etc/grid-security/hostkey.pem").rename(Path("key").absolute())
    (copy / "etc/grid-security/hostkey.pem").symlink_to(key)
    (mapfile := Path("mapfile").absolute()).touch()
    with (copy / "etc/sysconfig/globus-gatekeeper").open("a") as file:
        file.write(f"GRIDMAP={mapfile}\n")
    lines = run("gramway", "init", "new", "--from-globus", copy).stdout.splitlines()
    assert [each.split(":")[0].split()[-1] for each in lines if "copy lacks" in each] == [
        str(key),
        str(mapfile),
    ]


def test_the_variables_of_globus_s_libraries_count_and_an_empty_file_is_none(copy):
    (copy / "etc/globus/jm.conf").write_text("# nothing\n")
    (copy / "etc/grid-security/certificates").rename(copy / "etc/cas")
    with (copy / "etc/sysconfig/globus-gatekeeper").open("a") as file:
        file.write("export X509_CERT_DIR=/etc/cas GLOBUS_TCP_PORT_RANGE=5000,5001\n")
    run("gramway", "init", "new", "--from-globus", copy, check=True)
    site = settings_file.load(Path("new"))
    assert (site.trust_folder, site.job_ports) == (copy / "etc/cas", range(5000, 5002))


def test_settings_that_make_no_site_leave_the_folder_free(copy):
    (copy / "etc/globus/gram/sge.rvf").write_text("Attribute: count\nDefault: many\n")
    assert "no usable site" in run("gramway", "init", "new", "--from-globus", copy).stderr
    assert list(Path("new").iterdir()) == []


def test_what_is_no_installation_makes_nothing(copy):
    assert "there is no none" in run("gramway", "init", "new", "--from-globus", "none").stderr
    (copy / "etc/globus/jm.conf").write_text("\n-a 'b\n")
    assert "jm.conf:2: a quote" in run("gramway", "init", "new", "--from-globus", copy).stderr
    (copy / "etc/grid-security/hostkey.pem").unlink()
    assert (
        "hostkey.pem; name GRAM5's" in run("gramway", "init", "new", "--from-globus", copy).stderr
    )
    assert not Path("new").exists()
