"""Trust folders that have the irregular contents of the published bundles of CAs."""

import subprocess
import warnings
from datetime import UTC, datetime
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.x509.name import _ASN1Type
from cryptography.x509.oid import NameOID

from gatekeeper.admin.certificate_check import CertificateChecks
from gatekeeper.config import settings_file
from gatekeeper.errors import SiteError
from gsi import gridmap, longterm, names, pem
from gsi.ca import CertificateAuthority
from gsi.credential import Credential, certificate_pem, key_pem
from gsi.errors import GsiError
from gsi.files import write_private
from gsi.proxy import make_proxy
from gsi.trust import TrustFolder
from support.forgery import FOLDER, any_key, certify, crl, forged_proxy, root_like
from support.processes import require_programs

ADA = "/O=Lab/OU=Grid/CN=Ada"


@pytest.fixture(scope="module")
def ca():
    return CertificateAuthority.create("Lab", "Grid")


def openssl(*arguments, **options):
    require_programs("openssl")
    return subprocess.run(
        ["openssl", *arguments], capture_output=True, check=True, **options
    ).stdout


def check_trust(settings_text=""):
    """Return the result of `admin check` for the trust folder, and its warnings."""
    Path("gramway.toml").write_text(settings_text)
    warned = []
    return CertificateChecks(settings_file.load(Path()), warned.append).trust(), warned


def test_a_check_counts_each_ca_once_and_only_warns_of_an_expired_one(ca):
    path = ca.install(FOLDER)
    path.with_suffix(".r0").write_bytes(crl(ca.credential, hours=99))
    for suffix in (".0", ".r0", ".signing_policy"):  # under OpenSSL's old hash
        (FOLDER / f"00000000{suffix}").symlink_to(path.with_suffix(suffix).name)
    expired = root_like(CertificateAuthority.create("Old", "Grid"), any_key(), hours=-1)
    expired.install(FOLDER).with_suffix(".r0").write_bytes(crl(expired.credential, hours=-1))
    summary, (warning,) = check_trust("require_crls = true")
    assert (summary, "/O=Old" in warning, "expired" in warning) == (
        "1 CA(s) and 1 CRL(s)",
        True,
        True,
    )
    assert TrustFolder(FOLDER).soonest_crl_expiry() > datetime.now(UTC).timestamp()


def test_require_crls_refuses_the_users_of_a_ca_without_a_crl(ca):
    path, ada = ca.install(FOLDER), ca.issue_user("Ada")
    strict = TrustFolder(FOLDER, require_crls=True)
    with pytest.raises(GsiError, match="require_crls is set"):
        strict.verify(ada.chain)
    with pytest.raises(SiteError, match="has no CRL, so require_crls refuses its users; fetch"):
        check_trust("require_crls = true")
    assert (strict.soonest_crl_expiry(), check_trust()) == (0, ("1 CA(s) and 0 CRL(s)", []))
    path.with_suffix(".r0").write_bytes(crl(ca.credential))
    assert strict.verify(ada.chain).identity == ADA


@pytest.mark.parametrize("has_key_identifier", [True, False])
def test_two_cas_with_one_name_each_have_their_own_users_and_crl(ca, has_key_identifier):
    newer, path, trust = (
        CertificateAuthority.create("Lab", "Grid"),
        ca.install(FOLDER),
        TrustFolder(FOLDER),
    )
    path.with_suffix(".1").write_bytes(certificate_pem(newer.credential.certificate))
    old, new = (
        issuer.issue_user("Ada")
        if has_key_identifier
        else certify(issuer.credential, issuer.subject_for("Ada"))
        for issuer in (ca, newer)
    )

    def accepted():
        return [trust.verify(forged_proxy(user).chain).identity for user in (old, new)]

    path.with_suffix(".r0").write_bytes(crl(newer.credential, old, hours=99))
    with pytest.raises(GsiError, match="revoked"):  # the new key may sign the CRL for both
        trust.verify(old.chain)
    path.with_suffix(".r0").write_bytes(crl(newer.credential, hours=99))
    assert accepted() == [ADA, ADA]
    path.with_suffix(".r1").write_bytes(crl(ca.credential, hours=99))
    assert (accepted(), check_trust()) == ([ADA, ADA], ("2 CA(s) and 2 CRL(s)", []))
    path.with_suffix(".r1").write_bytes(crl(ca.credential, old))
    path.with_suffix(".r0").rename(path.with_suffix(".r2"))
    with pytest.raises(GsiError, match="revoked"):
        trust.verify(old.chain)
    path.unlink()
    assert trust.verify(new.chain).identity == ADA
    with pytest.raises(GsiError, match=r"not trusted|not valid"):
        trust.verify(old.chain)


@pytest.mark.parametrize(
    "disable",
    [
        lambda path: path.rename(path.with_suffix(".20240101")),
        lambda path: path.write_text(f"#{path.read_text()}"),
    ],
    ids=["renamed", "commented out"],
)
def test_a_renamed_or_commented_out_ca_is_not_trusted(ca, disable):
    disable(ca.install(FOLDER))
    with pytest.raises(GsiError, match="not trusted"):
        TrustFolder(FOLDER).verify(ca.issue_user("Ada").chain)


@pytest.mark.parametrize("serial", ["0", "-5"])
def test_a_root_whose_serial_is_not_positive_is_accepted(ca, serial):
    path = ca.install(FOLDER)
    Path("key").write_bytes(key_pem(any_key()))
    Path("more").write_text(
        "authorityKeyIdentifier = keyid, issuer:always\n" if serial == "0" else ""
    )
    new = ["req", "-new", "-key", "key", "-subj"]
    root_name = names.one_line(ca.credential.certificate.subject)
    path.write_bytes(openssl(*new, root_name, "-x509", "-days", "99", "-set_serial", serial))
    signing = ["x509", "-req", "-CA", path, "-CAkey", "key", "-set_serial", "7", "-extfile", "more"]
    issued = openssl(*signing, input=openssl(*new, ADA))
    with warnings.catch_warnings(action="error"):  # as if cryptography refused them already
        ada = Credential.from_pem(issued + key_pem(any_key()) + path.read_bytes())
        adas = make_proxy(ada)
        assert (len(adas.chain), TrustFolder(FOLDER).verify(adas.chain).identity) == (2, ADA)
        assert check_trust() == ("1 CA(s) and 0 CRL(s)", [])


UNTIDY = {
    "double-spaced": lambda data: data.replace(b"\n", b"\n\n"),
    "CR CR LF": lambda data: data.replace(b"\n", b"\r\r\n"),
    "indented": lambda data: b"Here it is:\n" + data.replace(b"\n", b" \n    "),
    "on one line": lambda data: data.replace(b"\n", b" "),
}


@pytest.mark.parametrize("form", UNTIDY)
def test_pem_files_with_extra_white_space_are_read(ca, form):
    path, ada = ca.install(FOLDER), certify(ca.credential, ca.subject_for("Ada"))
    encrypted = ada.key.private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.TraditionalOpenSSL,
        serialization.BestAvailableEncryption(b"secret"),
    )
    bob = certify(ca.credential, ca.subject_for("Bob"))
    for file, data in [
        (path, path.read_bytes()),
        (path.with_suffix(".r0"), crl(ca.credential, bob, hours=99)),
        (Path("cert"), certificate_pem(ada.certificate)),
        (Path("key"), encrypted),
    ]:
        write_private(file, UNTIDY[form](data))
    loaded = longterm.load(*longterm.locate("cert", "key"), lambda: b"secret")
    assert TrustFolder(FOLDER).verify(loaded.chain).identity == ADA
    with pytest.raises(GsiError, match="revoked"):
        TrustFolder(FOLDER).verify(bob.chain)
    assert check_trust() == ("1 CA(s) and 1 CRL(s)", [])
    assert pem.normalize(UNTIDY[form](encrypted)) == encrypted


def as_openssl_prints(credential):
    data = certificate_pem(credential.certificate)
    printed = openssl("x509", "-noout", "-subject", "-nameopt", "compat", input=data)
    return printed.decode().strip().removeprefix("subject=")


def test_each_label_is_that_of_openssl_and_its_number_matches_too(ca):
    oids = names._LABELS | names._RARE_LABELS
    subject = x509.Name([x509.NameAttribute(oid, "US") for oid in oids])
    printed = as_openssl_prints(certify(ca.credential, subject))
    identity = names.one_line(subject)
    assert names.fields(identity) == names.fields(printed)
    assert "/jurisdictionC=US/" in printed
    assert "/1.3.6.1.4.1.311.60.2.1.3=US/" in identity  # as stored jobs have it


@pytest.mark.parametrize("kind", [_ASN1Type.BMPString, _ASN1Type.UniversalString])
def test_a_wide_string_matches_as_openssl_prints_it_and_as_plain_text(ca, kind):
    fields = [(NameOID.ORGANIZATION_NAME, "Lab"), (NameOID.COMMON_NAME, "J\u00f6rg/\u5c71 B")]
    user = certify(ca.credential, x509.Name([x509.NameAttribute(*field, kind) for field in fields]))
    printed, policy = as_openssl_prints(user), ca.install(FOLDER).with_suffix(".signing_policy")
    policy.write_text(
        policy.read_text().replace("/O=Lab/OU=Grid/*", printed.split("/CN")[0] + "/*")
    )
    identity = TrustFolder(FOLDER).verify(make_proxy(user).chain).identity
    assert "\\x00J" in printed
    for spelling in (printed, "/O=Lab/CN=J\u00f6rg/\u5c71 B"):
        Path("map").write_text(f'"{spelling}" jorg\n')
        assert gridmap.GridMap(Path("map")).accounts(identity) == ["jorg"]


def test_a_name_cannot_imitate_a_wide_string(ca):
    ca.install(FOLDER)
    with pytest.raises(GsiError, match="NUL"):
        TrustFolder(FOLDER).verify(certify(ca.credential, ca.subject_for("\0A\0d\0a")).chain)
