"""The attributes that a request may have, and the reading of their values."""

import re
from collections.abc import Iterable, Iterator
from typing import NoReturn

from gram.errors import Code, GramError
from rsl.errors import choice_hint, did_you_mean, quoted
from rsl.tree import Boolean, Literal, Relation, Request, Sequence, Value, canonical

# Each attribute, with the error code for an invalid value.
ATTRIBUTES = {
    "application": Code.BAD_EXECUTABLE,
    "arguments": Code.BAD_ARGUMENTS,
    "array": Code.BAD_OTHER_ATTRIBUTE,
    "barrier": Code.BAD_OTHER_ATTRIBUTE,
    "batch_append": Code.BAD_STDOUT,
    "batch_stderr": Code.BAD_STDERR,
    "batch_stdout": Code.BAD_STDOUT,
    "batch_system": Code.BAD_OTHER_ATTRIBUTE,
    "checkpoint_exit_code": Code.BAD_OTHER_ATTRIBUTE,
    "checkpoint_files": Code.BAD_OTHER_ATTRIBUTE,
    "condor_submit": Code.BAD_OTHER_ATTRIBUTE,
    "constraint": Code.BAD_OTHER_ATTRIBUTE,
    "container_image": Code.BAD_OTHER_ATTRIBUTE,
    "count": Code.BAD_COUNT,
    "count_per_host": Code.BAD_OTHER_ATTRIBUTE,
    "cpus": Code.BAD_OTHER_ATTRIBUTE,
    "create_directory": Code.BAD_DIRECTORY,
    "depends_on": Code.BAD_OTHER_ATTRIBUTE,
    "directory": Code.BAD_DIRECTORY,
    "dry_run": Code.BAD_DRY_RUN,
    "each": Code.BAD_OTHER_ATTRIBUTE,
    "email_address": Code.BAD_OTHER_ATTRIBUTE,
    "email_on_abort": Code.BAD_OTHER_ATTRIBUTE,
    "email_on_execution": Code.BAD_OTHER_ATTRIBUTE,
    "email_on_suspend": Code.BAD_OTHER_ATTRIBUTE,
    "email_on_termination": Code.BAD_OTHER_ATTRIBUTE,
    "environment": Code.BAD_ENVIRONMENT,
    "executable": Code.BAD_EXECUTABLE,
    "executable_checksum": Code.BAD_EXECUTABLE,
    "expiration": Code.BAD_OTHER_ATTRIBUTE,
    "file_clean_up": Code.BAD_FILE_CLEAN_UP,
    "file_stage_in": Code.BAD_FILE_STAGE_IN,
    "file_stage_in_shared": Code.BAD_FILE_STAGE_IN_SHARED,
    "file_stage_out": Code.BAD_FILE_STAGE_OUT,
    "file_sync_out": Code.BAD_FILE_STAGE_OUT,
    "gass_cache": Code.BAD_GASS_CACHE,
    "gpu_type": Code.BAD_OTHER_ATTRIBUTE,
    "gpus": Code.BAD_OTHER_ATTRIBUTE,
    "gram_my_job": Code.BAD_GRAM_MY_JOB,
    "hold_state": Code.BAD_OTHER_ATTRIBUTE,
    "host_count": Code.BAD_HOST_COUNT,
    "host_memory": Code.BAD_OTHER_ATTRIBUTE,
    "interactive": Code.BAD_STDIN,
    "job_ad": Code.BAD_OTHER_ATTRIBUTE,
    "job_type": Code.BAD_JOB_TYPE,
    "lease": Code.BAD_OTHER_ATTRIBUTE,
    "library_path": Code.BAD_OTHER_ATTRIBUTE,
    "licenses": Code.BAD_OTHER_ATTRIBUTE,
    "log_level": Code.BAD_OTHER_ATTRIBUTE,
    "log_pattern": Code.BAD_OTHER_ATTRIBUTE,
    "login_environment": Code.BAD_OTHER_ATTRIBUTE,
    "max_attempts": Code.BAD_OTHER_ATTRIBUTE,
    "max_cpu_time": Code.BAD_MAX_CPU_TIME,
    "max_memory": Code.BAD_MAX_MEMORY,
    "max_retries": Code.BAD_OTHER_ATTRIBUTE,
    "max_time": Code.BAD_MAX_TIME,
    "max_wall_time": Code.BAD_MAX_WALL_TIME,
    "min_disk": Code.BAD_OTHER_ATTRIBUTE,
    "min_memory": Code.BAD_MIN_MEMORY,
    "modules": Code.BAD_OTHER_ATTRIBUTE,
    "name": Code.BAD_OTHER_ATTRIBUTE,
    "on_exit_hold": Code.BAD_OTHER_ATTRIBUTE,
    "on_exit_remove": Code.BAD_OTHER_ATTRIBUTE,
    "pack": Code.BAD_OTHER_ATTRIBUTE,
    "pbs_stagein": Code.BAD_OTHER_ATTRIBUTE,
    "pbs_stageout": Code.BAD_OTHER_ATTRIBUTE,
    "pbs_stderr": Code.BAD_OTHER_ATTRIBUTE,
    "pbs_stdout": Code.BAD_OTHER_ATTRIBUTE,
    "periodic_hold": Code.BAD_OTHER_ATTRIBUTE,
    "periodic_release": Code.BAD_OTHER_ATTRIBUTE,
    "periodic_remove": Code.BAD_OTHER_ATTRIBUTE,
    "priority": Code.BAD_OTHER_ATTRIBUTE,
    "project": Code.BAD_PROJECT,
    "proxy_timeout": Code.BAD_PROXY_TIMEOUT,
    "qos": Code.BAD_OTHER_ATTRIBUTE,
    "queue": Code.BAD_QUEUE,
    "remote_io_url": Code.BAD_REMOTE_IO_URL,
    "requeue": Code.BAD_OTHER_ATTRIBUTE,
    "require_queue": Code.BAD_QUEUE,
    "reservation": Code.BAD_OTHER_ATTRIBUTE,
    "restart": Code.BAD_RESTART,
    "restart_contacts": Code.BAD_OTHER_ATTRIBUTE,
    "results": Code.BAD_FILE_STAGE_OUT,
    "retry_until": Code.BAD_OTHER_ATTRIBUTE,
    "rsl_substitution": Code.BAD_RSL,
    "runs_after": Code.BAD_OTHER_ATTRIBUTE,
    "save_job_description": Code.BAD_OTHER_ATTRIBUTE,
    "save_state": Code.SAVE_STATE_NOT_YES_OR_NO,
    "scheduler_options": Code.BAD_OTHER_ATTRIBUTE,
    "scratch_dir": Code.BAD_SCRATCH_DIR,
    "script": Code.BAD_EXECUTABLE,
    "setup": Code.BAD_OTHER_ATTRIBUTE,
    "stage_in_exclude": Code.BAD_FILE_STAGE_IN,
    "stage_with_proxy": Code.BAD_OTHER_ATTRIBUTE,
    "start_time": Code.BAD_OTHER_ATTRIBUTE,
    "stderr": Code.BAD_STDERR,
    "stderr_position": Code.BAD_STDERR_POSITION,
    "stdin": Code.BAD_STDIN,
    "stdin_checksum": Code.BAD_STDIN,
    "stdout": Code.BAD_STDOUT,
    "stdout_position": Code.BAD_STDOUT_POSITION,
    "storage_hosts": Code.BAD_OTHER_ATTRIBUTE,
    "storage_token": Code.BAD_OTHER_ATTRIBUTE,
    "subjob": Code.BAD_OTHER_ATTRIBUTE,
    "success_exit_code": Code.BAD_OTHER_ATTRIBUTE,
    "two_phase": Code.BAD_TWO_PHASE,
    "username": Code.BAD_USERNAME,
    "warning_signal": Code.BAD_OTHER_ATTRIBUTE,
    "xcount": Code.BAD_OTHER_ATTRIBUTE,
}

# Globus uses a different code for these when they have a list or several values in place of one.
_NOT_ONE_VALUE = {
    "count": Code.COUNT_NOT_A_NUMBER,
    "gass_cache": Code.MALFORMED_GASS_CACHE,
    "gram_my_job": Code.MALFORMED_GRAM_MY_JOB,
    "job_type": Code.MALFORMED_JOB_TYPE,
    "save_state": Code.BAD_SAVE_STATE,
}

# A service accepts these only if its adapter supports them.
SCHEDULER_ATTRIBUTES = frozenset(
    {"host_count", "queue", "project", "reservation", "priority", "start_time", "requeue"}
    | {"min_memory", "gpus", "gpu_type", "min_disk", "licenses", "qos", "constraint"}
    | {"condor_submit"}
    | {name for name in ATTRIBUTES if name.startswith(("email_", "pbs_"))}
)

# A co-allocator removes these from a multi-request, so no site sees them.
SUBJOB_ATTRIBUTES = (
    "resource_manager_contact",
    "resource_manager_name",
    "label",
    "subjob_start_type",
    "subjob_comms_type",
)
BARRIER_ATTRIBUTES = ("barrier_timeout", "loose_timeout")
_MULTI_ONLY = (*SUBJOB_ATTRIBUTES, *BARRIER_ATTRIBUTES)

_SLURM_NAMES = {"partition": "queue", "account": "project", "nodes": "host_count"}

KNOWN_BY_CANONICAL = {canonical(name): name for name in ATTRIBUTES}


class Attributes:
    """The relations of an evaluated request, by name. If one is repeated, the last one is used."""

    def __init__(self, request: Request, added: Iterable[str] = ()) -> None:
        """`added` has the names of the extra attributes that a service defines."""
        if isinstance(request, Relation):
            message = 'a request starts with "&", as in &(executable=/bin/date)'
            raise GramError(Code.BAD_RSL, message, request.offset)
        extra = {canonical(name): name for name in added}
        known = extra | KNOWN_BY_CANONICAL if extra else KNOWN_BY_CANONICAL
        self._relations = {
            _known_name(relation, known): relation for relation in _flat_relations(request)
        }
        self.added = [name for name in self._relations if name not in ATTRIBUTES]

    def __iter__(self) -> Iterator[str]:
        return iter(self._relations)

    def __contains__(self, name: str) -> bool:
        return name in self._relations

    def refuse(self, name: str, problem: object, code: Code | None = None) -> NoReturn:
        """Raise a `GramError` whose message is the attribute's name followed by `problem`."""
        offset = self._relations[name].offset if name in self else None
        code = code or ATTRIBUTES.get(name, Code.BAD_OTHER_ATTRIBUTE)
        raise GramError(code, f"{name} {problem}", offset, attribute=name)

    def values(self, name: str) -> tuple[Value, ...]:
        return self._relations[name].values if name in self else ()

    def texts(self, name: str) -> list[str]:
        if (texts := plain_texts(self.values(name))) is None:
            problem = "takes no parentheses among its values; put such text in quotes"
            self.refuse(name, problem, _NOT_ONE_VALUE.get(name))
        return texts

    def text(self, name: str) -> str | None:
        match self.texts(name):
            case []:
                return None
            case [""]:
                self.refuse(name, "is empty; give it a value or leave it out")
            case [text]:
                return text
        problem = "takes one value; put a value that has spaces in quotes"
        self.refuse(name, problem, _NOT_ONE_VALUE.get(name))

    def pairs(self, name: str, example: str) -> list[tuple[str, str]]:
        pairs = []
        for value in self.values(name):
            match value:
                case Sequence((Literal(first), Literal(second))):
                    pairs.append((first, second))
                case _:
                    self.refuse(name, f"takes pairs, as in ({name}={example})")
        return pairs

    def choice(self, name: str, *choices: str) -> str | None:
        if (text := self.text(name)) is None:
            return None
        if text.strip().lower() not in choices:
            self.refuse(name, f"cannot be {quoted(text)}{choice_hint(text, choices)}")
        return text.strip().lower()

    def flag(self, name: str) -> bool:
        return self.choice(name, "yes", "no", "true", "false") in ("yes", "true")

    def whole_number(self, name: str, minimum: int = 0, code: Code | None = None) -> int | None:
        """Return an integer value. `code` is GRAM's own code, if any, for a non-numeric value."""
        if (text := self.text(name)) is None:
            return None
        if not re.fullmatch(r"\s*[-+]?[0-9]{1,9}\s*", text):
            is_size = name.endswith(("memory", "disk"))
            unit = "megabytes, with no unit" if is_size else "up to 9 digits"
            self.refuse(name, f"is {quoted(text)}; give a whole number of {unit}", code)
        if (number := int(text.strip())) < minimum:  # `int` skips fewer kinds of space.
            self.refuse(name, f"is {number}; give {minimum} or more")
        return number

    def minutes_as_seconds(self, name: str) -> float | None:
        """Return a time limit in seconds, or None if it is missing or 0, which means no limit."""
        if (text := self.text(name)) is None:
            return None
        if not re.fullmatch(r"\s*(?:[0-9]{1,7}(?:\.[0-9]*)?|\.[0-9]+)\s*", text):
            self.refuse(name, f"is {quoted(text)}; give a number of minutes, such as 90 or 0.5")
        return float(text.strip()) * 60 or None


def plain_texts(values: tuple[Value, ...]) -> list[str] | None:
    """Return the text of each value, or None if any value is a sequence."""
    texts = [value.text for value in values if isinstance(value, Literal)]
    return texts if len(texts) == len(values) else None


def _flat_relations(request: Request) -> Iterator[Relation]:
    """Yield the relations of a request. Refuse any operator other than `&` and `=`."""
    match request:
        case Relation(operator="="):
            yield request
            return
        case Boolean("&", operands):
            for operand in operands:
                yield from _flat_relations(operand)
            return
        case Boolean("+"):
            problem = 'one job is expected here, not a "+" of several jobs; give just one'
        case Boolean():
            problem = (
                'a site cannot choose between the alternatives of a "|"; keep only one, '
                "or write +(...) around the request to have them tried in turn"
            )
        case Relation():
            problem = f'a site takes only "=", not "{request.operator}"; give an exact value'
    raise GramError(Code.BAD_RSL, problem, request.offset)


def _known_name(relation: Relation, known: dict[str, str]) -> str:
    if relation.name not in known:
        intended = _SLURM_NAMES.get(relation.name, relation.attribute)
        hint = did_you_mean(intended, [*known.values(), *_MULTI_ONLY]) or "; remove it"
        if relation.name in map(canonical, _MULTI_ONLY):
            hint = "; it belongs in a multi-request, which is written +(&...)(&...)"
        message = f"unknown attribute {quoted(relation.attribute)}{hint}"
        raise GramError(Code.UNKNOWN_ATTRIBUTE, message, relation.offset)
    return known[relation.name]
