"""A service's rules for requests: added attributes, allowed values, defaults and ceilings."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NoReturn

from gatekeeper.errors import SiteError
from gram.attributes import KNOWN_BY_CANONICAL, Attributes
from gram.errors import Code, GramError
from gram.request_text import parse_request
from gram.resources import Resources, read_resources
from gram.substitutions import placeholder_variables, substitute
from rsl.errors import choice_hint, did_you_mean, quoted
from rsl.tree import Boolean, Relation, Request, Value, assignment, canonical, relations

_SUBMIT = "GLOBUS_GRAM_JOB_SUBMIT"
_REQUEST_KINDS = (
    _SUBMIT,
    "GLOBUS_GRAM_JOB_MANAGER_RESTART",
    "GLOBUS_GRAM_JOB_MANAGER_STDIO_UPDATE",
)
# If a request lacks the first attribute, an error about its ceiling names one of the others.
_ALTERNATIVE_NAMES = {
    "max_wall_time": ("max_time",),
    "max_memory": ("min_memory", "host_memory"),
    "min_memory": ("max_memory", "host_memory"),
    "count": ("cpus", "xcount", "count_per_host", "host_count"),
    "host_count": ("count_per_host", "xcount"),
}
# A request that has the second gets no default for the first, which could contradict it.
_CONFLICTING_PAIRS = [
    *(("maxwalltime", "maxtime"), ("maxtime", "maxwalltime")),
    *(("maxmemory", "minmemory"), ("minmemory", "maxmemory"), ("count", "hostcount")),
    *(("maxmemory", "hostmemory"), ("minmemory", "hostmemory"), ("count", "countperhost")),
    *(("hostmemory", "maxmemory"), ("hostmemory", "minmemory")),
]
# A job that lacks one of these limits is unlimited.
_LIMITS = ("max_wall_time", "max_cpu_time", "max_memory")
CEILINGS = (*_LIMITS, "min_memory", "count", "host_count", "gpus", "min_disk", "priority")


@dataclass(frozen=True)
class AttributeRule:
    """What a service allows for one attribute."""

    name: str
    choices: tuple[str, ...] = ()
    default: tuple[Value, ...] = ()
    is_allowed: bool = True
    is_required: bool = False


@dataclass(frozen=True)
class ServicePolicy:
    """The rules and ceilings that a service or an application applies to each request."""

    rules: Mapping[str, AttributeRule] = field(default_factory=dict)  # by canonical name
    ceilings: Mapping[str, float] = field(default_factory=dict)
    # True if the scheduler reserves as much memory as a job's memory limit.
    has_one_memory_figure: bool = False
    # These two record where the rules came from.
    files: tuple[Path, ...] = ()
    written_defaults: Mapping[str, object] = field(default_factory=dict)

    @property
    def added(self) -> list[str]:
        """The names of the attributes that the site adds to the standard ones."""
        extra = (rule for key, rule in self.rules.items() if key not in KNOWN_BY_CANONICAL)
        return [rule.name for rule in extra if rule.is_allowed]

    def apply_defaults(self, request: Request, symbols: Mapping[str, str]) -> Request:
        """Check a request, add the defaults, and normalize its spelling. Raises `GramError`."""
        if not self.rules and not self.ceilings:
            return request
        attributes = Attributes(request, self.added)
        self._check(attributes)
        present = set(map(canonical, attributes))
        present |= {first for first, second in _CONFLICTING_PAIRS if second in present}
        absent = [rule for key, rule in self.rules.items() if key not in present]
        for rule in (rule for rule in absent if rule.is_required and not rule.default):
            choices = f", one of {', '.join(rule.choices)}" if rule.choices else ""
            message = f"this service needs the attribute {rule.name}{choices}; add it"
            raise GramError(Code.ATTRIBUTE_MISSING, message)
        defaults = [assignment(rule.name, *rule.default) for rule in absent if rule.default]
        added = relations(substitute(Boolean("&", tuple(defaults)), symbols, 0)) if defaults else ()
        # A default has no position in the user's text to which an error could point.
        without_offsets = (replace(item, offset=None) for item in added)
        return Boolean("&", (*map(self._normalize_spelling, relations(request)), *without_offsets))

    def check_priority(self, priority: int) -> None:
        """Check a priority that is set after the submission. Raises `GramError`."""
        attributes = Attributes(Boolean("&", (assignment("priority", str(priority)),)))
        self._check(attributes)
        self.limits_for(attributes, read_resources(attributes))

    def _check(self, attributes: Attributes) -> None:
        for name in attributes:
            rule = self.rules.get(canonical(name), AttributeRule(name))
            if not rule.is_allowed:
                attributes.refuse(name, "is not allowed at this service; remove it")
            allowed = {choice.lower() for choice in rule.choices}
            allowed |= {"true", "false"} if allowed == {"yes", "no"} else set()
            for text in attributes.texts(name) if allowed else ():
                if text.strip().lower() not in allowed:
                    hint = choice_hint(text, rule.choices)
                    attributes.refuse(name, f"cannot be {quoted(text)}{hint}")

    def _normalize_spelling(self, relation: Relation) -> Relation:
        """Spell a name and its values as the rule does, so that adapters see one spelling."""
        rule = self.rules.get(relation.name)
        if rule is None:
            return relation
        spellings = {choice.lower(): choice for choice in rule.choices}
        values = [
            spellings.get(getattr(item, "text", "").strip().lower(), item)
            for item in relation.values
        ]
        return replace(assignment(rule.name, *values), offset=relation.offset)

    def limits_for(
        self, attributes: Attributes, resources: Resources, pack: int = 1
    ) -> list[Relation]:
        """Refuse a request that is above a ceiling, and return the limits to add to it.

        A limit that the request leaves out is set to its ceiling. The `pack` tasks of one scheduler
        job share the ceiling of wall time.
        """
        on_one_host = resources.count // (resources.host_count or resources.count)
        reserved = resources.min_megabytes or (resources.host_megabytes or 0) / on_one_host
        places = (resources.host_count or 0) * (resources.count_per_host or 0)
        amounts = {
            "count": max(resources.slots, places * (resources.cpus or 1)),
            "min_memory": reserved,
            "max_wall_time": (resources.wall_seconds or 0) / 60,
            "max_cpu_time": (resources.cpu_seconds or 0) / 60,
            "max_memory": max(resources.max_megabytes or 0, reserved),
        }
        if self.has_one_memory_figure:
            amounts["min_memory"] = amounts["max_memory"]
        requested, ceilings = resources.requested(), dict(self.ceilings)
        if "max_wall_time" in ceilings and pack > 1:
            ceilings["max_wall_time"] = round(ceilings["max_wall_time"] / pack - 5e-7, 6)
        for name, ceiling in ceilings.items():
            if round(amounts.get(name, float(requested.get(name, 0))), 6) > ceiling:
                _refuse_above_ceiling(attributes, name, ceiling)
        implied = _LIMITS[:-1] if self.has_one_memory_figure else _LIMITS
        unlimited = (name for name in implied if name in self.ceilings and name not in requested)
        return [assignment(name, f"{ceilings[name]:.15g}") for name in unlimited]


def _refuse_above_ceiling(attributes: Attributes, name: str, ceiling: float) -> NoReturn:
    names = name, *_ALTERNATIVE_NAMES.get(name, ())
    given = [other for other in names if other in attributes] or [name]
    if name == "count" and given[-1] not in ("count", "host_count"):
        problem = (
            f"gives the job more CPUs than the site's ceiling; use at most {ceiling:.15g} in all"
        )
        attributes.refuse(given[-1], problem)
    each = " for each process" if given[0] == "host_memory" else ""
    attributes.refuse(given[0], f"is above the site's ceiling; give at most {ceiling:.15g}{each}")


def read_rules(files: Iterable[tuple[Path, str]]) -> dict[str, AttributeRule]:
    """Return the rules in the texts of RVF files. Raises `SiteError`.

    A later record for an attribute amends an earlier one.
    """
    rules: dict[str, AttributeRule] = {}
    for path, text in files:
        # This is imported late, because pyparsing takes 80 ms to import.
        from gatekeeper.config.rvf import records

        for record in records(path, text):
            location, written = record["Attribute"].location, record["Attribute"].value.lower()
            if not re.fullmatch(r"[a-z]\w{,63}", written, re.ASCII):
                raise SiteError(f"{location}: name an attribute with letters, digits and _")
            key = canonical(written)
            rule = rules.get(key, AttributeRule(KNOWN_BY_CANONICAL.get(key, written)))
            applies = {
                name: _applies_to_submit(line.location, line.value)
                for name, line in record.items()
                if name.endswith("When")
            }
            if line := record.get("Values"):
                rule = replace(rule, choices=tuple(line.value.replace(", ", " ").split()))
            if line := record.get("Default"):
                rule = replace(rule, default=_parse_default(line.location, line.value))
            rules[key] = replace(
                rule,
                default=rule.default if applies.get("DefaultWhen", True) else (),
                is_allowed=applies.get("ValidWhen", rule.is_allowed),
                is_required=applies.get("RequiredWhen", rule.is_required),
            )
    return {
        key: rule if rule.is_allowed else AttributeRule(rule.name, is_allowed=False)
        for key, rule in rules.items()
    }


def _applies_to_submit(location: str, text: str) -> bool:
    """True if the value of a key such as `ValidWhen` lists the submission of a job."""
    words = text.upper().split()
    for word in words:
        if word not in _REQUEST_KINDS:
            hint = did_you_mean(word, _REQUEST_KINDS) or f"; write {_SUBMIT}, or nothing"
            raise SiteError(f"{location}: unknown kind of request {quoted(word)}{hint}")
    return _SUBMIT in words


def _parse_default(location: str, text: str) -> tuple[Value, ...]:
    if not text:
        return ()
    try:
        request = parse_request(f"&(default={text})")
        substitute(request, placeholder_variables(), 0)
    except GramError as error:
        raise SiteError(f"{location}: the default is not valid RSL: {error}") from None
    return next(relations(request)).values
