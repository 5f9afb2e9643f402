"""Trust folders that have the irregular contents of the published bundles of CAs."""

import ssl
from pathlib import Path

import pytest
from cryptography import x509

from clients.transport.user import User
from gsi.ca import CertificateAuthority
from gsi.credential import new_key
from gsi.trust import TrustFolder
from lab import storage
from support.forgery import FOLDER, certify, crl, name, root_like, subject_below
from support.transfers import copier_for, transfer


@pytest.fixture(scope="module")
def ca():
    return CertificateAuthority.create("Lab", "Grid")


def test_a_web_server_is_trusted_if_its_root_is_also_a_grid_ca(ca, servers, monkeypatch):
    path = ca.install(FOLDER)
    is_ca = x509.BasicConstraints(True, None)
    middle = certify(ca.credential, name(("COMMON_NAME", "Public CA")), is_ca, key=new_key())
    host = x509.SubjectAlternativeName([x509.DNSName("localhost")])
    server = certify(middle, subject_below(middle, "localhost"), host)
    Path("both").write_bytes(server.to_pem())
    Path("system").write_bytes(path.read_bytes())
    context = ssl.create_default_context
    # The test certificates lack extensions that Python 3.13 requires.
    monkeypatch.setattr(ssl, context.__name__, lambda: lenient(context()))

    def lenient(new_context):
        new_context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        return new_context

    with storage.apache(servers.folder(), *[Path("both").absolute()] * 2) as (_, secure):

        def fetch():
            user = User(servers.user.proxy, TrustFolder(FOLDER))
            copier_for(user).copy(transfer(f"{secure.url}/etc/shells", "got"))
            return Path("got").read_text() == Path("/etc/shells").read_text()

        with pytest.raises(
            OSError, match=r"is not trusted and does not have your identity.*signing policy"
        ):
            fetch()
        monkeypatch.setenv("SSL_CERT_FILE", str(Path("system").absolute()))
        assert fetch()
        path.with_suffix(".r0").write_bytes(crl(ca.credential, hours=-1))
        assert fetch()
        path.with_suffix(".r0").write_bytes(crl(ca.credential, middle))
        with pytest.raises(OSError, match="revoked"):
            fetch()
        root_like(ca, ca.credential.key, hours=-1).install(FOLDER)
        assert fetch()  # the system has a newer certificate of that root
