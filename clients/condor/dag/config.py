"""The settings in the file that a DAG names with CONFIG."""

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass

from clients.lines import SourceLine, statements_of
from gram.errors import GramError
from rsl.errors import printable, quoted
from rsl.source import SourceText

NO_LIMIT = sys.maxsize


@dataclass
class DagConfig:
    """The settings that are honoured. Each has its name in DAGMan, without `DAGMAN_`."""

    max_jobs_submitted: int = NO_LIMIT
    max_jobs_idle: int = NO_LIMIT
    max_pre_scripts: int = 20
    max_post_scripts: int = 20
    always_run_post: bool = False
    default_append_vars: bool = False


_BOOLEANS = {
    **dict.fromkeys(["true", "t", "yes", "1"], True),
    **dict.fromkeys(["false", "f", "no", "0"], False),
}
# These would change a workflow's results. Each has the value that is accepted, and a hint.
_REFUSED = {
    "DAGMAN_AUTO_RESCUE": (True, "use --fresh to start from the beginning"),
    "DAGMAN_RESET_RETRIES_UPON_RESCUE": (True, "lower the number in RETRY before you resume"),
    "DAGMAN_GENERATE_SUBDAG_SUBMITS": (True, "give each sub-DAG its own CONFIG"),
    "DAGMAN_REMOVE_JOB_LIST_ON_FAILURE": (True, "give each job its own node"),
    "DAGMAN_NODE_JOB_FAILURE_TOLERANCE": (False, "give each job its own node"),
    "DAGMAN_PROHIBIT_MULTI_JOBS": (False, "check the queue statements yourself"),
    "DAGMAN_PUT_FAILED_JOBS_ON_HOLD": (False, "repeat the command to run failed nodes again"),
    "DAGMAN_INHERIT_ATTRS": (None, "set the attributes with VARS ALL_NODES"),
    "DAGMAN_INSERT_SUB_FILE": (None, "use ENV SET for variables"),
    "DAGMAN_CONDOR_SUBMIT_EXE": (None, "use a PRE script to change a submit file"),
}
# HTCondor's other settings, such as SUBMIT_ATTRS, can change the jobs.
_TUNING = re.compile(r"DAGMAN|_(?:LOG|DEBUG)$|USERLOG|^DEBUG_")


def read_config(
    source: SourceText, notices: list[str], on_fault: Callable[[GramError], object]
) -> DagConfig:
    """Return a file's settings, and add one notice that lists those which are ignored."""
    config, ignored = DagConfig(), dict[str, None]()
    for line in statements_of(source):
        try:
            if name := _apply(config, line):
                ignored[name] = None
        except GramError as error:
            on_fault(error)
    if ignored:
        names = ", ".join(ignored)
        notices.append(
            f"{printable(source.name)}: settings that only tune DAGMan are ignored: {names}"
        )
    return config


def _apply(config: DagConfig, line: SourceLine) -> str:
    """Apply one line. Return the setting's name if it is ignored, and otherwise ""."""
    if not (match := re.fullmatch(r"([\w.]+)\s*=\s*(.*)", line.text, re.ASCII)):
        raise line.error(f"{quoted(line.text)} is not a setting; write NAME = VALUE")
    name, text = match[1].upper().removeprefix("DAGMAN."), match[2].lower()
    field = name.removeprefix("DAGMAN_").lower()
    if name.startswith("DAGMAN_") and field in vars(config):
        default = getattr(DagConfig, field)
        setattr(config, field, _value(line, text, default) if text else default)
    elif name in _REFUSED:
        accepted, hint = _REFUSED[name]
        if text and (accepted is None or _BOOLEANS.get(text) is not accepted):
            raise line.error(f"{quoted(line.text)} is not supported; remove it, and {hint}")
    elif _TUNING.search(name):
        return name
    else:
        raise line.error(
            f"{name} is not a setting of DAGMan, and may change the jobs; "
            "remove it, and put what the jobs need in their submit files"
        )
    return ""


def _value(line: SourceLine, text: str, default: int) -> int:
    if isinstance(default, bool):
        if text not in _BOOLEANS:
            raise line.error(f"{quoted(text)} is invalid here; write true or false")
        return _BOOLEANS[text]
    if not re.fullmatch(r"[0-9]{1,10}", text):
        raise line.error(f"{quoted(text)} is invalid here; write a number, or 0 for no limit")
    return int(text) or NO_LIMIT
