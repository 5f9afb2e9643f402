"""The reader of `#SBATCH` lines. The options are those of sbatch(1)."""

import re
from collections.abc import Iterator

from clients.batch_scripts.translation import Translation
from gram.batch_script import SLURM_WITH_VALUE, SLURM_WITHOUT_VALUE
from rsl.errors import quoted
from rsl.tree import sequence

_SHORT = {
    "A": "account",
    "a": "array",
    "B": "extra-node-info",
    "b": "begin",
    "C": "constraint",
    "c": "cpus-per-task",
    "D": "chdir",
    "d": "dependency",
    "e": "error",
    "F": "nodefile",
    "G": "gpus",
    "H": "hold",
    "h": "help",
    "i": "input",
    "J": "job-name",
    "k": "no-kill",
    "L": "licenses",
    "M": "clusters",
    "m": "distribution",
    "N": "nodes",
    "n": "ntasks",
    "O": "overcommit",
    "o": "output",
    "p": "partition",
    "Q": "quiet",
    "q": "qos",
    "S": "core-spec",
    "s": "oversubscribe",
    "t": "time",
    "V": "version",
    "v": "verbose",
    "W": "wait",
    "w": "nodelist",
    "x": "exclude",
}
_SYNONYMS = {"cluster": "clusters", "tasks-per-node": "ntasks-per-node", "workdir": "chdir"}
_TEXTS = {
    "account": "project",
    "partition": "queue",
    "job-name": "name",
    "input": "stdin",
    "qos": "qos",
    "constraint": "constraint",
    "reservation": "reservation",
    "mail-user": "email_address",
    "output": "batch_stdout",
    "error": "batch_stderr",
}
_NUMBERS = {"ntasks": "count", "cpus-per-task": "cpus", "ntasks-per-node": "count_per_host"}
_SWITCHES = {
    "requeue": ("requeue", "yes"),
    "no-requeue": ("requeue", "no"),
    "hold": ("hold_state", "start"),
    "test-only": ("dry_run", "yes"),
}
_MAIL_EVENTS = {"BEGIN": "execution", "END": "termination", "FAIL": "abort"}
_TIME = re.compile(r"(?:(\d{1,6})-)?(\d{1,9})(?::(\d{1,9}))?(?::(\d{1,9}))?", re.ASCII)
_GPUS = r"(?:(?P<type>[A-Za-z0-9][\w.-]*?):)??(?P<number>[1-9]\d{,5})"
_DEFAULT_NICE = "100"


def read(lines: list[tuple[int, list[str]]], result: Translation) -> None:
    """Translate the words of each line, which comes with its position in the script."""
    options: dict[str, tuple[int, str]] = {}
    for result.offset, words in lines:
        for name, value in _options_in(words, result):
            earlier = f"{options[name][1]}," if name == "mail-type" and name in options else ""
            options[name] = result.offset, earlier + value  # Only the kinds of mail add up.
    values = {name: value for name, (_, value) in options.items()}
    for name, (result.offset, value) in options.items():
        if not _translate(name, value, values, result):
            result.pass_on(f"--{name}", value or None)
    result.set_default("batch_stdout", "slurm-%j.out")


def _options_in(words: list[str], result: Translation) -> Iterator[tuple[str, str]]:
    """Yield each option's full name and its value, as getopt reads them."""
    words = list(words)
    while words:
        word = words.pop(0)
        if word.lower() in ("hetjob", "packjob"):
            result.refuse(word, "starts a heterogeneous job, which gramway lacks; split the script")
        if word.startswith("--"):
            written, equals, value = word[2:].partition("=")
            name = _full_name(written, result)
            is_unknown = name not in (*SLURM_WITH_VALUE, *SLURM_WITHOUT_VALUE)
            takes_next = is_unknown and bool(words) and not words[0].startswith("-")
        elif word.startswith("-") and word[1:2] in _SHORT:
            name, equals, value, takes_next = _SHORT[word[1]], word[2:], word[2:], False
            if value and name in SLURM_WITHOUT_VALUE and name != "no-kill":
                words, value = [f"-{value}", *words], ""
        else:
            hint = "write --NAME=VALUE with no spaces, and put # before a comment"
            result.refuse(quoted(word), f"is not an option of sbatch; {hint}")
        if not equals and (takes_next or name in SLURM_WITH_VALUE):
            value = words.pop(0) if words else ""
        if name in SLURM_WITH_VALUE and not value:
            result.refuse(f"--{name}", "needs a value; add one")
        yield _SYNONYMS.get(name, name), value


def _full_name(written: str, result: Translation) -> str:
    known = [*SLURM_WITH_VALUE, *SLURM_WITHOUT_VALUE]
    if written in known or written in _SYNONYMS:
        return _SYNONYMS.get(written, written)
    if len(names := [name for name in known if name.startswith(written)]) > 1:
        choices = " or ".join(f"--{name}" for name in names[:5])
        result.refuse(f"--{written}", f"is ambiguous; write it in full, as {choices}")
    return names[0] if names else written


def _translate(name: str, value: str, all_values: dict[str, str], result: Translation) -> bool:
    """Turn an option into attributes. Return False if no attribute can say the same."""
    option, nodes = f"--{name}", all_values.get("nodes", "")
    if name == "ntasks-per-node" and not _is_one_number(nodes or "1"):
        return False  # The attribute would fix the number of nodes.
    if name in _TEXTS:
        result.set(_TEXTS[name], value)
    elif name in _NUMBERS:
        result.set(_NUMBERS[name], result.number(option, value))
    elif name in _SWITCHES:
        result.set(*_SWITCHES[name])
    elif name in ("parsable", "quiet", "verbose"):
        result.leave_out(option, "it only changes what sbatch prints")
    elif name == "array":
        result.set_array(option, value)
    elif name == "wait":
        result.refuse_waiting(option)
    elif name == "chdir":
        result.set_directory(option, value)
    elif name == "export":
        _export(value.split(","), result)
    elif name == "nice":
        result.set("priority", -result.number(option, value or _DEFAULT_NICE, -(10**9)))
    elif name == "tmp":
        result.set("min_disk", result.megabytes(option, value, "m"))
    elif name == "mail-type":
        _mail_types(value.upper().split(","), result)
    elif name in ("gres", "gpus", "gpus-per-node"):
        is_on_one_node = (nodes or all_values.get("ntasks", "1")) in ("1", "1-1")
        return (name != "gpus" or is_on_one_node) and _gpus(name, value, result)
    else:
        return _translate_if_plain(name, value, result)
    return True


def _translate_if_plain(name: str, value: str, result: Translation) -> bool:
    """Translate an option that also has special values, such as a range or 0 for no limit."""
    option = f"--{name}"
    if name == "nodes" and _is_one_number(value):
        result.set("host_count", result.number(option, value.partition("-")[0]))
    elif name == "mem" and (megabytes := result.megabytes(option, value, "m")):
        result.set("host_memory", megabytes)
    elif name == "mem-per-cpu" and (megabytes := result.megabytes(option, value, "m")):
        result.megabytes_per_cpu = megabytes
    elif name == "time" and (seconds := _seconds(value, result)):
        result.set_seconds(seconds)
    elif name == "licenses" and re.fullmatch(r"[\w@.-]+(:\d+)?(,[\w@.-]+(:\d+)?)*", value):
        pairs = (item.partition(":") for item in value.split(","))
        result.set("licenses", *(sequence(name, count or "1") for name, _, count in pairs))
    else:
        return False
    return True


def _is_one_number(text: str) -> bool:
    return bool(re.fullmatch(r"(\d+)(-\1)?", text))


def _seconds(text: str, result: Translation) -> int:
    """Parse a time limit. 0 means that there is none."""
    if text.upper() in ("UNLIMITED", "INFINITE", "-1"):
        return 0
    if not (match := _TIME.fullmatch(text)):
        forms = "MINUTES, HOURS:MINUTES:SECONDS or DAYS-HOURS:MINUTES:SECONDS"
        result.refuse("--time", f"is {quoted(text)}; write {forms}")
    days, first, second, third = (int(part or 0) for part in match.groups())
    if match[1] or match[4]:
        return ((days * 24 + first) * 60 + second) * 60 + third
    return first * 60 + second


def _gpus(name: str, value: str, result: Translation) -> bool:
    """Translate a request for GPUs of one kind. Other generic resources are passed on."""
    items = value.split(",")
    pattern = rf"gpu(?::{_GPUS})?" if name == "gres" else _GPUS
    matches = [match for item in items if (match := re.fullmatch(pattern, item, re.ASCII))]
    others = [item for item in items if not re.fullmatch(pattern, item, re.ASCII)]
    if len(matches) != 1 or result.get("gpus") or (others and name != "gres"):
        return False
    result.set("gpus", matches[0]["number"] or "1")
    if matches[0]["type"]:
        result.set("gpu_type", matches[0]["type"])
    if others:
        result.pass_on("--gres", ",".join(others))
    return True


def _mail_types(types: list[str], result: Translation) -> None:
    result.set_mail(event for name, event in _MAIL_EVENTS.items() if {name, "ALL"} & set(types))
    # ALL also has rare events, such as a requeue. Passing those on would need an admin's consent.
    if others := [name for name in types if name not in (*_MAIL_EVENTS, "ALL", "NONE")]:
        result.pass_on("--mail-type", ",".join(others))


def _export(items: list[str], result: Translation) -> None:
    words = {item.upper() for item in items}
    if "ALL" not in words:
        result.set("login_environment", "no")
    names = (item for item in items if item.upper() not in ("ALL", "NONE", "NIL", ""))
    result.set_variables("--export", names)
