"""From a `+` that was sent to this site to its subjobs and the job that stands for them."""

import time
from collections.abc import Callable
from dataclasses import replace

from adapters.service import FORK
from duroc.request import Alternative, MultiRequest, Start, Subjob, as_relations
from gatekeeper.coallocation.groups import plan_of
from gatekeeper.config.settings import Settings
from gatekeeper.jobs.admission import Admitted, Petition
from gram.contacts import JobContact, ServiceContact
from gram.errors import Code, GramError
from jobmanager.model.job import NEVER, Job
from rsl.errors import quoted
from rsl.tree import Boolean

_MAX_EXPANDED_BYTES = 8 << 20  # of all the subjobs together
_FINAL_COMMIT_SECONDS = 10**8  # ours is sure to come

Admit = Callable[[Settings, Petition], Admitted]


def admit_subjobs(
    petition: Petition,
    multi: MultiRequest,
    site: Settings,
    admit: Admit,
    is_ours: Callable[[str], bool],
) -> dict[Subjob, Admitted]:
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
            if refusal and subjob.terms.start is not Start.LOOSE:
                raise refusal
    if refusal and not admitted:
        raise refusal
    return admitted


def _service(
    alternative: Alternative, petition: Petition, site: Settings, is_ours: Callable[[str], bool]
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
    petition: Petition, multi: MultiRequest, admitted: dict[Subjob, Admitted], contact: JobContact
) -> tuple[Job, list[Job]]:
    subjobs = [
        replace(
            each.job,
            parent=contact.second,
            commit_by=NEVER,
            final_commit_seconds=_FINAL_COMMIT_SECONDS,
        )
        for each in admitted.values()
    ]
    waits, now = multi.whole.whole_number("two_phase") or 0, time.time()
    first = subjobs[0]
    group = Job(
        id=contact.second,
        contact=str(contact),
        identity=first.identity,
        account=first.account,
        service=petition.service,
        adapter=FORK,
        home=first.home,
        folder="",
        cache="",
        accepted_at=now,
        cleared_at=now,
        submission_id=petition.submission_id,
        title=" + ".join(each.terms.label for each in admitted)[:200],
        is_confined=first.is_confined,
        stages_in=any(each.stages_in for each in subjobs),
        credential=first.credential,
        final_commit_seconds=waits,
        commit_by=now + waits if waits else None,
        plan=plan_of(multi.timing, zip((each.terms for each in admitted), subjobs, strict=True)),
    )
    return group, subjobs
