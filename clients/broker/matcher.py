"""Whether an offer meets a request, and the ground request that it is then to be sent."""

import itertools
import math
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from clients.broker.site_query import Offer
from gram.attributes import KNOWN_BY_CANONICAL, plain_texts
from gram.errors import Code, GramError
from gram.substitutions import GASS_URL, SCRATCH, stand_ins, substitute
from rsl.errors import did_you_mean, printable, quoted
from rsl.printer import unparse
from rsl.tree import Boolean, Relation, Request, assignment, relations, ways_through

MAX_WAYS = 64

_ORDERS: dict[str, Callable[[float, float], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_AMOUNTS = frozenset(
    {"count", "hostcount", "gpus", "mindisk", "minmemory", "maxmemory", "priority"}
    | {"maxwalltime", "maxtime", "maxcputime"}
)
_MOOT = {"hostcount": 1, "priority": 0, "gpus": 0, "mindisk": 0, "minmemory": 0}
_SYNONYMS = {"os": "opsys"}


class RuledOut(Exception):
    """With the reason, as it reads after an offer's name."""


@dataclass(frozen=True)
class Need:
    relation: Relation  # as it was written
    texts: list[str]  # its values, with stand-ins for a site's variables

    def __str__(self) -> str:
        return printable(f"({unparse(self.relation)})")

    @property
    def number(self) -> float | None:
        return _number(self.texts[0]) if len(self.texts) == 1 else None

    def is_met_by(self, fact: Any) -> bool:
        """Of several values, on either side, any will do."""
        if isinstance(fact, bool):
            fact = ["yes", "true"] if fact else ["no", "false"]
        pairs = list(itertools.product(fact if isinstance(fact, list) else [fact], self.texts))
        if compare := _ORDERS.get(self.relation.operator):
            numbers = ((_number(str(ours)), _number(theirs)) for ours, theirs in pairs)
            return any(a is not None and b is not None and compare(a, b) for a, b in numbers)
        return any(itertools.starmap(_is_same, pairs)) == (self.relation.operator == "=")


@dataclass(frozen=True)
class Ground:
    request: Boolean
    count: int
    decided: tuple[Relation, ...]  # what the broker has filled in


def ways_of(request: Request) -> list[list[Need]]:
    """Raises `GramError` for what no site could mend."""
    found = list(itertools.islice(ways_through(request, MAX_WAYS + 1), MAX_WAYS + 1))
    if len(found) > MAX_WAYS:
        message = f'the "|"s of the request give over {MAX_WAYS} alternatives; give fewer'
        raise GramError(Code.TOO_LONG, message, request.offset)
    symbols = {**stand_ins(), GASS_URL: "", SCRATCH: ""}
    return [
        [
            _checked(Need(written, plain_texts(evaluated.values) or []))
            for written, evaluated in zip(
                way, relations(substitute(Boolean("&", way), symbols, 0)), strict=True
            )
        ]
        for way in found
    ]


def _checked(need: Need) -> Need:
    name, sign, cure = need.relation.name, need.relation.operator, ""
    is_amount = name in _AMOUNTS and sign != "="
    if (sign in _ORDERS or is_amount or name in ("memory", "disk")) and need.number is None:
        cure = "give one number, with no unit" + "; sizes are megabytes" * ("mem" in name)
    elif sign != "=" and name in KNOWN_BY_CANONICAL and name not in (*_AMOUNTS, "queue"):
        cure = f'{need.relation.attribute} takes only "="'
    if cure:
        raise GramError(Code.BAD_RSL, f"{need} cannot be matched; {cure}", need.relation.offset)
    return need


def ground(way: Sequence[Need], offer: Offer) -> Ground:
    """Raises `RuledOut`."""
    by_name: defaultdict[str, list[Need]] = defaultdict(list)
    kept = []
    for need in way:
        by_name[name := need.relation.name].append(need)
        if name not in KNOWN_BY_CANONICAL and name not in (offer.attributes or ()):
            _check_fact(need, offer)
        elif need.relation.operator == "=":
            kept.append(need.relation)
    amounts = dict(_amounts(by_name, offer))
    if offer.accepts("minmemory") and (least := _bounds(by_name["memory"])[0]) > amounts.get(
        "minmemory", 0
    ):
        amounts["minmemory"] = least
    given = {name: needs[-1].number for name, needs in by_name.items() if _is_set(needs)}
    decided = [
        assignment(KNOWN_BY_CANONICAL[name], f"{amount:.0f}")
        for name, amount in amounts.items()
        if amount != given.get(name) and (offer.accepts(name) or amount != _MOOT.get(name))
    ]
    decided += _queue(by_name["queue"], offer)
    for name in (each.name for each in (*kept, *decided)):
        if not offer.accepts(name) and amounts.get(name, math.nan) != _MOOT.get(name):
            raise RuledOut(f"it cannot honour {KNOWN_BY_CANONICAL.get(name, name)}")
    count = int(amounts.get("count") or amounts.get("hostcount") or 1)
    _check_room(amounts, count, offer)
    return Ground(Boolean("&", (*kept, *decided)), count, tuple(decided))


def _check_fact(need: Need, offer: Offer) -> None:
    name = need.relation.name
    name = name if name in offer.facts else _SYNONYMS.get(name, name)
    if name not in offer.facts:
        known = [*offer.facts, *KNOWN_BY_CANONICAL.values()]
        hint = f"; {offer.trouble}" if offer.trouble else ""
        hint = hint or did_you_mean(need.relation.attribute, known)
        raise RuledOut(f"it says nothing of {quoted(need.relation.attribute)}{hint}")
    fact = offer.facts[name]
    is_enough = name in ("memory", "disk") and need.relation.operator == "="
    if not (fact >= need.number if is_enough else need.is_met_by(fact)):
        shown = " ".join(fact) if isinstance(fact, list) else fact
        raise RuledOut(printable(f"{need} fails, as its {need.relation.attribute} is {shown}"))


def _amounts(by_name: dict[str, list[Need]], offer: Offer) -> Iterator[tuple[str, float]]:
    """Of a range, the least; or if it has only an upper end, the most that is allowed."""
    for name in sorted(_AMOUNTS & by_name.keys()):
        needs = by_name[name]
        limit = offer.limits.get("maxwalltime" if name == "maxtime" else name, math.inf)
        limit = limit if offer.accepts(name) else _MOOT.get(name, limit)
        ranges = [each for each in needs if each.relation.operator != "="]
        if _is_set(needs):
            amount = next(each.number for each in needs[::-1] if each not in ranges)
            if amount is None:
                continue  # the site will say what is wrong
        else:
            least, most = _bounds(ranges)
            most = min(
                most, limit, offer.facts.get("cpus", math.inf) if name == "count" else math.inf
            )
            is_upper = least == -math.inf and any(
                each.relation.operator[0] == "<" for each in ranges
            )
            amount, step = (
                (math.floor(most), -1) if is_upper else (1 if least == -math.inf else least, 1)
            )
            while any(each.relation.operator == "!=" and each.number == amount for each in ranges):
                amount += step
        for need in (each for each in ranges if not each.is_met_by(amount)):
            raise RuledOut(f"{need} contradicts the rest of the request")
        if amount > limit and offer.accepts(name):
            raise RuledOut(f"its {KNOWN_BY_CANONICAL[name]} is at most {limit:.15g}")
        yield name, amount


def _is_set(needs: list[Need]) -> bool:
    return any(each.relation.operator == "=" for each in needs)


def _bounds(needs: list[Need]) -> tuple[float, float]:
    """As whole numbers."""
    least, most = -math.inf, math.inf
    for need in needs:
        number, sign = need.number or 0, need.relation.operator
        if sign in ("=", ">=", ">"):
            least = max(least, math.floor(number) + 1 if sign == ">" else math.ceil(number))
        elif sign != "!=":
            most = min(most, math.ceil(number) - 1 if sign == "<" else math.floor(number))
    return least, most


def _queue(needs: list[Need], offer: Offer) -> list[Relation]:
    name = offer.queue.name
    for need in (each for each in needs if name and not each.is_met_by(name)):
        raise RuledOut(f"{need} wants another queue")
    is_implied = offer.queue.is_default or not name or _is_set(needs)
    return [] if is_implied else [assignment("queue", name)]


def _check_room(amounts: dict[str, float], count: int, offer: Offer) -> None:
    hosts, memory = offer.facts.get("hosts"), offer.facts.get("memory")
    if hosts is not None and amounts.get("hostcount", 1) > hosts:
        raise RuledOut(f"it has {hosts} host(s) up")
    each = max(
        amounts.get("minmemory", 0), amounts.get("maxmemory", 0) * (offer.scheduler != "fork")
    )
    if each and memory and (amounts.get("hostcount") or hosts or count) * (memory // each) < count:
        raise RuledOut(f"{count} times {each:.0f} MB does not fit on its host(s) of {memory} MB")


def _number(text: str) -> float | None:
    is_number = re.fullmatch(r"\s*[-+]?(?:\d{1,15}(?:\.\d*)?|\.\d+)\s*", text, re.ASCII)
    return float(text) if is_number else None


def _is_same(fact: object, text: str) -> bool:
    if isinstance(fact, int | float):
        return fact == _number(text)
    return str(fact).casefold() == text.strip().casefold()
