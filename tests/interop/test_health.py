"""The report of `admin check` on a real scheduler that refuses every job."""

from support.processes import run


def admin(site, verb, *arguments):
    return run("gramway", "admin", verb, site.folder, *arguments)


def test_admin_check_finds_a_scheduler_that_would_refuse_every_job(lab):
    for queue, status in [("", 0), ("absent", 1)]:
        site = lab.site("slurm-over-ssh", **({"defaults": {"queue": queue}} if queue else {}))
        done = admin(site, "check")
        assert (done.returncode, "would refuse a plain job" in done.stdout) == (
            status,
            bool(status),
        ), done
