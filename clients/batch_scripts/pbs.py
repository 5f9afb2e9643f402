"""The reader of `#PBS` lines, for OpenPBS and Torque. The options are those of qsub(1)."""

import math
import os
import re

from clients.batch_scripts.translation import Translation, flags_in, items_in

_ARITIES = dict.fromkeys(["-V", "-h", "-I", "-X", "-z", "-f", "-n"], 0)
_TEXTS = {"-N": "name", "-q": "queue", "-A": "project", "-M": "email_address"}
_MAIL_EVENTS = {"a": "abort", "b": "execution", "e": "termination"}
_VARIABLES = {"PBS_JOBID": "%j", "PBS_JOBNAME": "%x", "USER": "%u", "PBS_O_WORKDIR": "."}
_SELECT = re.compile(
    r"(\d{1,9})((?::(?:ncpus|mpiprocs|ompthreads|ngpus)=\d{1,9}|:mem=\w+)*)", re.ASCII
)
_NODES = re.compile(r"(\d{1,9})((?::(?:ppn|gpus)=\d{1,9})*)", re.ASCII)
_HOSTS = {"select": _SELECT, "nodes": _NODES}


def read(lines: list[tuple[int, list[str]]], result: Translation) -> None:
    """Translate the words of each line, which comes with its position in the script."""
    resources: dict[str, tuple[int, str | None]] = {}
    join = "n"
    for result.offset, words in lines:
        # A flag may have its value attached, as in `-lwalltime=60`.
        split = (re.fullmatch(r"(-[A-Za-z])(.+)", word) for word in words)
        parts = [
            part
            for word, m in zip(words, split, strict=True)
            for part in (m.groups() if m else [word])
        ]
        for flag, values in flags_in(parts, _ARITIES, result):
            if flag == "-l":
                items = items_in(" ".join(values)).items()
                resources |= {name: (result.offset, value) for name, value in items}
            elif flag == "-j":
                join = " ".join(values)
            else:
                _translate(flag, values[0] if values else None, result)
    # The hosts come first and the memory last, since the meaning of the others depends on them.
    has_passed_hosts = False
    for name in sorted(resources, key=lambda name: (name not in _HOSTS, name == "mem")):
        result.offset, value = resources[name]
        stays_as_is = has_passed_hosts and name != "walltime"
        if stays_as_is or not (value and _resource(name, value, result)):
            result.pass_on(f"-l {name}", value)
            has_passed_hosts |= name in _HOSTS
    result.set_default("batch_stdout", "%x.o%j")
    result.set_default("batch_stderr", "%x.e%j")
    if join == "eo":
        result.set("batch_stdout", result.get("batch_stderr") or "")
    if join in ("oe", "eo"):
        result.unset("batch_stderr")


def _translate(flag: str, value: str | None, result: Translation) -> None:
    if flag in ("-J", "-t"):
        result.set_array(flag, value)
    elif flag == "-h":
        result.set("hold_state", "start")
    elif flag == "-V":
        result.leave_out(flag, "a job gets its variables at the site; name others with -v")
    elif flag == "-k":
        result.leave_out(flag, "the output is always written straight to its files")
    elif value is None:
        result.pass_on(flag)
    elif flag in _TEXTS:
        result.set(_TEXTS[flag], value)
    elif flag in ("-o", "-e"):
        name = "batch_stdout" if flag == "-o" else "batch_stderr"
        result.set(name, _output_pattern(value, f"%x.{flag[1]}%j"))
    elif flag == "-m":
        result.set_mail(event for letter, event in _MAIL_EVENTS.items() if letter in value)
    elif flag == "-r":
        result.set("requeue", "yes" if value.lower().startswith("y") else "no")
    elif flag == "-p":
        result.set("priority", result.number(flag, value, -1024))
    elif flag == "-v":
        result.set_variables(flag, value.split(","))
    elif flag == "-S":
        result.interpreter = value.partition(",")[0].partition("@")[0]
    elif flag in ("-d", "-w"):
        result.set_directory(flag, value)
    elif flag == "-W":
        if "block" in (items := items_in(value)):
            result.refuse_waiting("-W block")
        if "max_run_subjobs" in items:
            result.set_array_limit("-W max_run_subjobs", items.pop("max_run_subjobs"))
        result.pass_items(flag, items)
    else:
        result.pass_on(flag, value)


def _output_pattern(path: str, default_name: str) -> str:
    path = re.sub(r"^[\w.-]+:", "", path).replace("%", "%%")  # The host is always the job's.
    path = path.replace("^array_index^", "%a")
    path = re.sub(r"\$\{?(\w+)\}?", lambda match: _VARIABLES.get(match[1], match[0]), path)
    return os.path.join(path, default_name) if path.endswith("/") or path == "." else path


def _resource(name: str, value: str, result: Translation) -> bool:
    """Turn a resource into attributes. Return False if no attribute can say the same."""
    option = f"-l {name}"
    if name == "walltime":
        result.set_clock_time(option, value)
    elif name in ("ncpus", "ngpus", "procs"):
        attribute = {"ncpus": "cpus", "ngpus": "gpus", "procs": "count"}[name]
        result.set(attribute, result.number(option, value, 0 if name == "ngpus" else 1))
    elif name == "pmem":
        result.megabytes_per_cpu = result.megabytes(option, value, "b")
    elif (
        name == "mem"
        and not result.megabytes_per_cpu
        and (result.get("host_count") or not result.get("count"))
    ):
        hosts = int(result.get("host_count") or 1)
        result.set("host_memory", math.ceil(result.megabytes(option, value, "b") / hosts))
    elif match := name in _HOSTS and _HOSTS[name].fullmatch(value):
        return _chunks(name, int(match[1]), items_in(match[2].replace(":", ",")), result)
    else:
        return False
    return True


def _chunks(kind: str, hosts: int, chunk: dict[str, str | None], result: Translation) -> bool:
    """Translate a number of equal chunks, each of which counts as a host."""
    numbers = {name: int(value or 0) for name, value in chunk.items() if name != "mem"}
    processes = numbers.get("mpiprocs") or numbers.get("ppn") or 1
    cpus, remainder = divmod(numbers.get("ncpus", processes), processes)
    if remainder or not (cpus and hosts) or numbers.get("ompthreads", cpus) != cpus:
        return False
    result.set("host_count", hosts)
    result.set("count", hosts * processes)
    if kind == "select" and hosts > 1:
        result.set("count_per_host", processes)
    if cpus > 1:
        result.set("cpus", cpus)
    if gpus := numbers.get("ngpus") or numbers.get("gpus"):
        result.set("gpus", gpus)
    if memory := chunk.get("mem"):
        result.set("host_memory", result.megabytes("-l select", memory, "b"))
    return True
