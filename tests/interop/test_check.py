"""`gramway check` and `gramway admin check`, with stock Globus."""

import shutil
from pathlib import Path

import pytest

from gatekeeper.ca import key_pairs
from gsi.ca import CertificateAuthority
from lab import stock
from lab.ours import BIN
from support import forgery
from support.checks import admin_check, assert_failed_step, broken_scheduler, ca_file
from support.clusters import section
from support.forgery import authority_of, replace_host
from support.harness import Harness
from support.processes import run


def test_a_stock_site_passes_the_check():
    if missing := stock.missing_for_site():
        pytest.skip(missing)
    with stock.StockSite() as stock_site:
        env = stock_site.environment()
        done = run(*stock_site.enter, BIN / "gramway", "check", stock.ADDRESS, env=env)
        assert (done.returncode, "is stock Globus" in done.stdout) == (0, True), done.stdout
        done = run(*stock_site.enter, BIN / "gramway", "check", f"{stock.ADDRESS}/none", env=env)
        assert_failed_step(done, "service", "no such service")


@pytest.fixture
def idle(tmp_path):
    return Harness(tmp_path / "idle")


def prepend(site, line):
    file = site.folder / "gramway.toml"
    file.write_text(f"{line}\n{file.read_text()}")


def damage_store(site, start):
    with site:
        site.finish("&(executable=/bin/true)")
    with (site.settings.state_folder / "jobs.sqlite").open("r+b") as file:
        file.seek(start)
        file.write(b"\xff" * 4096)


def missing_perl_module(site):
    if missing := stock.missing_for_site():
        pytest.skip(missing)
    with (site.folder / "gramway.toml").open("a") as file:
        file.write(section("sound", adapter="perl:fork") + section("it", adapter="perl:none"))


def open_state_folder(site):
    Path("open").mkdir()
    Path("open").chmod(0o755)
    prepend(site, f'state_folder = "{Path("open").absolute()}"')


ERRORS = {
    'gramway.toml:1: unknown setting "prot"; did you mean "port"': (
        "settings",
        lambda site: prepend(site, "prot = 1"),
    ),
    "chmod 700": ("permissions", lambda site: site.folder.chmod(0o755)),
    "folder not found": ("permissions", lambda site: shutil.rmtree(site.settings.trust_folder)),
    "holds no CA": ("trust", lambda site: ca_file(site, ".0").unlink()),
    ".0: it is malformed": ("trust", lambda site: ca_file(site, ".0").write_text("x")),
    "signing_policy: No such file": (
        "trust",
        lambda site: ca_file(site, ".signing_policy").unlink(),
    ),
    "is unusable (the file is not a CRL; ": (
        "trust",
        lambda site: ca_file(site, ".r0").write_text("x"),
    ),
    ".r0 expired": (
        "trust",
        lambda site: ca_file(site, ".r0").write_bytes(forgery.crl(authority_of(site), hours=-1)),
    ),
    "hostkey.pem: No such file": ("certificate", lambda site: site.settings.host_key.unlink()),
    "install a matching pair": (
        "certificate",
        lambda site: shutil.copy(site.folder / "users/user/userkey.pem", site.settings.host_key),
    ),
    "hostcert.pem expired": ("certificate", lambda site: replace_host(site, (-2, -1))),
    "is not for localhost": (
        "certificate",
        lambda site: key_pairs.save_pair(
            CertificateAuthority(authority_of(site)).issue_host(["other"]),
            site.settings.host_certificate,
            site.settings.host_key,
        ),
    ),
    "grid-mapfile: No such file": ("users", lambda site: site.settings.grid_mapfile.unlink()),
    "maps no usable account": ("users", lambda site: site.settings.grid_mapfile.write_text("")),
    "not a database": ("store", lambda site: damage_store(site, 0)),
    "run gramway admin restore": ("store", lambda site: damage_store(site, 8192)),
    "cannot write": ("audit", lambda site: prepend(site, 'audit_log = "none/log"')),
    "ban-list: Is a directory": ("users", lambda site: site.settings.ban_list.mkdir()),
    "read users' proxies": ("permissions", open_state_folder),
    "Perl module none": ("it", missing_perl_module),
    "cannot be queried as": ("it", broken_scheduler),
}


@pytest.mark.parametrize("message", ERRORS)
def test_admin_check_names_each_error_of_a_site(idle, message):
    step, break_site = ERRORS[message]
    break_site(idle)
    assert_failed_step(admin_check(idle), step, message)
