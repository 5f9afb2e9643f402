"""A job whose principal has no credential, as from a login method that is not a proxy."""

import json

from clients.jobs.gram_job import GramJob
from gram.contacts import JobContact
from gram.errors import Code
from support.gram import refusal
from support.rsl import sh


def test_a_job_without_a_proxy_runs_and_survives_a_restart_with_no_port_of_its_own(new_site):
    site = new_site(sabotage=True)
    site.plan.write_text(json.dumps({"no_delegation": True}))
    site.stop()
    site.start()
    with site.connect() as client:
        job = client.submit(sh('echo "${X509_USER_PROXY-none}"'), hold_state="start")
        contact = JobContact.parse(job.contact)
        assert contact.port == site.settings.port
        over_gram = GramJob(site.user(), contact)
        assert refusal(over_gram.register, "https://localhost:1/")[0] == Code.CALLBACK_REFUSED
        site.stop()
        site.start()
        job.release()
        assert (job.wait().exit_code, job.output()) == (0, b"none\n")
        assert over_gram.status().exit_code == 0
