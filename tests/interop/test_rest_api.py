"""Jobs that are handled both by stock Globus commands and through the REST face."""

import pytest

from gram.contacts import JobContact
from support.processes import Pipe
from support.rsl import KEPT, sh


@pytest.mark.usefixtures("stock_clients")
def test_the_library_lists_follows_and_cancels_a_job_of_stock_globusrun(site, client):
    Pipe("never")
    rsl = sh("echo started; read x <never", KEPT)
    done = site.command("globusrun", "-b", "-q", "-r", site.address, rsl, stock=True, check=True)
    (job,) = [job for job in client.jobs("ACTIVE") if job.contact == done.stdout.strip()]
    assert next(job.follow()) == b"started\n"
    assert job.cancel().error_code == 8


@pytest.mark.usefixtures("stock_clients")
def test_stock_commands_query_read_and_cancel_a_job_of_the_library(site, client):
    Pipe("never")
    next((job := client.submit(sh("echo started; read x <never"))).follow())
    assert JobContact.parse(job.contact).job_id == int(job.id)
    assert site.command("globus-job-status", job.contact, stock=True).stdout == "ACTIVE\n"
    shown = site.command("globus-job-get-output", "-r", site.address, job.contact, stock=True)
    assert shown.stdout == "started\n"
    site.command("globusrun", "-k", job.contact, stock=True, check=True)
    assert job.wait().error_code == 8
