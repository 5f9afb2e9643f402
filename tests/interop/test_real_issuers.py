"""Tokens from HTCondor's own library, and whole logins at a certified OpenID provider."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from gsi.credential import key_pem
from gsi.issuers import IssuerClient, IssuerRefusal
from gsi.tokens import COMPUTE_SCOPES, claims_in
from support.processes import eventually, require_programs, run
from support.tokens import TokenUser, log_in, provider_s_site


def scitoken(site, profile, **claims):
    require_programs("scitokens-create")
    key = site.issuer.keys["k1"]
    Path("key.pem").write_bytes(key_pem(key))
    Path("key.pub").write_bytes(
        key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    )
    flags = "--cred=key.pub", "--key=key.pem", "--keyid=k1", f"--issuer={site.issuer.url}"
    more = (f"--claim={name}={value}" for name, value in {"sub": "ada", **claims}.items())
    return run("scitokens-create", *flags, f"--profile={profile}", *more).stdout.strip()


@pytest.mark.parametrize(
    ("profile", "scope"),
    [
        ("wlcg", " ".join(COMPUTE_SCOPES)),
        ("scitokens1", "condor:/READ condor:/WRITE"),
        ("scitokens2", "condor:/READ condor:/WRITE"),
        ("atjwt", "openid"),
    ],
)
def test_each_profile_of_scitokens_create_runs_a_job(token_site, profile, scope):
    user = TokenUser(
        token_site, scitoken(token_site, profile, aud=token_site.audience, scope=scope)
    )
    assert user.gramway("run", "/bin/echo", profile).stdout == f"{profile}\n"


def test_scitokens_without_the_scope_or_for_another_audience_are_refused(token_site):
    site = token_site
    assert "needs the scope compute.create" in site.refusal(scitoken(site, "wlcg"))[1]
    assert "needs the scope" in site.refusal(scitoken(site, "scitokens2", scope="condor:/READ"))[1]
    assert site.refusal(scitoken(site, "scitokens2", scope="condor:/WRITE"))[0] == 201
    assert "its audience is" in site.refusal(scitoken(site, "atjwt", aud="ANY"))[1]


def test_a_login_is_refreshed_during_a_long_wait_and_revoked_by_logout(
    provider, public_ca, tmp_path
):
    with provider_s_site(provider, public_ca, tmp_path / "it") as site:
        user = TokenUser(site, SSL_CERT_FILE=public_ca.file)
        shutil.copy(site.environment()["X509_USER_PROXY"], user.home / "proxy")
        assert f"Logged in to {site.address} as {provider},ada." in log_in(user, public_ca)
        (file,) = user.home.glob(".local/state/gramway/logins/*.json")
        first = json.loads(file.read_text())["session"]["access_token"]
        assert (file.stat().st_mode & 0o777, claims_in(first)["aud"]) == (0o600, site.audience)
        assert user.whoami()["groups"] == ["/cms"]

        os.mkfifo("gate")
        script = f"echo started; cat {Path('gate').absolute()}; echo result >out"
        with user.spawn("run", "--out", "out", "/bin/sh", "-c", script) as job:
            assert job.stdout.readline() == "started\n"
            eventually(lambda: "it expired at" in site.refusal(first, "GET", "")[1])
            with (
                ThreadPoolExecutor() as threads
            ):  # The provider revokes a token that is used twice.
                assert {done.stderr for done in threads.map(user.gramway, ["jobs"] * 4)} == {""}
            Path("gate").write_text("")
            assert job.wait() == 0
        assert Path("out").read_text() == "result\n"

        session = json.loads(file.read_text())["session"]
        assert (user.gramway("logout").stderr, file.exists()) == ("", False)
        form = {
            "client_id": "gramway-cli",
            "grant_type": "refresh_token",
            "refresh_token": session["refresh_token"],
        }
        with pytest.raises(IssuerRefusal, match="invalid_grant"):
            IssuerClient(provider, public_ca.file).request(session["token_endpoint"], form)
        assert user.whoami()["identity"] == site.user().identity

        file.touch(0o600)  # A login that the issuer has ended must not give way to the proxy.
        file.write_text(
            json.dumps(
                {"format": 1, "session": session | {"expires_at": 0}, "allowed_audiences": []}
            )
        )
        assert "your login has expired" in user.gramway("jobs").stderr


def test_a_site_cannot_have_a_login_ask_for_another_audience(provider, public_ca, tmp_path):
    other = "https://storage.example.org"
    with provider_s_site(provider, public_ca, tmp_path / "it", f'audience = "{other}"') as site:
        user = TokenUser(site, SSL_CERT_FILE=public_ca.file)
        done = user.gramway("login")
        assert (done.stdout, f"allow-audience {site.address} {other}" in done.stderr) == ("", True)
        user.gramway("allow-audience", site.address, other)
        assert "refused in the browser" in log_in(user, public_ca, agrees=False)
        assert "Logged in to" in log_in(user, public_ca)
