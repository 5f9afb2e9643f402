"""The checks of a job that the gatekeeper can make without running a command or a site's code."""

from pathlib import Path

from adapters import fork, registry
from adapters.directives import batch_job, check_job
from adapters.service import FORK, Service
from adapters.tags import tag_of
from gram.description import JobDescription


def check_built_in(description: JobDescription, service: Service) -> None:
    """Raise `Unsupported` if a built-in adapter would. Other adapters are checked by a manager."""
    if service.signature == FORK:
        fork.check(description.resources)
    elif service.adapter in registry.BUILT_IN:
        adapter = registry.load(service)
        check_job(
            adapter, batch_job(description, service, adapter, Path("/"), tag_of(0, 0)), service
        )
