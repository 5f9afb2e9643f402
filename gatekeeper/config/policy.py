"""What a site allows at a service: further attributes, their values, defaults and ceilings."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from gatekeeper.errors import SiteError
from gram.attributes import KNOWN_BY_CANONICAL, Attributes
from gram.errors import Code, GramError
from gram.request_text import parse_request
from gram.resources import Resources, read_resources
from gram.substitutions import stand_ins, substitute
from rsl.errors import did_you_mean, quoted
from rsl.tree import Boolean, Relation, Request, Value, assignment, canonical, relations

_SUBMIT = "GLOBUS_GRAM_JOB_SUBMIT"
_OCCASIONS = (
    _SUBMIT,
    "GLOBUS_GRAM_JOB_MANAGER_RESTART",
    "GLOBUS_GRAM_JOB_MANAGER_STDIO_UPDATE",
)
_TWINS = {"max_wall_time": "max_time", "max_memory": "min_memory", "min_memory": "max_memory"}
# A request that has the second gets no default for the first, which could contradict it.
_RIVALS = [
    *(("maxwalltime", "maxtime"), ("maxtime", "maxwalltime")),
    *(("maxmemory", "minmemory"), ("minmemory", "maxmemory"), ("count", "hostcount")),
]
_LIMITS = ("max_wall_time", "max_cpu_time", "max_memory")  # of which none means no end
CEILINGS = (*_LIMITS, "min_memory", "count", "host_count", "gpus", "min_disk", "priority")


@dataclass(frozen=True)
class Rule:
    name: str
    choices: tuple[str, ...] = ()
    default: tuple[Value, ...] = ()
    is_allowed: bool = True
    is_required: bool = False


@dataclass(frozen=True)
class Policy:
    rules: Mapping[str, Rule] = field(default_factory=dict)  # by canonical name
    ceilings: Mapping[str, float] = field(default_factory=dict)
    has_one_memory_figure: bool = False  # so that a limit is a reservation too
    # Where the rules came from.
    files: tuple[Path, ...] = ()
    written_defaults: Mapping[str, object] = field(default_factory=dict)

    @property
    def added(self) -> list[str]:
        rules = self.rules.items()
        return [
            rule.name for key, rule in rules if key not in KNOWN_BY_CANONICAL and rule.is_allowed
        ]

    def completed(self, request: Request, symbols: Mapping[str, str]) -> Request:
        """With the defaults, and our spelling of added attributes. Raises `GramError`."""
        if not self.rules and not self.ceilings:
            return request
        given = Attributes(request, self.added)
        self._check(given)
        present = set(map(canonical, given))
        present |= {first for first, second in _RIVALS if second in present}
        absent = [rule for key, rule in self.rules.items() if key not in present]
        for rule in (rule for rule in absent if rule.is_required and not rule.default):
            choices = f", one of {', '.join(rule.choices)}" if rule.choices else ""
            message = f"this service needs the attribute {rule.name}{choices}; add it"
            raise GramError(Code.ATTRIBUTE_MISSING, message)
        defaults = [assignment(rule.name, *rule.default) for rule in absent if rule.default]
        added = relations(substitute(Boolean("&", tuple(defaults)), symbols, 0)) if defaults else ()
        # A default has no place in the user's text to which an error could point.
        placeless = (replace(each, offset=None) for each in added)
        return Boolean("&", (*map(self._respelt, relations(request)), *placeless))

    def check_priority(self, priority: int) -> None:
        """For a change after the submission. Raises `GramError`."""
        given = Attributes(Boolean("&", (assignment("priority", str(priority)),)))
        self._check(given)
        self.limits_for(given, read_resources(given))

    def _check(self, given: Attributes) -> None:
        for name in given:
            rule = self.rules.get(canonical(name), Rule(name))
            if not rule.is_allowed:
                given.refuse(name, "is not allowed at this service; remove it")
            allowed = {choice.lower() for choice in rule.choices}
            allowed |= {"true", "false"} if allowed == {"yes", "no"} else set()
            for text in given.texts(name) if allowed else ():
                if text.strip().lower() not in allowed:
                    hint = (
                        did_you_mean(text, rule.choices)
                        or f"; choose from {', '.join(rule.choices)}"
                    )
                    given.refuse(name, f"cannot be {quoted(text)}{hint}")

    def _respelt(self, relation: Relation) -> Relation:
        """An adapter then meets one spelling of a name, and of each allowed value."""
        if (rule := self.rules.get(relation.name)) is None:
            return relation
        spelt = {choice.lower(): choice for choice in rule.choices}
        values = [
            spelt.get(getattr(each, "text", "").strip().lower(), each) for each in relation.values
        ]
        return replace(assignment(rule.name, *values), offset=relation.offset)

    def limits_for(self, given: Attributes, resources: Resources) -> list[Relation]:
        """Refuses what is above a ceiling. A limit that the job leaves out becomes its ceiling."""
        amounts = {
            "max_wall_time": (resources.wall_seconds or 0) / 60,
            "max_cpu_time": (resources.cpu_seconds or 0) / 60,
            "max_memory": max(resources.max_megabytes or 0, resources.min_megabytes or 0),
        }
        if self.has_one_memory_figure:
            amounts["min_memory"] = amounts["max_memory"]
        asked = resources.asked()
        for name, ceiling in self.ceilings.items():
            if round(amounts.get(name, float(asked.get(name, 0))), 6) > ceiling:
                other = _TWINS.get(name, name)
                complaint = f"is above the site's ceiling; give at most {ceiling:.15g}"
                given.refuse(name if name in given else other, complaint)
        implied = _LIMITS[:-1] if self.has_one_memory_figure else _LIMITS
        unlimited = (name for name in implied if name in self.ceilings and name not in asked)
        return [assignment(name, f"{self.ceilings[name]:.15g}") for name in unlimited]


def read_rules(files: Iterable[tuple[Path, str]]) -> dict[str, Rule]:
    """A later record amends an earlier one of the same attribute. Raises `SiteError`."""
    rules: dict[str, Rule] = {}
    for path, text in files:
        from gatekeeper.config.rvf import records  # pyparsing takes 80 ms to import

        for record in records(path, text):
            place, written = record["Attribute"].place, record["Attribute"].value.lower()
            if not re.fullmatch(r"[a-z]\w{,63}", written, re.ASCII):
                raise SiteError(f"{place}: name an attribute with letters, digits and _")
            key = canonical(written)
            rule = rules.get(key, Rule(KNOWN_BY_CANONICAL.get(key, written)))
            applies = {
                name: _applies(line.place, line.value)
                for name, line in record.items()
                if name.endswith("When")
            }
            if "Values" in record:
                rule = replace(
                    rule, choices=tuple(record["Values"].value.replace(", ", " ").split())
                )
            if "Default" in record:
                rule = replace(
                    rule, default=_values(record["Default"].place, record["Default"].value)
                )
            rules[key] = replace(
                rule,
                default=rule.default if applies.get("DefaultWhen", True) else (),
                is_allowed=applies.get("ValidWhen", rule.is_allowed),
                is_required=applies.get("RequiredWhen", rule.is_required),
            )
    return {
        key: rule if rule.is_allowed else Rule(rule.name, is_allowed=False)
        for key, rule in rules.items()
    }


def _applies(place: str, text: str) -> bool:
    for word in (words := text.upper().split()):
        if word not in _OCCASIONS:
            hint = did_you_mean(word, _OCCASIONS) or f"; write {_SUBMIT}, or nothing"
            raise SiteError(f"{place}: unknown occasion {quoted(word)}{hint}")
    return _SUBMIT in words


def _values(place: str, text: str) -> tuple[Value, ...]:
    if not text:
        return ()
    try:
        request = parse_request(f"&(default={text})")
        substitute(request, stand_ins(), 0)
    except GramError as error:
        raise SiteError(f"{place}: the default is not usable RSL: {error}") from None
    return next(relations(request)).values
