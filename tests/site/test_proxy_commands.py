"""The commands grid-proxy-init, grid-proxy-info and grid-proxy-destroy."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from gsi import proxy
from gsi.ca import CertificateAuthority
from gsi.credential import certificate_pem, key_pem, read_proxy
from lab.ours import BIN, SYSTEM_PATH
from support.forgery import certify
from support.processes import run

IDENTITY = "/O=Lab/OU=Grid/CN=Ada"
PKCS12 = "pkcs12 -export -in .globus/usercert.pem -inkey plain -certfile ca.pem -out made"


@pytest.fixture(scope="module")
def ca_and_user():
    ca = CertificateAuthority.create("Lab", "Grid")
    return ca, ca.issue_user("Ada")


@pytest.fixture(autouse=True)
def home(ca_and_user, in_own_folder):
    ca, ada = ca_and_user
    shutil.copy(ca.install(Path(".globus/certificates")), "ca.pem")
    Path(".globus/usercert.pem").write_bytes(certificate_pem(ada.certificate))
    for path in (Path(".globus/userkey.pem"), Path("plain")):
        path.write_bytes(key_pem(ada.key))
        path.chmod(0o600)


def command(*arguments, **options):
    env = {"PATH": f"{BIN}:{SYSTEM_PATH}", "HOME": os.getcwd(), "X509_USER_PROXY": "proxy"}
    return run(*arguments, env=env, start_new_session=True, **options)


@pytest.mark.parametrize(
    ("openssl_arguments", "name"),
    [
        ("rsa -in plain -traditional -des3 -out made", "userkey.pem"),
        ("pkcs8 -topk8 -in plain -out made", "userkey.pem"),
        (PKCS12, "usercred.p12"),
        (PKCS12 + " -legacy", "usercred.p12"),
    ],
)
def test_grid_proxy_init_reads_each_format_of_encrypted_key(openssl_arguments, name):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    subprocess.run(
        ["openssl", *openssl_arguments.split(), "-passout", "pass:s\u00e9same "], check=True
    )
    os.replace("made", f".globus/{name}")
    if name.endswith("p12"):
        os.remove(".globus/usercert.pem")
    assert "-pwstdin" in command("grid-proxy-init").stderr
    assert "wrong pass phrase" in command("grid-proxy-init", "-pwstdin", input="no\n").stderr
    done = command("grid-proxy-init", "-verify", "-pwstdin", input="s\u00e9same \r\n", check=True)
    assert done.stdout.startswith(
        f"Your identity: {IDENTITY}\nCreating proxy ... Done\nProxy Verify OK"
    )
    assert len(read_proxy(Path("proxy")).chain) == 2


def test_grid_proxy_init_reads_pem_files_saved_on_windows():
    for path in Path(".globus").glob("user*.pem"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n").rstrip())
    assert command("grid-proxy-init").returncode == 0


@pytest.mark.parametrize(
    ("flags", "kind"),
    [
        ("-rfc", "impersonation"),
        ("-limited", "limited"),
        ("-independent", "independent"),
        ("-policy ca.pem -pl 1.2.3", "restricted"),
    ],
)
def test_grid_proxy_init_creates_each_kind_of_proxy(flags, kind):
    command("grid-proxy-init", "-q", *flags.split(), check=True)
    assert command("grid-proxy-info", "-type").stdout == f"RFC 3820 compliant {kind} proxy\n"


def test_a_proxy_can_sign_a_proxy():
    command("grid-proxy-init", "-path-length", "1", "-hours", "2", check=True)
    done = command(
        "grid-proxy-init", "-cert", "proxy", "-key", "proxy", "-bits", "3072", check=True
    )
    assert "expires sooner" in done.stderr
    assert proxy.remaining_path_length(read_proxy(Path("proxy")).chain) == 0
    details = command("grid-proxy-info", "-identity", "-strength", "-rfc2253").stdout
    assert details == "CN=Ada,OU=Grid,O=Lab\n3072\n"
    assert command("grid-proxy-info", "-e", "-b", "4096").returncode == 1
    assert "Proxy Certificate Information" in command("grid-proxy-info", "-text").stdout


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("-old", "no current site"),
        ("-bits 1024", "from 2048"),
        ("-valid soon", "such as 12:30"),
        ("-cert absent", "cannot read absent"),
        ("-cert ca.pem", "does not belong to the certificate"),
        ("-key ca.pem", "is not a PEM key"),
        ("-key open", "chmod 600"),
        ("-out .globus/userkey.pem", "would overwrite"),
        ("-out .globus", "not a regular file"),
        ("-out no/such", "cannot write no/such"),
        ("-verify -certdir .", "is not trusted"),
    ],
)
def test_grid_proxy_init_explains_each_mistake_and_writes_no_proxy(flags, expected):
    shutil.copy("plain", "open")
    Path("open").chmod(0o644)
    done = command("grid-proxy-init", *flags.split())
    assert (done.returncode, expected in done.stderr) == (1, True), done.stderr
    assert not Path("proxy").exists()


def test_the_proxy_commands_report_an_expired_certificate(ca_and_user):
    ca, ada = ca_and_user
    old = certify(ca.credential, ada.certificate.subject, key=ada.key, hours=(-9, -1))
    Path(".globus/usercert.pem").write_bytes(certificate_pem(old.certificate))
    assert "ask your CA to renew it" in command("grid-proxy-init").stderr
    old.save(Path("proxy"))
    assert command("grid-proxy-info", "-timeleft").stdout == "-1\n"
    assert command("grid-proxy-info", "-exists").returncode == 1


def test_grid_proxy_destroy_does_not_follow_a_link():
    Path("proxy").symlink_to("plain")
    assert command("grid-proxy-destroy", "-dryrun").stdout == "Would remove proxy\n"
    assert command("grid-proxy-destroy", "-default", "absent").returncode == 0
    assert not os.path.lexists("proxy")
    assert b"PRIVATE KEY" in Path("plain").read_bytes()


@pytest.mark.parametrize("name", [".globus/userkey.pem", "both.pem", "notes"])
def test_grid_proxy_destroy_refuses_a_file_that_is_not_a_proxy(name):
    Path("both.pem").write_text(
        Path(".globus/usercert.pem").read_text() + Path("plain").read_text()
    )
    Path("notes").write_text("notes")
    before = Path(name).read_text()
    done = command("env", f"X509_USER_PROXY={name}", "grid-proxy-destroy")
    assert (done.returncode, "is not a proxy" in done.stderr) == (1, True)
    assert Path(name).read_text() == before


def test_a_new_proxy_replaces_only_an_old_one_and_can_be_destroyed():
    assert "would overwrite the key" in command("grid-proxy-init", "-out", "plain").stderr
    for name in ("grid-proxy-init", "grid-proxy-init", "grid-proxy-destroy"):
        assert command(name).returncode == 0
    assert not Path("proxy").exists()


def test_root_refuses_the_proxy_of_another_account():
    if os.geteuid():
        pytest.skip("needs root, to give a file away")
    command("grid-proxy-init", check=True)
    os.chown("proxy", 12345, 12345)
    for arguments in (["grid-proxy-info"], ["globus-job-run", "localhost:1", "/bin/true"]):
        done = command(*arguments)
        assert done.returncode
        assert "belongs to another account (uid 12345)" in done.stderr
        assert "without sudo" in done.stderr
