"""`gramway init --from-globus`."""

import subprocess

import pytest

from lab import schedulers, stock
from lab.ours import BIN
from support.processes import Process, run


def test_a_real_gram5_site_is_imported_with_its_certificates():
    if missing := stock.missing_for_site():
        pytest.skip(missing)
    with stock.StockSite() as old, schedulers.open_folder("moved-") as top:
        job = [*old.as_user, "/usr/bin/globus-job-run", "localhost", "/bin/sh", "-c"]
        job.append('echo "$LOGNAME $GLOBUS_HOSTNAME ${GRAMWAY_JOB_ID:+gramway}"')
        assert run(*job).stdout == f"{old.account} localhost \n"
        created = run(
            "gramway", "init", top / "site", "--from-globus", old.folder / "gatekeeper.conf"
        )
        assert "jobmanager-slurm (slurm)" in created.stdout, created.stderr
        assert "-log-pattern" in created.stdout.partition("Not carried over")[2]
        checked = run(*old.enter, BIN / "gramway", "admin", "check", top / "site")
        if "FAIL  permissions" in checked.stdout and str(old.folder) not in checked.stdout:
            pytest.skip(f"this checkout cannot serve a shared site: {checked.stdout}")
        assert "FAIL  port" in checked.stdout
        old.stop_gatekeeper()
        serve = [*old.enter, BIN / "gramway", "serve", top / "site"]
        with Process(serve, stdout=subprocess.PIPE, text=True) as new:
            try:
                assert new.stdout.readline() == "ready localhost:2119\n"
                assert run(*job).stdout == f"{old.account} localhost gramway\n"
            finally:
                new.terminate()
