"""Readers of the `defaults`, `ceilings` and `facts` in a section of gramway.toml."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

from adapters.errors import Unsupported
from adapters.service import Fact, Service
from adapters.static_checks import check_built_in
from gatekeeper.config import values as checked
from gatekeeper.config.policy import CEILINGS, AttributeRule, ServicePolicy
from gatekeeper.config.source import SettingsSource
from gram.attributes import KNOWN_BY_CANONICAL, Attributes
from gram.description import describe
from gram.errors import GramError
from gram.substitutions import placeholder_variables
from rsl.errors import choice_hint, did_you_mean, quoted
from rsl.tree import Boolean, Literal, assignment, canonical


def with_own_rules(parent: SettingsSource, policy: ServicePolicy) -> ServicePolicy:
    """Return a policy with a section's defaults added, and with that section's ceilings."""
    source, rules = parent.section("defaults"), dict(policy.rules)
    known = KNOWN_BY_CANONICAL | {canonical(name): name for name in policy.added}
    for written in source.entries:
        key = canonical(written.replace("-", "_"))
        if key not in known:
            hint = did_you_mean(written, known.values()) or "; add it in an RVF file"
            source.refuse(f"unknown attribute {quoted(written)}{hint}", written)
        texts = source.check(written, checked.attribute_values)
        rules[key] = replace(
            rules.get(key, AttributeRule(known[key])), default=tuple(map(Literal, texts))
        )
    ceilings = _ceilings(parent.section("ceilings"))
    return replace(policy, rules=rules, ceilings=ceilings, written_defaults=source.entries)


def check_defaults(parent: SettingsSource, service: Service, policy: ServicePolicy) -> None:
    """Test the defaults on a minimal request, since a bad default would fail every user's job."""
    minimal = Boolean("&", (assignment("executable", "/bin/true"),))
    rules = {key: replace(rule, is_required=False) for key, rule in policy.rules.items()}
    lenient, source = replace(policy, rules=rules), parent.section("defaults")
    try:
        # The second call checks the defaults that the first has added.
        request = lenient.apply_defaults(
            lenient.apply_defaults(minimal, placeholder_variables()), {}
        )
        attributes = Attributes(request, policy.added)
        description = describe(attributes, Path("/"), 0)
        policy.limits_for(attributes, description.resources)
        check_built_in(description, service)
    except (GramError, Unsupported) as error:
        source.refuse(f"the default of {error}", error.attribute or "defaults")


def _ceilings(source: SettingsSource) -> dict[str, float]:
    known = {canonical(name): name for name in CEILINGS} | {"maxtime": "max_wall_time"}
    ceilings = {}
    for written in source.entries:
        name = known.get(canonical(written.replace("-", "_")))
        if name is None:
            hint = choice_hint(written, CEILINGS)
            source.refuse(f"{quoted(written)} can have no ceiling{hint}", written)
        lowest = 1 if name in ("max_memory", "count") else 0
        whole_number = partial(checked.integer, lowest, 10**9 - 1)
        check = checked.positive if name.endswith("time") else whole_number
        ceilings[name] = source.check(written, check)
    return ceilings


def read_facts(parent: SettingsSource) -> dict[str, Fact]:
    """Return a section's `facts`: the properties that the site publishes for the broker."""
    source, facts = parent.section("facts"), {}
    for written in source.entries:
        name = written.lower().replace("-", "_")
        if not re.fullmatch(r"[a-z]\w{,63}", name, re.ASCII) or name in facts:
            source.refuse("a fact needs a unique name of letters, digits and _", written)
        if canonical(name) in KNOWN_BY_CANONICAL and name != "cpus":
            source.refuse(f"{written} is an attribute of RSL; give the fact another name", written)
        is_number = name in ("memory", "disk", "cpus", "hosts")
        check = partial(checked.integer, 0, 10**12 - 1) if is_number else checked.fact
        facts[name] = source.check(written, check)
    return facts
