"""Jobs that both stock Globus commands and the HTTPS face handle."""

import pytest

from gram.contacts import JobContact
from support.processes import Pipe
from support.rsl import KEPT, sh


@pytest.mark.usefixtures("stock_clients")
def test_a_job_of_stock_globusrun_is_listed_followed_and_cancelled_here(site, client):
    Pipe("never")
    rsl = sh("echo started; read x <never", KEPT)
    done = site.command("globusrun", "-b", "-q", "-r", site.address, rsl, stock=True, check=True)
    (job,) = [each for each in client.jobs("ACTIVE") if each.contact == done.stdout.strip()]
    assert next(job.follow()) == b"started\n"
    assert job.cancel().error_code == 8


@pytest.mark.usefixtures("stock_clients")
def test_and_the_other_way_round(site, client):
    Pipe("never")
    next((job := client.submit(sh("echo started; read x <never"))).follow())
    assert JobContact.parse(job.contact).job_id == int(job.id)
    assert site.command("globus-job-status", job.contact, stock=True).stdout == "ACTIVE\n"
    shown = site.command("globus-job-get-output", "-r", site.address, job.contact, stock=True)
    assert shown.stdout == "started\n"
    site.command("globusrun", "-k", job.contact, stock=True, check=True)
    assert job.wait().error_code == 8
