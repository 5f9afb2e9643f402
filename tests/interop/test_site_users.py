"""A user's own certificate, from its request to its revocation, with stock Globus."""

import shutil
from pathlib import Path

from gatekeeper.admin import user_environment
from lab.ours import SYSTEM_PATH
from support.processes import run


def test_a_requested_certificate_works_until_it_is_revoked(new_site, stock_clients):
    site = new_site()
    requested = run(
        "gramway", "request-certificate", "--pass-phrase-stdin", input="s3cret\n", check=True
    )
    key, request = Path(".globus/userkey.pem"), Path(".globus/usercert_request.pem")
    assert ("add-user" in requested.stdout, "ENCRYPTED" in key.read_text()) == (True, True)
    assert key.stat().st_mode & 0o777 == 0o600
    added = run("gramway", "add-user", site.folder, "ada", "--request", request, check=True)
    assert "grid-proxy-init" in added.stderr
    assert [path.name for path in (site.folder / "users/ada").iterdir()] == ["usercert.pem"]

    def as_ada(*command, stock=False):
        env = site.environment(stock=stock) | user_environment.client_environment(
            site.settings, "ada"
        )
        return run(*command, env=env | {"X509_USER_KEY": str(key)}, input="s3cret\n")

    verify = ["grid-proxy-init", "-pwstdin", "-verify"]
    assert [as_ada(*verify, stock=is_stock).returncode for is_stock in (True, False)] == [0, 0]
    assert as_ada("gramway", "run", "/bin/echo", "hello").stdout == "hello\n"

    shutil.copytree(site.folder / "users/ada", "kept")
    assert "1 certificate(s)" in run("gramway", "remove-user", site.folder, "ADA").stdout
    env = site.environment() | {"X509_USER_PROXY": "kept/proxy.pem"}
    assert "has been revoked" in run("gramway", "jobs", env=env).stderr
    assert added.stdout.strip() not in site.settings.grid_mapfile.read_text()
    env |= {"PATH": SYSTEM_PATH, "X509_USER_KEY": str(key), "X509_USER_CERT": "kept/usercert.pem"}
    refused = run(*verify, "-debug", env=env, input="s3cret\n")
    assert (refused.returncode, "revoked" in refused.stderr) == (1, True), refused.stderr
    again = run("gramway", "add-user", site.folder, "eve", "--request", request)
    assert "was revoked, and may have been stolen" in again.stderr
    assert site.command("globusrun", "-a", "-r", site.address, stock=True).returncode == 0
