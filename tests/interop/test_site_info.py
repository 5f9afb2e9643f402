"""A site's information, with a real scheduler and a real LDAP server."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from gram.states import State
from support.clusters import section, until
from support.fakes import FakeAdapter
from support.processes import eventually


def services(site, *arguments, **options):
    (report,) = json.loads(site.gramway("info", "--json", *arguments, check=True, **options).stdout)
    return {service["name"]: service for service in report["services"]}


@pytest.mark.parametrize(
    ("kind", "figures"),
    [
        ("slurm", {"batch": (12, 3, 2000, None), "short": (12, 3, 2000, 10)}),
        ("slurm-over-ssh", {"batch": (12, 3, 2000, None), "short": (12, 3, 2000, 10)}),
        ("condor", {"": (4, 1, 1000, None)}),
        ("gridengine", {"all.q": (4, 1, None, None)}),
    ],
)
def test_info_reports_the_queues_of_a_real_scheduler(lab, kind, figures):
    with lab.site(kind, info_seconds=0) as site:

        def queues():
            return {queue["name"]: queue for queue in services(site, user="ada")["it"]["queues"]}

        running = site.job("sleep 100")
        later = site.job("true", "(start_time=2090-01-01T00:00Z)")
        until(running, State.ACTIVE)

        def default_queue():
            return next(queue for queue in queues().values() if queue["is_default"])

        eventually(
            lambda: (
                (q := default_queue())["total_slots"] - q["free_slots"] == q["waiting_jobs"] == 1
            )
        )
        for name, queue in (reported := queues()).items():
            slots, hosts, memory, minutes = figures[name]
            assert (queue["total_slots"], queue["hosts"]) == (slots, hosts)
            assert queue["memory"] == memory or (not memory and queue["memory"] > 100)
            assert queue["limits"].get("max_wall_time") == minutes
            assert (queue["arch"], queue["opsys"]) == (os.uname().machine, "linux")
        assert reported.keys() == figures.keys()
        running.cancel(), later.cancel()


def test_ldif_is_valid_glue_2(new_site):
    if not Path(schema := "/etc/ldap/schema/GLUE20.schema").exists():
        pytest.skip("needs glue-schema and slapd")
    fake_adapter = FakeAdapter(Path("puppet"))
    fake_adapter.on(
        "describe", "echo 'name=a,b+c memory=9 total_slots=8 free_slots=3 max_wall_time=2'"
    )
    more = '[applications.echo]\nexecutable = "/bin/echo"\n[facts]\ntown = "Zürich"\n'
    site = new_site(sections=section("it", adapter=str(fake_adapter.path)) + more)
    ldif = site.gramway("info", "--ldif").stdout
    Path("db").mkdir()
    Path("slapd.conf").write_text(
        f"include /etc/ldap/schema/core.schema\ninclude {schema}\n"
        'database ldif\nsuffix "o=glue"\ndirectory db\n'
    )
    top = "dn: o=glue\nobjectClass: organization\no: glue\n\n"
    top += "dn: GLUE2GroupID=resource,o=glue\nobjectClass: GLUE2Group\nGLUE2GroupID: resource\n\n"
    add = ["/usr/sbin/slapadd", "-f", "slapd.conf", "-o", "value-check=yes"]
    subprocess.run(add, input=top + ldif, text=True, check=True)
    query = "(&(GLUE2ComputingShareUsedSlots=5)(GLUE2ComputingShareMaxWallTime=120))"
    entries = subprocess.check_output(["/usr/sbin/slapcat", "-f", "slapd.conf", "-a", query])
    assert b"GLUE2ComputingShareMappingQueue: a,b+c\n" in entries
