"""Sites that take tokens, and their users, who have no proxy."""

import json
import re
from html import unescape
from pathlib import Path
from subprocess import DEVNULL, PIPE

import pytest
import requests

from gatekeeper.launcher.accounts import own_account
from lab import oidc_provider
from lab.issuer import LabIssuer, PublicCa
from lab.ours import BIN, SYSTEM_PATH
from support.harness import SHORT_RETRIES, Harness
from support.processes import Process, run

TRUE = "&(executable=/bin/true)"


class TokenSite(Harness):
    """A site that trusts `issuer`. By default, each of its subjects runs as the site's account."""

    def __init__(self, top, sections=None, issuer=None, **options):
        top.mkdir(parents=True, exist_ok=True)
        self.issuer = issuer or LabIssuer()
        sections = self.issuer.settings(top) if sections is None else sections
        super().__init__(
            top, "cancel_grace_seconds = 1", sections=SHORT_RETRIES + sections, **options
        )
        self.audience = f"https://{self.address}"

    def token(self, sub="ada", groups=None, **claims):
        audience = claims.pop("aud", self.audience)
        return self.issuer.token(audience, sub=sub, **{"wlcg.groups": groups}, **claims)

    def ask(self, token, method="GET", path="", body=None):
        """Send one request with a client that shares no code with gramway's."""
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        with requests.Session() as session:
            session.trust_env, session.verify = False, str(self.settings.trust_folder)
            return session.request(method, f"{self.audience}/v1{path}", json=body, headers=headers)

    def refusal(self, token, method="POST", path="/jobs", body=None):
        response = self.ask(token, method, path, body or {"rsl": TRUE})
        return response.status_code, response.json().get("error", {}).get("message", "")

    def run_script(self, token, script, more=""):
        """Run a job to its end, and return its output."""
        quoted = script.replace('"', '""')
        rsl = (
            f'&(executable=/bin/sh)(arguments=-c "{quoted}")(stdout=$(GLOBUS_CACHED_STDOUT)){more}'
        )
        job = self.ask(token, "POST", "/jobs", {"rsl": rsl}).json()
        assert "id" in job, job
        assert self.ask(token, path=f"/jobs/{job['id']}/wait").json()["state"] == "DONE"
        return self.ask(token, path=f"/jobs/{job['id']}/stdout").text


class TokenUser:
    """A user whose home is in the test's folder. Their token, if any, is in `file`."""

    def __init__(self, site, token=None, **variables):
        self.home, self.file = Path("home").absolute(), Path("home/token").absolute()
        self.home.mkdir(exist_ok=True)
        self.environment = {
            "PATH": f"{BIN}:{SYSTEM_PATH}",
            "HOME": str(self.home),
            "GRAMWAY_SITE": site.address,
            "X509_CERT_DIR": str(site.settings.trust_folder),
            "X509_USER_PROXY": str(self.home / "proxy"),
            "BEARER_TOKEN_FILE": str(self.file) if token else "",
        } | {name: str(value) for name, value in variables.items()}
        if token:
            self.file.write_text(f"{token}\n")

    def command(self, *command, env=(), **options):
        return run(*command, env=self.environment | dict(env), **options)

    def gramway(self, *arguments, **options):
        return self.command("gramway", *arguments, **options)

    def spawn(self, *arguments, stdin=DEVNULL):
        pipes = {"stdin": stdin, "stdout": PIPE, "stderr": PIPE, "text": True}
        return Process(["gramway", *arguments], env=self.environment, **pipes)

    def whoami(self, **options):
        return json.loads(self.gramway("whoami", "--json", **options).stdout)


def confirm_in_browser(ca, url, name, *, agrees=True):
    """Fill in the forms of oidc-provider, as a person at a browser does."""
    with requests.Session() as browser:
        browser.trust_env, browser.verify = False, str(ca.file)
        page = browser.get(url)
        while form := re.search(r'<form[^>]* action="([^"]+)"', page.text):
            hidden = dict(re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', page.text))
            refusal = {} if agrees or "confirm" not in hidden else {"abort": "yes"}
            page = browser.post(
                unescape(form[1]), hidden | refusal | {"login": name, "password": "x"}
            )
            if refusal:
                return
        assert "Success" in page.text, page.text


@pytest.fixture(scope="session")
def public_ca(tmp_path_factory):
    return PublicCa(tmp_path_factory.mktemp("public-ca"))


@pytest.fixture(scope="session")
def common_token_site(tmp_path_factory, public_ca):
    site = TokenSite(tmp_path_factory.mktemp("tokens"))
    site.extra_environment = {"SSL_CERT_FILE": str(public_ca.file)}
    with site:
        yield site


@pytest.fixture
def token_site(common_token_site):
    """Yield a site that all tests share unless they change it."""
    yield common_token_site
    common_token_site.check_log()


@pytest.fixture(scope="session")
def provider(public_ca):
    if missing := oidc_provider.missing():
        pytest.skip(missing)
    with oidc_provider.oidc_provider(public_ca, token_seconds=4) as url:
        yield url


def provider_s_site(provider, ca, folder, more=""):
    sections = f'[issuers.iam]\nurl = "{provider}"\nclient_id = "gramway-cli"\n'
    sections += f'ca_file = "{ca.file}"\n{more}\n'
    return TokenSite(
        folder,
        f'{sections}[[map]]\nissuer = "iam"\ngroup = "/cms"\naccount = "{own_account().name}"',
    )


def log_in(user, ca, **options):
    with user.spawn("login") as login:
        lines = login.stdout.readline(), login.stdout.readline()
        assert re.fullmatch(r"Open https://\S+ in a browser, and enter the code \S+\n", lines[0])
        confirm_in_browser(ca, lines[1].split()[-1], "ada", **options)
        return "".join(login.communicate())
