"""Taking a multi-request apart, into subjobs that a site can take one by one."""

import enum
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from gram.attributes import OF_A_BARRIER, OF_A_SUBJOB, Attributes
from gram.errors import Code, GramError
from gram.resources import read_start_time
from gram.subjob import read_lease
from gram.substitutions import GASS_URL, SCRATCH, stand_ins, substitute
from rsl.errors import is_plain_text, quoted
from rsl.printer import unparse
from rsl.tree import (
    Boolean,
    Relation,
    Request,
    assignment,
    canonical,
    is_multi,
    relations,
    walk,
    ways_through,
)

MAX_SUBJOBS = 256
MAX_ALTERNATIVES = 16
MAX_TOTAL_BYTES = 2 << 20
MAX_LABEL_LENGTH = 64

_MAX_EXPANSION = 64 << 10  # in the definitions and in our own attributes
_CONTACTS = ("resource_manager_contact", "resource_manager_name")
OF_THE_WHOLE = (*OF_A_BARRIER, "lease", "two_phase", "dry_run")
_OF_THE_WHOLE = frozenset(map(canonical, OF_THE_WHOLE))
_OURS = frozenset(map(canonical, (*OF_A_SUBJOB, *OF_THE_WHOLE)))
_NOT_IN_A_SUBJOB = ("barrier", "subjob", "restart")


class Start(enum.StrEnum):
    STRICT = "strict-barrier"
    LOOSE = "loose-barrier"
    NONE = "no-barrier"


@dataclass(frozen=True, kw_only=True)
class Terms:
    """How a subjob takes part."""

    index: int
    label: str
    start: Start
    is_hidden: bool
    not_before: float = 0


@dataclass(frozen=True)
class Alternative:
    contact: str  # empty for the site at hand, or else just `/SERVICE` there
    request: Boolean  # with none of the attributes of this module
    offset: int | None


@dataclass(frozen=True)
class Subjob:
    terms: Terms
    alternatives: tuple[Alternative, ...]


@dataclass(frozen=True, kw_only=True)
class Timing:
    barrier_seconds: float | None = None
    loose_seconds: float = 15  # for loose subjobs, once the strict ones are in
    lease_seconds: int = 30


@dataclass(frozen=True)
class MultiRequest:
    subjobs: tuple[Subjob, ...]
    timing: Timing
    shared: tuple[Request, ...]  # what stands outside the `+`
    whole: Attributes

    def another(self, request: Request, index: int, label: str = "") -> Subjob:
        """As if it had stood in the request."""
        if is_multi(request):
            raise GramError(Code.BAD_RSL, 'give one subjob, with no "+"', request.offset)
        _check_places(request, ())
        named = (assignment("label", label),) * bool(label)
        return _subjob((*self.shared, *named), request, index)


def split(request: Request) -> MultiRequest:
    """What stands around a `+` reaches each of its subjobs. Raises `GramError`."""
    subjobs: list[Subjob] = []
    shared, size = _shared(request), 0
    _check_places(request, shared)
    for outer, node in _parts(request, ()):
        subjobs.append(subjob := _subjob(outer, node, len(subjobs)))
        size += sum(len(unparse(each.request)) for each in subjob.alternatives)
        if len(subjobs) > MAX_SUBJOBS or size > MAX_TOTAL_BYTES:
            limits = f"{MAX_SUBJOBS} subjobs, or {MAX_TOTAL_BYTES >> 20} MiB in all"
            raise GramError(Code.TOO_LONG, f"the request has over {limits}; split it", node.offset)
        if any(each.terms.label == subjob.terms.label for each in subjobs[:-1]):
            message = f"two subjobs have the label {quoted(subjob.terms.label)}; change one"
            raise GramError(Code.BAD_RSL, message, node.offset)
    if not subjobs:
        raise GramError(Code.BAD_RSL, 'the "+" has no subjob; add one', request.offset)
    whole = _read(Boolean("&", shared), OF_THE_WHOLE)
    usual = Timing()
    loose = whole.minutes_as_seconds("loose_timeout") or 0
    timing = Timing(
        barrier_seconds=whole.minutes_as_seconds("barrier_timeout"),
        loose_seconds=loose if "loose_timeout" in whole else usual.loose_seconds,
        lease_seconds=read_lease(whole) or usual.lease_seconds,
    )
    return MultiRequest(tuple(subjobs), timing, shared, whole)


def _check_places(request: Request, shared: tuple[Request, ...]) -> None:
    outermost = {id(each) for each in relations(Boolean("&", shared))}
    for relation in relations(request):
        if relation.name in _OF_THE_WHOLE and id(relation) not in outermost:
            cure = f'put it outside the "+", as in &({relation.attribute}=...)(+...)'
            message = f"{relation.attribute} is for the whole request; {cure}"
            raise GramError(Code.BAD_RSL, message, relation.offset)


def _shared(request: Request) -> tuple[Request, ...]:
    assert isinstance(request, Boolean)
    if request.operator == "+":
        return tuple(each for each in request.operands if isinstance(each, Relation))
    inner = next(filter(is_multi, request.operands))
    return (*(each for each in request.operands if not is_multi(each)), *_shared(inner))


def _parts(
    request: Request, outer: tuple[Request, ...]
) -> Iterator[tuple[tuple[Request, ...], Request]]:
    if not isinstance(request, Boolean) or not is_multi(request):
        yield outer, request
        return
    # Under a "+", a relation by itself is no job.
    is_shared = (
        (lambda each: isinstance(each, Relation))
        if request.operator == "+"
        else (lambda each: not is_multi(each))
    )
    outer = (*outer, *filter(is_shared, request.operands))
    for operand in itertools.filterfalse(is_shared, request.operands):
        yield from _parts(operand, outer)


def _subjob(outer: tuple[Request, ...], node: Request, index: int) -> Subjob:
    whole, most = Boolean("&", (*outer, node)), MAX_ALTERNATIVES + 1
    for each in (
        each for each in walk(whole) if isinstance(each, Boolean) and each.operator == "+"
    ):
        raise GramError(Code.BAD_RSL, 'a "+" cannot be an alternative; move it out', each.offset)
    # Flat, since a nested `&` brings down a stock job manager.
    choices = list(itertools.islice(ways_through(whole, most), most))
    if len(choices) > MAX_ALTERNATIVES:
        message = f"a subjob has more than {MAX_ALTERNATIVES} alternatives; give fewer"
        raise GramError(Code.TOO_LONG, message, node.offset)
    found = [_alternative(operands, index, node.offset) for operands in choices]
    if len({terms for terms, _ in found}) > 1:
        message = "a subjob's alternatives differ in label, type or start time; put those outside"
        raise GramError(Code.BAD_RSL, message, node.offset)
    return Subjob(found[0][0], tuple(alternative for _, alternative in found))


def _alternative(
    operands: tuple[Relation, ...], index: int, offset: int | None
) -> tuple[Terms, Alternative]:
    names = (*OF_A_SUBJOB, *_NOT_IN_A_SUBJOB, "gram_my_job", "start_time")
    given = _read(Boolean("&", operands), names)
    for name in (name for name in _NOT_IN_A_SUBJOB if name in given):
        given.refuse(name, "has no place in a multi-request; remove it")
    label = given.text("label") or f"subjob {index}"
    if len(label) > MAX_LABEL_LENGTH or not is_plain_text(label):
        given.refuse("label", f"takes up to {MAX_LABEL_LENGTH} printable characters")
    start = Start(given.choice("subjob_start_type", *Start) or Start.STRICT)
    comms = given.choice("subjob_comms_type", "blocking-join", "independent")
    moment = read_start_time(given)
    terms = Terms(
        index=index,
        label=label,
        start=start,
        is_hidden="independent"
        in (comms, given.choice("gram_my_job", "collective", "independent")),
        not_before=moment.timestamp() if moment and start is not Start.NONE else 0,
    )
    names_of = {canonical(name): name for name in _CONTACTS}
    last = next((each for each in operands[::-1] if each.name in names_of), None)
    contact = (given.text(names_of[last.name]) or "").strip() if last else ""
    place = last.offset if last else offset
    return terms, Alternative(contact, Boolean("&", _once(operands), offset=offset), place)


def _once(operands: tuple[Relation, ...]) -> tuple[Relation, ...]:
    """Of a repeated attribute the last counts, but environments add up."""
    kept: dict[object, Relation] = {}
    for number, each in enumerate(each for each in operands if each.name not in _OURS):
        stands_alone = each.name == "rslsubstitution" or each.operator != "="
        earlier = kept.pop(key := number if stands_alone else each.name, None)
        adds = earlier and each.name == "environment"
        kept[key] = replace(each, values=earlier.values + each.values) if earlier and adds else each
    return tuple(kept.values())


def _read(request: Boolean, names: tuple[str, ...]) -> Attributes:
    """Just those attributes. A site's variables get made-up values."""
    wanted = {*map(canonical, names)}
    needed = (each for each in relations(request) if each.name in (*wanted, "rslsubstitution"))
    symbols = {**stand_ins(), GASS_URL: "", SCRATCH: ""}
    evaluated = substitute(Boolean("&", tuple(needed)), symbols, 0, _MAX_EXPANSION)
    return Attributes(
        Boolean("&", tuple(e for e in relations(evaluated) if e.name in wanted)), names
    )


def as_relations(terms: Terms) -> tuple[Relation, ...]:
    """What a gramway site is told of a subjob's part."""
    barrier = [assignment("barrier", "yes")] * (terms.start is not Start.NONE)
    return assignment("subjob", str(terms.index), terms.label), *barrier
