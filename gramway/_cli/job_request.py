"""The flags of `run` and `submit` that describe a job, and the request that they produce."""

import os
import re
from argparse import REMAINDER, ArgumentTypeError, Namespace
from dataclasses import replace

from clients.jobs import requests
from clients.jobs.defaults import FRESH_DIRECTORY, with_defaults
from gram.errors import Code, GramError
from gram.request_text import parse_request
from gramway._cli.flags import EXPLAIN, INDEX, JSON, flag, number_flag, repeatable, switch
from gramway._cli.staging_flags import result_names, sent_program, staged_in, staged_out
from rsl.errors import quoted
from rsl.tree import Boolean, Literal, Relation, Request, Text, Value, assignment, sequence


def _minutes(text: str) -> str:
    """Parse a time as minutes. `10:00` is refused, since it could mean minutes or hours."""
    text = text.strip().lower()
    if clock := re.fullmatch(r"(\d{1,5}):(\d\d):(\d\d)", text, re.ASCII):
        return f"{int(clock[1]) * 60 + int(clock[2]) + int(clock[3]) / 60:f}"
    if not (match := re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?([smhd]?)(?:(?<=m)in)?", text, re.ASCII)):
        raise ArgumentTypeError("write minutes, or as in 90s, 30m, 2h, 1d or 1:30:00")
    return f"{float(match[1]) * {'s': 1 / 60, 'h': 60, 'd': 1440}.get(match[2], 1):f}"


def _megabytes(text: str) -> str:
    form = r"(\d{1,8}(?:\.\d+)?) ?(?:([mgt])i?b?)?"
    if not (match := re.fullmatch(form, text.strip().lower(), re.ASCII)):
        raise ArgumentTypeError("write megabytes, or as in 500M or 2G")
    return str(max(1, round(float(match[1]) * 1024 ** "mgt".index(match[2] or "m"))))


REQUEST_FLAGS = (
    JSON,
    flag(
        "-f FILE",
        "read the job from FILE: RSL, GT4 XML or an HTCondor submit file; - is standard input",
    ),
    INDEX,
    EXPLAIN,
    number_flag("-n --count N", "the number of processes (default: 1)"),
    number_flag("--hosts N", "the number of hosts for the processes"),
    switch("--mpi", "start the processes with the site's MPI launcher"),
    flag("-q --queue QUEUE", "the scheduler's queue or partition"),
    flag("--project PROJECT", "the project or account to charge"),
    flag("--name NAME", "the job's name in `gramway jobs` and in the scheduler"),
    flag(
        "-t --time TIME",
        "the wall time limit: minutes, or as 90s, 2h, 1d or H:MM:SS",
        type=_minutes,
    ),
    flag(
        "--memory MEMORY", "the memory limit of each process: megabytes, or as 2G", type=_megabytes
    ),
    repeatable(
        "-e --env NAME[=VALUE]",
        "set an environment variable; without VALUE, copy the local one; may be repeated",
    ),
    flag(
        "--dir DIR",
        "the folder to run in, which is created if it is missing "
        "(default: your home at the site, or a new folder with --in or --out)",
    ),
    repeatable(
        "--in FILE",
        "send a file, folder, pattern or URL to the job before it starts; may be repeated",
        dest="inputs",
    ),
    repeatable(
        "--out FILE[=URL]",
        "fetch a file, folder or pattern when the job has ended, or send it to URL; "
        "may be repeated",
    ),
    flag("--app NAME", "run one of the site's applications instead of PROGRAM"),
    flag("-x RSL", "add RSL relations, such as '(gpus=1)'", dest="relations", default=""),
    flag(
        "PROGRAM",
        "the program's path at the site, and its arguments; "
        "a path that starts with ./ or ../ is a local file, which is sent",
        dest="command",
        nargs=REMAINDER,
    ),
)


def check_no_flags(args: Namespace, kind: str, hint: str) -> None:
    """Refuse a program or a flag that describes a job, for a `kind` of file that takes none."""
    allowed = {"site", "index", "explain", "json", "file", "prefix", "no_stdin", "implementation"}
    if any(value for name, value in vars(args).items() if name not in allowed):
        raise GramError(Code.BAD_RSL, f"{kind} takes no program and no job flags; {hint}")


def build_request(args: Namespace, file_request: Request) -> Boolean:
    """Combine the file's request with the flags, which override its values but extend its lists."""
    base = _as_single_job(file_request)
    command_line = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not (command_line or args.app or base.operands):
        raise GramError(Code.EXECUTABLE_NOT_GIVEN, "name a program, as in: gramway run /bin/date")
    if command_line and base.operands:
        raise GramError(Code.BAD_EXECUTABLE, "give -f FILE or a program, not both")
    program = _program(command_line[0], args.inputs) if command_line and not args.app else None
    arguments = command_line if args.app else command_line[1:]
    single_values = {
        "executable": program,
        "application": args.app,
        "count": args.count,
        "host_count": args.hosts,
        "job_type": "mpi" if args.mpi else None,
        "queue": args.queue,
        "project": args.project,
        "name": args.name,
        "max_wall_time": args.time,
        "max_memory": args.memory,
        "directory": args.dir and requests.with_predefined_names(args.dir),
        "create_directory": "yes" if args.dir else None,
    }
    lists: dict[str, list[Value]] = {
        "arguments": list(map(requests.with_predefined_names, arguments)),
        "environment": list(map(_variable, args.env)),
        "file_stage_in": staged_in(args.inputs),
        "file_stage_out": staged_out(args.out),
        "results": list(map(Literal, result_names(args.out))),
    }
    added = [
        assignment(name, str(value) if isinstance(value, int) else value)
        for name, value in single_values.items()
        if value is not None
    ]
    added += [
        assignment(name, *requests.values_of(base, name.replace("_", "")), *values)
        for name, values in lists.items()
        if values
    ]
    request = requests.extended(base, *added, *extra_relations(args))
    has_place = bool(base.operands) or requests.has(request, "directory")
    if (args.inputs or args.out) and not has_place:
        request = requests.extended(request, FRESH_DIRECTORY)
    return with_defaults(request)


def _as_single_job(request: Request) -> Boolean:
    """Return the request as one job, which may have alternatives for the broker."""
    is_choice = isinstance(request, Boolean) and request.operator == "|"
    return requests.as_one_job(Boolean("&", (request,)) if is_choice else request)


def extra_relations(args: Namespace) -> list[Request]:
    """Return the relations of `-x`."""
    if not args.relations.strip():
        return []
    request = requests.as_one_job(parse_request(f"&{args.relations}"))
    return list(map(_without_offsets, request.operands))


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


def _variable(text: str) -> Value:
    name, equals, value = text.partition("=")
    if not equals and name not in os.environ:
        raise GramError(Code.BAD_ENVIRONMENT, f"{quoted(name)} is not set here; write NAME=VALUE")
    return sequence(name, value if equals else os.environ[name])
