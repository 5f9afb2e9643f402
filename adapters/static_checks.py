"""The checks of a job that the gatekeeper can make without running a command or a site's code."""

from pathlib import Path

from adapters import fork, registry
from adapters.base import Adapter
from adapters.directives import batch_job, check_job
from adapters.errors import Unsupported
from adapters.service import FORK, Service
from adapters.tags import tag_of
from gram.containers import is_allowed
from gram.description import JobDescription


def check_built_in(description: JobDescription, service: Service) -> None:
    """Raise `Unsupported` if a built-in adapter would. Other adapters are checked by a manager."""
    _check_container(description, service)
    _check_warning(description, service)
    if service.signature == FORK:
        fork.check(description.resources)
    elif service.adapter in registry.BUILT_IN:
        adapter = registry.load(service)
        job = batch_job(description, service, adapter, Path("/"), tag_of(0, 0))
        check_job(adapter, job, service)
        if description.restarts.may_restart and adapter._starts_each_process(job):
            raise Unsupported(
                "count",
                f"cannot be above 1 with retries or checkpoints on {adapter.title}, which starts "
                "each process by itself; use cpus or job_type mpi",
            )


def needs_site(description: JobDescription, service: Service) -> bool:
    """True if the job has restarts or rules that its scheduler cannot carry out by itself."""
    restarts = description.restarts
    can_requeue = bool(_adapter_class(service)._requeue_command)
    has_work = restarts.is_decided_by_site or restarts.rules.need_watching
    return not description.array and bool(
        has_work or (restarts.checkpoint_code and not can_requeue)
    )


def _adapter_class(service: Service) -> type[Adapter]:
    return registry.BUILT_IN.get(service.adapter, Adapter)


def _check_container(description: JobDescription, service: Service) -> None:
    if not description.image:
        return
    if not service.container_runtime(description):
        hint = "use another service, or ask the site's admin to set container.runtime"
        if service.scheduler_options is None:  # The site is the user's own.
            hint = "install Apptainer so that it is on the PATH"
        if service.uses_own_login:
            hint = "add --module apptainer, or put it on your login's PATH and run gramway check"
        raise Unsupported(
            "container_image", f"needs a container runtime, and {service.name} has none; {hint}"
        )
    if not is_allowed(description.image, service.container.images):
        allowed = ", ".join(service.container.images) or "none"
        raise Unsupported("container_image", f"is not allowed by {service.name}; it runs {allowed}")


def _check_warning(description: JobDescription, service: Service) -> None:
    if not (warning := description.restarts.warning):
        return
    limit = description.resources.wall_seconds
    if not limit and (description.array or not _adapter_class(service)._end_time_command):
        raise Unsupported("warning_signal", "needs a time limit; add max_wall_time (-t)")
    if limit and warning.seconds >= limit:
        detail = f"would come before the job starts; give fewer seconds than {limit:.0f}"
        raise Unsupported("warning_signal", detail)
