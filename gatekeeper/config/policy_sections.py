"""Reading the `defaults`, `ceilings` and `facts` of a section of gramway.toml."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from adapters.errors import Unsupported
from adapters.service import Fact, Service
from adapters.static_checks import check_built_in
from gatekeeper.config import values as checked
from gatekeeper.config.policy import CEILINGS, Policy, Rule
from gatekeeper.config.source import Source
from gram.attributes import KNOWN_BY_CANONICAL, Attributes
from gram.description import describe
from gram.errors import GramError
from gram.substitutions import stand_ins
from rsl.errors import did_you_mean, quoted
from rsl.tree import Boolean, Literal, assignment, canonical


def with_own_rules(section: Source, given: dict[str, Any], policy: Policy) -> Policy:
    return replace(_with_defaults(section, given, policy), ceilings=_ceilings(section, given))


def _with_defaults(section: Source, given: dict[str, Any], policy: Policy) -> Policy:
    source, rules = section.after("defaults"), dict(policy.rules)
    known = KNOWN_BY_CANONICAL | {canonical(name): name for name in policy.added}
    for written, value in source.table("defaults", given).items():
        if (key := canonical(written.replace("-", "_"))) not in known:
            hint = did_you_mean(written, known.values()) or "; add it in an RVF file"
            source.refuse(f"unknown attribute {quoted(written)}{hint}", written)
        texts = source.checked(written, checked.attribute_values, value)
        rules[key] = replace(rules.get(key, Rule(known[key])), default=tuple(map(Literal, texts)))
    return replace(policy, rules=rules, written_defaults=source.table("defaults", given))


def check_defaults(section: Source, service: Service, policy: Policy) -> None:
    """A default that is wrong would otherwise be every user's fault."""
    bare = Boolean("&", (assignment("executable", "/bin/true"),))
    rules = {key: replace(rule, is_required=False) for key, rule in policy.rules.items()}
    lenient, source = replace(policy, rules=rules), section.after("defaults")
    try:
        request = lenient.completed(lenient.completed(bare, stand_ins()), {})  # and checked
        description = describe(given := Attributes(request, policy.added), Path("/"), 0)
        policy.limits_for(given, description.resources)
        check_built_in(description, service)
    except (GramError, Unsupported) as error:
        source.refuse(f"the default of {error}", str(error).split()[0])


def _ceilings(section: Source, given: dict[str, Any]) -> dict[str, float]:
    source = section.after("ceilings")
    known = {canonical(name): name for name in CEILINGS} | {"maxtime": "max_wall_time"}
    ceilings = {}
    for written, value in source.table("ceilings", given).items():
        if (name := known.get(canonical(written.replace("-", "_")))) is None:
            hint = did_you_mean(written, CEILINGS) or f"; choose from {', '.join(CEILINGS)}"
            source.refuse(f"{quoted(written)} can have no ceiling{hint}", written)
        least = 1 if name in ("max_memory", "count") else 0
        check = (
            checked.seconds if name.endswith("time") else partial(checked.whole, least, 10**9 - 1)
        )
        ceilings[name] = source.checked(written, check, value)
    return ceilings


def read_facts(section: Source, given: dict[str, Any]) -> dict[str, Fact]:
    source, facts = section.after("facts"), {}
    for written, value in source.table("facts", given).items():
        name = written.lower().replace("-", "_")
        if not re.fullmatch(r"[a-z]\w{,63}", name, re.ASCII) or name in facts:
            source.refuse("a fact needs a name of its own, of letters, digits and _", written)
        if canonical(name) in KNOWN_BY_CANONICAL:
            source.refuse(f"{written} is an attribute of RSL; give the fact another name", written)
        is_figure = name in ("memory", "disk", "cpus", "hosts")
        check = partial(checked.whole, 0, 10**12 - 1) if is_figure else checked.fact
        facts[name] = source.checked(written, check, value)
    return facts
