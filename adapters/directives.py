"""What a job may ask of a service, and the site's directives, in which its words may appear."""

import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from adapters.base import Adapter, BatchJob
from adapters.errors import Unsupported
from adapters.service import Service
from gram.attributes import ATTRIBUTES
from gram.description import JobDescription
from gram.resources import PBS_FILES, JobType, Resources
from rsl.errors import quoted
from rsl.tree import canonical

# The job script and the manager see to these, whatever the scheduler does.
# The site itself lists a job by its name, whatever the scheduler does with it.
ALWAYS_HONOURED = frozenset(
    {"count", "job_type", "name", "max_wall_time", "max_cpu_time", "max_memory"}
)

PLACEHOLDER = re.compile(r"(?<!\$)\{(\w+)\}")

# Each scheduler has its own separators and expansions, and none has a sure way to quote.
_WORD = r"\w[\w.+/-]*"
_FORMS = {
    "queue": (r"\w[\w.+@,-]*", ". _ + - @ ,"),
    "email_address": (r"\w[\w.+=-]*(@\w[\w.-]*)?", ". _ + - = and one @"),
    "licenses": (r"\w[\w.+@-]*", ". _ + - @"),
}


def batch_job(
    description: JobDescription, service: Service, prefix: str, folder: Path, tag: str
) -> BatchJob:
    """Raises `Unsupported`."""
    resources = description.resources
    resources = replace(resources, name=resources.name and _as_word(resources.name))
    lines = filter(None, (_filled(line, resources) for line in service.directives))
    return BatchJob(
        **vars(resources),
        tag=tag,
        script=folder / f"{tag}.sh",
        folder=folder,
        directory=description.directory,
        directives=tuple(line if line[0] == "#" else f"{prefix} {line}".strip() for line in lines),
    )


def _as_word(name: str) -> str:
    """Return a job's name in a form that every scheduler takes. The site lists the true one."""
    word = re.sub(r"[^\w.+-]+", "_", name, flags=re.ASCII)
    return (word if re.match("[A-Za-z_]", word) else f"_{word}")[:200]


def _filled(directive: str, resources: Resources) -> str | None:
    """None if it mentions an attribute that the job does not have."""
    asked = {canonical(name): (name, value) for name, value in resources.asked().items()}
    if not asked.keys() >= _mentioned([directive]):
        return None
    for name, value in map(asked.__getitem__, _mentioned([directive])):
        if name not in ATTRIBUTES or name in PBS_FILES:  # `check_asked` sees to the others
            _check_word(name, value)
    return PLACEHOLDER.sub(lambda found: asked[canonical(found[1])][1], directive)


def _mentioned(directives: Collection[str]) -> set[str]:
    return {canonical(name) for line in directives for name in PLACEHOLDER.findall(line)}


def check_job(adapter: Adapter, job: BatchJob, service: Service) -> None:
    """Raises `Refused`. For a built-in adapter, this runs no command."""
    needs_mention = job.asked().keys() - ALWAYS_HONOURED or job.job_type is JobType.CONDOR
    honoured = adapter._honoured() if needs_mention else ()
    used = [line for line in service.directives if _filled(line, job)]
    check_asked(job, [*honoured, *_mentioned(used)], service.name)
    for name in ("queue", "project", "reservation", "email_address"):
        if text := getattr(job, name):
            _check_word(name, text)
    for name in job.attributes:
        if (adapter._wants_plain_words and name not in PBS_FILES) or name in adapter._attributes:
            for text in job.attributes[name]:
                _check_word(name, text)
    _check_licenses(job, service, is_strict=adapter._licenses_are_resources)
    is_spread = job.job_type is JobType.MULTIPLE and (job.host_count or 1) > 1
    if is_spread and not (
        service.launcher or adapter._starts_each_process(job) or adapter.launcher(job)
    ):
        raise Unsupported(
            "host_count",
            "needs a launcher, and this service has none; use job_type single or mpi",
        )
    adapter.check(job)


def check_asked(resources: Resources, honoured: Collection[str], service: str) -> None:
    """What cannot be honoured is refused, and never dropped."""
    known = set(map(canonical, [*honoured, *ALWAYS_HONOURED]))
    if resources.job_type is JobType.CONDOR and JobType.CONDOR not in known:
        raise Unsupported("job_type", f"condor does not run on {service}; use single or multiple")
    for name in resources.asked():
        is_moot = name == "host_count" and resources.host_count == 1
        is_moot |= name == "start_time" and resources._has_barrier
        if name in ATTRIBUTES and canonical(name) not in known and not is_moot:
            cure = "remove it, or use another service"
            raise Unsupported(name, f"cannot be honoured by {service}; {cure}")


def _check_licenses(job: BatchJob, service: Service, *, is_strict: bool) -> None:
    """Where a licence is a resource like any other, a free choice of name could ask for all."""
    for name in job.licenses:
        _check_word("licenses", name)
        if (is_strict or service.licenses) and name not in service.licenses:
            offered = ", ".join(service.licenses) or "none"
            raise Unsupported("licenses", f"names {name}, but the service offers {offered}")


def _check_word(name: str, text: str) -> None:
    form, marks = _FORMS.get(name, (_WORD, ". _ + - /"))
    if not re.fullmatch(form, text, re.ASCII):
        raise Unsupported(name, f"cannot be {quoted(text)}; use only letters, digits and {marks}")
