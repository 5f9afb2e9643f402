"""Which servers on its own host a site stages with."""

from pathlib import Path

import pytest

from gass.rules import StagingRules
from support.transfers import copier_for, serving, transfer

GUARDED = StagingRules(guards_own_addresses=True)


def test_on_the_own_host_a_trusted_certificate_is_not_enough(servers):
    ftp_port = servers["ftp"].url.rpartition(":")[2]
    copier = copier_for(servers.user, GUARDED)
    for url in (servers.url("https", "/etc/shells"), f"gsiftp://localhost:{ftp_port}/etc/shells"):
        with pytest.raises(OSError, match=r"is the site's own host.*own_ports$"):
            copier.copy(transfer(url, "x"))
    with serving(servers.user) as mine:
        copier.copy(transfer(f"{mine}/etc/shells", "x"))
    assert Path("x").read_text() == Path("/etc/shells").read_text()
