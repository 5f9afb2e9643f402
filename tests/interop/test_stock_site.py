"""Our commands against a stock GRAM5 site."""

import shutil
import tempfile
from pathlib import Path

import pytest

from gsi.ca import CertificateAuthority
from gsi.proxy import make_proxy
from lab import stock
from lab.ours import BIN, SYSTEM_PATH
from support.cases import cases, run_case
from support.processes import run

ENVIRONMENT = {"PATH": f"{BIN}:{SYSTEM_PATH}"}

# A stock site deletes a job as it ends. Its own commands then say DONE, and ours say ERROR.
UNTIL_DELETED = {
    "await DONE\n": "await ERROR >/dev/null && echo DONE\n",
    "-e DONE -e FAILED": "-e ERROR -e FAILED",
}


@pytest.fixture(scope="session")
def stock_site():
    if missing := stock.missing_for_site():
        pytest.skip(missing)
    with stock.StockSite() as site:
        if run(*site.as_user, BIN / "gramway", "--version", env=ENVIRONMENT).returncode:
            pytest.skip("other accounts cannot read this Python or this checkout")
        yield site


@pytest.mark.parametrize("case", cases("jobs.jsonl"), ids=lambda case: case["name"])
def test_our_commands_print_the_recorded_output_of_each_case(stock_site, case):
    script = case["script"]
    for done, deleted in UNTIL_DELETED.items():
        script = script.replace(done, deleted)
    folder = Path(tempfile.mkdtemp(dir=stock_site.home))
    shutil.chown(folder, stock_site.account)
    prefix = [*stock_site.as_user, "env", f"CONTACT={stock.ADDRESS}"]
    run_case({**case, "script": script}, ENVIRONMENT, prefix, folder)


def globusrun(stock_site, *arguments):
    return run(*stock_site.as_user, "globusrun", "-r", stock.ADDRESS, *arguments, env=ENVIRONMENT)


def test_a_nested_request_does_not_crash_a_stock_site(stock_site):
    assert globusrun(stock_site, "-o", "&(&(executable=/bin/echo))(arguments=hi)").stdout == "hi\n"


def test_an_rsl_error_has_a_position_and_a_suggestion(stock_site):
    done = globusrun(stock_site, "&(executable=/bin/true)\n (cuont=2)")
    assert ':2:3: unknown attribute "cuont"; did you mean "count"?' in done.stderr


def test_globusrun_shows_a_stock_site_s_version(stock_site):
    assert "Job Manager version: 15." in globusrun(stock_site, "-j").stdout


def test_a_refused_certificate_gets_a_hint(stock_site):
    make_proxy(CertificateAuthority.create("Other", "Grid").issue_user("Eve")).save(Path("proxy"))
    env = stock_site.environment() | ENVIRONMENT | {"X509_USER_PROXY": "proxy"}
    done = run(*stock_site.enter, "globus-job-run", stock.ADDRESS, "/bin/true", env=env)
    assert (done.returncode, "whether it trusts your CA" in done.stderr) == (7, True), done.stderr


def test_a_command_that_needs_a_gramway_site_says_so(stock_site):
    def gramway(*arguments, **options):
        env = ["env", f"GRAMWAY_SITE={stock.ADDRESS}"]
        return run(*stock_site.as_user, *env, "gramway", *arguments, env=ENVIRONMENT, **options)

    job = gramway("submit", "/bin/true", check=True).stdout.strip()
    for arguments in (["jobs"], ["ls", job], ["attach", job], ["rerun", job]):
        done = gramway(*arguments)
        assert (done.returncode > 0, "gramway site" in done.stderr) == (True, True), done.stderr
    done = gramway("run", "/bin/echo", "hi", input="text")
    assert (done.stdout, "needs a gramway site" in done.stderr) == ("hi\n", True), done.stderr


def test_run_gets_results_from_a_stock_site_and_submit_says_that_it_keeps_none(stock_site):
    folder = Path(tempfile.mkdtemp(dir=stock_site.home))
    (folder / "in").write_text("data")
    shutil.chown(folder, stock_site.account)

    def gramway(line):
        env = ["env", "-C", folder, f"GRAMWAY_SITE={stock.ADDRESS}"]
        return run(*stock_site.as_user, *env, "gramway", *line.split(), env=ENVIRONMENT)

    done = gramway("run --in in --out out /bin/cp in out")
    assert (done.stderr, (folder / "out").read_text()) == ("", "data")
    assert "keeps no results" in gramway("submit --in in /bin/cp in out").stderr
