"""The verification of certificate chains, delegations and host names."""

from datetime import timedelta
from types import SimpleNamespace

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from gsi import delegation, proxy
from gsi.ca import CertificateAuthority
from gsi.credential import Credential, new_key
from gsi.errors import GsiError, UntrustedCa
from gsi.hostname import check_host
from gsi.trust import TrustFolder
from support.forgery import any_key, certify, crl, forged_proxy, name, subject_below

ADA = "/O=Lab/OU=Grid/CN=Ada"
LAB = [("ORGANIZATION_NAME", "Lab"), ("ORGANIZATIONAL_UNIT_NAME", "Grid")]


@pytest.fixture(scope="module")
def ca():
    return CertificateAuthority.create("Lab", "Grid")


@pytest.fixture(scope="module")
def ada(ca):
    return ca.issue_user("Ada")


@pytest.fixture
def ca_file(ca, tmp_path):
    return ca.install(tmp_path / "trusted")


@pytest.fixture
def trust(ca_file):
    return TrustFolder(ca_file.parent)


def refusal(trust, credential):
    with pytest.raises(GsiError) as raised:
        trust.verify(credential.chain)
    return str(raised.value)


def test_a_proxy_of_a_proxy_has_its_owner_s_identity(trust, ada):
    peer = trust.verify(proxy.make_proxy(proxy.make_proxy(ada)).chain)
    assert (peer.identity, peer.limited, len(peer.chain)) == (ADA, False, 3)


def test_our_extension_is_byte_for_byte_that_of_globus(ada):
    def extension(language):
        certificate = proxy.sign_proxy(ada, any_key().public_key(), proxy.cert_info(language))
        return certificate.extensions.get_extension_for_oid(proxy.PROXY_CERT_INFO).value.value.hex()

    assert extension(proxy.FULL) == "300c300a06082b06010505071501"
    assert extension(proxy.LIMITED) == "300f300d060b2b060104019b5001010109"


def test_a_proxy_s_path_length_is_enforced(trust, ada):
    one_more = forged_proxy(forged_proxy(ada, proxy.cert_info(path_length=1)))
    assert trust.verify(one_more.chain).identity == ADA
    assert "path length" in refusal(trust, forged_proxy(one_more))
    with pytest.raises(GsiError, match="path length forbids"):
        proxy.make_proxy(one_more)


def test_a_limited_proxy_is_accepted_and_marked(trust, ada):
    limited = proxy.make_proxy(ada, info=proxy.cert_info(proxy.LIMITED))
    assert trust.verify(limited.chain).limited
    assert proxy.kind_of(proxy.make_proxy(limited).certificate) is proxy.ProxyKind.LIMITED


def test_a_full_proxy_signed_by_a_limited_one_is_refused(trust, ada):
    limited = forged_proxy(ada, proxy.cert_info(proxy.LIMITED))
    assert "limited proxy has signed a full one" in refusal(trust, forged_proxy(limited))


def test_an_independent_proxy_is_refused_anywhere_in_the_chain(trust, ada):
    independent = forged_proxy(ada, proxy.cert_info(proxy.INDEPENDENT))
    assert "does not have its owner's identity" in refusal(trust, independent)
    assert "does not have its owner's identity" in refusal(trust, forged_proxy(independent))


def test_an_unknown_policy_language_is_refused(trust, ada):
    terms = proxy.cert_info(x509.ObjectIdentifier("1.2.3.4"), text=b"read only")
    assert "cannot be enforced" in refusal(trust, forged_proxy(ada, terms))


@pytest.mark.parametrize("last", ["proxy", "limited proxy"])
def test_a_legacy_proxy_is_refused_by_name(trust, ada, last):
    assert "without -old" in refusal(trust, certify(ada, subject_below(ada, last)))


def test_a_draft_proxy_is_refused_by_name(trust, ada):
    assert "without -draft" in refusal(trust, forged_proxy(ada, oid=proxy.DRAFT_PROXY_CERT_INFO))


def test_a_user_cannot_certify_someone_else(trust, ada):
    bob = name(*LAB, ("COMMON_NAME", "Bob"))
    assert "Bob" in refusal(trust, forged_proxy(ada, subject=bob))
    assert "CN=" in refusal(trust, certify(ada, bob))


def test_a_subject_outside_the_signing_policy_is_refused(trust, ca):
    outsider = certify(ca.credential, name(("ORGANIZATION_NAME", "Bank"), ("COMMON_NAME", "Eve")))
    assert 'certify "/O=Bank/CN=Eve"' in refusal(trust, forged_proxy(outsider))


@pytest.mark.parametrize(
    ("conditions", "allowed"),
    [
        ('cond_subjects globus \'"/O=Other/*" "/o=lab/ou=grid/CN=A?a"\'', True),
        ("# a comment, isn't it\r\n  COND_SUBJECTS\tglobus  '/O=Lab/*'  \r\n\r\n", True),
        ("cond_subjects globus '\"*\"'", True),
        ("cond_subjects globus '\"/O=Lab/OU=Grid/CN=[A]da\"'", False),
        ("cond_subjects globus '\"*\"'\ncond_banned_subjects globus '\"*/CN=Ada\"'", False),
        ("cond_subjects globus '\"*\"'\ncond_weather globus sunny", False),
        ("cond_subjects globus '\"*\"'\nneg_rights globus CA:sign", False),
        ('cond_subjects globus \'"*"', False),
        ("", False),
    ],
)
def test_a_signing_policy_allows_only_matching_subjects(trust, ca_file, ada, conditions, allowed):
    head = "\ufeffaccess_id_CA X509 '/O=Lab/OU=Grid/CN=Certificate Authority'\r\n"
    text = f"{head}pos_rights globus CA:sign\n{conditions}"
    ca_file.with_suffix(".signing_policy").write_bytes(text.encode())
    if allowed:
        assert trust.verify(ada.chain).identity == ADA
    else:
        assert "signing policy" in refusal(trust, ada)


def test_a_ca_without_a_signing_policy_is_refused(trust, ca_file, ada):
    ca_file.with_suffix(".signing_policy").unlink()
    assert "install the one that the CA publishes" in refusal(trust, ada)


@pytest.mark.parametrize("encoding", [Encoding.PEM, Encoding.DER])
def test_a_revocation_applies_at_once_and_also_to_proxies(trust, ca, ca_file, ada, encoding):
    adas_proxy = forged_proxy(ada)
    assert trust.verify(adas_proxy.chain).identity == ADA  # a CA needs no CRL
    ca_file.with_suffix(".r0").write_bytes(crl(ca.credential, encoding=encoding))
    assert trust.verify(adas_proxy.chain).identity == ADA
    ca_file.with_suffix(".r0").write_bytes(crl(ca.credential, ada, encoding=encoding))
    assert "has been revoked" in refusal(trust, adas_proxy)


def test_an_invalid_crl_blocks_the_users_of_its_ca(trust, ca, ca_file, ada):
    for data, cause in [
        (crl(ca.credential, hours=-1), "expired at"),
        (crl(ca.credential, signer=any_key()), "did not sign"),
        ("-----BEGIN X509 CRL-----".encode("utf-16"), "must be ASCII or UTF-8 text, not UTF-16"),
        (b"<html>404</html>", "not a CRL"),
    ]:
        ca_file.with_suffix(".r0").write_bytes(data)
        assert cause in refusal(trust, ada)


def test_an_intermediate_ca_needs_its_own_policy_and_can_be_revoked(trust, ca, ca_file):
    subject = name(*LAB, ("ORGANIZATIONAL_UNIT_NAME", "Sub"), ("COMMON_NAME", "CA"))
    middle = certify(ca.credential, subject, x509.BasicConstraints(True, None), key=new_key())
    user = certify(middle, name(*LAB, ("ORGANIZATIONAL_UNIT_NAME", "Sub"), ("COMMON_NAME", "Bo")))
    assert "signing policy" in refusal(trust, user)
    CertificateAuthority(middle).install(trust.path)
    assert trust.verify(user.chain).identity == "/O=Lab/OU=Grid/OU=Sub/CN=Bo"
    ca_file.with_suffix(".r0").write_bytes(crl(ca.credential, middle))
    assert 'OU=Sub/CN=CA" has been revoked' in refusal(trust, user)


def test_a_removed_ca_is_distrusted_at_once_even_if_the_peer_sends_it(trust, ca, ca_file, ada):
    chain = [*ada.chain, ca.credential.certificate]
    assert trust.verify(chain).identity == ADA
    ca_file.unlink()
    with pytest.raises(UntrustedCa, match="Certificate Authority"):
        trust.verify(chain)


def test_a_verified_chain_is_checked_again_once_it_expires_or_its_ca_is_replaced(
    trust, ca_file, ada, monkeypatch
):
    adas_proxy, builds, build = forged_proxy(ada), [], trust._build_chain
    monkeypatch.setattr(trust, "_build_chain", lambda chain: builds.append(1) or build(chain))
    assert trust.verify(adas_proxy.chain) == trust.verify(adas_proxy.chain)
    assert len(builds) == 1
    # OpenSSL has its own clock, so the test only checks that the chain is built again.
    with monkeypatch.context() as later:
        later.setattr("gsi.trust.datetime", SimpleNamespace(now=lambda _: adas_proxy.expires))
        trust.verify(adas_proxy.chain)
    assert len(builds) == 2
    twin = certify(ada, ada.certificate.issuer, x509.BasicConstraints(True, None), key=new_key())
    ca_file.write_bytes(twin.certificate.public_bytes(Encoding.PEM))
    assert refusal(trust, adas_proxy)


def test_wrong_dates_weak_keys_and_long_chains_are_refused(trust, ada):
    assert "expired at" in refusal(trust, forged_proxy(ada, hours=(-2, -1)))
    assert "check the clocks" in refusal(trust, forged_proxy(ada, hours=(1, 2)))
    assert "only 1024 bits" in refusal(trust, forged_proxy(ada, key=new_key(1024)))
    assert "more than 20" in refusal(trust, Credential(ada.key, ada.chain * 21))


def test_a_proxy_never_outlives_its_issuer(ada):
    short = proxy.make_proxy(ada, timedelta(hours=1))
    assert (
        proxy.make_proxy(short, timedelta(days=9)).certificate.not_valid_after_utc == short.expires
    )


@pytest.mark.parametrize("with_chain", [False, True])
def test_a_delegated_proxy_is_accepted_with_or_without_its_chain(trust, ada, with_chain):
    delegator, key = proxy.make_proxy(ada), any_key()
    reply = delegation.sign_der_request(delegation.make_request(key), delegator, limited=True)
    reply += delegation.chain_der(delegator.chain) if with_chain else b""
    received = delegation.accept_proxy(reply, key, trust.verify(delegator.chain), trust)
    assert received.chain[1:] == delegator.chain
    assert proxy.is_limited(received.chain)


def test_a_delegation_must_be_the_callers_and_on_our_key(trust, ca, ada):
    caller, key = trust.verify(ada.chain), any_key()
    others = forged_proxy(ca.issue_user("Bob"))
    for reply in [others.chain, forged_proxy(ada, key=new_key()).chain]:
        with pytest.raises(GsiError):
            delegation.accept_proxy(delegation.chain_der(reply), key, caller, trust)
    with pytest.raises(GsiError, match="malformed"):
        delegation.accept_proxy(b"\x30\x03abc", key, caller, trust)


def test_any_damage_to_a_delegated_certificate_raises_gsi_error(trust, ada):
    valid = delegation.chain_der(forged_proxy(ada).chain[:1])
    caller = trust.verify(ada.chain)
    for position in range(len(valid)):
        for value in {0x01, 0x03, 0xFF} - {valid[position]}:
            damaged = valid[:position] + bytes([value]) + valid[position + 1 :]
            with pytest.raises(GsiError):
                delegation.accept_proxy(damaged, any_key(), caller, trust)


@pytest.mark.parametrize(
    ("common_name", "dns_names", "host", "subject", "matches"),
    [
        ("gk.example.org", [], "GK.example.org.", None, True),
        ("host/gk.example.org", [], "gk.example.org", None, True),
        ("ftp/gk.example.org", [], "gk.example.org", None, True),
        ("host/gk.example.org", [], "gk", None, False),
        ("host/localhost", [], "127.0.0.1", None, False),
        ("gk.example.org", ["other.example.org"], "gk.example.org", None, False),
        ("x", ["*.example.org"], "gk.example.org", None, True),
        ("x", ["gk*.example.org"], "gk2.example.org", None, True),
        ("x", ["*.example.org"], "a.gk.example.org", None, False),
        ("x", ["*.org"], "example.org", None, False),
        ("x", ["*.0.0.1"], "127.0.0.1", None, False),
        ("host/gk", [], "alias", "/O=Lab/OU=Grid/CN=host/gk", True),
        ("host/gk", [], "gk", "/O=Lab/OU=Grid/CN=host/other", False),
        ("host/gk", [], "alias", "host@gk", True),
    ],
)
def test_a_host_certificate_matches_only_its_own_names(
    trust, ca, common_name, dns_names, host, subject, matches
):
    alternatives = [x509.SubjectAlternativeName(map(x509.DNSName, dns_names))] if dns_names else []
    credential = certify(ca.credential, name(*LAB, ("COMMON_NAME", common_name)), *alternatives)
    peer = trust.verify(credential.chain)
    if matches:
        assert check_host(peer, host, subject) is None
    else:
        with pytest.raises(GsiError):
            check_host(peer, host, subject)


def test_a_user_cannot_name_a_host_in_a_proxy(trust, ada):
    peer = trust.verify(forged_proxy(ada, subject=subject_below(ada, "gk.example.org")).chain)
    with pytest.raises(GsiError):
        check_host(peer, "gk.example.org")
