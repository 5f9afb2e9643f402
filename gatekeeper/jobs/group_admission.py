"""From a `+` that was sent to this site to its subjobs and the job that stands for them."""

import time
from collections.abc import Callable
from dataclasses import replace

from adapters.service import FORK
from duroc.request import Alternative, MultiRequest, StartType, SubjobRequest, as_relations
from gatekeeper.config.settings import Settings
from gatekeeper.jobs.admission import Admitted, SubmitRequest
from gram.contacts import JobContact, ServiceContact
from gram.errors import Code, GramError
from jobmanager.model.job import NEVER, Job
from jobmanager.model.record import GroupMember, GroupPlan, JobControl, JobSpec, JobStatus
from rsl.errors import quoted
from rsl.tree import Boolean

_MAX_EXPANDED_BYTES = 8 << 20  # of all the subjobs together
_FINAL_COMMIT_SECONDS = 10**8  # ours is sure to come

Admit = Callable[[Settings, SubmitRequest], Admitted]


def admit_subjobs(
    petition: SubmitRequest,
    multi: MultiRequest,
    site: Settings,
    admit: Admit,
    is_ours: Callable[[str], bool],
) -> dict[SubjobRequest, Admitted]:
    """Raises `GramError`, unless it is a loose subjob that is refused."""
    services = {
        alternative: _service(alternative, petition, site, is_ours)
        for subjob in multi.subjobs
        for alternative in subjob.alternatives
    }
    share = _MAX_EXPANDED_BYTES // sum(len(each.alternatives) for each in multi.subjobs)
    site = replace(site, max_expanded_bytes=min(site.max_expanded_bytes, share))
    admitted, refusal = {}, None
    for subjob in multi.subjobs:
        for alternative in subjob.alternatives:
            request = Boolean("&", (*alternative.request.operands, *as_relations(subjob.terms)))
            try:
                service = site.service_named(services[alternative])
                own = replace(petition, service=service, request=request, submission_id=None)
                admitted[subjob] = admit(site, own)
                break
            except GramError as error:
                refusal = GramError(error.code, f"{subjob.terms.label}: {error}", error.offset)
        else:
            if refusal and subjob.terms.start is not StartType.LOOSE:
                raise refusal
    if refusal and not admitted:
        raise refusal
    return admitted


def _service(
    alternative: Alternative,
    petition: SubmitRequest,
    site: Settings,
    is_ours: Callable[[str], bool],
) -> str:
    if not (text := alternative.contact) or text.startswith("/"):
        return text[1:] or petition.service
    contact = ServiceContact.parse(text)
    if contact.port != site.port or not is_ours(contact.host):
        raise GramError(
            Code.BAD_RSL,
            f"{quoted(text)} is not this site, {site.contact}, which starts jobs only at its own "
            "services; have gramway's commands co-allocate it, with no -r",
            alternative.offset,
        )
    return contact.service


def as_group(
    petition: SubmitRequest,
    multi: MultiRequest,
    admitted: dict[SubjobRequest, Admitted],
    contact: JobContact,
) -> tuple[Job, list[Job]]:
    subjobs = [
        replace(job, spec=replace(job.spec, parent=contact.job_id)).with_control(
            commit_deadline=NEVER, final_commit_seconds=_FINAL_COMMIT_SECONDS
        )
        for job in (each.job for each in admitted.values())
    ]
    members = tuple(
        GroupMember(subjob.terms, each.job.id, each.job.spec.contact)
        for subjob, each in admitted.items()
    )
    spec = JobSpec(
        contact=str(contact),
        identity=subjobs[0].spec.identity,
        account=subjobs[0].spec.account,
        service=petition.service,
        adapter=FORK,
        home=subjobs[0].spec.home,
        folder="",
        cache="",
        submission_id=petition.submission_id,
        title=" + ".join(member.terms.label for member in members)[:200],
        is_confined=subjobs[0].spec.is_confined,
        stages_in=any(job.spec.stages_in for job in subjobs),
        plan=GroupPlan(multi.timing, members),
    )
    waits, now = multi.whole.whole_number("two_phase") or 0, time.time()
    control = JobControl(
        approved_at=now, final_commit_seconds=waits, commit_deadline=now + waits if waits else None
    )
    status = JobStatus(accepted_at=now)
    return Job(id=contact.job_id, spec=spec, control=control, status=status), subjobs
