"""A running job's stdin, on real schedulers."""

import pytest

from support.clusters import MPIEXEC
from support.dialogue import check_dialogue


@pytest.mark.parametrize("kind", ["slurm", "fork-over-ssh"])
def test_an_interactive_job_works_on_slurm_and_over_ssh(lab, kind):
    with lab.site(kind) as site:
        check_dialogue(site, f"{site.address}/it", site.work, "ada")


@pytest.mark.parametrize("kind", ["fork", "slurm"])
def test_only_rank_0_gets_stdin(lab, kind):
    script = 'echo "${GRAMWAY_RANK:-$PMI_RANK}:$([ "$1$PMI_RANK" = mpi1 ] || cat)"'
    with lab.site(kind, mpi_launcher=MPIEXEC) as site, site.connect("ada", "it") as client:
        for job_type in ("multiple", "mpi"):
            arguments = ["-c", script, "sh", job_type]
            job = client.submit(
                site.rsl(""), arguments=arguments, count=2, job_type=job_type, interactive=True
            )
            job.write("text", end=True)
            assert (job.wait().exit_code, sorted(job.output().split())) == (0, [b"0:text", b"1:"])
