"""The request that a file and the flags of `run` and `submit` produce together."""

import os
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from clients.jobs import requests
from clients.jobs.defaults import FRESH_DIRECTORY, with_defaults
from common.text import decode
from gram.arrays import PLACEHOLDER, lines_in
from gram.attributes import KNOWN_BY_CANONICAL
from gram.errors import Code, GramError
from gram.locations import is_url
from gram.request_text import parse_request
from gramway._cli.staging_flags import (
    check_no_input_is_replaced,
    path_in_task,
    result_names,
    sent_program,
    staged_in,
    staged_out,
)
from rsl.errors import quoted, size
from rsl.printer import unparse
from rsl.tree import (
    Boolean,
    Literal,
    Relation,
    Request,
    Text,
    Value,
    assignment,
    canonical,
    sequence,
)

MAX_EACH_BYTES = 7 << 20  # With the rest of the request, this fits the highest limit of a site.

# The attribute of each flag that has one value.
_ATTRIBUTES = {
    "count": "count",
    "cpus": "cpus",
    "hosts": "host_count",
    "time": "max_wall_time",
    "mem": "host_memory",
    "memory": "max_memory",
    "gpus": "gpus",
    "dir": "directory",
    "queue": "queue",
    "project": "project",
    "qos": "qos",
    "constraint": "constraint",
    "name": "name",
    "mpi": "job_type",
    "storage_token": "storage_token",
    "container": "container_image",
    "retries": "max_retries",
    "checkpoint_code": "checkpoint_exit_code",
    "signal": "warning_signal",
    "max_attempts": "max_attempts",
}
# A flag that sets the first attribute also replaces the others.
_RIVALS = {
    "host_memory": ("max_memory", "min_memory"),
    "max_memory": ("host_memory",),
    "gpus": ("gpu_type",),
}


def check_no_flags(args: Namespace, kind: str, hint: str) -> None:
    """Refuse a program or a flag that describes a job, for a `kind` of file that takes none."""
    allowed = {"site", "index", "explain", "json", "file", "prefix", "no_stdin", "implementation"}
    allowed.add("dry_run")
    if any(value for name, value in vars(args).items() if name not in allowed):
        raise GramError(Code.BAD_RSL, f"{kind} takes no program and no job flags; {hint}")


def command_line_of(args: Namespace) -> list[str]:
    return list(args.command[1:] if args.command[:1] == ["--"] else args.command)


def with_default_flags(args: Namespace, defaults: Namespace, file_request: Request) -> Namespace:
    """Add a site's default flags. Their lists come first, and their other values lose to all."""
    merged, extra = Namespace(**vars(args)), Boolean("&", tuple(extra_relations(args)))

    def is_given(attribute: str) -> bool:
        by_flag = any(
            getattr(args, flag) for flag, name in _ATTRIBUTES.items() if name == attribute
        )
        return by_flag or any(
            requests.has(part, canonical(attribute)) for part in (file_request, extra)
        )

    for flag, value in vars(defaults).items():
        if isinstance(value, list):
            setattr(merged, flag, [*value, *getattr(args, flag)])
        elif flag == "relations":
            wanted = (item for item in extra_relations(defaults) if isinstance(item, Relation))
            kept = [
                item
                for item in wanted
                if not is_given(KNOWN_BY_CANONICAL.get(item.name, item.name))
            ]
            merged.relations = "".join(f"({unparse(item)})" for item in kept) + args.relations
        elif value and not any(map(is_given, [name := _ATTRIBUTES[flag], *_RIVALS.get(name, ())])):
            setattr(merged, flag, value)
    return merged


def build_request(args: Namespace, file_request: Request) -> Boolean:
    """Combine the file's request with the flags, which override its values but extend its lists."""
    base, command_line = _as_single_job(file_request), command_line_of(args)
    is_script = requests.has(base, "script")
    if args.container and not (command_line or args.app or base.operands):
        from gram.containers import DEFAULT_PROGRAM

        command_line = [DEFAULT_PROGRAM]
    if not (command_line or args.app or base.operands):
        raise GramError(Code.EXECUTABLE_NOT_GIVEN, "name a program, as in: gramway run /bin/date")
    if command_line and base.operands and not is_script:
        raise GramError(Code.BAD_EXECUTABLE, "give -f FILE or a program, not both")
    if args.mpi and requests.has(base, "batchsystem"):
        raise GramError(Code.BAD_JOB_TYPE, "a batch script starts its own processes; remove --mpi")
    check_no_input_is_replaced(args.inputs, args.out)
    has_program = command_line and not (args.app or is_script)
    single_values = {
        "executable": _program(command_line[0], args.inputs) if has_program else None,
        "application": args.app,
        **{attribute: getattr(args, flag) for flag, attribute in _ATTRIBUTES.items()},
        "job_type": "mpi" if args.mpi else None,
        "gpus": args.gpus and args.gpus[1],
        "gpu_type": (args.gpus and args.gpus[0]) or None,
        "directory": args.dir and requests.with_predefined_names(args.dir),
        "create_directory": "yes" if args.dir else None,
        "container_image": args.container and _image(args.container),
        "array": args.array,
        "each": args.each and _read_lines(args.each, args.inputs),
        "pack": args.pack,
    }
    given = {name: value for name, value in single_values.items() if value is not None}
    lists: dict[str, list[Value]] = {
        "arguments": list(map(requests.with_predefined_names, command_line[bool(has_program) :])),
        "environment": list(map(_variable, args.env)),
        "modules": [Literal(name) for names in args.module for name in names.split()],
        "setup": list(map(Literal, args.setup)),
        "file_stage_in": staged_in(args.inputs),
        "checkpoint_files": list(map(Literal, args.checkpoint_file)),
        "stage_in_exclude": list(map(Literal, args.exclude)),
        "storage_hosts": list(map(Literal, args.storage_host)),
        "file_stage_out": staged_out(args.out),
        "results": list(map(Literal, result_names(args.out))),
    }
    added = [assignment(name, str(v) if isinstance(v, int) else v) for name, v in given.items()]
    added += [
        assignment(name, *requests.values_of(base, canonical(name)), *values)
        for name, values in lists.items()
        if values
    ]
    replaced = {canonical(rival) for name in given for rival in _RIVALS.get(name, ())}
    kept = (op for op in base.operands if not (isinstance(op, Relation) and op.name in replaced))
    request = Boolean("&", (*kept, *added, *extra_relations(args)), offset=base.offset)
    has_place = (bool(base.operands) and not is_script) or requests.has(request, "directory")
    if (args.inputs or args.out) and not has_place:
        request = requests.extended(request, FRESH_DIRECTORY)
    return with_defaults(request)


def _read_lines(name: str, inputs: list[str]) -> str:
    """Return the lines of `--each` as one text."""
    try:
        with open(0 if name == "-" else name, "rb", closefd=name != "-") as file:
            data = file.read(MAX_EACH_BYTES + 1)
        if len(data) > MAX_EACH_BYTES:
            hint = "split it, or use --array and let each task read its own line"
            raise GramError(Code.TOO_LONG, f"{name} is larger than {size(MAX_EACH_BYTES)}; {hint}")
        lines = lines_in(decode(data, name))
    except OSError as error:
        raise GramError(Code.IO, f"cannot read {name} for --each: {error.strerror}") from None
    if not lines:
        raise GramError(Code.EMPTY_REQUEST, f"{name} has no lines; give one for each task")
    if any(path.startswith(PLACEHOLDER) for path in inputs):
        lines = list(map(path_in_task, lines))
    return "\n".join(lines)


def _as_single_job(request: Request) -> Boolean:
    """Return the request as one job, which may have alternatives for the broker."""
    is_choice = isinstance(request, Boolean) and request.operator == "|"
    return requests.as_one_job(Boolean("&", (request,)) if is_choice else request)


def extra_relations(args: Namespace) -> list[Request]:
    """Return the relations of `-x` and `--dry-run`."""
    dry_run: list[Request] = (
        [assignment("dry_run", "yes")] if getattr(args, "dry_run", False) else []
    )
    if not args.relations.strip():
        return dry_run
    request = requests.as_one_job(parse_request(f"&{args.relations}"))
    return [*map(_without_offsets, request.operands), *dry_run]


def _without_offsets(request: Request) -> Request:
    """Remove the offsets from a flag's relations, since those are not positions in the file."""
    if isinstance(request, Relation):
        return replace(request, offset=None)
    return Boolean(request.operator, tuple(map(_without_offsets, request.operands)))


def _program(path: str, inputs: list[str]) -> Text:
    if not path.startswith(("./", "../")):
        return requests.with_predefined_names(path)
    sent_path = sent_program(path, inputs)  # It then runs beside the other files of its folder.
    return Literal(sent_path) if sent_path else requests.local_url(path)


def _image(name: str) -> Text:
    """As with a program, an absolute path is at the site."""
    if is_url(name) or name.startswith(("/", "~", "$(")):
        return requests.with_predefined_names(name)
    from clients.jobs.images import local_image_url

    return local_image_url(Path(name))


def _variable(text: str) -> Value:
    name, equals, value = text.partition("=")
    if not equals and name not in os.environ:
        raise GramError(Code.BAD_ENVIRONMENT, f"{quoted(name)} is not set here; write NAME=VALUE")
    return sequence(name, value if equals else os.environ[name])
