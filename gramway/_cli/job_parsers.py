"""The arguments of the `gramway` commands that concern jobs."""

import argparse
import re
from collections.abc import Callable
from typing import Any

from clients.terminal.command import whole_number
from gram.states import Hold, State, hold_named

Add = Callable[[str, str, str, str], argparse.ArgumentParser]

_STEPS = ", ".join(step.word for step in Hold)
_STEP_HELP: dict[str, Any] = {"metavar": "STEP", "help": f"wait before {_STEPS}; by default start"}
_FILE_HELP = "RSL, GT4 XML or an HTCondor submit file; - for standard input"
_JOB_HELP = "its contact, or the first digits of its id"


def add_other_job_commands(add: Add) -> None:
    _add_steering(add)
    _add_files(add)
    _add_workflows(add)
    _add_checks(add)


def add_submitting_commands(add: Add) -> None:
    run = add("run", "submit_commands", "run a program as a job", "-n 4 --in data.txt ./simulate")
    run.usage = "gramway run [OPTION...] (-f FILE | PROGRAM [ARG...])"
    _add_common(run, "by default $GRAMWAY_SITE, or else a private site for this run")
    run.add_argument("-f", dest="file", help=_FILE_HELP)
    run.add_argument("--prefix", action="store_true", help="label each line of a subjob's output")
    run.add_argument("--no-stdin", action="store_true", help="do not pass our stdin on")
    _add_request(run)

    submit = add("submit", "submit_commands", "submit a job and print its contact", "-f job.rsl")
    submit.usage = "gramway submit [OPTION...] (-f FILE | PROGRAM [ARG...])"
    _add_common(submit)
    submit.add_argument("-f", dest="file", help=_FILE_HELP)
    submit.add_argument(
        "--hold", nargs="?", type=_step, const=Hold.START, action="append", **_STEP_HELP
    )
    submit.add_argument(
        "--interactive", action="store_true", help="take stdin from `gramway attach`"
    )
    _add_request(submit)

    rerun = _about(add, "rerun", "submit_commands", "submit a job's request again")
    rerun.add_argument(
        "--send-files", action="store_true", help="send the files of yours that it names"
    )


def _add_request(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    _add_broker(parser)
    flag("-n", "--count", type=whole_number, metavar="N", help="processes")
    flag("--hosts", type=whole_number, metavar="N", help="to spread them over")
    flag("--mpi", action="store_true", help="start them with the site's MPI launcher")
    flag("-q", "--queue", help="of the scheduler")
    flag("--project", help="to charge")
    flag("--name", help="by which it is listed, here and by the scheduler")
    flag("-t", "--time", type=_minutes, help="the most wall time: minutes, 90s, 2h, 1d or H:MM:SS")
    flag("--memory", type=_megabytes, help="the most for each process: megabytes, or as 2G")
    flag(
        "-e",
        "--env",
        action="append",
        default=[],
        metavar="NAME[=VALUE]",
        help="by default as here",
    )
    flag(
        "--dir",
        help="the folder to run in, which is made if need be; "
        "by default home, or with --in or --out a fresh folder",
    )
    flag(
        "--in",
        dest="inputs",
        action="append",
        default=[],
        metavar="FILE",
        help="send a file, folder, pattern or URL first",
    )
    flag(
        "--out",
        action="append",
        default=[],
        metavar="FILE[=URL]",
        help="a file, folder or pattern to fetch when the job has ended, or to send to the URL",
    )
    flag("--app", metavar="NAME", help="one of the site's applications, in place of PROGRAM")
    flag("-x", dest="relations", default="", metavar="RSL", help="more relations, as '(gpus=1)'")
    flag(
        "command",
        nargs=argparse.REMAINDER,
        metavar="PROGRAM",
        help="a path at the site; one that starts with ./ or ../ is sent from here",
    )


def _add_broker(parser: argparse.ArgumentParser, *, can_explain: bool = True) -> None:
    parser.add_argument("--index", metavar="FILE|URL", help="of sites; by default $GRAMWAY_INDEX")
    if can_explain:
        parser.add_argument("--explain", action="store_true", help="why a site is chosen or not")


def _add_workflows(add: Add) -> None:
    info = add("info", "info_command", "show what sites have to offer", "--index sites.txt")
    _add_common(info, "as SITE")
    _add_broker(info, can_explain=False)
    info.add_argument(
        "sites", nargs="*", metavar="SITE", help="by default the index's, or $GRAMWAY_SITE"
    )
    info.add_argument("--ldif", action="store_true", help="print it as LDIF, in GLUE 2.0")
    dag = add("dag", "dag_command", "run a DAGMan workflow, or resume it", "diamond.dag")
    _add_common(dag, "by default $GRAMWAY_SITE, the index, or else a private site", has_json=False)
    _add_broker(dag)
    dag.add_argument("file", metavar="FILE", help="in DAGMan's form")
    dag.add_argument(
        "--max-jobs",
        type=whole_number,
        default=1000,
        metavar="N",
        help="nodes in flight; 1000, and 0 for any number",
    )
    instead = dag.add_mutually_exclusive_group()
    instead.add_argument(
        "--fresh", action="store_true", help="cancel and forget an earlier run first"
    )
    instead.add_argument("--cancel", action="store_true", help="only end the jobs that it has left")
    instead.add_argument(
        "--abandon", action="store_true", help="run again the jobs at a site that has gone"
    )
    instead.add_argument("--dot", action="store_true", help="only print the graph, for Graphviz")


def add_filters(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    flag("--state", action="append", default=[], type=_state, help="may be repeated")
    flag("--failed", action="store_true", help="only jobs that are FAILED or exited non-zero")
    flag("--service", default="", help="only jobs of this one")
    flag("--name", default="", help="only jobs with this one")
    flag("-n", dest="most", type=_positive, metavar="N", help="only the newest N")


def _add_checks(add: Add) -> None:
    check = add(
        "check", "check_commands", "find what keeps your jobs from a site", "gk.example.org"
    )
    check.add_argument("site", nargs="?", metavar="SITE", help="by default $GRAMWAY_SITE")
    check.add_argument(
        "-x",
        dest="relations",
        default="",
        metavar="RSL",
        help="for the test job, as '(queue=short)'",
    )
    check.add_argument(
        "--patience",
        type=whole_number,
        default=120,
        metavar="SECONDS",
        help="for the test job; 120",
    )
    rsl = add(
        "rsl",
        "rsl_command",
        "check a job's file, and print it as RSL",
        "-D HOME=/home/ada job.rsl",
    )
    rsl.add_argument("file", metavar="FILE", help="- for standard input")
    rsl.add_argument("--json", action="store_true", help="print the tree as JSON")
    rsl.add_argument(
        "-D",
        dest="symbols",
        metavar="NAME=VALUE",
        type=_definition,
        action="append",
        default=[],
        help="define a variable",
    )


def _add_steering(add: Add) -> None:
    jobs = add("jobs", "job_commands", "list your jobs", "--state active")
    _add_common(jobs)
    add_filters(jobs)
    wait = add(
        "wait",
        "fetch_commands",
        "wait for jobs, fetch their results, and exit with their status",
        '"$job" 7319',
    )
    fetch = add("fetch", "fetch_commands", "fetch the results of jobs that have ended", "--all")
    cancel = add("cancel", "job_commands", "end jobs", '"$job" 7319')
    for parser, which in [
        (wait, "have not ended, or have files waiting"),
        (fetch, "have files waiting"),
        (cancel, "have not ended"),
    ]:
        _add_common(parser)
        parser.add_argument("jobs", nargs="*", metavar="JOB", help=_JOB_HELP)
        parser.add_argument("--all", action="store_true", help=f"all of your jobs that {which}")
    fetch.add_argument(
        "--to",
        metavar="DIR",
        help="the folder for them; by default the one that you submitted from",
    )
    purposes = {
        "status": "show a job's state and history",
        "release": "let a held job go on",
        "suspend": "stop a running job for now",
        "resume": "continue a suspended job",
        "retry": "send again the results that a job could not stage out",
        "clean": "end a job, and delete what the site keeps of its files",
    }
    for name, purpose in purposes.items():
        _about(add, name, "job_commands", purpose)
    hold = _about(add, "hold", "job_commands", "make a job wait before a step")
    hold.add_argument("--before", type=_step, default=Hold.START, **_STEP_HELP)
    priority = _about(add, "priority", "job_commands", "change a job's priority", "10")
    priority.add_argument("priority", type=int, metavar="NUMBER", help="the higher goes first")
    output = _about(
        add, "add-output", "job_commands", "stage one more file out", "a.dat file:/data/a"
    )
    output.add_argument("path", metavar="PATH", help="in the job's directory")
    output.add_argument("url", metavar="URL", help="where it is to go")


def _add_files(add: Add) -> None:
    ls = _about(add, "ls", "file_commands", "list the files in a job's directory")
    ls.add_argument("path", nargs="?", default=".", metavar="PATH", help="a folder in it")
    ls.add_argument("-l", dest="long", action="store_true", help="with sizes and times")
    get = _about(add, "get", "file_commands", "fetch a job's file", "state.ckpt", has_json=False)
    get.add_argument("remote", metavar="REMOTE", help="a file, or a folder with / at its end")
    get.add_argument("local", nargs="?", metavar="LOCAL", help="by default its name; - for stdout")
    put = _about(add, "put", "file_commands", "send a job a file", "stop.txt", has_json=False)
    put.add_argument("local", metavar="LOCAL", help="- for standard input")
    put.add_argument("remote", nargs="?", default=".", metavar="REMOTE", help="by default its name")
    logs = _about(
        add, "logs", "file_commands", "show a job's output, or a file", "-f", has_json=False
    )
    logs.add_argument("path", nargs="?", metavar="FILE", help="by default its stdout and stderr")
    logs.add_argument("-f", "--follow", action="store_true", help="go on until the job ends")
    logs.add_argument("-n", dest="lines", type=whole_number, metavar="N", help="the last N lines")
    cache = add("cache", "cache_command", "list or clear your files in a site's cache", "clear")
    _add_common(cache)
    cache.add_argument(
        "action", nargs="?", choices=["list", "clear"], default="list", help="by default list"
    )
    cache.add_argument("url", nargs="?", metavar="URL", help="by default all that were fetched")
    cache.add_argument("--folder", metavar="DIR", help="a cache that jobs named with gass_cache")
    attach = _about(add, "attach", "file_commands", "join a job's stdin and output", has_json=False)
    attach.add_argument(
        "-n", dest="lines", type=whole_number, metavar="N", help="the last N lines first"
    )
    attach.add_argument("--no-stdin", action="store_true", help="only watch")


def _about(
    add: Add, name: str, module: str, purpose: str, example: str = "", *, has_json: bool = True
) -> argparse.ArgumentParser:
    parser = add(name, module, purpose, f'"$job" {example}'.strip())
    _add_common(parser, has_json=has_json)
    parser.add_argument("job", metavar="JOB", help=_JOB_HELP)
    return parser


def _add_common(
    parser: argparse.ArgumentParser,
    site: str = "by default $GRAMWAY_SITE",
    *,
    has_json: bool = True,
) -> None:
    parser.add_argument("-r", dest="site", help=site)
    if has_json:
        parser.add_argument("--json", action="store_true", help="print the result as JSON")


def _positive(text: str) -> int:
    if not (number := whole_number(text)):
        raise argparse.ArgumentTypeError("give 1 or more")
    return number


def _step(text: str) -> Hold:
    if (step := hold_named(text)) is None:
        raise argparse.ArgumentTypeError(
            f"choose from {_STEPS}; before a program, write --hold start"
        )
    return step


def _state(text: str) -> str:
    name = {"RUNNING": "ACTIVE"}.get(name := text.strip().upper().replace("-", "_"), name)
    if name not in State.__members__:
        raise argparse.ArgumentTypeError(f"choose from {', '.join(State.__members__).lower()}")
    return name


def _minutes(text: str) -> str:
    """`10:00` is minutes to some and hours to others, so it is not taken."""
    if clock := re.fullmatch(r"(\d{1,5}):(\d\d):(\d\d)", text := text.strip().lower(), re.ASCII):
        return f"{int(clock[1]) * 60 + int(clock[2]) + int(clock[3]) / 60:f}"
    if not (found := re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?([smhd]?)(?:(?<=m)in)?", text, re.ASCII)):
        raise argparse.ArgumentTypeError("write minutes, or as in 90s, 30m, 2h, 1d or 1:30:00")
    return f"{float(found[1]) * {'s': 1 / 60, 'h': 60, 'd': 1440}.get(found[2], 1):f}"


def _megabytes(text: str) -> str:
    form = r"(\d{1,8}(?:\.\d+)?) ?(?:([mgt])i?b?)?"
    if not (found := re.fullmatch(form, text.strip().lower(), re.ASCII)):
        raise argparse.ArgumentTypeError("write megabytes, or as in 500M or 2G")
    return str(max(1, round(float(found[1]) * 1024 ** "mgt".index(found[2] or "m"))))


def _definition(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise argparse.ArgumentTypeError("write NAME=VALUE")
    return name, value
