"""What a command adds to a request, and what it must know about one."""

import re
from collections.abc import Iterator
from pathlib import Path

from clients.jobs.file_grants import named_files
from gram.attributes import Attributes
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
CACHE_TAG = "anExtraTag"  # the one that stock's globus-job-get-output asks for

_PREDEFINED = re.compile(rf"\$\(({'|'.join([*placeholder_variables(), GASS_URL, SCRATCH])})\)")


def as_one_job(request: Request) -> Boolean:
    """One flat `&`, as far as scopes allow: a nested one brings down a stock job manager."""
    if isinstance(request, Relation) or request.operator != "&":
        Attributes(request)  # it refuses these with the right words
        raise GramError(Code.BAD_RSL)
    return Boolean("&", tuple(_flattened(request)), offset=request.offset)


def for_one_site(request: Request) -> Boolean:
    """One job, or a multi-request that the site is to co-allocate."""
    if not is_multi(request):
        return as_one_job(request)
    from duroc.request import split

    split(request)  # to hear of a fault from here, and not from a stock site
    return Boolean("&", (request,), offset=request.offset)


def _flattened(request: Boolean) -> Iterator[Request]:
    for operand in request.operands:
        is_plain = isinstance(operand, Boolean) and not has(operand, "rslsubstitution")
        if isinstance(operand, Boolean) and operand.operator == "&" and is_plain:
            yield from _flattened(operand)
        else:
            yield operand


def has(request: Request, name: str) -> bool:
    return any(relation.name == name for relation in relations(request))


def values_of(request: Request, name: str) -> tuple[Value, ...]:
    """Return the values that count for an attribute, by its canonical name."""
    found = [relation.values for relation in relations(request) if relation.name == name]
    return found[-1] if found else ()


def sends(request: Request, stream: str) -> bool:
    """Whether it gives a stream a destination. `stdout=/dev/stdout` only says what we assume."""
    return values_of(request, stream) not in ((), (Literal(f"/dev/{stream}"),))


def extended(request: Boolean, *more: Request) -> Boolean:
    return Boolean("&", (*request.operands, *more), offset=request.offset)


def with_predefined_names(text: str) -> Text:
    """A word of a command line, in which `$(HOME)` and its like expand, and nothing else."""
    pieces = enumerate(_PREDEFINED.split(text))
    parts = [Variable(Literal(each)) if n % 2 else Literal(each) for n, each in pieces if each]
    return Concatenation(tuple(parts)) if len(parts) > 1 else parts[0] if parts else Literal("")


def our_file(path: str) -> Text:
    """The URL under which the command's own server offers a file."""
    whole = str(Path(path).absolute()).rstrip("/") + "/" * names_folder(path)
    return Concatenation((Variable(Literal(GASS_URL)), Literal(encode_path(whole))))


def with_kept_streams(request: Boolean) -> Boolean:
    """Have the site keep each stream that the request sends nowhere else."""
    contact = Variable(Literal("GLOBUS_GRAM_JOB_CONTACT"))
    kept = (
        assignment(
            name, Concatenation((Literal(f"{CACHE_SCHEME}://"), contact, Literal(name))), CACHE_TAG
        )
        for name in STREAMS
        if is_multi(request) or not (sends(request, name) or has(request, "restart"))
    )
    if is_multi(request):  # as a default, which a subjob's own beats
        return Boolean("&", (*kept, *request.operands), offset=request.offset)
    return extended(request, *kept)


def with_gass_url(request: Boolean, url: str) -> Boolean:
    definition = assignment("rsl_substitution", sequence(GASS_URL, url))
    return Boolean("&", (definition, *request.operands), offset=request.offset)


def uses_gass_url(request: Request) -> bool:
    return Variable(Literal(GASS_URL)) in (
        node for node in walk(request) if isinstance(node, Variable)
    )


def for_rerun(text: str) -> tuple[Boolean, list[Path]]:
    """A request that a command sent, less what tied it to that command; and our files in it."""

    def is_lasting(operand: Request) -> bool:
        if not isinstance(operand, Relation):
            return True
        is_our_url = (
            operand.name == "rslsubstitution" and Literal(GASS_URL) in list(walk(operand))[2:3]
        )
        is_console = operand.name in STREAMS and operand.values == (
            our_file(f"/dev/{operand.name}"),
        )
        return not (is_our_url or is_console or operand.name == "interactive")

    request = Boolean("&", tuple(filter(is_lasting, _operands(parse_request(text)))))
    return request, [each.path for each in named_files(request)]


def _operands(request: Request) -> tuple[Request, ...]:
    is_flat = isinstance(request, Boolean) and request.operator == "&" and is_multi(request)
    return (request if is_flat else for_one_site(request)).operands  # type: ignore[union-attr]


def account_in(request: Request) -> str | None:
    """The `username`, which the gatekeeper wants to hear before it reads any RSL."""
    for relation in reversed(list(relations(request))):
        match relation.name, relation.values:
            case "username", [Literal(name)] if re.fullmatch(r"[\w.$-]+", name, re.ASCII):
                return name
    return None


def placed(error: GramError, request: Request) -> GramError:
    """A site's refusal of a request, pointing at the user's own text and not at what we sent."""
    if error.offset is not None:
        sent = unparse(request)
        pairs = zip(walk(parse(sent, len(sent))), walk(request), strict=False)
        offset = next(
            (ours.offset for theirs, ours in pairs if theirs.offset == error.offset), None
        )
        return GramError(error.code, str(error), offset)
    from gram.description import describe

    try:  # a stock site gives no place, but our own reading may find the same fault
        describe(Attributes(substitute(request, placeholder_variables(), 1)), Path("/"), 1)
    except GramError as ours:
        return ours if ours.code == error.code else error
    return error
