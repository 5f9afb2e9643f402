"""The `gramway rerun` command."""

from argparse import Namespace
from dataclasses import replace

from clients.jobs import requests
from clients.results import pending
from clients.results.plan import OutputPlan
from gram.errors import Code, GramError
from gramway._cli.flags import JSON, switch
from gramway._cli.lookup import named_https_job
from gramway._cli.reporting import job_command
from gramway._cli.submission import plan_outputs, submit_job
from rsl.errors import printable


@job_command("", JSON, switch("--send-files", "send the local files that the job's request names"))
def rerun(args: Namespace) -> int:
    job = named_https_job(args, "return a job's request")
    request, files = requests.for_rerun(job.request())
    # The names come from the site, which must not get a local file without the user's consent.
    if files and not args.send_files:
        names = printable(", ".join(map(str, files)))
        raise GramError(
            Code.STAGING_IN, f"the job used your {names}; to send that, add --send-files"
        )
    job.status()
    # The names of the results come from the site too, unless a plan for them is saved here.
    outputs = pending.plan_for_rerun(job.contact) or (
        OutputPlan.for_unknown_job() if plan_outputs(request) else None
    )
    return submit_job(args, replace(job.api.site, service=job.service), request, outputs)
