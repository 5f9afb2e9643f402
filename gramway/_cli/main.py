"""The table of `gramway` commands, and the code that parses a command line and runs one.

To add a command, add a row to `COMMANDS`, and write its code in the module of `commands` that the
row names: a function with the last word of the command's name, under `@command` or its variants.
Only the chosen command's module is imported, since importing all takes longer than a short job.
"""

import importlib
import os
from argparse import SUPPRESS, ArgumentParser, RawDescriptionHelpFormatter
from typing import NoReturn

from clients.terminal.command import entry_point, print_error
from gatekeeper.errors import SiteError
from gram import VERSION
from rsl.errors import quoted

# Under each heading of `--help`, the rows hold a command's name, its module and its summary.
# A row with no module is a parent of other commands.
COMMANDS = {
    "Run jobs": [
        ("run", "submit", "run a program as a job, show its output and wait for it"),
        ("submit", "submit", "submit a job and print its contact"),
        ("rerun", "submit", "submit an earlier job's request again"),
    ],
    "Follow and control jobs": [
        ("jobs", "status", "list your jobs"),
        ("status", "status", "show a job's state and history"),
        ("wait", "fetch", "wait for jobs, fetch results, exit with their status"),
        ("cancel", "control", "cancel jobs"),
        ("hold", "control", "make a job wait before a step"),
        ("release", "control", "let a held job continue"),
        ("suspend", "control", "pause a running job"),
        ("resume", "control", "continue a suspended job"),
        ("priority", "control", "change a job's priority"),
        ("clean", "control", "cancel a job, and delete the files that the site keeps"),
    ],
    "Files and output": [
        ("logs", "files", "show a job's output, or one of its files"),
        ("attach", "files", "connect your terminal to a job's stdin and output"),
        ("fetch", "fetch", "download the results of jobs that have ended"),
        ("ls", "files", "list the files in a job's directory"),
        ("get", "files", "download a file or folder from a job's directory"),
        ("put", "files", "upload a file to a job's directory"),
        ("add-output", "control", "add a file to those that a job stages out"),
        ("retry", "control", "retry a job's failed stage-out"),
        ("renew", "control", "give a job a new proxy, or a new token for storage"),
        ("cache", "cache", "list or clear your files in a site's cache"),
    ],
    "Workflows": [("dag", "dag", "run a DAGMan workflow, or resume it")],
    "Check and inspect": [
        ("check", "check", "test each step of running a job at a site"),
        ("info", "info", "show the services, queues and free slots of sites"),
        ("rsl", "rsl", "check a job description's syntax, and print it as RSL"),
    ],
    "Set up your account": [
        ("login", "login", "log in to a site, with a browser or by SSH"),
        ("logout", "login", "end the login to a site; its jobs keep running"),
        ("whoami", "login", "show your identity, groups and account at a site"),
        ("allow-audience", "login", "let a site see your tokens that are also valid elsewhere"),
        ("request-certificate", "request_certificate", "make a key and a certificate request"),
        ("completion", "completion", "print a shell script that completes these commands"),
    ],
    "Run a site": [
        ("init", "init", "create a site, with its own CA and a first user"),
        ("serve", "serve", "run a site in the foreground"),
        ("env", "users", "print the environment variables for using a site"),
        ("add-user", "users", "issue a certificate to a new user, and map the user"),
        ("renew-user", "users", "renew a user's certificate for another year"),
        ("remove-user", "users", "revoke a user's certificates and remove the mapping"),
        ("admin", "", "monitor and control a site that you run"),
        ("adapter", "", "inspect and test a service's scheduler adapter"),
    ],
    "Monitor the site": [
        ("admin status", "admin.monitor", "show the health of the site and its services"),
        ("admin jobs", "admin.monitor", "list the jobs of all users"),
        ("admin job", "admin.monitor", "show a job's details, history and audit records"),
        ("admin usage", "admin.monitor", "show the total resources that jobs have used"),
        ("admin page", "admin.monitor", "print the status page's address, with its token"),
        ("admin explain", "admin.mapping", "show how a token, proxy or identity would be mapped"),
        ("admin leases", "admin.mapping", "list the pools, and who holds each account"),
        ("admin check", "admin.monitor", "check the site's set-up, and stop at the first error"),
    ],
    "Control jobs, services and users": [
        ("admin cancel", "admin.control", "cancel the jobs of any user"),
        ("admin drain", "admin.control", "make services refuse new jobs"),
        ("admin reopen", "admin.control", "make drained services accept jobs again"),
        ("admin ban", "admin.control", "refuse all requests from an identity"),
        ("admin unban", "admin.control", "remove an identity from the ban list"),
        ("admin lease", "admin.mapping", "give a pool's account and its files to an identity"),
        ("admin end-lease", "admin.mapping", "empty a pool's account, so that it can be leased"),
        ("admin reload", "admin.control", "apply changed settings; jobs keep running"),
    ],
    "Back up and restore": [
        ("admin backup", "admin.backup", "copy the job store, even while the site runs"),
        ("admin restore", "admin.backup", "replace a stopped site's job store with a backup"),
    ],
    "Commands": [
        ("adapter show", "adapter", "print the command and scripts that a request would produce"),
        ("adapter check", "adapter", "test that a service keeps the adapter contract"),
    ],
}
_PARENT_EXAMPLES = {
    "": "run /bin/echo hello",
    "admin": "status ~/site",
    "adapter": "check ~/site slurm",
}

# These are for suggestions.
_SYNONYMS = {"list": "jobs", "queue": "jobs", "kill": "cancel", "--input": "--in"}

main = entry_point("gramway._cli.main:dispatch")


def dispatch(arguments: list[str]) -> int:
    """Run the command that the arguments name, and return its exit status."""
    args, unknown = build_parser(arguments).parse_known_args(arguments)
    parser = vars(args).pop("parser")  # The command's own parser shows the usage that helps.
    if unknown:
        _reject_unknown_flags(parser, unknown, takes_script=arguments[0] in ("run", "submit"))
    if getattr(args, "index", None):  # The index's site names then work wherever a contact is read.
        os.environ["GRAMWAY_INDEX"] = args.index
    try:
        return int(args.implementation(args) or 0)
    except SiteError as error:
        print_error(f"gramway: {error}")
        return 1


def build_parser(arguments: list[str] | None = None) -> ArgumentParser:
    """Return a parser for these arguments, or with none for every command, as completion needs."""
    parser = ArgumentParser("gramway", allow_abbrev=False)
    _fill_parser(parser, "", "", "run jobs at grid sites, or run a site of your own", arguments)
    return parser


def _fill_parser(
    parser: ArgumentParser, name: str, module: str, summary: str, arguments: list[str] | None
) -> None:
    """Give a command's parser its help, and its flags or its sub-commands.

    `arguments` are those after the command's name. If they are None, all sub-commands are added.
    """
    parser.add_argument("--version", action="version", version=f"gramway {VERSION}")
    if module:
        function = name.split()[-1].replace("-", "_")
        spec = getattr(importlib.import_module(f"gramway._cli.commands.{module}"), function)
        parser.set_defaults(implementation=spec.function, parser=parser)
        parser.usage, example = spec.usage, spec.example
        for add_flag in spec.flags:
            add_flag(parser)
    else:
        parser.usage, example = f"{parser.prog} COMMAND [ARG...]", _PARENT_EXAMPLES[name]
        _add_subcommands(parser, name, arguments)
    parser.description = f"{summary[0].upper()}{summary[1:]}."
    parser.epilog = f"example:\n  {parser.prog} {example}"
    parser.formatter_class = RawDescriptionHelpFormatter


def _add_subcommands(parser: ArgumentParser, parent: str, arguments: list[str] | None) -> None:
    """List the parent's commands in its help, and add a parser for the chosen one, or for all."""
    rows = {
        row[0].split()[-1]: (heading, *row)
        for heading, group in COMMANDS.items()
        for row in group
        if row[0].rpartition(" ")[0] == parent
    }
    if arguments and arguments[0] not in (*rows, "-h", "--help", "--version"):
        _reject_unknown_command(parser, arguments[0], list(rows))
    # The headings replace argparse's own list, but completion skips whatever has no help.
    text = None if arguments is None else SUPPRESS
    subparsers = parser.add_subparsers(
        prog=parser.prog, metavar="COMMAND", required=True, help=text
    )
    width, listings = max(map(len, rows)), dict[str, list[str]]()
    for word, (heading, name, module, summary) in rows.items():
        listings.setdefault(heading, []).append(f"{word:{width}}  {summary}")
        if arguments is None or arguments[:1] == [word]:
            subparser = subparsers.add_parser(word, help=summary, allow_abbrev=False)
            _fill_parser(subparser, name, module, summary, arguments and arguments[1:])
    for heading, lines in listings.items():
        parser.add_argument_group(heading, "\n".join(lines))


def _reject_unknown_flags(
    parser: ArgumentParser, words: list[str], *, takes_script: bool
) -> NoReturn:
    from difflib import get_close_matches

    word = words[0].partition("=")[0]
    names = [name[2:] for name in parser._option_string_actions if name.startswith("--")]
    names = [name for name in names if name.startswith("no-") == word.startswith("--no")]
    wanted = _SYNONYMS.get(word, word).removeprefix("--")
    matches = get_close_matches(wanted, names, 1, cutoff=0.65) if word.startswith("--") else []
    hints = [f"did you mean --{name}?" for name in matches]
    if takes_script and word not in _SYNONYMS:
        start = "If not, write" if hints else "write"
        hints.append(f"{start} a scheduler's own option as a directive in a batch script")
    hint = f"; {' '.join(hints)}" if hints else ""
    parser.error(f"unrecognized arguments: {' '.join(words)}{hint}")


def _reject_unknown_command(parser: ArgumentParser, word: str, names: list[str]) -> NoReturn:
    from difflib import get_close_matches

    matches = get_close_matches(_SYNONYMS.get(word.lower(), word.lower()), names, 1)
    hint = f'did you mean "{matches[0]}"?' if matches else f"see {parser.prog} --help"
    parser.error(f"unknown command {quoted(word)}; {hint}")
