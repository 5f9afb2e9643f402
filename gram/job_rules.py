"""A job's rules: ClassAd expressions that remove it, hold it, release it or start it again."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from gram.attributes import Attributes
from rsl.errors import did_you_mean, quoted

MAX_RULE_BYTES = 4 << 10  # for all of a job's rules together

PERIODIC_RULES = ("periodic_hold", "periodic_remove", "periodic_release")
RULES = ("retry_until", "on_exit_remove", "on_exit_hold", *PERIODIC_RULES)

_BOOLEANS = {"yes": "true", "no": "false"}  # as RSL and the library write them

#: The attributes of a job that its site keeps up to date for the rules.
FACTS = (
    *("JobStatus", "EnteredCurrentStatus", "CurrentTime", "QDate", "JobStartDate"),
    *("JobCurrentStartDate", "JobCurrentStartExecutingDate", "RemoteWallClockTime"),
    *("NumJobStarts", "JobRunCount", "NumShadowStarts", "NumJobCompletions", "JobMaxRetries"),
    *("ExitCode", "ExitBySignal", "ExitSignal", "ExitStatus"),
    *("NumHolds", "HoldReason", "HoldReasonCode", "HoldReasonSubCode"),
)


class JobRules(NamedTuple):
    texts: Mapping[str, str]  # the expression of each rule that the job has
    ad: Mapping[str, str]  # the expressions of the job's own attributes, by lower-case name

    @property
    def may_restart(self) -> bool:
        return bool(self.texts.keys() & {"on_exit_remove", "on_exit_hold", "periodic_hold"})

    @property
    def need_watching(self) -> bool:
        """True if the site must follow the job's state and holds for the rules."""
        return bool(self.texts.keys() & {"on_exit_hold", *PERIODIC_RULES})


def read_rules(attributes: Attributes) -> JobRules:
    """Return the rules of a request, or raise `GramError`."""
    given = {name: text for name in RULES if (text := attributes.text(name))}
    texts = {name: _BOOLEANS.get(text.lower(), text) for name, text in given.items()}
    if re.fullmatch(r"\s*[-+]?[0-9]+\s*", texts.get("retry_until", "")):
        texts["retry_until"] = f"ExitCode =?= {texts['retry_until']}"
    ad = {name.lower(): text for name, text in attributes.pairs("job_ad", '(Limit "3600")')}
    expressions = [*texts.items(), *(("job_ad", text) for text in ad.values())]
    if sum(len(text) for _, text in expressions) > MAX_RULE_BYTES:
        problem = f"and the other rules are longer than {MAX_RULE_BYTES >> 10} KiB; shorten them"
        attributes.refuse(expressions[0][0], problem)
    for name, text in expressions:
        try:
            check_rule(text, ad)
        except ValueError as error:
            attributes.refuse(name, error)
    return JobRules(texts, ad)


def check_rule(text: str, ad: Mapping[str, object]) -> None:
    """Raise `ValueError` for an expression that is invalid, or that names an unknown attribute.

    Such a rule would silently never apply. The message is to follow the name of the rule.
    """
    from gram.classad.syntax import names_in, parse  # Few jobs need the parser.

    known = {*map(str.lower, FACTS), *ad}
    for name in (name for name in names_in(parse(text)) if name not in known):
        hint = did_you_mean(name, FACTS) or f"; use only {', '.join(FACTS)}"
        raise ValueError(f"names {quoted(name)}, an attribute that gramway's jobs lack{hint}")
