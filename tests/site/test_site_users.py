"""Requesting, issuing, renewing and revoking the certificates of a site's own users."""

import json
import shutil
import subprocess
from datetime import UTC, datetime, timedelta
from pathlib import Path
from unittest import mock

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding

from gatekeeper.admin import user_environment
from gatekeeper.admin.certificate_check import CertificateChecks
from gatekeeper.ca import users
from gatekeeper.errors import SiteError
from gsi import gridmap, pem
from gsi.credential import Credential, new_key, read_proxy
from gsi.errors import GsiError
from gsi.names import one_line
from gsi.request import requested_key
from gsi.trust import TrustFolder
from support.forgery import any_key, authority_of, crl, name
from support.harness import Harness
from support.processes import require_programs, run


@pytest.fixture
def idle_site(tmp_path):
    return Harness(tmp_path / "idle")


def certificate_of(site, user):
    return pem.read_chain((site.folder / "users" / user / "usercert.pem").read_bytes())[0]


def days_left(certificate):
    return round((certificate.not_valid_after_utc - datetime.now(UTC)) / timedelta(days=1))


def is_revoked(site, certificate):
    try:
        TrustFolder(site.settings.trust_folder).verify([certificate])
    except GsiError as error:
        return "has been revoked" in str(error)
    return False


def user_lifetime(days):
    return mock.patch("gsi.ca.USER_LIFETIME", timedelta(days=days))


def revert_to_first_release(site):
    """Delete the files that the first release did not write."""
    for path in [site.folder / "issued.json", *site.settings.trust_folder.glob("*.r0")]:
        path.unlink()


def request_for(key, *extensions, encoding=Encoding.PEM):
    builder = x509.CertificateSigningRequestBuilder(name(("COMMON_NAME", "host/localhost")))
    for extension in extensions:
        builder = builder.add_extension(extension, critical=True)
    return builder.sign(key, hashes.SHA256()).public_bytes(encoding)


def test_request_certificate_never_overwrites_a_key_and_encrypts_it_by_default():
    def request(*flags, **options):
        arguments = ["gramway", "request-certificate", "--folder", "a b", *flags]
        return run(*arguments, start_new_session=True, **options)

    assert "needs a pass phrase" in request().stderr
    assert "from 4 to" in request("--pass-phrase-stdin", input="\n").stderr
    assert not Path("a b").exists()
    assert "-key '" in request("--no-pass-phrase").stdout
    before = Path("a b/userkey.pem").read_text()
    assert "never overwritten" in request("--no-pass-phrase").stderr
    assert Path("a b/userkey.pem").read_text() == before


def test_only_the_public_key_is_taken_from_a_certificate_request(idle_site):
    extensions = x509.BasicConstraints(True, None), x509.SubjectAlternativeName([x509.DNSName("x")])
    Path("request").write_bytes(request_for(any_key(), *extensions).replace(b"\n", b"\r\n\r\n"))
    identity = users.add_user(idle_site.settings, "ada", key=requested_key(Path("request")))
    issued, usual = certificate_of(idle_site, "ada"), certificate_of(idle_site, "user")
    assert (one_line(issued.subject), identity[-7:]) == (identity, "/CN=ada")
    assert (issued.public_key(), days_left(issued)) == (any_key().public_key(), 365)
    assert [extension.oid for extension in issued.extensions] == [
        extension.oid for extension in usual.extensions
    ]
    assert not issued.extensions.get_extension_for_class(x509.BasicConstraints).value.ca


def test_an_invalid_certificate_request_is_refused():
    valid = request_for(any_key(), encoding=Encoding.DER)
    for data, expected in [
        (valid.replace(b"localhost", b"elsewhere"), "signature"),
        (request_for(new_key(1024)), "2048 bits"),
        (request_for(ec.generate_private_key(ec.SECP192R1())), "2048 bits"),
        (request_for(any_key()) * 2, "several requests"),
        (valid[:-9], "not a certificate request"),
        (b"", "not a certificate request"),
    ]:
        Path("request").write_bytes(data)
        with pytest.raises(GsiError, match=expected):
            requested_key(Path("request"))


@pytest.mark.parametrize("days", [0, 20])
def test_env_renews_a_certificate_whose_key_the_site_holds(idle_site, days):
    with user_lifetime(days):
        users.add_user(idle_site.settings, "ada")
    (idle_site.folder / "users/ada/proxy.pem").unlink()
    proxy = read_proxy(
        Path(user_environment.client_environment(idle_site.settings, "ada")["X509_USER_PROXY"])
    )
    assert (days_left(proxy.chain[1]), proxy.seconds_left > 11 * 3600) == (365, True)


def test_only_the_admin_renews_a_requested_certificate(idle_site):
    with user_lifetime(3):
        users.add_user(idle_site.settings, "ada", key=any_key().public_key())
    warnings = []
    user_environment.client_environment(idle_site.settings, "ada", warnings.append)
    CertificateChecks(idle_site.settings, warnings.append).host_certificate()
    assert sum("gramway renew-user" in warning for warning in warnings) == 2
    assert users.renew_due_users(idle_site.settings) == {}
    shutil.copy(idle_site.folder / "users/user/usercert.pem", idle_site.folder / "users/ada")
    assert "is renewed until" in run("gramway", "renew-user", idle_site.folder, "ada").stdout
    renewed = certificate_of(idle_site, "ada")
    assert (days_left(renewed), renewed.public_key()) == (365, any_key().public_key())
    users.renew_user(idle_site.settings, "ada", key := new_key().public_key())
    assert certificate_of(idle_site, "ada").public_key() == key
    with pytest.raises(SiteError, match="would stay valid"):
        users.renew_user(idle_site.settings, "user", key)


def test_removing_a_user_revokes_all_of_that_user_s_certificates_and_no_others(idle_site):
    require_programs("openssl")
    with user_lifetime(3650):
        users.add_user(idle_site.settings, "ada")
    revert_to_first_release(idle_site)
    adas_certificates = [certificate_of(idle_site, "ada")]
    users.renew_user(idle_site.settings, "ada")
    adas_certificates.append(certificate_of(idle_site, "ada"))
    assert users.remove_user(idle_site.settings, "ada")[1:] == (2, False)
    users.add_user(idle_site.settings, "ada")
    others = [certificate_of(idle_site, user) for user in ("ada", "user")]
    assert [is_revoked(idle_site, certificate) for certificate in adas_certificates + others] == [
        True,
        True,
        False,
        False,
    ]

    (path,) = idle_site.settings.trust_folder.glob("*.r0")
    path.unlink()
    users.renew_due_users(idle_site.settings)
    assert all(is_revoked(idle_site, certificate) for certificate in adas_certificates)
    # The CRL lasts as long as the CA, so neither a long downtime nor an old copy blocks users.
    expires = x509.load_pem_x509_crl(path.read_bytes()).next_update_utc
    assert expires == authority_of(idle_site).expires
    arguments = ["openssl", "verify", "-crl_check", "-CApath", path.parent, "-attime"]
    later = f"{expires.timestamp() - 3600:.0f}"
    subprocess.run([*arguments, later, idle_site.settings.host_certificate], check=True)


def test_an_unrecorded_user_with_another_s_certificate_is_banned_and_nothing_is_revoked(idle_site):
    identity = users.add_user(idle_site.settings, "ada")
    revert_to_first_release(idle_site)
    shutil.copytree(
        idle_site.folder / "users/user", idle_site.folder / "users/ada", dirs_exist_ok=True
    )
    assert "cannot be revoked" in run("gramway", "remove-user", idle_site.folder, "ada").stderr
    assert identity in gridmap.BanList(idle_site.settings.ban_list)
    assert not is_revoked(idle_site, certificate_of(idle_site, "user"))
    with pytest.raises(SiteError, match="no user"):
        users.remove_user(idle_site.settings, "ada")


def test_a_revocation_that_was_made_by_hand_is_kept(idle_site):
    first = Credential.from_pem(
        b"".join(p.read_bytes() for p in idle_site.folder.glob("users/*/user*"))
    )
    (path,) = idle_site.settings.trust_folder.glob("*.r0")
    path.write_bytes(crl(authority_of(idle_site), first))
    users.add_user(idle_site.settings, "ada")
    assert is_revoked(idle_site, first.certificate)


def test_an_unreadable_record_of_issued_certificates_is_never_replaced(idle_site):
    good = (idle_site.folder / "issued.json").read_text()
    damaged = [
        "{",
        good.replace("MII", "", 1),
        good.replace('"revoked": {}', '"revoked": {"1:2": ""}'),
    ]
    for text, expected in [
        *((text, "damaged") for text in damaged),
        (json.dumps({"format": 2}), "upgrade gramway"),
    ]:
        (idle_site.folder / "issued.json").write_text(text)
        with pytest.raises(SiteError, match=expected):
            users.add_user(idle_site.settings, "ada")


@pytest.mark.parametrize("encoding", ["latin-1", "utf-8-sig"])
def test_removing_a_mapping_keeps_the_rest_of_the_grid_mapfile(encoding):
    others = '# J\u00f6rg\r\n"/O=Lab/CN=Ada B" b\r\n'
    Path("real").write_bytes(f'"/O=Lab/CN=Ada" a\r\n{others}/o=lab/cn=ada x,y'.encode(encoding))
    Path("real").chmod(0o640), Path("map").symlink_to("real")
    gridmap.remove(Path("map"), "/O=Lab/CN=Ada")
    assert Path("real").read_bytes() == others.encode(encoding.removesuffix("-sig"))
    assert Path("real").stat().st_mode & 0o777 == 0o640
