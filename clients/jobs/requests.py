"""Functions that inspect an RSL request, or add to it what a command needs."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from clients.jobs.file_grants import named_files
from clients.jobs.storage_token import token_files
from gram.attributes import Attributes, plain_texts
from gram.errors import Code, GramError
from gram.locations import CACHE_SCHEME, encode_path, names_folder
from gram.request_text import parse_request
from gram.substitutions import GASS_URL, SCRATCH, placeholder_variables, substitute
from rsl.parser import parse
from rsl.printer import unparse
from rsl.tree import (
    Boolean,
    Concatenation,
    Literal,
    Relation,
    Request,
    Text,
    Value,
    Variable,
    assignment,
    is_multi,
    relations,
    sequence,
    walk,
)

STREAMS = ("stdout", "stderr")
CACHE_TAG = "anExtraTag"  # the tag that stock globus-job-get-output looks for

_PREDEFINED = rf"\$\(({'|'.join([*placeholder_variables(), GASS_URL, SCRATCH])})\)"


def as_one_job(request: Request) -> Boolean:
    """Flatten a request into one `&` as far as scopes allow. A nested `&` crashes stock Globus."""
    if isinstance(request, Relation) or request.operator != "&":
        Attributes(request)  # This raises an error with the exact cause.
        raise GramError(Code.BAD_RSL)
    return Boolean("&", tuple(_flattened(request)), offset=request.offset)


def for_one_site(request: Request) -> Boolean:
    """Return a request as one job, or as a multi-request that the site will co-allocate."""
    if not is_multi(request):
        return as_one_job(request)
    from duroc.request import split

    split(request)  # This reports an error more clearly than a stock site would.
    return Boolean("&", (request,), offset=request.offset)


def _flattened(request: Boolean) -> Iterator[Request]:
    for operand in request.operands:
        has_scope = has(operand, "rslsubstitution")
        if isinstance(operand, Boolean) and operand.operator == "&" and not has_scope:
            yield from _flattened(operand)
        else:
            yield operand


def has(request: Request, name: str) -> bool:
    return any(relation.name == name for relation in relations(request))


def values_of(request: Request, name: str) -> tuple[Value, ...]:
    """Return the effective values of the attribute that has this canonical name."""
    values = [relation.values for relation in relations(request) if relation.name == name]
    return values[-1] if values else ()


def is_array(request: Request) -> bool:
    return has(request, "array") or has(request, "each")


def script_outputs(request: Request) -> list[str]:
    """Return the patterns for the names of the output files of the request's batch script."""
    values = (*values_of(request, "batchstdout"), *values_of(request, "batchstderr"))
    return [text for text in plain_texts(values) or [] if text != os.devnull]


def sends(request: Request, stream: str) -> bool:
    """True if the request gives the stream a destination other than its default in `/dev`."""
    return values_of(request, stream) not in ((), (Literal(f"/dev/{stream}"),))


def extended(request: Boolean, *more: Request) -> Boolean:
    return Boolean("&", (*request.operands, *more), offset=request.offset)


def variable(name: str) -> Variable:
    return Variable(Literal(name))


def path_under(name: str, path: str) -> Concatenation:
    """Return the RSL for `$(name)`, followed by the literal `path`."""
    return Concatenation((variable(name), Literal(path)))


def with_predefined_names(text: str) -> Text:
    """Convert a command-line argument to RSL. Only predefined names such as `$(HOME)` expand."""
    pieces = enumerate(re.split(_PREDEFINED, text) if "$(" in text else [text])
    parts = [variable(piece) if n % 2 else Literal(piece) for n, piece in pieces if piece]
    return Concatenation(tuple(parts)) if len(parts) > 1 else parts[0] if parts else Literal("")


def local_url(path: str) -> Text:
    """Return the URL at which the command's own server offers a local file."""
    full_path = str(Path(path).absolute()).rstrip("/") + ("/" if names_folder(path) else "")
    return path_under(GASS_URL, encode_path(full_path))


def with_kept_streams(request: Boolean) -> Boolean:
    """Have the site keep each stream that the request sends nowhere else."""
    prefix = Literal(f"{CACHE_SCHEME}://"), variable("GLOBUS_GRAM_JOB_CONTACT")
    kept = (
        assignment(name, Concatenation((*prefix, Literal(name))), CACHE_TAG)
        for name in STREAMS
        if is_multi(request) or not (sends(request, name) or has(request, "restart"))
    )
    if is_multi(request):  # They come first, so that a subjob's own streams override them.
        return Boolean("&", (*kept, *request.operands), offset=request.offset)
    return extended(request, *kept)


def with_gass_url(request: Boolean, url: str) -> Boolean:
    definition = assignment("rsl_substitution", sequence(GASS_URL, url))
    return Boolean("&", (definition, *request.operands), offset=request.offset)


def uses_gass_url(request: Request) -> bool:
    return variable(GASS_URL) in (node for node in walk(request) if isinstance(node, Variable))


def for_rerun(text: str) -> tuple[Boolean, list[Path]]:
    """Return an earlier request in a form to submit again, and the local files that it names."""

    def is_reusable(operand: Request) -> bool:
        if not isinstance(operand, Relation):
            return True
        if operand.name == "rslsubstitution":
            return Literal(GASS_URL) not in list(walk(operand))[2:3]
        if operand.name in STREAMS:
            return operand.values != (local_url(f"/dev/{operand.name}"),)
        return operand.name != "interactive"

    request = Boolean("&", tuple(filter(is_reusable, _operands(parse_request(text, len(text))))))
    return request, [*(file.path for file in named_files(request)), *token_files(request)]


def _operands(request: Request) -> tuple[Request, ...]:
    is_flat = isinstance(request, Boolean) and request.operator == "&" and is_multi(request)
    return (request if is_flat else for_one_site(request)).operands  # type: ignore[union-attr]


def account_in(request: Request) -> str | None:
    """Return the request's `username`, which the gatekeeper needs before it reads any RSL."""
    for relation in reversed(list(relations(request))):
        match relation.name, relation.values:
            case "username", [Literal(name)] if re.fullmatch(r"[\w.$-]+", name, re.ASCII):
                return name
    return None


def locate_error(error: GramError, request: Request) -> GramError:
    """Return a site's error with its position in the user's text, not in the text that was sent."""
    if error.offset is not None:
        sent = unparse(request)
        pairs = zip(walk(parse(sent, len(sent))), walk(request), strict=False)
        offsets = (node.offset for sent_node, node in pairs if sent_node.offset == error.offset)
        return GramError(error.code, str(error), next(offsets, None))
    from gram.description import describe

    try:  # A stock site gives no position, but a local check may find the same error.
        describe(Attributes(substitute(request, placeholder_variables(), 1)), Path("/"), 1)
    except GramError as local_error:
        return local_error if local_error.code == error.code else error
    return error
