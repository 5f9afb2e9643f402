"""The reader of Grid Engine's `#$` lines. The options are those of qsub(1)."""

import os
import re

from clients.batch_scripts.translation import Translation, flags_in, items_in

_ARITIES = {
    **dict.fromkeys(["-cwd", "-V", "-h", "-notify", "-soft", "-hard", "-terse", "-clear"], 0),
    "-pe": 2,
}
_TEXTS = {"-N": "name", "-P": "project", "-M": "email_address", "-i": "stdin"}
_MAIL_EVENTS = {"a": "abort", "b": "execution", "e": "termination", "s": "suspend"}
_VARIABLES = {"JOB_ID": "%j", "JOB_NAME": "%x", "USER": "%u", "HOSTNAME": "%N", "HOME": "~"}
_VARIABLES |= {"TASK_ID": "%a"}
_MEMORIES = {"h_vmem": "max_memory", "mem_free": "min_memory"}


def read(lines: list[tuple[int, list[str]]], result: Translation) -> None:
    """Translate the words of each line, which comes with its position in the script."""
    is_joined = is_soft = False
    mail_letters = ""
    for result.offset, words in lines:
        for flag, values in flags_in(words, _ARITIES, result):
            if flag in ("-soft", "-hard"):
                is_soft = flag == "-soft"
            if flag == "-j":
                is_joined = _is_yes(" ".join(values))
            elif flag == "-l":
                _resources(items_in(" ".join(values)), is_soft, result)
            elif flag == "-ac":
                result.pass_items(flag, items_in(" ".join(values)))
            elif flag == "-q" and is_soft:
                result.pass_on(flag, *values)
            elif flag == "-q" and values:
                result.set("queue", ",".join(filter(None, [result.get("queue"), *values])))
            elif flag == "-m":
                mail_letters = (mail_letters + "".join(values)).rpartition("n")[2]
                result.set_mail(_MAIL_EVENTS[key] for key in _MAIL_EVENTS.keys() & mail_letters)
            elif flag == "-pe":
                result.set("parallel_environment", values[0])
                result.set("count", result.number(flag, values[1]))
            else:
                _translate(flag, values[0] if values else None, result)
    result.set_default("batch_stdout", "%x.o%j")
    result.set_default("batch_stderr", "%x.e%j")
    result.set_default("batch_append", "yes")
    if is_joined:
        result.unset("batch_stderr")


def _is_yes(text: str) -> bool:
    return text.lower().startswith("y")


def _translate(flag: str, value: str | None, result: Translation) -> None:
    if flag == "-t":
        result.set_array(flag, value)
    elif flag == "-tc":
        result.set_array_limit(flag, value)
    elif flag == "-h":
        result.set("hold_state", "start")
    elif flag == "-V":
        result.leave_out(flag, "a job gets its variables at the site; name others with -v")
    elif flag == "-cwd":
        result.set_directory(flag, ".")
    elif value is None:
        result.pass_on(flag)
    elif flag == "-sync" and _is_yes(value):
        result.refuse_waiting(flag)
    elif flag in ("-sync", "-b", "-now") and not _is_yes(value):
        result.leave_out(flag, "it has its default value")
    elif flag == "-w" and value in ("e", "w", "n"):
        result.leave_out(flag, "gramway chooses how Grid Engine checks the job")
    elif flag in _TEXTS:
        result.set(_TEXTS[flag], value)
    elif flag in ("-o", "-e"):
        name = "batch_stdout" if flag == "-o" else "batch_stderr"
        result.set(name, _output_pattern(value, f"%x.{flag[1]}%j"))
    elif flag == "-r":
        result.set("requeue", "yes" if _is_yes(value) else "no")
    elif flag == "-p":
        result.set("priority", result.number(flag, value, -1023))
    elif flag == "-ar":
        result.set("reservation", value)
    elif flag == "-v":
        result.set_variables(flag, value.split(","))
    elif flag == "-S":
        result.interpreter = value
    elif flag == "-wd":
        result.set_directory(flag, value)
    else:
        result.pass_on(flag, value)


def _output_pattern(path: str, default_name: str) -> str:
    path = re.sub(r"^[\w.-]*:", "", path).replace("%", "%%")  # The host is always the job's.
    path = re.sub(r"\$\{?(\w+)\}?", lambda match: _VARIABLES.get(match[1], match[0]), path)
    return os.path.join(path, default_name) if path.endswith("/") or path in (".", "~") else path


def _resources(items: dict[str, str | None], is_soft: bool, result: Translation) -> None:
    for name, value in items.items():
        if value and name == "h_rt" and not is_soft:
            result.set_clock_time("-l h_rt", value)
        elif value and name in _MEMORIES and not is_soft:
            kilo = 1000 if value.islower() else 1024  # as in sge_types(5)
            result.set(_MEMORIES[name], result.megabytes(f"-l {name}", value, "b", kilo))
        else:
            result.pass_on(f"-l {name}", value)
