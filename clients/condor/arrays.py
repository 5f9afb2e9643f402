"""The merging of a submit file's jobs into one array, if they differ only in `$(Process)`."""

import json
import os
from collections.abc import Sequence
from dataclasses import replace

from clients.broker.bulk_submitter import BulkRequest
from clients.jobs import requests
from clients.jobs.defaults import is_fresh
from clients.results.plan import OutputPlan
from gram.arrays import PLACEHOLDER, fill, with_braces
from gram.attributes import plain_texts
from gram.job_rules import RULES
from gram.restarts import RESTART_ATTRIBUTES
from rsl.parser import parse
from rsl.printer import unparse
from rsl.tree import Boolean, Request, assignment, canonical, relations

_MAY_VARY = ("arguments", "filestagein", "results")
# Each job needs these for itself, or must be controlled by itself.
_NOT_FOR_TASKS = (
    "holdstate",
    "scratchdir",
    "filestageout",
    "filesyncout",
    "array",
    "each",
    *map(canonical, [*RESTART_ATTRIBUTES, *RULES]),
)


def as_array(jobs: Sequence[BulkRequest]) -> BulkRequest | None:
    """Return the array whose task N does just what job N would do, or None if there is none."""
    first = jobs[0]
    if len(jobs) < 2 or not first.outputs or not _can_be_task(first.broker_request.request):
        return None
    if any(job.outputs and job.outputs.streamed for job in jobs):
        return None
    has_braces = PLACEHOLDER in with_braces(unparse(first.broker_request.request))
    if has_braces or any(_fixed_parts(job) != _fixed_parts(first) for job in jobs):
        return None
    template = _template_of([_varying_text(job.broker_request.request) for job in jobs])
    plan = _plan_of([job.outputs or first.outputs for job in jobs])
    if template is None or not plan:
        return None
    fixed = (item for item in relations(first.broker_request.request) if item.name not in _MAY_VARY)
    varying = relations(parse(template, len(template))) if template else ()
    request = Boolean("&", (*fixed, *varying, assignment("array", f"0-{len(jobs) - 1}")))
    return replace(
        first,
        broker_request=replace(first.broker_request, request=request),
        label=str(plan.cluster),
        outputs=plan.for_array(request),
    )


def _can_be_task(request: Request) -> bool:
    job_type = plain_texts(requests.values_of(request, "jobtype"))
    has_one_process = not requests.has(request, "count") or job_type == ["single"]
    return (
        is_fresh(request)
        and has_one_process
        and not any(requests.has(request, name) for name in _NOT_FOR_TASKS)
    )


def _fixed_parts(job: BulkRequest) -> object:
    wanted = job.broker_request
    fixed = [unparse(item) for item in relations(wanted.request) if item.name not in _MAY_VARY]
    return fixed, wanted.optional, job.conditions, job.site


def _varying_text(request: Request) -> str:
    varying = tuple(item for item in relations(request) if item.name in _MAY_VARY)
    return unparse(Boolean("&", varying)) if varying else ""


def _template_of(texts: Sequence[str]) -> str | None:
    """Return the template that gives text N for the index N, if there is one."""
    if len(texts[0]) != len(texts[1]) or PLACEHOLDER in with_braces(texts[0]):
        return None
    pairs = zip(texts[0], texts[1], strict=True)
    template = "".join(first if first == second else PLACEHOLDER for first, second in pairs)
    is_exact = all(fill(template, str(index)) == text for index, text in enumerate(texts))
    return template if is_exact else None


def _plan_of(plans: Sequence[OutputPlan]) -> OutputPlan | None:
    """Return the plan that gives each job's own plan, if each job has its own output files."""

    def text_of(plan: OutputPlan) -> str:
        return json.dumps([plan.stdout, plan.stderr, plan.log, plan.names, [*plan.remaps.items()]])

    template = _template_of(list(map(text_of, plans)))
    if not template or any(plan.directory != plans[0].directory for plan in plans):
        return None
    stdout, stderr, log, names, remaps = json.loads(template)
    plan = replace(
        plans[0], stdout=stdout, stderr=stderr, log=log, names=names, remaps=dict(remaps)
    )
    streams = [path for path in (plan.stdout, plan.stderr) if path and path != os.devnull]
    has_own_files = len(set(streams)) == len(streams) and all(PLACEHOLDER in s for s in streams)
    return plan if has_own_files else None
