"""The settings of a service: attributes, defaults, ceilings and directives."""

import os
from pathlib import Path

import pytest

from gatekeeper.errors import SiteError
from support.clusters import section
from support.fakes import executable
from support.services import BACKGROUND, settings, show

RVF = """\
# Ours.
Attribute: cpu_model
Description: "Which nodes: \\"old\\" or
              new."
Values: Haswell Genoa
Default: Genoa

Attribute: badge
ValidWhen: GLOBUS_GRAM_JOB_SUBMIT
RequiredWhen: GLOBUS_GRAM_JOB_SUBMIT
Attribute: gpus
ValidWhen:

Attribute: directory
Default: $(HOME)/runs
"""


@pytest.mark.parametrize(
    "text",
    [RVF, "\ufeff" + RVF.replace("\n", " \r\n"), RVF.replace("Attribute:", "\t ATTRIBUTE :\t")],
)
def test_added_attributes_defaults_and_ceilings_reach_the_directives(text):
    Path("ours.rvf").write_text(text)
    settings(
        section(
            "it",
            adapter="slurm",
            rvf="ours.rvf",
            directives=["--qos=grid", "--constraint={cpu_model}", "#SBATCH --wckey={project}"],
            defaults={"queue": "short", "maxWallTime": 5},
            ceilings={"max_wall_time": 60, "count": 8, "max_memory": 900},
        )
    )
    shown = show("(badge=7)").stdout
    assert "#SBATCH --qos=grid\n#SBATCH --constraint=Genoa\nunset" in shown
    assert "--partition=short --time=5 --no-requeue" in shown
    assert f"cd -P {os.getcwd()}/runs " in shown
    shown = show("(badge=7)(CPUMODEL=haswell)(project=p1)(max_time=30)").stdout
    assert ("=Haswell\n#SBATCH --wckey=p1\n" in shown, "--time=30 " in shown) == (True, True)
    assert "--time=60 " in show("(badge=7)(max_wall_time=0)").stdout


@pytest.mark.parametrize(
    ("rsl", "code", "message"),
    [
        ("", 148, "needs the attribute badge"),
        ("(badge=1)(cpu_model=genao)", 134, 'did you mean "Genoa"?'),
        ("(badge=1)(cpu_modle=genoa)", 1, 'did you mean "cpu_model"?'),
        ("(badge=1)(gpus=1)", 134, "gpus is not allowed"),
        ("(badge=1)(max_time=61)", 13, "max_time is above the site's ceiling; give at most 60"),
        ("(badge=1)(count=9)", 51, "give at most 8"),
        ('(badge="1 --qos=vip")', 134, "use only letters"),
        ('(badge="1\n#SBATCH --qos=vip")', 134, "control character"),
    ],
)
def test_a_request_that_breaks_the_site_s_rules_is_refused(rsl, code, message):
    Path("ours.rvf").write_text(RVF)
    rules = {"rvf": "ours.rvf", "ceilings": {"max_wall_time": 60, "count": 8}}
    settings(section("it", adapter="slurm", directives="--comment={badge}", **rules))
    done = show(rsl)
    assert (done.returncode, message in done.stderr) == (code, True), done.stderr


def test_a_directive_can_support_an_attribute_that_the_adapter_lacks():
    settings(section("it", adapter="openpbs", directives=["-l scratch={min_disk}mb"]))
    assert "qsub -l scratch=50mb " in show("(min_disk=50)").stdout
    settings(section("it", adapter="openpbs", directives=["-l scratch={min_disk}mb,x={project}"]))
    assert "is not supported" in show("(min_disk=50)").stderr


def test_a_ceiling_of_memory_is_a_limit_but_never_a_reservation():
    settings(section("it", adapter="lsf", ceilings={"max_memory": 900}))
    assert "rusage[mem=100MB/task]' -M 900MB" in show("(min_memory=100)").stdout
    settings(section("it", adapter="slurm", ceilings={"min_memory": 900}))
    assert "max_memory is above" in show("(max_memory=901)").stderr


@pytest.mark.parametrize(
    ("lines", "rvf", "message"),
    [
        ('adapter = "slrum"', "", ':2: adapter cannot be "slrum"; did you mean "slurm"?'),
        ('adapter = "none.sh"', "", "none.sh, which is not a file"),
        ('adapter = "a.rvf"', "", "chmod +x"),
        ('adapter = "perl:a b"', "", "perl:fork"),
        ('adapter = "lsf"\noptions = { unit = "MB" }', "", ':3: unknown setting "unit"'),
        (
            'adapter = "lsf"\noptions = { limit_memory_per = "host" }',
            "",
            ":3: limit_memory_per takes",
        ),
        ('adapter = "lsf"\nepilogue = "if true"', "", ":3: epilogue is not valid sh"),
        ('adapter = "lsf"\nlauncher = "run {np}"', "", ":3: launcher can hold {count}"),
        (
            'adapter = "condor"\ndefaults = { queue = "a" }',
            "",
            ":3: the default of queue is not supported",
        ),
        ('adapter = "lsf"\ndefaults.count = 9\nceilings.count = 8', "", ":3: the default of count"),
        (f'adapter = "{BACKGROUND}"\ndirectives = ["-x"]', "", "write each directive in full"),
        ('adapter = "lsf"\npoll_seconds = 0', "", ":3: poll_seconds takes a number above 0"),
        (
            'adapter = "lsf"\ndirectives = ["-R {modle}"]',
            "",
            ":3: {modle} is not a known attribute",
        ),
        ('adapter = "lsf"\n[services.it.ssh]\nport = 22', "", ":3: ssh has no host"),
        ('adapter = "lsf"\n[services.it.defaults]\ncount = "x"', "", ":4: the default of count is"),
        ('adapter = "lsf"\n[services.it.defaults]\nqeue = "x"', "", 'did you mean "queue"?'),
        ('adapter = "lsf"\n[services.it.ceilings]\nqueue = 1', "", ':4: "queue" can have no ceil'),
        ('adapter = "lsf"\nrvf = "none.rvf"', "", "cannot read"),
        (
            'adapter = "lsf"\nrvf = "a.rvf"',
            "Attribute: a\nValeus: 1",
            'a.rvf:2: unknown key "Valeus"',
        ),
        (
            'adapter = "lsf"\nrvf = "a.rvf"',
            'Attribute: a\nDefault: "open\n',
            "a.rvf:2: cannot read",
        ),
        (
            'adapter = "lsf"\nrvf = "a.rvf"',
            "Attribute: a\nDefault: $(NONE)",
            "a.rvf:2: the default",
        ),
        (
            'adapter = "lsf"\nrvf = "a.rvf"',
            "Attribute: a\nValidWhen: SUBMIT",
            "a.rvf:2: unknown kind of request",
        ),
        ('adapter = "lsf"\nrvf = "a.rvf"', "Values: 1", "a.rvf:1: Values belongs to no attribute"),
        ('adapter = "lsf"\nrvf = "a.rvf"', "Attribute: a\nValues: b\nDefault: c", "default of a"),
    ],
)
def test_bad_settings_of_a_service_are_named_with_their_line(lines, rvf, message):
    Path("a.rvf").write_text(rvf)
    with pytest.raises(SiteError) as raised:
        settings(f"[services.it]\n{lines}\n")
    assert message in str(raised.value)


def test_a_script_with_windows_line_ends_is_refused_with_a_hint():
    executable(Path("ours.sh"), "true").write_bytes(b"#!/bin/sh\r\ntrue\r\n")
    with pytest.raises(SiteError, match="dos2unix"):
        settings(section("it", adapter="ours.sh"))
