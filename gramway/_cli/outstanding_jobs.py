"""The jobs that `wait --all` and `fetch --all` still have something to do for."""

from clients.jobs.events import jobs_at
from clients.jobs.https_job import HttpsJob, results_in
from clients.results import pending
from gram.contacts import JobContact, is_ssh
from gram.errors import Code, GramError
from gramway._cli.lookup import JobFinder
from gramway._cli.reporting import warn


def unfetched_jobs(finder: JobFinder, failures: list[int]) -> list[HttpsJob]:
    """List the jobs with files waiting at a site or a plan saved here, oldest first.

    An exit status is added to `failures` for each job that was deleted before it was fetched.
    """
    jobs = {}
    for api in finder.apis:
        for row in jobs_at(api, uncollected=True):
            if results_in(row).has_files or results_in(row).removed:
                jobs[row["id"]] = HttpsJob.of(api, row)
    for contact, plan in pending.all_plans():
        try:
            if str(contact.job_id) not in jobs and (job := _find(finder, contact)):
                jobs[job.fields["id"]] = job
        except _Deleted:
            if plan.names or plan.stdout or plan.stderr:
                warn(f"the site has deleted {contact}; its results were not fetched")
                failures.append(Code.UNKNOWN_JOB)
            pending.remove(contact)
    return sorted(jobs.values(), key=_time_of_submission)


def unreported_jobs(finder: JobFinder) -> list[HttpsJob]:
    """List the jobs without results whose end no command has reported yet, oldest first."""
    jobs = list[HttpsJob]()
    for contact in pending.all_marked(pending.Mark.UNREPORTED):
        try:
            jobs += filter(None, [_find(finder, contact)])
        except _Deleted:
            pending.remove(contact)
    return sorted(jobs, key=_time_of_submission)


class _Deleted(Exception):
    """The job's own site no longer knows the job."""


def _find(finder: JobFinder, contact: JobContact) -> HttpsJob | None:
    """Return a job with its status, or None if it is at none of the command's sites."""
    # A site may use another host name for itself than the client does, so match by port.
    for api in (api for api in finder.apis if api.site.port == contact.gatekeeper_port):
        is_same_host = api.site.host == contact.host
        if is_ssh(contact.host) and not is_same_host:
            continue
        try:
            (job := HttpsJob(api, contact)).status()
            return job
        except GramError as error:
            if error.code == Code.UNKNOWN_JOB and is_same_host:
                raise _Deleted from None
            if error.code not in (Code.UNKNOWN_JOB, Code.NOT_THE_OWNER):
                raise
    return None


def _time_of_submission(job: HttpsJob) -> str:
    return str(job.fields["history"][0]["time"])
