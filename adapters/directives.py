"""The checks of a job's request against a service, and the filling in of site directives."""

import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from adapters.base import Adapter, BatchJob
from adapters.errors import Unsupported
from adapters.service import Service
from adapters.slots import in_supported_terms
from gram.attributes import ATTRIBUTES
from gram.batch_script import BATCH_SYSTEMS
from gram.description import JobDescription
from gram.resources import PBS_FILES, JobType, Resources
from rsl.errors import quoted
from rsl.tree import canonical

# The job script and the manager handle these, whatever the scheduler supports. The name is among
# them because the site itself lists a job by its name.
ALWAYS_SUPPORTED = frozenset(
    {"count", "job_type", "name", "max_wall_time", "max_cpu_time", "max_memory"}
)

_DEPENDENCY_OPTIONS = "-w", "-W depend", "-hold_jid"  # Only Slurm's can be joined with gramway's.
PLACEHOLDER = re.compile(r"(?<!\$)\{(\w+)\}")

# Each scheduler has its own separators and expansions, and none has a reliable way to quote.
# So a user's value must be a plain word. `_FORMS` has the pattern and punctuation of exceptions.
_WORD = r"\w[\w.+/-]*"
_FORMS = {
    "queue": (r"\w[\w.+@,-]*", ". _ + - @ ,"),
    "email_address": (r"\w[\w.+=-]*(@\w[\w.-]*)?", ". _ + - = and one @"),
    "constraint": (r"[\w(\[][\w.+:,&|*()\[\]-]*", ". _ + - : , & | * ( ) [ ]"),
    "licenses": (r"\w[\w.+@-]*", ". _ + - @"),
}


def batch_job(
    description: JobDescription, service: Service, adapter: Adapter, folder: Path, tag: str
) -> BatchJob:
    """Build the `BatchJob` for a job's description. Raises `Unsupported`."""
    resources, prefix = description.resources, adapter.directive_prefix
    if resources.host_megabytes and resources.max_megabytes and adapter._has_one_memory_figure:
        raise Unsupported("host_memory", "cannot be combined with max_memory; remove one of them")
    if resources.cpus or resources.host_megabytes:
        supported = [*adapter._supported_attributes(), *_placeholder_names(service.directives)]
        resources = in_supported_terms(resources, set(map(canonical, supported)), service.name)
    resources = replace(resources, name=resources.name and as_word(resources.name))
    if description.may_be_requeued and "requeue" in adapter.honours:
        resources = replace(resources, requeue=True)
    if description.restarts.may_restart and resources._script:  # Every attempt's output is kept.
        resources = replace(resources, _script=resources._script._replace(appends=True))
    if array := description.array:
        wall_seconds = resources.wall_seconds and resources.wall_seconds * array.pack
        cpu_seconds = resources.cpu_seconds and resources.cpu_seconds * array.pack
        resources = replace(resources, wall_seconds=wall_seconds, cpu_seconds=cpu_seconds)
    lines = filter(None, (_fill_in(line, resources) for line in service.directives))
    job = BatchJob(
        **vars(resources),
        tag=tag,
        script=folder / f"{tag}.sh",
        folder=folder,
        directory=description.directory,
        _packs=1 if array else 0,
        _keeps_environment=service.uses_own_login and description.has_login_environment,
        directives=tuple(line if line[0] == "#" else f"{prefix} {line}".strip() for line in lines),
    )
    if (description.depends_on or description.runs_after) and job._passes(*_DEPENDENCY_OPTIONS):
        raise Unsupported("depends_on", "cannot be combined with the script's own dependencies")
    return job


def as_word(name: str) -> str:
    """Return a job's name in a form that every scheduler accepts. The site lists the original."""
    word = re.sub(r"[^\w.+-]+", "_", name, flags=re.ASCII)
    return (word if re.match("[A-Za-z_]", word) else f"_{word}")[:200]


def _fill_in(directive: str, resources: Resources) -> str | None:
    """Return a directive with the job's values, or None if it names a value that the job lacks."""
    requested = {canonical(name): (name, value) for name, value in resources.requested().items()}
    if not requested.keys() >= _placeholder_names([directive]):
        return None
    for name, value in map(requested.__getitem__, _placeholder_names([directive])):
        if name not in ATTRIBUTES or name in PBS_FILES:  # `check_job` checks the others
            _check_word(name, value)
    return PLACEHOLDER.sub(lambda match: requested[canonical(match[1])][1], directive)


def _placeholder_names(directives: Collection[str]) -> set[str]:
    """Return the canonical names of the attributes in the directives' placeholders."""
    return {canonical(name) for line in directives for name in PLACEHOLDER.findall(line)}


def check_job(adapter: Adapter, job: BatchJob, service: Service) -> None:
    """Raise `Refused` if the service cannot run the job. Built-in adapters run no command here."""
    check_batch_script(job, adapter._batch_system, service)
    needs_support = job.requested().keys() - ALWAYS_SUPPORTED or job.job_type is JobType.CONDOR
    supported = adapter._supported_attributes() if needs_support else ()
    used_directives = [line for line in service.directives if _fill_in(line, job)]
    check_supported(job, [*supported, *_placeholder_names(used_directives)], service.name)
    for name in (
        "queue",
        "project",
        "reservation",
        "email_address",
        "qos",
        "constraint",
        "gpu_type",
    ):
        if text := getattr(job, name):
            _check_word(name, text)
    for name in job.attributes:
        if (adapter._needs_plain_words and name not in PBS_FILES) or name in adapter._attributes:
            for text in job.attributes[name]:
                _check_word(name, text)
    _check_allowed("condor_submit", [name for name, _ in job._submit_commands], service)
    _check_licenses(job, service, is_strict=adapter._licenses_are_resources)
    is_multi_host = job.job_type is JobType.MULTIPLE and (job.host_count or 1) > 1
    if is_multi_host and not (
        service.launcher or adapter._starts_each_process(job) or adapter.launcher(job)
    ):
        raise Unsupported(
            "host_count", "needs a launcher, and this service has none; use job_type single or mpi"
        )
    adapter.check(job)


def check_batch_script(resources: Resources, system: str, service: Service) -> None:
    """Raise `Unsupported` if a batch script is not for `system`, or has a forbidden option."""
    if not (script := resources._script):
        return
    if script.system != system:
        raise Unsupported(
            "batch_system",
            f"says that the script is for {BATCH_SYSTEMS[script.system]}, which {service.name} "
            "does not use; choose another site or service, or add --ignore-directives",
        )
    _check_allowed("scheduler_options", [option.name for option in script.options], service)


def _check_allowed(attribute: str, names: list[str], service: Service) -> None:
    """Raise `Unsupported` for an option of the scheduler that the service does not pass on."""
    allowed = service.scheduler_options
    for name in (name for name in names if allowed is not None and name not in allowed):
        detail = f"has {name}, which {service.name} does not allow; remove it"
        raise Unsupported(attribute, f"{detail}, or ask the site's admin to allow it")


def check_supported(resources: Resources, supported: Collection[str], service: str) -> None:
    """Raise `Unsupported` for an attribute that the service would otherwise silently drop."""
    known = set(map(canonical, [*supported, *ALWAYS_SUPPORTED]))
    if resources.job_type is JobType.CONDOR and JobType.CONDOR not in known:
        raise Unsupported("job_type", f"condor does not run on {service}; use single or multiple")
    for name in resources.requested():
        has_no_effect = name == "host_count" and resources.host_count == 1
        has_no_effect |= name == "start_time" and resources._has_barrier
        if name in ATTRIBUTES and canonical(name) not in known and not has_no_effect:
            detail = f"is not supported by {service}; remove it, or use another service"
            raise Unsupported(name, detail)


def _check_licenses(job: BatchJob, service: Service, *, is_strict: bool) -> None:
    """Raise `Unsupported` for a licence that the service does not list.

    `is_strict` requires the list even if it is empty. That is for schedulers on which a licence is
    an ordinary resource, where a free choice of name could request any resource.
    """
    for name in job.licenses:
        _check_word("licenses", name)
        if (is_strict or service.licenses) and name not in service.licenses:
            offered = ", ".join(service.licenses) or "none"
            raise Unsupported("licenses", f"names {name}, but the service offers {offered}")


def _check_word(name: str, text: str) -> None:
    pattern, punctuation = _FORMS.get(name, (_WORD, ". _ + - /"))
    if not re.fullmatch(pattern, text, re.ASCII):
        raise Unsupported(
            name, f"cannot be {quoted(text)}; use only letters, digits and {punctuation}"
        )
