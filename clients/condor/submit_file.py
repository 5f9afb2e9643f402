"""The jobs of a submit file, with a warning or an error for each unsupported command."""

import re
from collections.abc import Iterator, Mapping

from clients.broker.bulk_submitter import BulkRequest
from clients.condor.commands import JobCommands
from clients.condor.known_commands import DEFAULTS, REFUSED, SPELLINGS, SUPPORTED, is_real
from clients.condor.macros import Macro
from clients.condor.statements import Statement, SubmitContext, queued_jobs
from clients.condor.translator import JobTranslator
from clients.terminal.progress import Notify, without_repeats
from gram.classad.syntax import names_in
from rsl.errors import did_you_mean

_READ_ATTRIBUTES = {
    *(name for names in SPELLINGS.values() for name in names),
    *("my.singularityimage", *DEFAULTS),
}


def bulk_requests_of(
    statements: list[Statement], context: SubmitContext, notify: Notify
) -> Iterator[BulkRequest]:
    """Yield a request for each queued job, and report each warning once. Raises `GramError`."""
    used, in_ads, notify = set[str](), set[str](), without_repeats(notify)
    defined: Mapping[str, Macro] = {}
    for line, macros in queued_jobs(statements, context, used, notify):
        commands = JobCommands(macros, line, notify)
        for name in (name for name in (*DEFAULTS, *REFUSED) if name in commands):
            if commands.text(name).lower() in ("", DEFAULTS.get(name)):
                continue
            if name in REFUSED:
                written = _as_written(macros.table[name].name) if name.startswith("my.") else name
                raise commands.line(name).error(
                    f"{written} is not supported; {REFUSED[name]}, or remove it"
                )
            commands.warn(name, f"{name} is ignored")
        translator = JobTranslator(commands, context)
        yield translator.bulk_request()
        in_ads.update(
            name for tree in translator.ad.expressions.values() for name in names_in(tree)
        )
        in_ads.update(translator.ad.used_in_rules)
        defined = macros.table
    for key, macro in defined.items():
        is_custom = key.startswith("my.") and key not in _READ_ATTRIBUTES
        is_used = key[3:] in in_ads if is_custom else key in used
        if macro.text and macro.line.number and key not in context.before and not is_used:
            hint = "" if is_custom else did_you_mean(key, SUPPORTED)
            cause = f"it is not a supported command, and no macro uses it{hint}"
            cause = "it has no effect on this job here" if is_real(key) else cause
            notify(macro.line.locate(f"{_as_written(macro.name)} is ignored: {cause}"))


def _as_written(name: str) -> str:
    return re.sub(r"(?i)^my\.", "+", name)
