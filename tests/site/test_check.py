"""`gramway check` and `gramway admin check`. The tests cause each error that these detect."""

import shutil
import socket
import ssl
import threading
from pathlib import Path

import pytest

from gatekeeper.ca import key_pairs
from gsi import proxy
from gsi.ca import CertificateAuthority
from gsi.credential import certificate_pem
from support import forgery
from support.checks import (
    admin_check,
    assert_failed_step,
    broken_scheduler,
    ca_file,
    check,
    verdicts,
)
from support.clusters import section
from support.fakes import FakeAdapter
from support.forgery import authority_of, replace_host
from support.harness import Harness

STEPS = ["proxy", "trust", "name", "connection", "clock", "mapping", "service", "job"]


def test_check_passes_each_step_at_a_healthy_site_and_prints_the_job_s_states(site):
    done = check(site)
    assert (done.returncode, [verdict[:2] for verdict in verdicts(done)]) == (
        0,
        [("ok", step) for step in STEPS],
    )
    assert " s  DONE\n" in done.stdout


def test_check_reports_errors_of_the_proxy(site):
    def with_proxy(credential):
        credential.save(Path("proxy"))
        return check(site, X509_USER_PROXY="proxy")

    own_proxy = site.user().proxy
    assert_failed_step(check(site, X509_USER_PROXY="none"), "proxy", "no proxy found at none")
    assert_failed_step(
        with_proxy(forgery.forged_proxy(own_proxy, hours=(-2, -1))), "proxy", "expired"
    )
    assert_failed_step(
        with_proxy(forgery.forged_proxy(own_proxy, hours=(1, 2))), "proxy", "not valid until"
    )
    assert_failed_step(
        with_proxy(proxy.make_proxy(own_proxy, info=proxy.cert_info(proxy.LIMITED))),
        "proxy",
        "limited proxy",
    )
    assert ("warn", "proxy", "the proxy expires within the hour; run grid-proxy-init") in verdicts(
        with_proxy(forgery.forged_proxy(own_proxy, hours=(-1, 0.5)))
    )
    certificate = str(site.folder / "users/user/usercert.pem")
    assert_failed_step(
        check(site, X509_USER_PROXY=certificate), "proxy", "does not contain a proxy"
    )
    Path("proxy").chmod(0o644)
    assert_failed_step(check(site, X509_USER_PROXY="proxy"), "proxy", "chmod 600")


def test_check_reports_errors_of_the_trust_folder(site, new_site):
    assert_failed_step(check(site, X509_CERT_DIR="none"), "trust", "not a folder")
    Path("empty").mkdir()
    assert_failed_step(check(site, X509_CERT_DIR="empty"), "connection", "is not trusted in empty")
    shutil.copytree(site.settings.trust_folder, "stale")
    stem = next(Path("stale").glob("*.0"))
    stem.with_suffix(".r0").write_bytes(forgery.crl(authority_of(site), hours=-1))
    assert_failed_step(check(site, X509_CERT_DIR="stale"), "trust", "expired at")
    untrusted_site = new_site()
    assert_failed_step(check(site, untrusted_site.address), "connection", "is not trusted in")
    done = check(
        site, untrusted_site.address, X509_CERT_DIR=str(untrusted_site.settings.trust_folder)
    )
    assert ("warn", "trust") in (verdict[:2] for verdict in verdicts(done))
    assert_failed_step(done, "mapping", "does not trust your CA")


def test_check_reports_errors_of_the_site_s_name_and_the_connection(site):
    assert_failed_step(check(site, "no such"), "name", "is not a contact")
    assert_failed_step(check(site, "localhost:1"), "connection", "nothing listens")
    assert '"abc" is not a port' in check(site, f"{site.address}:abc").stdout
    assert_failed_step(check(site, f"{site.address}:host@other"), "connection", "is for localhost")
    with socket.create_server(("127.0.0.1", 0)) as other:
        threading.Thread(
            target=lambda: other.accept()[0].sendall(b"SSH-2.0-x\r\n"), daemon=True
        ).start()
        assert_failed_step(
            check(site, f"localhost:{other.getsockname()[1]}"), "connection", "check the port"
        )


@pytest.mark.parametrize("header", [b"Content-Length: 0", b"Date: soon"])
def test_check_reports_that_a_plain_web_server_is_not_a_site(site, header):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(site.settings.host_certificate, site.settings.host_key)
    context.set_alpn_protocols(["http/1.1"])

    def serve():
        with context.wrap_socket(web.accept()[0], server_side=True) as connection:
            connection.recv(1000)
            connection.sendall(b"HTTP/1.1 404 No\r\n%s\r\n\r\n" % header)

    with socket.create_server(("127.0.0.1", 0)) as web:
        threading.Thread(target=serve, daemon=True).start()
        assert_failed_step(
            check(site, f"localhost:{web.getsockname()[1]}"), "connection", "check the port"
        )


def test_check_reports_a_wrong_clock(site):
    if not shutil.which("faketime"):
        pytest.skip("needs faketime")
    assert_failed_step(check(site, prefix=["faketime", "-f", "+20m"]), "clock", " s behind yours")
    assert check(site, prefix=["faketime", "-f", "+1m"]).returncode == 0


def test_check_reports_errors_of_the_mapping(new_site):
    site = new_site()
    site.settings.grid_mapfile.write_text(f'"{site.user().identity}" somebody\n')
    assert_failed_step(check(site), "mapping", "mapped to somebody")
    site.settings.grid_mapfile.write_text("")
    assert_failed_step(check(site), "mapping", "not in the site's grid-mapfile")
    site.settings.ban_list.write_text(site.user().identity)
    assert_failed_step(check(site), "mapping", "is banned")


def test_check_reports_errors_of_the_service_and_the_job(new_site):
    fake_adapter = FakeAdapter(Path("puppet"))
    sections = section(
        "it", adapter=str(fake_adapter.path), info_seconds=0, poll_seconds=0.2, lag_seconds=0
    )
    sections += section("mute", adapter="fork", prologue="exit 3")
    site = new_site(sections=sections)
    assert_failed_step(check(site, f"{site.address}/none"), "service", "use one of")
    site.gramway("admin", "drain", site.folder, "fork")
    assert_failed_step(check(site, f"{site.address}/jobmanager-fork"), "service", "no new jobs")
    fake_adapter.on("describe", "echo cannot connect >&2; exit 1")
    assert_failed_step(
        check(site, f"{site.address}/it"), "service", "cannot be queried: cannot connect"
    )
    fake_adapter.on("describe", "")
    fake_adapter.on("cancel", "echo >poll")
    assert_failed_step(
        check(site, f"{site.address}/it", "--patience", "2"), "job", "still PENDING after 2 s"
    )
    assert_failed_step(check(site, "-x", "(gpus=1)"), "job", "gpus is not supported")
    assert_failed_step(check(site, "-x", "(dry_run=yes)"), "job", "does not test the site")
    assert_failed_step(check(site, f"{site.address}/mute"), "job", "prologue")
    assert_failed_step(check(site, "-x", "(arguments=other)"), "job", "/bin/echo should print")


@pytest.fixture
def idle_site(tmp_path):
    return Harness(tmp_path / "idle")


def test_admin_check_passes_on_a_healthy_site_whether_or_not_it_is_served(idle_site, site):
    titles = ["settings", "permissions", "trust", "certificate", "users", "store"]
    titles += ["folder", "audit", "port", "health"]
    assert [verdict[:2] for verdict in verdicts(admin_check(idle_site))] == [
        ("ok", title) for title in titles
    ]
    assert "the site is being served, and is ok" in admin_check(site).stdout


def install_ca(site, hours):
    old = forgery.certify(
        authority_of(site), forgery.subject_below(authority_of(site), "old"), hours=hours
    )
    (site.settings.trust_folder / "00000000.0").write_bytes(certificate_pem(old.certificate))
    shutil.copy(
        next(site.settings.trust_folder.glob("*.signing_policy")),
        site.settings.trust_folder / "00000000.signing_policy",
    )


def install_untrusted_host_certificate(site):
    host = CertificateAuthority.create("other", "ca").issue_host(["localhost"])
    key_pairs.save_pair(host, site.settings.host_certificate, site.settings.host_key)


WARNINGS = {
    "00000000.0 expired": lambda site: install_ca(site, (-2, -1)),
    "00000000.0 expires": lambda site: install_ca(site, (-1, 48)),
    ".r0 expires": lambda site: ca_file(site, ".r0").write_bytes(forgery.crl(authority_of(site))),
    "hostcert.pem expires": lambda site: replace_host(site, (-1, 48)),
    "would refuse the certificate": install_untrusted_host_certificate,
    "ban-list:1: line ignored": lambda site: site.settings.ban_list.write_text("ada\n"),
    "grid-mapfile:1: line ignored": lambda site: site.settings.grid_mapfile.write_text(
        "x\n" + site.settings.grid_mapfile.read_text()
    ),
    "names somebody, but": lambda site: site.settings.grid_mapfile.write_text(
        "/O=A somebody\n" + site.settings.grid_mapfile.read_text()
    ),
}


@pytest.mark.parametrize("expected", WARNINGS)
def test_admin_check_warns_of_certificate_problems_and_ignored_lines(idle_site, expected):
    WARNINGS[expected](idle_site)
    done = admin_check(idle_site)
    assert done.returncode == 0
    assert [
        verdict for verdict in verdicts(done) if verdict[0] == "warn" and expected in verdict[2]
    ], done.stdout


def test_admin_check_reports_a_port_in_use_and_an_unmapped_account(idle_site):
    with socket.create_server(("127.0.0.1", idle_site.settings.port)):
        assert_failed_step(admin_check(idle_site), "port", "already in use")
    broken_scheduler(idle_site)
    assert_failed_step(
        admin_check(idle_site, "--account", "somebody"), "folder", "somebody is not mapped"
    )
