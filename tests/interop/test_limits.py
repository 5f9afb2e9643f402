"""Stock Globus commands at a site's limits."""

from support.gram import output_of
from support.processes import eventually
from support.rsl import KEPT, sh


def test_stock_commands_can_read_and_clean_at_the_limits(new_site, stock_clients):
    site = new_site("max_jobs = 1\nfork_slots = 1")
    job = site.submit(sh("echo so far; exec sleep 100", KEPT))
    eventually(lambda: output_of(job))
    arguments = ["-r", site.address, job.contact]
    assert site.command("globus-job-get-output", *arguments, stock=True).stdout == "so far\n"
    assert site.command("globus-job-clean", "-q", *arguments, stock=True).returncode == 0
