"""The classic PBS request, with mock commands and a real MPI."""

from pathlib import Path

import pytest

from support.clusters import MPIEXEC, section
from support.fakes import CLASSIC, mock_pbs
from support.rsl import sh


@pytest.mark.parametrize("job_type", ["mpi", "multiple"])
def test_the_classic_request_runs_with_mock_pbs_commands(new_site, tmp_path, job_type):
    commands = mock_pbs(tmp_path / "pbs")
    service = section(
        "it", adapter="pbs", command_environment=commands, mpi_launcher=f"{MPIEXEC} -rmk user"
    )
    more = f"{CLASSIC}(pbs_stderr=run.err)(job_type={job_type})(stdout=also)"
    if job_type == "mpi" and not Path("/usr/bin/mpiexec").exists():
        pytest.skip("needs mpiexec; see .ci/run")
    site = new_site(sections=service)
    status = site.finish(sh('echo "$GRAMWAY_RANK $HOME"; echo oops >&2', more), service="it")
    assert (status.exit_code, status.scheduler_id) == (0, "1.pbs"), status
    for name in ("run.out", "also"):
        assert sorted(Path(name).read_text().splitlines()) == [f"{n} {site.home}" for n in range(4)]
    assert Path("run.err").read_text() == "oops\n" * 4
