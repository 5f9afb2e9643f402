"""What `admin check` says of a real scheduler that refuses every job."""

from support.processes import run


def admin(site, verb, *words):
    return run("gramway", "admin", verb, site.folder, *words)


def test_check_finds_a_scheduler_that_would_refuse_every_job_before_any_is_sent(lab):
    for queue, status in [("", 0), ("absent", 1)]:
        site = lab.site("slurm-over-ssh", **({"defaults": {"queue": queue}} if queue else {}))
        done = admin(site, "check")
        assert (done.returncode, "would refuse a plain job" in done.stdout) == (
            status,
            bool(status),
        ), done
