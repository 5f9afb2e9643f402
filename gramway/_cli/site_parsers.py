"""The arguments of the `gramway` commands that concern a site's own folder."""

import argparse
import re
from collections.abc import Callable
from datetime import date
from pathlib import Path

from clients.terminal.command import whole_number
from gramway._cli.job_parsers import Add, add_filters

Group = Callable[[str, str, str], Add]

_GROUPINGS = ("identity", "project", "service", "day", "month", "year")


def add_site_commands(add: Add, group: Group) -> None:
    _add_making(_with_folder(add, "site_commands"))
    _add_request(add)
    purpose = "look into a site's service"
    _add_adapter(_with_folder(group("adapter", purpose, "check ~/site slurm"), "adapter_commands"))
    admin = group("admin", "watch and steer a site of yours", "status ~/site")
    _add_looking(_with_folder(admin, "admin_looking"))
    _add_steering(_with_folder(admin, "admin_steering"))
    _add_backups(_with_folder(admin, "admin_backups"))
    check = _with_folder(admin, "check_commands")("check", "find the first fault of a site", "")
    check.add_argument("--account", help="as which to ask schedulers; by default the first mapped")


_AddAtSite = Callable[[str, str, str], argparse.ArgumentParser]


def _with_folder(add: Add, module: str) -> _AddAtSite:
    def add_at_site(name: str, purpose: str, example: str) -> argparse.ArgumentParser:
        parser = add(name, module, purpose, f"~/site {example}".strip())
        parser.add_argument("folder", metavar="DIR", type=Path, help="the site's folder")
        return parser

    return add_at_site


def _add_making(add: _AddAtSite) -> None:
    init = add("init", "make a site, with its own CA and a first user", "--port 0")
    init.add_argument("--port", type=_port, metavar="N", help="2119; 0 picks a free one")
    init.add_argument(
        "--service",
        action="append",
        default=[],
        metavar="NAME[=ADAPTER]",
        help="offer jobmanager-NAME; the first scheduler is the default service",
    )
    init.add_argument("--shared", action="store_true", help="for many accounts, served by root")
    init.add_argument(
        "--from-globus",
        nargs="?",
        const=Path("/"),
        type=Path,
        metavar="PLACE",
        help="take over this host's GRAM5, or the one whose settings or root folder is PLACE",
    )
    add_user = add("add-user", "issue and map another identity", "ada")
    add_user.add_argument("name", metavar="NAME", help="of letters and digits")
    add_user.add_argument("--account", help="on a shared site, its jobs' account; by default NAME")
    add_user.add_argument(
        "--request",
        type=Path,
        metavar="FILE",
        help="certify the key of this request, and do not make a key at the site",
    )
    renew = add("renew-user", "give a user a certificate for another year", "ada")
    renew.add_argument(
        "name",
        metavar="NAME",
        nargs="?",
        help="the user; by default all whose key the site holds and who have under 30 days left",
    )
    renew.add_argument(
        "--request",
        type=Path,
        metavar="FILE",
        help="certify the key of this request, and not the user's present key",
    )
    remove = add("remove-user", "revoke a user's certificates and remove the mapping", "ada")
    remove.add_argument("name", metavar="NAME", help="the name that add-user was given")
    add("serve", "serve a site, in the foreground", "")
    env = add("env", "print what a shell needs to use a site", "> site.env")
    env.add_argument("--user", default="user", metavar="NAME", help="as made by add-user")


def _add_request(add: Add) -> None:
    purpose = "make your own key, and a request for a site to certify it"
    request = add("request-certificate", "certificate_command", purpose, "--folder ~/lab-key")
    request.add_argument(
        "--folder", type=Path, metavar="DIR", help="where to write both; by default ~/.globus"
    )
    phrase = request.add_mutually_exclusive_group()
    phrase.add_argument(
        "--pass-phrase-stdin", action="store_true", help="read the pass phrase from standard input"
    )
    phrase.add_argument("--no-pass-phrase", action="store_true", help="leave the key unencrypted")


def _add_adapter(add: _AddAtSite) -> None:
    show = add("show", "print the command and scripts that a request would give", "pbs -f job.rsl")
    check = add("check", "run a service through the adapters' contract", "slurm")
    for parser in (show, check):
        parser.add_argument("service", metavar="SERVICE", help="with or without jobmanager-")
    show.add_argument("rsl", metavar="RSL", nargs="?", help="the request itself")
    show.add_argument("-f", dest="file", help="its file; - for standard input")
    check.add_argument("--rsl", default="", help="relations for every job, as '(queue=short)'")
    check.add_argument(
        "--patience",
        type=whole_number,
        default=60,
        metavar="SECONDS",
        help="how long to wait for each step of a job; 60",
    )


def _add_looking(add: _AddAtSite) -> None:
    status = add("status", "show the health of the site and its services", "")
    jobs = add("jobs", "list everybody's jobs", "--state active --identity ada")
    add_filters(jobs)
    jobs.add_argument("--identity", default="", help="only jobs whose identity has this in it")
    jobs.add_argument("--id", default="", help="only jobs with this contact or start of an id")
    job = add("job", "tell the whole story of a job", "7319")
    job.add_argument("job", metavar="JOB", help="its contact, or the first digits of its id")
    usage = add("usage", "sum up what jobs have used", "--by project,month --csv")
    usage.add_argument(
        "--by",
        type=_groupings,
        action="extend",
        metavar="KEY[,KEY]",
        help=f"of {', '.join(_GROUPINGS)}",
    )
    usage.add_argument(
        "--since", type=_day, default="0", metavar="DATE", help="the first day, in UTC"
    )
    usage.add_argument("--until", type=_day, default="9", metavar="DATE", help="the last day")
    forms = usage.add_mutually_exclusive_group()
    forms.add_argument("--csv", action="store_true", help="print the result as CSV")
    for parser in (status, jobs, job, forms):
        parser.add_argument("--json", action="store_true", help="print the result as JSON")
    page = add("page", "print the status page's address, with its token", "")
    page.add_argument("--new", action="store_true", help="change the token first")


def _add_steering(add: _AddAtSite) -> None:
    cancel = add("cancel", "end anybody's jobs", "7319 --why 'it fills the disk'")
    cancel.add_argument(
        "jobs", nargs="*", metavar="JOB", help="its contact, or the first digits of its id"
    )
    cancel.add_argument("--identity", default="", help="all jobs of exactly this one")
    cancel.add_argument("--service", default="", help="all jobs of this one")
    cancel.add_argument("--abandon", action="store_true", help="fail a job that cannot be reached")
    drain = add("drain", "have services take no new jobs", "fork --why 'back at noon'")
    for parser in (cancel, drain):
        parser.add_argument("--why", default="", metavar="TEXT", help="for users to read")
    for parser in (drain, add("reopen", "have drained services take jobs again", "fork")):
        parser.add_argument("services", nargs="*", metavar="SERVICE", help="by default all")
    for name, purpose in [("ban", "refuse all requests of an identity"), ("unban", "lift a ban")]:
        parser = add(name, purpose, "'/O=Example/CN=Full Name'")
        parser.add_argument("identity", metavar="IDENTITY", help="as in the grid-mapfile")
    add("reload", "take up changed settings; jobs run on", "")


def _add_backups(add: _AddAtSite) -> None:
    backup = add("backup", "copy the store, also while the site runs", "jobs.backup")
    backup.add_argument("file", metavar="FILE", help="an earlier backup is replaced")
    restore = add("restore", "replace the store of a stopped site with a backup", "jobs.backup")
    restore.add_argument(
        "file",
        nargs="?",
        metavar="FILE",
        help="by default the copy that the site saved when its store was removed",
    )
    restore.add_argument("--empty", action="store_true", help="start again with no jobs")


def _port(text: str) -> int:
    if whole_number(text) > 65535:
        raise argparse.ArgumentTypeError("give a number up to 65535")
    return int(text)


def _groupings(text: str) -> list[str]:
    if not {*(keys := re.split(r"[,\s]+", text.strip().lower()))} <= {*_GROUPINGS}:
        raise argparse.ArgumentTypeError(f"choose from {', '.join(_GROUPINGS)}")
    return keys


def _day(text: str) -> str:
    try:
        return text if text in ("0", "9") else date.fromisoformat(text.strip()).isoformat()
    except ValueError:
        raise argparse.ArgumentTypeError("write a date as 2031-05-04") from None
