"""The reader of `#BSUB` lines. The options are those of bsub(1)."""

import os
import re

from clients.batch_scripts.translation import Translation, flags_in
from rsl.errors import quoted

_ARITIES = dict.fromkeys(["-B", "-N", "-r", "-rn", "-H", "-K", "-x", "-ul", "-ti", "-hl"], 0)
_TEXTS = {"-q": "queue", "-P": "project", "-U": "reservation", "-u": "email_address", "-i": "stdin"}
_SWITCHES = {
    "-r": [("requeue", "yes")],
    "-rn": [("requeue", "no")],
    "-H": [("hold_state", "start")],
    "-B": [("email_on_execution", "yes")],
    "-N": [("email_on_termination", "yes"), ("email_on_abort", "yes")],
}
_OUTPUTS = {
    "-o": "batch_stdout",
    "-oo": "batch_stdout",
    "-e": "batch_stderr",
    "-eo": "batch_stderr",
}
_FIELDS = {"%J": "%j", "%I": "%a"}


def read(lines: list[tuple[int, list[str]]], result: Translation) -> None:
    """Translate the words of each line, which comes with its position in the script."""
    modes: dict[str, str] = {}  # the last flag for each output file
    for result.offset, words in lines:
        # A number may be attached to its flag, as in `-n4`.
        parts = [part for word in words for part in re.split(r"(?<=^-[nWM])(?=\d)", word)]
        for flag, values in flags_in(parts, _ARITIES, result):
            if flag in _OUTPUTS:
                modes[_OUTPUTS[flag]] = flag
            if flag in _SWITCHES:
                for attribute in _SWITCHES[flag]:
                    result.set(*attribute)
            elif flag == "-K":
                result.refuse_waiting(flag)
            elif not (values and _translate(flag, values[0], result)):
                result.pass_on(flag, *values)
    if {"-o", "-e"} & {*modes.values()}:
        result.set("batch_append", "yes")
        for flag in {"-oo", "-eo"} & {*modes.values()}:
            result.warn(f"{flag} will append to its file, because the other stream does so")


def _translate(flag: str, value: str, result: Translation) -> bool:
    """Turn an option into attributes. Return False if no attribute can say the same."""
    if flag in _TEXTS:
        result.set(_TEXTS[flag], value)
    elif flag == "-J":
        name, is_array, indices = value.partition("[")
        if name:
            result.set("name", name)
        if is_array:
            result.set_array(flag, indices.replace("]", "", 1))
    elif flag == "-n":
        result.set("count", result.number(flag, value))
    elif flag == "-W":
        if not (match := re.fullmatch(r"(?:(\d{1,6}):)?(\d{1,9})", value, re.ASCII)):
            result.refuse(flag, f"is {quoted(value)}; write MINUTES or HOURS:MINUTES")
        result.set_seconds((int(match[1] or 0) * 60 + int(match[2])) * 60)
    elif flag in _OUTPUTS:
        pattern = re.sub("%.?", lambda match: _FIELDS.get(match[0], f"%{match[0]}"), value)
        default_name = "%j.out" if "o" in flag[:2] else "%j.err"
        result.set(
            _OUTPUTS[flag], os.path.join(pattern, default_name) if value.endswith("/") else pattern
        )
    elif flag == "-cwd":
        result.set_directory(flag, value)
    elif flag == "-sp":
        result.set("priority", result.number(flag, value))
    elif flag == "-env" and value.lower() in ("all", "none"):
        result.set("login_environment", "yes" if value.lower() == "all" else "no")
    elif flag == "-M" and value[-1:].isalpha():  # Without a unit, it depends on the cluster.
        result.set("max_memory", result.megabytes(flag, value, "m"))
    elif flag == "-gpu" and (match := re.fullmatch(r"num=([1-9]\d{,5})", value, re.ASCII)):
        result.set("gpus", match[1])
    elif flag == "-R" and (
        match := re.fullmatch(r"span\[(ptile=\d{1,9}|hosts=1)\]", value.strip())
    ):
        name, _, number = match[1].partition("=")
        result.set("count_per_host" if name == "ptile" else "host_count", number)
    else:
        return False
    return True
