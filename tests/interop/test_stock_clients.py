"""Debian's Globus commands against our site."""

import signal
from pathlib import Path

import pytest

from support.cases import cases, run_case
from support.processes import Pipe
from support.rsl import sh

pytestmark = pytest.mark.usefixtures("stock_clients")


@pytest.mark.parametrize("case", cases("jobs.jsonl"), ids=lambda case: case["name"])
def test_stock_commands_print_the_recorded_output_of_each_case(site, case):
    run_case(case, site.environment(stock=True))


@pytest.mark.parametrize("version", ["TLS1_2_VERSION", "0"])
def test_stock_commands_work_with_both_tls_versions(site, version):
    limit = {"GLOBUS_GSSAPI_MAX_TLS_PROTOCOL": version}
    done = site.command("globus-job-run", site.address, "/bin/echo", "hi", stock=True, env=limit)
    assert done.stdout == "hi\n"


def test_output_arrives_while_the_job_runs_and_ctrl_c_cancels(site):
    Pipe("never")
    rsl = sh("echo early; read x <never")
    with site.spawn("globusrun", "-o", "-r", site.address, rsl, stock=True) as client:
        assert client.stdout.readline() == "early\n"
        client.send_signal(signal.SIGINT)
        assert client.wait() == 8


def test_stock_globusrun_shows_the_site_s_explanations(site):
    def stderr_of(rsl):
        return site.command("globusrun", "-r", site.address, rsl, stock=True).stderr

    assert 'did you mean "executable"?' in stderr_of("&(exectuable=/bin/true)")
    assert "Details: the executable /nope was not found" in stderr_of("&(executable=/nope)")


def test_status_is_not_done_for_a_failed_or_unknown_job(site):
    contact = str(site.run("&(executable=/nope)").job.contact)
    assert site.command("globusrun", "-status", contact, stock=True).stdout == "FAILED\n"
    unknown = contact[:-1] + "0/"
    assert site.command("globusrun", "-status", unknown, stock=True).stdout == "ERROR\n"


def test_stock_globusrun_gets_the_version_and_the_codes_of_refusals(site):
    assert "gramway" in site.command("globusrun", "-j", "-r", site.address, stock=True).stdout
    for contact, code in [(f"{site.address}/nosuch", 93), (f"{site.address}/jobmanager@nobody", 7)]:
        assert site.command("globusrun", "-r", contact, sh("true"), stock=True).returncode == code


def test_stock_globus_and_gramway_accept_each_other_s_proxies(site):
    user = site.folder / "users/user"
    files = ["-cert", user / "usercert.pem", "-key", user / "userkey.pem"]
    env = {"X509_USER_PROXY": str(Path("proxy").absolute())}
    for stock_makes in (True, False):
        site.command("grid-proxy-init", "-q", *files, stock=stock_makes, env=env, check=True)
        info = ["grid-proxy-info", "-subject", "-issuer", "-identity", "-type", "-strength"]
        stock_output = site.command(*info, stock=True, env=env, check=True).stdout
        assert site.command(*info, env=env).stdout == stock_output
        run = ["globus-job-run", site.address, "/bin/echo", "hi"]
        assert site.command(*run, stock=not stock_makes, env=env).stdout == "hi\n"
