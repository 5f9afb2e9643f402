"""`gramway check` and `gramway admin check`. Each fault that they know is caused here."""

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
from support.checks import assert_fault, broken_scheduler, ca_file, check, examine, verdicts
from support.clusters import section
from support.fakes import Puppet
from support.forgery import authority_of, replace_host
from support.harness import Harness

STEPS = ["proxy", "trust", "name", "connection", "clock", "mapping", "service", "job"]


def test_a_sound_site_passes_each_step_and_the_job_is_traced(site):
    done = check(site)
    assert (done.returncode, [each[:2] for each in verdicts(done)]) == (
        0,
        [("ok", each) for each in STEPS],
    )
    assert " s  DONE\n" in done.stdout


def test_faults_of_the_proxy(site):
    def with_proxy(credential):
        credential.save(Path("proxy"))
        return check(site, X509_USER_PROXY="proxy")

    mine = site.user().proxy
    assert_fault(check(site, X509_USER_PROXY="none"), "proxy", "no proxy found at none")
    assert_fault(with_proxy(forgery.forged_proxy(mine, hours=(-2, -1))), "proxy", "expired")
    assert_fault(with_proxy(forgery.forged_proxy(mine, hours=(1, 2))), "proxy", "not valid until")
    assert_fault(
        with_proxy(proxy.make_proxy(mine, info=proxy.cert_info(proxy.LIMITED))),
        "proxy",
        "limited proxy",
    )
    assert ("warn", "proxy", "the proxy expires within the hour; run grid-proxy-init") in verdicts(
        with_proxy(forgery.forged_proxy(mine, hours=(-1, 0.5)))
    )
    certificate = str(site.folder / "users/user/usercert.pem")
    assert_fault(check(site, X509_USER_PROXY=certificate), "proxy", "does not contain a proxy")
    Path("proxy").chmod(0o644)
    assert_fault(check(site, X509_USER_PROXY="proxy"), "proxy", "chmod 600")


def test_faults_of_trust(site, new_site):
    assert_fault(check(site, X509_CERT_DIR="none"), "trust", "not a folder")
    Path("empty").mkdir()
    assert_fault(check(site, X509_CERT_DIR="empty"), "trust", "holds no CA")
    shutil.copytree(site.settings.trust_folder, "stale")
    stem = next(Path("stale").glob("*.0"))
    stem.with_suffix(".r0").write_bytes(forgery.crl(authority_of(site), hours=-1))
    assert_fault(check(site, X509_CERT_DIR="stale"), "trust", "expired at")
    stranger = new_site()
    assert_fault(check(site, stranger.address), "connection", "is not trusted in")
    done = check(site, stranger.address, X509_CERT_DIR=str(stranger.settings.trust_folder))
    assert ("warn", "trust") in (each[:2] for each in verdicts(done))
    assert_fault(done, "mapping", "does not trust your CA")


def test_faults_of_the_name_and_the_connection(site):
    assert_fault(check(site, "no such"), "name", "is not a contact")
    assert_fault(check(site, "localhost:1"), "connection", "nothing listens")
    assert '"abc" is not a port' in check(site, f"{site.address}:abc").stdout
    assert_fault(check(site, f"{site.address}:host@other"), "connection", "is for localhost")
    with socket.create_server(("127.0.0.1", 0)) as other:
        threading.Thread(
            target=lambda: other.accept()[0].sendall(b"SSH-2.0-x\r\n"), daemon=True
        ).start()
        assert_fault(
            check(site, f"localhost:{other.getsockname()[1]}"), "connection", "check the port"
        )


@pytest.mark.parametrize("answer", [b"Content-Length: 0", b"Date: soon"])
def test_a_web_server_is_no_site(site, answer):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(site.settings.host_certificate, site.settings.host_key)
    context.set_alpn_protocols(["http/1.1"])

    def serve():
        with context.wrap_socket(web.accept()[0], server_side=True) as connection:
            connection.recv(1000)
            connection.sendall(b"HTTP/1.1 404 No\r\n%s\r\n\r\n" % answer)

    with socket.create_server(("127.0.0.1", 0)) as web:
        threading.Thread(target=serve, daemon=True).start()
        assert_fault(
            check(site, f"localhost:{web.getsockname()[1]}"), "connection", "check the port"
        )


def test_a_wrong_clock(site):
    if not shutil.which("faketime"):
        pytest.skip("needs faketime")
    assert_fault(check(site, prefix=["faketime", "-f", "+20m"]), "clock", " s behind yours")
    assert check(site, prefix=["faketime", "-f", "+1m"]).returncode == 0


def test_faults_of_the_mapping(new_site):
    site = new_site()
    site.settings.grid_mapfile.write_text(f'"{site.user().identity}" somebody\n')
    assert_fault(check(site), "mapping", "mapped to somebody")
    site.settings.grid_mapfile.write_text("")
    assert_fault(check(site), "mapping", "not in the site's grid-mapfile")
    site.settings.ban_list.write_text(site.user().identity)
    assert_fault(check(site), "mapping", "is banned")


def test_faults_of_the_service_and_the_job(new_site):
    puppet = Puppet(Path("puppet"))
    sections = section(
        "it", adapter=str(puppet.path), info_seconds=0, poll_seconds=0.2, lag_seconds=0
    )
    sections += section("mute", adapter="fork", prologue="exit 3")
    site = new_site(sections=sections)
    assert_fault(check(site, f"{site.address}/none"), "service", "use one of")
    site.gramway("admin", "drain", site.folder, "fork")
    assert_fault(check(site, f"{site.address}/jobmanager-fork"), "service", "no new jobs")
    puppet.on("describe", "echo cannot connect >&2; exit 1")
    assert_fault(check(site, f"{site.address}/it"), "service", "cannot be asked: cannot connect")
    puppet.on("describe", "")
    puppet.on("cancel", "echo >poll")
    assert_fault(
        check(site, f"{site.address}/it", "--patience", "2"), "job", "still PENDING after 2 s"
    )
    assert_fault(check(site, "-x", "(gpus=1)"), "job", "gpus is not supported")
    assert_fault(check(site, "-x", "(dry_run=yes)"), "job", "does not test the site")
    assert_fault(check(site, f"{site.address}/mute"), "job", "prologue")
    assert_fault(check(site, "-x", "(arguments=other)"), "job", "/bin/echo should print")


@pytest.fixture
def idle(tmp_path):
    return Harness(tmp_path / "idle")


def test_a_sound_site_passes_served_or_not(idle, site):
    titles = ["settings", "permissions", "trust", "certificate", "users", "store"]
    titles += ["folder", "audit", "port", "health"]
    assert [each[:2] for each in verdicts(examine(idle))] == [("ok", each) for each in titles]
    assert "the site is being served, and is ok" in examine(site).stdout


def old_ca(site, hours):
    old = forgery.certify(authority_of(site), forgery.below(authority_of(site), "old"), hours=hours)
    (site.settings.trust_folder / "00000000.0").write_bytes(certificate_pem(old.certificate))
    shutil.copy(
        next(site.settings.trust_folder.glob("*.signing_policy")),
        site.settings.trust_folder / "00000000.signing_policy",
    )


def foreign_host(site):
    host = CertificateAuthority.create("other", "ca").issue_host(["localhost"])
    key_pairs.save_pair(host, site.settings.host_certificate, site.settings.host_key)


WARNINGS = {
    "00000000.0 expired": lambda site: old_ca(site, (-2, -1)),
    "00000000.0 expires": lambda site: old_ca(site, (-1, 48)),
    ".r0 expires": lambda site: ca_file(site, ".r0").write_bytes(forgery.crl(authority_of(site))),
    "hostcert.pem expires": lambda site: replace_host(site, (-1, 48)),
    "would refuse the certificate": foreign_host,
    "ban-list:1: line ignored": lambda site: site.settings.ban_list.write_text("ada\n"),
    "grid-mapfile:1: line ignored": lambda site: site.settings.grid_mapfile.write_text(
        "x\n" + site.settings.grid_mapfile.read_text()
    ),
    "names somebody, but": lambda site: site.settings.grid_mapfile.write_text(
        "/O=A somebody\n" + site.settings.grid_mapfile.read_text()
    ),
}


@pytest.mark.parametrize("words", WARNINGS)
def test_warnings_of_a_site(idle, words):
    WARNINGS[words](idle)
    done = examine(idle)
    assert done.returncode == 0
    assert [each for each in verdicts(done) if each[0] == "warn" and words in each[2]], done.stdout


def test_a_port_that_is_taken_and_an_account_that_is_not_mapped(idle):
    with socket.create_server(("127.0.0.1", idle.settings.port)):
        assert_fault(examine(idle), "port", "already in use")
    broken_scheduler(idle)
    assert_fault(examine(idle, "--account", "somebody"), "folder", "somebody is not mapped")
