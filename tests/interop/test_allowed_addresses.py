"""The servers on a site's own host that jobs may stage files with."""

from pathlib import Path

import pytest

from gass.rules import StagingRules
from support.transfers import copier_for, serving, transfer

GUARDED = StagingRules(guards_own_addresses=True)


def test_a_server_on_the_site_s_own_host_needs_more_than_a_trusted_certificate(servers):
    ftp_port = servers["ftp"].url.rpartition(":")[2]
    copier = copier_for(servers.user, GUARDED)
    for url in (servers.url("https", "/etc/shells"), f"gsiftp://localhost:{ftp_port}/etc/shells"):
        with pytest.raises(OSError, match=r"is the site's own host.*own_ports$"):
            copier.copy(transfer(url, "x"))
    with serving(servers.user) as own_url:
        copier.copy(transfer(f"{own_url}/etc/shells", "x"))
    assert Path("x").read_text() == Path("/etc/shells").read_text()
