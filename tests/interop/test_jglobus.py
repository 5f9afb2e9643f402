"""Debian's JGlobus, the Java client, against our site."""

import json
import shutil
from pathlib import Path

import pytest

from lab.ours import SYSTEM_PATH
from support.rsl import sh

JAR = Path("/usr/share/java/jglobus-gram.jar")
NEEDED = "jglobus-gram jglobus-gss jglobus-jsse jglobus-ssl-proxies bcprov log4j-1.2"
NEEDED += " commons-codec commons-io commons-lang3 commons-logging"


def follow(site, *arguments):
    if not JAR.exists() or not shutil.which("javac", path=SYSTEM_PATH):
        pytest.skip("needs Debian's libjglobus-gram-java and a JDK")
    variables = site.environment()
    done = site.command(
        "java",
        "-cp",
        ":".join(str(JAR.with_stem(name)) for name in NEEDED.split()),
        "-Dorg.globus.ip=127.0.0.1",
        *(f"-D{name}={variables[name]}" for name in ("X509_USER_PROXY", "X509_CERT_DIR")),
        Path(__file__).parents[1] / "support/Follow.java",
        site.address,
        *arguments,
    )
    assert done.returncode == 0, done.stderr
    *states, contact = done.stdout.split()
    return states, json.loads(site.command("gramway", "status", "--json", contact).stdout)


def test_jglobus_submits_a_job_and_gets_its_states(new_site):
    states, status = follow(new_site(), sh("exit 3"))
    assert (states, status["exit_code"]) == (["ACTIVE", "DONE"], 3)


def test_jglobus_cancels_a_job(new_site):
    states, status = follow(new_site(), sh("sleep 100"), "cancel")
    assert (states, status["error_code"]) == (["ACTIVE", "FAILED"], 8)
