"""Each rule for an access token, with a token that breaks only that rule."""

import base64
import hashlib
import hmac
import json
import math
import time
from contextlib import suppress
from dataclasses import replace

import pytest
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from hypothesis import given
from hypothesis import strategies as st

from gatekeeper.auth.key_sets import usable_keys
from gatekeeper.auth.rights import ALL_RIGHTS, Right, rights_of_token
from gatekeeper.auth.token_check import InvalidToken, UnverifiedToken
from gatekeeper.config.mapping import Issuer
from gsi.credential import new_key
from gsi.gridmap import is_writable
from gsi.masking import without_secrets
from gsi.names import fields
from gsi.tokens import WILDCARD_AUDIENCES, identity_of
from lab.issuer import LabIssuer

SITE = "https://gateway.example.org:2119"
OURS, OTHER = LabIssuer("https://iam.example.org"), LabIssuer("https://other.example.org")
OURS.keys["rsa"] = new_key()
ISSUER = Issuer(name="iam", url=OURS.url, audience=(SITE,), client_id="cli")
KEYS = {issuer.url: usable_keys(json.loads(issuer.key_set())) for issuer in (OURS, OTHER)}
PLAIN = {"wlcg.ver": None, "typ": "at+jwt", "scope": "openid"}


def verified(text, issuer=ISSUER):
    token = UnverifiedToken.parse(text, [issuer, replace(issuer, name="other", url=OTHER.url)])
    return token.verify(KEYS[token.issuer.url])


def encoded(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def with_header(sign, **header):
    start = f"{encoded(json.dumps(header).encode())}.{OURS.token(SITE).split('.')[1]}"
    return f"{start}.{encoded(sign(start.encode()))}"


def hmac_with_public_key(data):
    pem = (
        OURS.keys["rsa"].public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    )
    return hmac.digest(pem, data, hashlib.sha256)


def with_other_subject():
    header, _, signature = OURS.token(SITE).split(".")
    return f"{header}.{OURS.token(SITE, sub='bob').split('.')[1]}.{signature}"


def claiming(**claims):
    return lambda: OURS.token(claims.get("aud", SITE), **claims)


REFUSED = {
    "no exp": (claiming(exp=None), "no time of expiry"),
    "an endless exp": (claiming(exp=math.inf), "no time of expiry"),
    "exp as a text": (claiming(exp="9999999999"), "no time of expiry"),
    "just expired": (lambda: OURS.token(SITE, exp=time.time() - 1), "it expired at"),
    "nbf ahead": (lambda: OURS.token(SITE, nbf=time.time() + 90), "not valid until"),
    "iat ahead": (lambda: OURS.token(SITE, iat=time.time() + 90), "not valid until"),
    "nbf not a number": (claiming(nbf=math.nan), "is not a time"),
    "none": (lambda: with_header(lambda _: b"", alg="none", kid="k1"), 'algorithm is "none"'),
    "hmac": (lambda: with_header(hmac_with_public_key, alg="HS256", kid="rsa"), '"HS256"'),
    "another kind of key": (lambda: with_header(bytes, alg="RS256", kid="k1"), "signature"),
    "no kid": (lambda: with_header(bytes, alg="ES256"), 'lacks "kid"'),
    "an unknown kid": (lambda: with_header(bytes, alg="ES256", kid="k9"), 'has no key "k9"'),
    "changed claims": (with_other_subject, "signature is invalid"),
    "another issuer's key": (lambda: OTHER.token(SITE, iss=OURS.url), "signature is invalid"),
    "an unlisted issuer": (claiming(iss=f"{OURS.url}/"), "does not trust its issuer"),
    "another audience": (claiming(aud="https://gateway.example.org"), f"for the audience {SITE}"),
    "a longer audience": (claiming(aud=[f"{SITE}0"]), "its audience is"),
    "no audience": (claiming(aud=None), "it has no audience"),
    "a plain wildcard": (claiming(aud="ANY", **PLAIN), 'its audience is "ANY"'),
    "no subject": (claiming(sub=None), "no subject"),
    "a long subject": (claiming(sub="a" * 256), "no subject"),
    "no jti": (claiming(jti=None), 'lacks the claim "jti"'),
    "no iat": (claiming(iat=None), 'lacks the claim "iat"'),
    "wlcg 2": (claiming(**{"wlcg.ver": "2.0"}), 'wlcg.ver is "2.0"'),
    "wlcg 11": (claiming(**{"wlcg.ver": "11.0"}), 'wlcg.ver is "11.0"'),
    "scitokens 3": (claiming(ver="scitoken:3.0", **{"wlcg.ver": None}), "no SciTokens"),
    "an ID token": (claiming(**PLAIN | {"typ": "JWT"}), "may be an ID token"),
    "WLCG's ID token": (claiming(aud="cli"), "it is an ID token"),
    "an ID token for the site": (claiming(at_hash="x", scope=None), "it is an ID token"),
    "opaque": (lambda: "2YotnFZFEjr1zCsicMWpAA", "opaque token"),
    "empty": (lambda: "", "opaque token"),
    "oversized": (claiming(padding="x" * 10_000), "longer than 12 KiB"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_token_that_breaks_a_rule_is_refused_with_that_rule(case):
    make, message = REFUSED[case]
    with pytest.raises(InvalidToken) as refusal:
        verified(token := make())
    assert message in str(refusal.value)
    assert not token or token not in str(refusal.value)


@pytest.mark.parametrize(
    "make",
    [
        claiming(),
        lambda: OURS.token(SITE, "rsa"),
        lambda: OURS.token(SITE, nbf=time.time() + 30),
        claiming(aud=["https://elsewhere.example.org", SITE]),
        *(claiming(aud=wildcard) for wildcard in WILDCARD_AUDIENCES),
        claiming(**{"wlcg.ver": "1.27"}),
        claiming(**{"wlcg.ver": None, "scope": "condor:/READ condor:/WRITE"}),
        claiming(**PLAIN),
        claiming(nonce="x"),
        claiming(**PLAIN | {"typ": "application/at+JWT"}),
    ],
)
def test_a_valid_token_gives_its_issuer_and_subject_every_right(make):
    caller = verified(make())
    assert (caller.identity, rights_of_token(caller)) == (f"{OURS.url},ada", ALL_RIGHTS)


def test_an_admin_can_refuse_wildcards_and_name_the_claim_for_groups():
    with pytest.raises(InvalidToken, match="its audience is"):
        verified(OURS.token("ANY"), replace(ISSUER, accept_wildcard=False))
    token = OURS.token(SITE, groups=["staff"], entitlements="urn:lab", **PLAIN)
    assert verified(token).groups == ("staff",)
    assert verified(token, replace(ISSUER, groups_claim="entitlements")).groups == ("urn:lab",)
    assert verified(OURS.token(SITE, groups=["staff"])).groups == ()  # WLCG has no such claim.


@pytest.mark.parametrize(
    ("scope", "groups", "rights"),
    [
        ("compute.create", [], {Right.ASK, Right.SUBMIT}),
        ("compute.cancel", ["/cms"], {Right.ASK, Right.CANCEL, Right.CLEAN}),
        ("storage.read:/", ["/cms"], set()),
        ("openid", ["/cms"], ALL_RIGHTS),
        ("openid", [], set()),
    ],
)
def test_any_capability_makes_scopes_decide_and_not_groups(scope, groups, rights):
    caller = verified(OURS.token(SITE, scope=scope, **{"wlcg.groups": groups}))
    assert rights_of_token(caller) == rights


def test_a_scitoken_needs_a_scope_whatever_type_its_header_names():
    assert rights_of_token(verified(OURS.token(SITE, ver="scitoken:2.0", **PLAIN))) == set()


def test_weak_secret_and_encrypting_keys_are_never_used():
    issuer = LabIssuer()
    issuer.keys = {"short": rsa.generate_private_key(65537, 1024), "k1": OURS.keys["k1"]}
    short, good = json.loads(issuer.key_set())["keys"]
    secret = {"kty": "oct", "kid": "secret", "k": "c2VjcmV0"}
    others = [short, secret, good | {"kid": "enc", "use": "enc"}, good | {"kid": []}, 7, {}]
    others += [good | {"kid": 7}, good | {"kid": None}]
    assert list(usable_keys({"keys": [*others, good]})) == ["k1"]
    assert isinstance(usable_keys({"keys": [good]})["k1"].key, ec.EllipticCurvePublicKey)
    with pytest.raises(ValueError, match="no public key"):
        usable_keys({"keys": others})


@given(st.text(min_size=1, max_size=8), st.text(min_size=1, max_size=8))
def test_different_subjects_are_different_identities_that_can_each_be_banned(one, other):
    first, second = identity_of(OURS.url, one), identity_of(OURS.url, other)
    assert (fields(first) == fields(second)) == (one == other)
    assert fields(first) != fields(identity_of(OURS.url, f"{one} "))
    assert is_writable(first)


def test_the_letter_case_of_a_subject_counts():
    assert fields(identity_of(OURS.url, "Ada")) != fields(identity_of(OURS.url, "ada"))


JSON_VALUES = st.recursive(st.none() | st.booleans() | st.floats() | st.text(max_size=3), st.lists)
NAMES = st.sampled_from(["iss", "sub", "aud", "exp", "nbf", "scope", "wlcg.groups", "wlcg.ver"])


@given(
    st.dictionaries(NAMES, JSON_VALUES, max_size=2),
    st.sampled_from(["alg", "kid", "typ", "crit"]),
    JSON_VALUES,
)
def test_a_claim_or_header_of_any_type_causes_no_other_error(claims, name, value):
    for token in (
        OURS.token(SITE, **claims),
        with_header(bytes, **{"alg": "ES256", "kid": "k1", name: value}),
    ):
        with suppress(InvalidToken):
            assert verified(token).identity.startswith(f"{OURS.url},")


def test_a_token_is_masked_in_logs():
    assert without_secrets(f"curl -H 'Bearer {OURS.token(SITE)}'") == "curl -H 'Bearer [a token]'"
