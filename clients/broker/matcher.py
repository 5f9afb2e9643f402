"""The matching of a request against a queue's offer, which gives the exact request to send."""

import itertools
import math
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from clients.broker.site_query import QueueOffer
from gram.attributes import KNOWN_BY_CANONICAL, plain_texts
from gram.errors import Code, GramError
from gram.substitutions import GASS_URL, SCRATCH, placeholder_variables, substitute
from rsl.errors import did_you_mean, printable, quoted
from rsl.printer import unparse
from rsl.tree import Boolean, Relation, Request, assignment, expand_alternatives, relations

_MAX_ALTERNATIVES = 64

_COMPARISONS: dict[str, Callable[[float, float], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_AMOUNTS = frozenset(
    {"count", "hostcount", "gpus", "mindisk", "minmemory", "maxmemory", "priority"}
    | {"maxwalltime", "maxtime", "maxcputime"}
)
# These values request nothing, so they suit a service that lacks the attribute.
_NEUTRAL_VALUES = {"hostcount": 1, "priority": 0, "gpus": 0, "mindisk": 0, "minmemory": 0}
_SYNONYMS = {"os": "opsys"}


class RuledOut(Exception):
    """An offer cannot run the job. The message is meant to follow the offer's name."""


@dataclass(frozen=True)
class Requirement:
    """One relation of a request, which an offer must meet."""

    relation: Relation  # as the user wrote it
    texts: list[str]  # its values, with placeholders for a site's variables

    def __str__(self) -> str:
        return printable(f"({unparse(self.relation)})")

    @property
    def number(self) -> float | None:
        return _number(self.texts[0]) if len(self.texts) == 1 else None

    def is_met_by(self, fact: Any) -> bool:
        """True if a fact meets the relation. If either has several values, any pair may match."""
        if isinstance(fact, bool):
            fact = ["yes", "true"] if fact else ["no", "false"]
        pairs = list(itertools.product(fact if isinstance(fact, list) else [fact], self.texts))
        if compare := _COMPARISONS.get(self.relation.operator):
            numbers = ((_number(str(value)), _number(text)) for value, text in pairs)
            return any(a is not None and b is not None and compare(a, b) for a, b in numbers)
        return any(itertools.starmap(_is_same, pairs)) == (self.relation.operator == "=")


@dataclass(frozen=True)
class ResolvedRequest:
    """A request with every range and choice decided for one offer."""

    request: Boolean
    count: int
    decided: tuple[Relation, ...]  # the relations that the broker has added


def alternatives_of(request: Request) -> list[list[Requirement]]:
    """Return the alternatives of a request. Raises `GramError` if no site could accept it."""
    alternatives = list(
        itertools.islice(expand_alternatives(request, _MAX_ALTERNATIVES + 1), _MAX_ALTERNATIVES + 1)
    )
    if len(alternatives) > _MAX_ALTERNATIVES:
        message = f'the "|"s of the request give over {_MAX_ALTERNATIVES} alternatives; give fewer'
        raise GramError(Code.TOO_LONG, message, request.offset)
    return [_requirements(alternative) for alternative in alternatives]


def _requirements(alternative: tuple[Relation, ...]) -> list[Requirement]:
    symbols = {**placeholder_variables(), GASS_URL: "", SCRATCH: ""}
    evaluated = relations(substitute(Boolean("&", alternative), symbols, 0))
    texts = (plain_texts(relation.values) or [] for relation in evaluated)
    return [_checked(Requirement(*pair)) for pair in zip(alternative, texts, strict=True)]


def _checked(need: Requirement) -> Requirement:
    name, symbol, hint = need.relation.name, need.relation.operator, ""
    is_amount = name in _AMOUNTS and symbol != "="
    if (symbol in _COMPARISONS or is_amount or name in ("memory", "disk")) and need.number is None:
        hint = "give one number, with no unit" + ("; sizes are megabytes" if "mem" in name else "")
    elif symbol != "=" and name in KNOWN_BY_CANONICAL and name not in (*_AMOUNTS, "queue", "cpus"):
        hint = f'{need.relation.attribute} takes only "="'
    if hint:
        raise GramError(Code.BAD_RSL, f"{need} cannot be matched; {hint}", need.relation.offset)
    return need


def resolve(requirements: Sequence[Requirement], offer: QueueOffer) -> ResolvedRequest:
    """Fit one alternative to an offer. Raises `RuledOut` if the offer cannot run it."""
    by_name: defaultdict[str, list[Requirement]] = defaultdict(list)
    kept = []
    for need in requirements:
        name = need.relation.name
        by_name[name].append(need)
        is_attribute = name in KNOWN_BY_CANONICAL or name in (offer.attributes or ())
        # `(cpus=8)` asks for CPUs, and `(cpus>=8)` for a site that has so many.
        if not is_attribute or (name == "cpus" and need.relation.operator != "="):
            _check_fact(need, offer)
        elif need.relation.operator == "=":
            kept.append(need.relation)
    amounts = dict(_amounts(by_name, offer))
    least, _ = _bounds(by_name["memory"])
    if offer.accepts("minmemory") and least > amounts.get("minmemory", 0):
        amounts["minmemory"] = least
    explicit = {name: needs[-1].number for name, needs in by_name.items() if _is_set(needs)}
    decided = [
        assignment(KNOWN_BY_CANONICAL[name], f"{amount:.0f}")
        for name, amount in amounts.items()
        if amount != explicit.get(name)
        and (offer.accepts(name) or amount != _NEUTRAL_VALUES.get(name))
    ]
    decided += _queue(by_name["queue"], offer)
    for name in (relation.name for relation in (*kept, *decided)):
        if not offer.accepts(name) and amounts.get(name, math.nan) != _NEUTRAL_VALUES.get(name):
            raise RuledOut(f"it does not support {KNOWN_BY_CANONICAL.get(name, name)}")
    count = int(amounts.get("count") or amounts.get("hostcount") or 1)
    _check_capacity(amounts, count, offer)
    exact = (need.number for need in by_name["cpus"] if need.relation.operator == "=")
    if (cpus := next(filter(None, exact), 0)) and cpus * count > offer.facts.get("cpus", math.inf):
        raise RuledOut(f"it has {offer.facts['cpus']} CPUs")
    return ResolvedRequest(Boolean("&", (*kept, *decided)), count, tuple(decided))


def _check_fact(need: Requirement, offer: QueueOffer) -> None:
    name = need.relation.name
    name = name if name in offer.facts else _SYNONYMS.get(name, name)
    if name not in offer.facts:
        known = [*offer.facts, *KNOWN_BY_CANONICAL.values()]
        hint = f"; {offer.service_error}" if offer.service_error else ""
        hint = hint or did_you_mean(need.relation.attribute, known)
        raise RuledOut(f"it does not report {quoted(need.relation.attribute)}{hint}")
    fact = offer.facts[name]
    is_enough = name in ("memory", "disk") and need.relation.operator == "="
    if not (fact >= need.number if is_enough else need.is_met_by(fact)):
        shown = " ".join(fact) if isinstance(fact, list) else fact
        raise RuledOut(
            printable(f"{need} is not met, because its {need.relation.attribute} is {shown}")
        )


def _amounts(
    by_name: dict[str, list[Requirement]], offer: QueueOffer
) -> Iterator[tuple[str, float]]:
    """Yield the amount to request for each numeric attribute.

    For a range, this is its lowest value. If the range has only an upper limit, it is the highest
    value that the offer allows.
    """
    for name in sorted(_AMOUNTS & by_name.keys()):
        needs = by_name[name]
        limit = offer.limits.get("maxwalltime" if name == "maxtime" else name, math.inf)
        limit = limit if offer.accepts(name) else _NEUTRAL_VALUES.get(name, limit)
        ranges = [need for need in needs if need.relation.operator != "="]
        if _is_set(needs):
            amount = next(need.number for need in needs[::-1] if need not in ranges)
            if amount is None:
                continue  # The site will report the invalid value.
        else:
            least, most = _bounds(ranges)
            cpus = offer.facts.get("cpus", math.inf) if name == "count" else math.inf
            most = min(most, limit, cpus)
            is_upper = least == -math.inf and any(
                need.relation.operator[0] == "<" for need in ranges
            )
            amount = math.floor(most) if is_upper else 1 if least == -math.inf else least
            while any(need.relation.operator == "!=" and need.number == amount for need in ranges):
                amount += -1 if is_upper else 1
        for need in (need for need in ranges if not need.is_met_by(amount)):
            raise RuledOut(f"{need} contradicts the rest of the request")
        if amount > limit and offer.accepts(name):
            raise RuledOut(f"its {KNOWN_BY_CANONICAL[name]} is at most {limit:.15g}")
        yield name, amount


def _is_set(needs: list[Requirement]) -> bool:
    return any(need.relation.operator == "=" for need in needs)


def _bounds(needs: list[Requirement]) -> tuple[float, float]:
    """Return the lowest and highest integers that the relations allow."""
    least, most = -math.inf, math.inf
    for need in needs:
        number, symbol = need.number or 0, need.relation.operator
        if symbol in ("=", ">=", ">"):
            least = max(least, math.floor(number) + 1 if symbol == ">" else math.ceil(number))
        elif symbol != "!=":
            most = min(most, math.ceil(number) - 1 if symbol == "<" else math.floor(number))
    return least, most


def _queue(needs: list[Requirement], offer: QueueOffer) -> list[Relation]:
    name = offer.queue.name
    for need in (need for need in needs if name and not need.is_met_by(name)):
        raise RuledOut(f"{need} requires another queue")
    is_implied = offer.queue.is_default or not name or _is_set(needs)
    return [] if is_implied else [assignment("queue", name)]


def _check_capacity(amounts: dict[str, float], count: int, offer: QueueOffer) -> None:
    """Raise `RuledOut` if the offer has too few hosts or too little memory."""
    hosts, memory = offer.facts.get("hosts"), offer.facts.get("memory")
    if hosts is not None and amounts.get("hostcount", 1) > hosts:
        raise RuledOut(f"it has {hosts} host(s) up")
    reserved = 0 if offer.scheduler == "fork" else amounts.get("maxmemory", 0)
    size = max(amounts.get("minmemory", 0), reserved)
    if size and memory and (amounts.get("hostcount") or hosts or count) * (memory // size) < count:
        raise RuledOut(f"{count} times {size:.0f} MB does not fit on its host(s) of {memory} MB")


def _number(text: str) -> float | None:
    is_number = re.fullmatch(r"\s*[-+]?(?:\d{1,15}(?:\.\d*)?|\.\d+)\s*", text, re.ASCII)
    return float(text) if is_number else None


def _is_same(fact: object, text: str) -> bool:
    if isinstance(fact, int | float):
        return fact == _number(text)
    return str(fact).casefold() == text.strip().casefold()
