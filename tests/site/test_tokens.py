"""A site that takes tokens: what each may do, and where its keys come from."""

import json
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from gatekeeper.auth import issuer_keys
from gatekeeper.ca.key_pairs import save_pair
from gatekeeper.faces.rest.paths import SPEC
from gatekeeper.launcher.accounts import own_account
from gsi.tokens import COMPUTE_SCOPES
from lab.issuer import LabIssuer, map_all, new_signing_key, served_issuer
from support.checks import verdicts
from support.processes import eventually, run
from support.servers import web
from support.tokens import TRUE, TokenSite, TokenUser

ME = own_account().name
HELD = f"{TRUE}(hold_state=start)"


def admin(site, command, *arguments):
    return site.gramway("admin", command, site.folder, *arguments)


def test_curl_submits_a_job_in_one_request(token_site):
    site, login = token_site, f"Authorization: Bearer {token_site.token()}"
    curl = "curl", "-sS", "--capath", site.settings.trust_folder, "-H", login
    job = json.loads(
        run(*curl, f"{site.audience}/v1/jobs", "--json", json.dumps({"rsl": TRUE})).stdout
    )
    assert (
        json.loads(run(*curl, f"{site.audience}/v1/jobs/{job['id']}/wait").stdout)["exit_code"] == 0
    )
    assert SPEC["paths"]["/v1/jobs"]["post"]["security"][1] == {"token": ["compute.create"]}


def test_a_refusal_has_the_status_and_header_of_rfc_6750(token_site):
    for token, challenge in [(None, "Bearer"), ("x", 'Bearer error="invalid_token"')]:
        response = token_site.ask(token, path="/jobs")
        assert (response.status_code, response.headers["WWW-Authenticate"]) == (401, challenge)
    assert token_site.refusal(token_site.token(padding="x" * 10_000))[0] == 401
    assert "headers are longer" in token_site.refusal(token_site.token(padding="x" * 20_000))[1]


def test_each_request_on_one_connection_has_the_identity_of_its_own_login(token_site):
    https, short = token_site.https(), token_site.token("eve", exp=(expiry := time.time() + 0.7))

    def identity(token):
        return (
            https.get("", headers={"Authorization": token and f"Bearer {token}"})
            .json()
            .get("identity", "")
        )

    logins = token_site.token("ada"), token_site.token("bob"), None, "invalid"
    assert [identity(token)[-3:] for token in logins] == ["ada", "bob", "ser", ""]
    eventually(lambda: not identity(short) or time.time() > expiry)
    assert identity(short) == ""


def test_a_site_without_issuers_refuses_every_token(site):
    response = site.https().get(
        "/jobs", headers={"Authorization": f"Bearer {LabIssuer().token('ANY')}"}
    )
    assert (response.status_code, "it takes only proxies" in response.text) == (401, True)


OPERATIONS = [
    (method.upper(), path, operation["security"][1]["token"][0])
    for path, item in SPEC["paths"].items()
    for method, operation in item.items()
    if method != "parameters" and operation["security"][1:] and operation["security"][1]["token"]
]


def test_each_route_is_refused_without_its_scope_and_to_another_subject(token_site):
    site = token_site
    job = site.ask(site.token(), "POST", "/jobs", {"rsl": HELD}).json()["id"]
    for method, template, scope in OPERATIONS:
        path = template.removeprefix("/v1").format(id=job, name="a" * 32)
        path += "?path=x" if path.endswith("/file") else ""
        others = " ".join(other for other in COMPUTE_SCOPES if other != scope)
        status, message = site.refusal(site.token(scope=others), method, path)
        assert (status, f"needs the scope {scope} " in message) == (403, True), path
        if job in path:
            assert "someone else's" in site.refusal(site.token("Ada"), method, path)[1]
    assert len(OPERATIONS) > 30
    assert site.ask(site.token(), path=f"/jobs/{job}").json()["held_before"] == "start"


def test_each_scope_is_enough_by_itself_and_reading_collects_nothing(token_site):
    site, rsl = (
        token_site,
        "&(executable=/bin/echo)(stdout=$(GLOBUS_CACHED_STDOUT))(hold_state=start)",
    )
    create, read, modify, cancel = (site.token(scope=scope) for scope in COMPUTE_SCOPES)
    job = f"/jobs/{site.ask(create, 'POST', '/jobs', {'rsl': rsl}).json()['id']}"
    assert site.ask(modify, "POST", f"{job}/release").ok
    assert site.ask(read, path=f"{job}/wait").json()["exit_code"] == 0
    assert site.ask(read, path=f"{job}/stdout").text == "\n"
    eventually(lambda: site.ask(read, path=job).json()["results"]["waiting"] == ["stdout"])
    assert site.ask(cancel, "DELETE", job).json()["results"]["cleaned"]


def test_a_job_outlives_its_token_and_a_restart_and_the_token_is_nowhere(tmp_path):
    issuer = LabIssuer()
    entry = f'[[map]]\nissuer = "lab"\ngroup = "/cms"\naccount = "{ME}"\n'
    site = TokenSite(tmp_path / "it", issuer.settings(tmp_path, maps_all=False) + entry, issuer)
    rsl = "&(executable=/usr/bin/env)(stdout=$(GLOBUS_CACHED_STDOUT))(hold_state=start)"
    with site:
        first = site.token(groups=["/cms"], exp=time.time() + 3)
        job = f"/jobs/{site.ask(first, 'POST', '/jobs', {'rsl': rsl}).json()['id']}"
        leaking = {"rsl": f'{TRUE}(environment=(T "{first}"))'}
        assert "holds the token of your login" in site.refusal(first, body=leaking)[1]
        eventually(lambda: "it expired at" in site.refusal(first, "GET", job)[1])
    with site:
        assert "no account to" in site.refusal(site.token(), "POST", f"{job}/release")[1]
        second = site.token(groups=["/cms"])
        assert site.ask(second, "POST", f"{job}/release").ok
        assert site.ask(second, path=f"{job}/wait").json()["exit_code"] == 0
        assert not re.search("PROXY|TOKEN", site.ask(second, path=f"{job}/stdout").text)
    files = [path for path in site.folder.parent.rglob("*") if path.is_file()]
    signatures = [token.split(".")[2].encode() for token in (first, second)]
    assert [path for path in files if any(text in path.read_bytes() for text in signatures)] == []


def test_bans_confinement_the_audit_log_and_usage_know_a_token_s_identity(tmp_path):
    issuer = LabIssuer()
    sections = issuer.settings(tmp_path) + "[applications.date]\nexecutable = '/bin/date'\n"
    sections += f'[confined]\n"{issuer.url},guest" = ["date"]\n'
    with TokenSite(tmp_path / "it", sections, issuer) as site:
        assert "only its applications (date)" in site.refusal(site.token("guest"))[1]
        assert site.run_script(site.token("Ada L"), "echo hello") == "hello\n"
        identity = f"{issuer.url},Ada%20L"
        assert identity in admin(site, "usage").stdout
        assert admin(site, "ban", "lab,Ada L").stderr == ""
        assert "is banned" in site.refusal(site.token("Ada L"))[1]
        assert (site.audit()[-1]["identity"], site.audit()[-1]["decision"]) == (identity, "deny")
        assert site.ask(site.token("ada l")).ok
        assert identity in admin(site, "jobs", "--json", "--identity=lab,Ada L").stdout
        site.settings.ban_list.write_text('"lab,Ada L"\n')
        assert "is banned" in site.refusal(site.token("Ada L"))[1]
        assert admin(site, "unban", identity).returncode == 0
        assert site.ask(site.token("Ada L")).ok


def test_a_waiting_job_does_not_start_once_its_group_is_no_longer_mapped(tmp_path):
    issuer = LabIssuer()
    entries = [f'[[map]]\nissuer = "lab"\ngroup = "{name}"\naccount = "{ME}"\n' for name in "ab"]
    with TokenSite(
        tmp_path / "it", issuer.settings(tmp_path, maps_all=False) + "".join(entries), issuer
    ) as site:
        token, file = site.token(groups=["a"]), site.folder / "gramway.toml"
        parent = site.ask(token, "POST", "/jobs", {"rsl": HELD}).json()["id"]
        job = site.ask(token, "POST", "/jobs", {"rsl": f"{TRUE}(runs_after={parent})"}).json()["id"]
        file.write_text((text := file.read_text()).replace(entries[0], ""))
        assert admin(site, "reload").returncode == 0
        assert site.ask(token, "POST", f"/jobs/{parent}/cancel").ok
        eventually(
            lambda: "is not started" in site.ask(token, path=f"/jobs/{job}").json()["reason"]
        )
        file.write_text(text)
        assert admin(site, "reload").returncode == 0
        assert site.ask(token, path=f"/jobs/{job}/wait").json()["exit_code"] == 0


def test_the_admin_is_told_how_a_token_would_be_mapped(token_site):
    Path("t").write_text(token_site.token(scope="compute.create"))
    done = admin(token_site, "explain", "--token", "t")
    assert "needs the scope compute.read" in done.stdout
    assert done.stdout.endswith(f"its jobs run as {ME}\n")
    Path("t").write_text(token_site.token(aud="https://other"))
    assert 'its audience is "https://other"' in admin(token_site, "explain", "--token", "t").stdout
    done = admin(token_site, "explain", "--identity", "/CN=Nobody")
    assert (done.returncode, "it is for tokens of lab" in done.stdout) == (1, True)
    assert ("ok", "issuer") in (row[:2] for row in verdicts(admin(token_site, "check")))


def discovering_site(folder, issuer, ca):
    return TokenSite(folder, issuer.section(f'ca_file = "{ca.file}"') + map_all(), issuer)


@pytest.mark.parametrize("is_rfc_8414", [False, True])
def test_keys_are_discovered_and_follow_a_rotation(tmp_path, public_ca, is_rfc_8414):
    with (
        served_issuer(public_ca, "/vo", is_rfc_8414=is_rfc_8414) as issuer,
        discovering_site(tmp_path / "it", issuer, public_ca) as site,
    ):
        assert site.ask(old := site.token()).ok
        issuer.keys = {"k2": new_signing_key()}
        assert site.ask(issuer.token(site.audience, "k2")).ok
        assert 'has no key "k1"' in site.refusal(old)[1]


def test_keys_survive_a_restart_during_an_outage_for_two_days(tmp_path, public_ca):
    with served_issuer(public_ca) as issuer:
        site = discovering_site(tmp_path / "it", issuer, public_ca)
        with site:
            assert site.ask(site.token()).ok
        issuer.is_down, path = True, site.settings.state_folder / "keys.lab.json"
        for age, status in [(issuer_keys.KEEP_SECONDS - 600, 200), (issuer_keys.KEEP_SECONDS, 500)]:
            path.write_text(
                json.dumps(json.loads(path.read_text()) | {"fetched_at": time.time() - age})
            )
            issuer.requests.clear()
            with site:
                assert site.ask(site.token()).status_code == status
                eventually(
                    lambda: issuer.requests
                )  # Old keys are refreshed with no token's demand.
                assert ("degraded" in admin(site, "status").stdout) == (status == 500)


def test_strangers_cannot_make_the_site_call_another_issuer_or_flood_its_own(tmp_path, public_ca):
    with (
        served_issuer(public_ca) as issuer,
        served_issuer(public_ca) as unlisted,
        discovering_site(tmp_path / "it", issuer, public_ca) as site,
    ):
        assert site.ask(site.token()).ok
        unlisted.keys = {str(number): new_signing_key() for number in range(40)}
        tokens = [
            unlisted.token("ANY", kid, iss=url)
            for kid in unlisted.keys
            for url in (issuer.url, unlisted.url)
        ]
        start = time.monotonic()
        with ThreadPoolExecutor(4) as threads:
            assert {status for status, _ in threads.map(site.refusal, tokens)} == {401}
        allowed = 2 + (time.monotonic() - start) // issuer_keys.DEMAND_SECONDS
        assert (unlisted.requests, issuer.requests.count("/keys") <= allowed) == ([], True)


def test_keys_from_an_unverified_server_are_not_used(tmp_path, public_ca):
    with served_issuer(public_ca) as issuer:
        sections = f'[issuers.lab]\nurl = "{issuer.url}"\n[[map]]\nissuer = "lab"\naccount = "{ME}"'
        with TokenSite(tmp_path / "it", sections, issuer) as site:
            assert "cannot fetch the keys" in site.refusal(site.token())[1]
            assert "its certificate is not trusted" in admin(site, "check").stdout


def test_the_site_and_its_check_reach_an_issuer_through_the_web_proxy(tmp_path, public_ca):
    with served_issuer(public_ca) as issuer, web(lambda handler: handler.reply(403)) as proxy:
        sections = issuer.section(f'ca_file = "{public_ca.file}"') + map_all()
        sections += f'\n[environment]\nhttps_proxy = "{proxy.url}"\nno_proxy = ""\n'
        with TokenSite(tmp_path / "it", sections, issuer) as site:
            assert "cannot fetch the keys" in site.refusal(site.token())[1]
            assert "403 Forbidden" in admin(site, "check").stdout
        assert (proxy.count("CONNECT") >= 2, issuer.requests) == (True, [])


def test_a_host_certificate_from_a_public_ca_needs_no_trust_folder(tmp_path, public_ca):
    site = TokenSite(tmp_path / "it")
    shutil.copy(public_ca.certificate, site.settings.host_certificate)
    shutil.copy(public_ca.key, site.settings.host_key)
    site.extra_environment = {"SSL_CERT_FILE": str(public_ca.file)}
    user = TokenUser(site, site.token(), X509_CERT_DIR="", SSL_CERT_FILE=public_ca.file)
    with site:
        assert user.gramway("run", "/bin/echo", "by token").stdout == "by token\n"
        proxy = {"X509_USER_PROXY": site.environment()["X509_USER_PROXY"]}
        assert user.gramway("run", "/bin/echo", "by proxy", env=proxy).stdout == "by proxy\n"
        assert (
            "is not trusted" in user.gramway("jobs", env={"SSL_CERT_FILE": "/nonexistent"}).stderr
        )
        other_name = {"GRAMWAY_SITE": f"127.0.0.1:{site.settings.port}"}
        assert (
            "is for localhost, not 127.0.0.1" in user.gramway("jobs", env=proxy | other_name).stderr
        )

        public_ca.authority.issue_user("Eve").save(Path("eve.pem"))
        assert (
            "does not trust your CA"
            in user.gramway("jobs", env={"X509_USER_PROXY": "eve.pem"}).stderr
        )
        shutil.rmtree(site.settings.trust_folder)
        site.settings.trust_folder.mkdir()
        assert (admin(site, "check").returncode, user.gramway("jobs").returncode) == (0, 0)
        person = public_ca.authority.issue_user("localhost")
        save_pair(person, site.settings.host_certificate, site.settings.host_key)
        assert "is not for a TLS server" in user.gramway("jobs").stderr
