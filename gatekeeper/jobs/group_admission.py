"""Admission of a multi-request (`+`): its subjobs, and the group job that represents them."""

import time
from collections.abc import Callable
from dataclasses import replace

from adapters.service import FORK
from duroc.request import Alternative, MultiRequest, StartType, SubjobRequest, as_relations
from gatekeeper.jobs.admission import Admitted, SubmitRequest, admit, new_contact
from gram.contacts import ServiceContact
from gram.errors import Code, GramError
from jobmanager.model.job import NEVER, Job
from jobmanager.model.record import GroupMember, GroupPlan, JobControl, JobSpec, JobStatus
from rsl.errors import quoted
from rsl.tree import Boolean

_MAX_EXPANDED_BYTES = 8 << 20  # of all the subjobs together
_FINAL_COMMIT_SECONDS = 10**8  # The group always commits the end of its subjobs.

IsThisHost = Callable[[str], bool]
AdmittedSubjobs = dict[SubjobRequest, Admitted]


def admit_subjobs(group: SubmitRequest, multi: MultiRequest, is_own: IsThisHost) -> AdmittedSubjobs:
    """Admit the first acceptable alternative of each subjob.

    A loose subjob that is refused is left out. Any other refusal raises `GramError`.
    """
    services = {
        alternative: _service_of(alternative, group, is_own)
        for subjob in multi.subjobs
        for alternative in subjob.alternatives
    }
    share = _MAX_EXPANDED_BYTES // sum(len(subjob.alternatives) for subjob in multi.subjobs)
    limit = min(group.settings.max_expanded_bytes, share)
    settings = replace(group.settings, max_expanded_bytes=limit)
    template = replace(group, settings=settings, submission_id=None)
    admitted, refusal = {}, None
    for subjob in multi.subjobs:
        for alternative in subjob.alternatives:
            tree = Boolean("&", (*alternative.request.operands, *as_relations(subjob.terms)))
            contact = new_contact(settings, group.contact.port)
            try:
                service = settings.service_named(services[alternative])
                submission = replace(template, service=service, tree=tree, contact=contact)
                admitted[subjob] = admit(submission, submission.evaluate())
                break
            except GramError as error:
                refusal = GramError(error.code, f"{subjob.terms.label}: {error}", error.offset)
        else:
            if refusal and subjob.terms.start is not StartType.LOOSE:
                raise refusal
    if refusal and not admitted:
        raise refusal
    return admitted


def _service_of(alternative: Alternative, group: SubmitRequest, is_own: IsThisHost) -> str:
    """Return the name of the service that an alternative names. It must be at this site."""
    text, settings = alternative.contact, group.settings
    if not text or text.startswith("/"):
        return text[1:] or group.service
    contact = ServiceContact.parse(text)
    is_this_site = contact.port == settings.port and is_own(contact.host)
    if not (is_this_site or contact.host == settings.ssh_address):
        own = settings.ssh_address or settings.contact
        message = (
            f"{quoted(text)} is not this site, {own}, which starts jobs only at its "
            "own services; have gramway's commands co-allocate it, with no -r"
        )
        raise GramError(Code.BAD_RSL, message, alternative.offset)
    return contact.service


def as_subjob(job: Job, group: Job) -> Job:
    """Return a job as a member of a group, which commits its start and its end."""
    job = replace(job, spec=replace(job.spec, parent=group.id))
    return job.with_control(commit_deadline=NEVER, final_commit_seconds=_FINAL_COMMIT_SECONDS)


def group_job(group: SubmitRequest, multi: MultiRequest, admitted: AdmittedSubjobs) -> Job:
    """Return the job that represents the subjobs. It runs nothing itself."""
    jobs = {subjob: result.job for subjob, result in admitted.items()}
    members = [GroupMember(subjob.terms, job.id, job.spec.contact) for subjob, job in jobs.items()]
    first = next(iter(jobs.values())).spec
    spec = JobSpec(
        contact=str(group.contact),
        identity=first.identity,
        account=first.account,
        service=group.service,
        adapter=FORK,
        home=first.home,
        folder="",
        cache="",
        submission_id=group.submission_id,
        title=" + ".join(member.terms.label for member in members)[:200],
        is_confined=first.is_confined,
        stages_in=any(job.spec.stages_in for job in jobs.values()),
        plan=GroupPlan(multi.timing, tuple(members)),
    )
    commit_seconds, now = multi.whole.whole_number("two_phase") or 0, time.time()
    deadline = now + commit_seconds if commit_seconds else None
    control = JobControl(
        approved_at=now, final_commit_seconds=commit_seconds, commit_deadline=deadline
    )
    status = JobStatus(accepted_at=now)
    return Job(id=group.contact.job_id, spec=spec, control=control, status=status)
