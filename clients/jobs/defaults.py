"""The defaults that `gramway` and the library add to a request, and their stock equivalents.

The Globus commands add none of these.
"""

import os
from collections.abc import Iterable, Iterator

from clients.jobs import requests
from gram.attributes import plain_texts
from gram.errors import Code, GramError
from gram.locations import is_url
from gram.results import EVERYTHING
from gram.script_outputs import result_name
from gram.substitutions import FRESH, SCRATCH
from rsl.tree import Boolean, Literal, Relation, Request, Sequence, assignment, is_multi, sequence

FRESH_DIRECTORY = assignment("directory", requests.variable(FRESH))

_INPUTS, _OUTPUTS = ("filestagein", "filestageinshared"), ("filestageout", "filesyncout")


def with_defaults(request: Boolean) -> Boolean:
    """Give a script or a job that stages files a fresh directory, and require a named queue."""
    if not is_multi(request) and _needs_fresh_directory(request):
        request = requests.extended(request, FRESH_DIRECTORY, *_in_home_folder(request, ("stdin",)))
        if "/" in "".join(plain_texts(requests.values_of(request, "executable")) or []):
            request = requests.extended(request, *_in_home_folder(request, ("executable",)))
    return with_required_queue(request if is_multi(request) else _with_script_outputs(request))


def _with_script_outputs(request: Boolean) -> Boolean:
    """Make a script's output files results. Without `--out`, all that it makes is fetched too."""
    if not requests.has(request, "script"):
        return request
    patterns, names = requests.script_outputs(request), requests.values_of(request, "results")
    if is_fresh(request) and not (names or requests.has(request, "filestageout")):
        names = (Literal(EVERYTHING),)
        patterns = [pattern for pattern in patterns if pattern.startswith(("/", "~/", "../"))]
    names = tuple(dict.fromkeys([*names, *(Literal(result_name(path)) for path in patterns)]))
    return requests.extended(request, assignment("results", *names)) if names else request


def with_required_queue(request: Boolean) -> Boolean:
    if not requests.has(request, "queue"):
        return request
    operands = request.operands if request.operator == "&" else (request,)
    # It comes first, so that the request's own `require_queue` overrides it.
    return Boolean("&", (assignment("require_queue", "yes"), *operands), offset=request.offset)


def is_fresh(request: Request) -> bool:
    return requests.values_of(request, "directory") == FRESH_DIRECTORY.values


def _needs_fresh_directory(request: Boolean) -> bool:
    """Return True if jobs like this one would overwrite each other's files in the home folder."""
    if requests.has(request, "directory") or requests.has(request, "scratchdir"):
        return False
    if requests.has(request, "script") or requests.has(request, "checkpointexitcode"):
        return True
    inputs, outputs = _relative_paths(request, _INPUTS, 1), _relative_paths(request, _OUTPUTS, 0)
    return any([*inputs, *outputs, *_relative(requests.values_of(request, "results"))])


def _in_home_folder(request: Boolean, names: tuple[str, ...]) -> Iterator[Relation]:
    """Yield the full path of a relative `executable` or `stdin` that the job does not stage in."""
    inputs = list(_relative_paths(request, _INPUTS, 1))
    for name in names:
        for path in _relative(requests.values_of(request, name)):
            if not any(staged == "." or f"{path}/".startswith(f"{staged}/") for staged in inputs):
                yield assignment(name, requests.path_under("HOME", f"/{path}"))


def _relative_paths(request: Request, names: tuple[str, ...], index: int) -> Iterator[str]:
    """Yield the relative paths at position `index` of the staging pairs of these attributes."""
    for pair in (value for name in names for value in requests.values_of(request, name)):
        if isinstance(pair, Sequence):
            yield from _relative(pair.values[index : index + 1])


def _relative(values: Iterable[object]) -> Iterator[str]:
    for text in (value.text for value in values if isinstance(value, Literal)):
        if not (is_url(text) or text.startswith(("/", "~/")) or text == "~"):
            yield os.path.normpath(text)


def for_stock_site(request: Boolean, service: str, *, stays: bool) -> Boolean:
    """Return the request in the attributes that Globus has. Raises `GramError`.

    A stock site keeps no results, so it must send them to a command that `stays`.
    """
    if requests.has(request, "requirequeue") and service.lower() == "jobmanager-fork":
        message = f"queue is not supported by {service}, which has no scheduler; name another"
        raise GramError(Code.BAD_QUEUE, f"{message} service, or no queue")
    extensions = ("requirequeue", "createdirectory", "results")
    if not (is_fresh(request) or any(requests.has(request, name) for name in extensions)):
        return request
    names = plain_texts(requests.values_of(request, "results")) or []
    would_be_lost = names or (is_fresh(request) and not requests.has(request, "filestageout"))
    if would_be_lost and not stays:
        raise GramError(
            Code.BAD_FILE_STAGE_OUT,
            "a stock Globus site keeps no results for gramway fetch; use gramway run, or give "
            "--out FILE=URL, or a --dir and no --out",
        )
    added: list[Relation] = []
    if names:
        pairs = (sequence(name, requests.local_url(os.path.basename(name))) for name in names)
        earlier = requests.values_of(request, "filestageout")
        added.append(assignment("file_stage_out", *earlier, *pairs))
    if is_fresh(request):
        added += _in_home_folder(request, ("executable",))  # A gramway site looks there by itself.
        added += [] if requests.has(request, "scratchdir") else [assignment("scratch_dir", ".")]
        added.append(assignment("directory", requests.variable(SCRATCH)))
    dropped = {*extensions, *(relation.name for relation in added)}
    kept = (op for op in request.operands if not (isinstance(op, Relation) and op.name in dropped))
    return Boolean("&", (*kept, *added), offset=request.offset)
