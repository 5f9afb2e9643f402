"""The translation of `cpus` and `host_memory` for a scheduler that only counts slots."""

import math
from collections.abc import Collection
from dataclasses import replace

from adapters.errors import Unsupported
from gram.resources import JobType, Resources


def in_supported_terms(resources: Resources, supported: Collection[str], service: str) -> Resources:
    """Return equal resources without those two attributes, unless they are `supported`.

    The names in `supported` are canonical. Raises `Unsupported` if there is no such form.
    """
    if resources.cpus and "cpus" not in supported:
        resources = _with_cpus_as_count(resources, resources.cpus, service)
    if resources.host_megabytes and "hostmemory" not in supported:
        if "minmemory" not in supported:
            raise Unsupported("host_memory", f"is not supported by {service}; remove it")
        if resources.count > 1 and not resources.host_count:
            raise Unsupported(
                "host_memory", f"needs a number of hosts on {service}; add host_count"
            )
        on_one_host = resources.count // (resources.host_count or 1)
        share = _share(resources.host_megabytes, on_one_host)
        resources = replace(resources, host_megabytes=None, min_megabytes=share)
    return resources


def _with_cpus_as_count(resources: Resources, cpus: int, service: str) -> Resources:
    """One process with several CPUs is the same as a job of type `single` with several slots."""
    if cpus == 1:
        return replace(resources, cpus=None)
    if resources.processes > 1 or resources.job_type is JobType.MPI:
        detail = f"works only for one process on {service}; remove it, or give a count of 1"
        raise Unsupported("cpus", detail)
    return replace(
        resources,
        cpus=None,
        count=resources.slots,
        job_type=JobType.SINGLE,
        host_count=resources.host_count or (1 if resources.count == 1 else None),
        min_megabytes=_share(resources.min_megabytes, cpus),
        max_megabytes=_share(resources.max_megabytes, cpus),
    )


def _share(megabytes: int | None, parts: int) -> int | None:
    return megabytes and math.ceil(megabytes / parts)
