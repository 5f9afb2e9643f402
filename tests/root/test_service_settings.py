"""The permissions that a shared site requires of an adapter."""

import pytest

from gatekeeper.admin.site_folder import create
from gatekeeper.config import settings_file
from gatekeeper.errors import SiteError
from gatekeeper.launcher import permissions
from support.clusters import section
from support.fakes import executable


def test_a_shared_site_refuses_an_adapter_that_others_can_write(lab, monkeypatch):
    site = lab.site("fork")
    script = executable(site.work / "ours.sh", "true")
    (site.folder / "gramway.toml").write_text(
        "shared = true\n" + section("it", adapter=str(script))
    )
    with pytest.raises(SiteError, match=f"chmod go-w {site.work}"):
        permissions.check_shared(settings_file.load(site.folder))
    monkeypatch.setenv("SLURM_CONF", "/opt/slurm.conf")
    create(lab.folder / "new", 0, ["slurm"], shared=True)
    service = settings_file.load(lab.folder / "new").services["jobmanager-slurm"]
    assert service.command_environment == {"SLURM_CONF": "/opt/slurm.conf"}
