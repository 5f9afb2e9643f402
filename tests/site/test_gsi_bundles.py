"""Trust folders like the published bundles of CAs, including their unusual cases."""

import pytest

from clients.transport import gram_client
from clients.transport.user import User
from gsi.ca import CertificateAuthority
from support.gram import refusal
from support.rsl import q, sh
from support.transfers import serving


@pytest.fixture(scope="module")
def ca():
    return CertificateAuthority.create("Lab", "Grid")


def test_require_crls_applies_to_users_and_to_servers(new_site, ca):
    site = new_site("require_crls = true", sections="\n[staging]\nretry_seconds = 0\n")
    ca.install(site.settings.trust_folder)
    user = User(ca.issue_user("Ada"), site.user().trust)
    assert "require_crls" in refusal(gram_client.ping, user, site.contact)[1]
    with serving(User(ca.issue_host(["localhost"]), user.trust)) as url:
        status = site.finish(sh("true", f"(file_stage_in=({q(url + '/x')} x))"))
    assert "require_crls" in status.reason
