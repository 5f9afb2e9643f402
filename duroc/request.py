"""The splitting of a multi-request into subjobs, each of which a site can run as one job."""

import enum
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from gram.attributes import BARRIER_ATTRIBUTES, SUBJOB_ATTRIBUTES, Attributes
from gram.errors import Code, GramError
from gram.resources import read_start_time
from gram.subjob import read_lease
from gram.substitutions import GASS_URL, SCRATCH, placeholder_variables, substitute
from rsl.errors import is_plain_text, quoted
from rsl.printer import unparse
from rsl.tree import (
    Boolean,
    Relation,
    Request,
    assignment,
    canonical,
    expand_alternatives,
    is_multi,
    relations,
    walk,
)

MAX_SUBJOBS = 256
MAX_ALTERNATIVES = 16
MAX_TOTAL_BYTES = 2 << 20
MAX_LABEL_LENGTH = 64

_MAX_EXPANSION = 64 << 10  # for variable definitions and the co-allocator's attributes
_CONTACTS = ("resource_manager_contact", "resource_manager_name")
_SHARED_ONLY = (*BARRIER_ATTRIBUTES, "lease", "two_phase", "dry_run")
_CANONICAL_SHARED_ONLY = frozenset(map(canonical, _SHARED_ONLY))
_COALLOCATOR_ATTRIBUTES = frozenset(map(canonical, (*SUBJOB_ATTRIBUTES, *_SHARED_ONLY)))
_NOT_IN_A_SUBJOB = ("barrier", "subjob", "restart")

_Operands = tuple[Request, ...]


class StartType(enum.StrEnum):
    STRICT = "strict-barrier"
    LOOSE = "loose-barrier"
    NONE = "no-barrier"


@dataclass(frozen=True, kw_only=True)
class SubjobTerms:
    """A subjob's index and label, and how and when it starts. The fields are stored."""

    index: int
    label: str
    start: StartType
    is_hidden: bool
    not_before: float = 0


@dataclass(frozen=True)
class Alternative:
    """One site and request with which a subjob may be run."""

    contact: str  # empty for the current site, or only `/SERVICE` for a service of that site
    request: Boolean  # without the co-allocator's attributes
    offset: int | None


@dataclass(frozen=True)
class SubjobRequest:
    terms: SubjobTerms
    alternatives: tuple[Alternative, ...]


@dataclass(frozen=True, kw_only=True)
class Timing:
    """The time limits of a multi-request. The fields are stored."""

    barrier_seconds: float | None = None
    loose_seconds: float = 15  # the wait for loose subjobs after the strict ones have arrived
    lease_seconds: int = 30


@dataclass(frozen=True)
class MultiRequest:
    subjobs: tuple[SubjobRequest, ...]
    timing: Timing
    shared: tuple[Request, ...]  # the operands outside the `+`
    whole: Attributes  # those that apply to the whole request

    def new_subjob(self, request: Request, index: int, label: str = "") -> SubjobRequest:
        """Return a new subjob, built as if it had been part of this request."""
        if is_multi(request):
            raise GramError(Code.BAD_RSL, 'give one subjob, with no "+"', request.offset)
        _check_shared_only(request, ())
        named = [assignment("label", label)] if label else []
        return _subjob((*self.shared, *named), request, index)


def split(request: Request) -> MultiRequest:
    """Split a multi-request. Each subjob inherits what is outside its `+`. Raise `GramError`."""
    subjobs: list[SubjobRequest] = []
    shared, size = _shared_operands(request), 0
    _check_shared_only(request, shared)
    for outer, node in _subjob_nodes(request, ()):
        subjob = _subjob(outer, node, len(subjobs))
        subjobs.append(subjob)
        size += sum(len(unparse(choice.request)) for choice in subjob.alternatives)
        if len(subjobs) > MAX_SUBJOBS or size > MAX_TOTAL_BYTES:
            limits = f"{MAX_SUBJOBS} subjobs, or {MAX_TOTAL_BYTES >> 20} MiB in all"
            raise GramError(Code.TOO_LONG, f"the request has over {limits}; split it", node.offset)
        if any(other.terms.label == subjob.terms.label for other in subjobs[:-1]):
            message = f"two subjobs have the label {quoted(subjob.terms.label)}; change one"
            raise GramError(Code.BAD_RSL, message, node.offset)
    if not subjobs:
        raise GramError(Code.BAD_RSL, 'the "+" has no subjob; add one', request.offset)
    whole = _read_attributes(Boolean("&", shared), _SHARED_ONLY)
    loose = whole.minutes_as_seconds("loose_timeout") or 0
    timing = Timing(
        barrier_seconds=whole.minutes_as_seconds("barrier_timeout"),
        loose_seconds=loose if "loose_timeout" in whole else Timing.loose_seconds,
        lease_seconds=read_lease(whole) or Timing.lease_seconds,
    )
    return MultiRequest(tuple(subjobs), timing, shared, whole)


def _check_shared_only(request: Request, shared: tuple[Request, ...]) -> None:
    """Refuse an attribute of the whole request that is written inside a subjob."""
    outermost = {id(relation) for relation in relations(Boolean("&", shared))}
    for relation in relations(request):
        if relation.name in _CANONICAL_SHARED_ONLY and id(relation) not in outermost:
            hint = f'put it outside the "+", as in &({relation.attribute}=...)(+...)'
            message = f"{relation.attribute} is for the whole request; {hint}"
            raise GramError(Code.BAD_RSL, message, relation.offset)


def _partition(request: Boolean) -> tuple[list[Request], list[Request]]:
    """Return the operands that the subjobs share, and those that are or contain subjobs."""
    shared, inner = list[Request](), list[Request]()
    for operand in request.operands:
        # A single relation under a "+" is shared. It is not a subjob.
        is_inner = isinstance(operand, Boolean) if request.operator == "+" else is_multi(operand)
        (inner if is_inner else shared).append(operand)
    return shared, inner


def _shared_operands(request: Request) -> _Operands:
    assert isinstance(request, Boolean)
    shared, inner = _partition(request)
    return tuple(shared) if request.operator == "+" else (*shared, *_shared_operands(inner[0]))


def _subjob_nodes(request: Request, outer: _Operands) -> Iterator[tuple[_Operands, Request]]:
    """Yield each subjob's node, with the operands that it inherits."""
    if isinstance(request, Boolean) and is_multi(request):
        shared, inner = _partition(request)
        for operand in inner:
            yield from _subjob_nodes(operand, (*outer, *shared))
    else:
        yield outer, request


def _subjob(outer: tuple[Request, ...], node: Request, index: int) -> SubjobRequest:
    whole, limit = Boolean("&", (*outer, node)), MAX_ALTERNATIVES + 1
    for plus in (op for op in walk(whole) if isinstance(op, Boolean) and op.operator == "+"):
        raise GramError(Code.BAD_RSL, 'a "+" cannot be an alternative; move it out', plus.offset)
    # Flatten the request, because a nested `&` crashes a stock job manager.
    choices = list(itertools.islice(expand_alternatives(whole, limit), limit))
    if len(choices) > MAX_ALTERNATIVES:
        message = f"a subjob has more than {MAX_ALTERNATIVES} alternatives; give fewer"
        raise GramError(Code.TOO_LONG, message, node.offset)
    parsed = [_alternative(operands, index, node.offset) for operands in choices]
    if len({terms for terms, _ in parsed}) > 1:
        message = "a subjob's alternatives differ in label, type or start time; put those outside"
        raise GramError(Code.BAD_RSL, message, node.offset)
    return SubjobRequest(parsed[0][0], tuple(alternative for _, alternative in parsed))


def _alternative(
    operands: tuple[Relation, ...], index: int, offset: int | None
) -> tuple[SubjobTerms, Alternative]:
    """Return the terms, the contact and the request that one choice of relations gives."""
    names = (*SUBJOB_ATTRIBUTES, *_NOT_IN_A_SUBJOB, "gram_my_job", "start_time")
    attributes = _read_attributes(Boolean("&", operands), names)
    for name in (name for name in _NOT_IN_A_SUBJOB if name in attributes):
        attributes.refuse(name, "is not allowed in a multi-request; remove it")
    label = attributes.text("label") or f"subjob {index}"
    if len(label) > MAX_LABEL_LENGTH or not is_plain_text(label):
        attributes.refuse("label", f"takes up to {MAX_LABEL_LENGTH} printable characters")
    start = StartType(attributes.choice("subjob_start_type", *StartType) or StartType.STRICT)
    comms = attributes.choice("subjob_comms_type", "blocking-join", "independent")
    start_time = read_start_time(attributes)
    terms = SubjobTerms(
        index=index,
        label=label,
        start=start,
        is_hidden="independent"
        in (comms, attributes.choice("gram_my_job", "collective", "independent")),
        not_before=start_time.timestamp() if start_time and start is not StartType.NONE else 0,
    )
    names_of = {canonical(name): name for name in _CONTACTS}
    last = next((relation for relation in operands[::-1] if relation.name in names_of), None)
    contact = (attributes.text(names_of[last.name]) or "").strip() if last else ""
    request = Boolean("&", _merge_repeated(operands), offset=offset)
    return terms, Alternative(contact, request, last.offset if last else offset)


def _merge_repeated(operands: tuple[Relation, ...]) -> tuple[Relation, ...]:
    """Keep only the last of a repeated attribute, but join the values of `environment`."""
    kept: dict[object, Relation] = {}
    for number, relation in enumerate(operands):
        may_repeat = relation.name == "rslsubstitution" or relation.operator != "="
        key = number if may_repeat else relation.name
        earlier = kept.pop(key, None)
        if earlier and relation.name == "environment":
            kept[key] = replace(relation, values=earlier.values + relation.values)
        elif relation.name not in _COALLOCATOR_ATTRIBUTES:
            kept[key] = relation
    return tuple(kept.values())


def _read_attributes(request: Boolean, names: tuple[str, ...]) -> Attributes:
    """Evaluate only the named attributes. The site's variables get placeholder values."""
    wanted = {*map(canonical, names)}
    symbols = {**placeholder_variables(), GASS_URL: "", SCRATCH: ""}
    evaluated = substitute(_only(request, {*wanted, "rslsubstitution"}), symbols, 0, _MAX_EXPANSION)
    return Attributes(_only(evaluated, wanted), names)


def _only(request: Request, names: set[str]) -> Boolean:
    return Boolean("&", tuple(node for node in relations(request) if node.name in names))


def as_relations(terms: SubjobTerms) -> tuple[Relation, ...]:
    """Return the relations that tell a gramway site how a subjob takes part."""
    barrier = [] if terms.start is StartType.NONE else [assignment("barrier", "yes")]
    return assignment("subjob", str(terms.index), terms.label), *barrier
