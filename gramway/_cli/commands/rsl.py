"""The `gramway rsl` command, which checks a job description and prints it as RSL."""

import json
import re
from argparse import ArgumentTypeError, Namespace

from clients.terminal.command import print_error
from gram.errors import GramError
from gram.request_text import contact_in, is_submit_file, is_xml, parse
from gram.substitutions import GASS_URL, SCRATCH, placeholder_variables
from gramway._cli.flags import command, flag, repeatable, switch
from gramway._cli.job_file import is_script
from rsl.errors import RslError, printable
from rsl.evaluate import evaluate
from rsl.printer import as_json, pretty
from rsl.source import SourceText
from rsl.tree import Request


def _definition(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise ArgumentTypeError("write NAME=VALUE")
    return name, value


@command(
    "-D HOME=/home/ada job.rsl",
    flag("FILE", "a batch script, RSL, GT4 XML or an HTCondor submit file; - is standard input"),
    switch("--json", "print the request's syntax tree as JSON"),
    repeatable(
        "-D NAME=VALUE", "define an RSL variable; may be repeated", dest="symbols", type=_definition
    ),
)
def rsl(args: Namespace) -> int:
    source, symbols = SourceText.read(args.file), dict(args.symbols)
    is_translated = is_script(source.text) or is_submit_file(source.text) or is_xml(source.text)
    try:
        requests = _requests(source)
        if args.json or symbols or not is_translated:
            # The translator wrote these variables, not the user, so they stay unexpanded.
            unexpanded = {
                name: f"$({name})"
                for name in (*placeholder_variables(), GASS_URL, SCRATCH)
                if is_translated
            }
            requests = [evaluate(request, unexpanded | symbols) for request in requests]
    except (RslError, GramError) as error:
        if isinstance(error, GramError) and error.offset is None:
            raise
        print_error(source.locate(error, error.offset))
        return 1
    texts = (json.dumps(as_json(request)) if args.json else pretty(request) for request in requests)
    print(*texts, sep="\n" if args.json else "\n\n")
    return 0


def _requests(source: SourceText) -> list[Request]:
    """Return the file's requests, and print a note on what their RSL does not show."""
    if is_script(source.text):
        from clients.batch_scripts.reader import read_script

        return [read_script(source, print_error).request]
    if is_submit_file(source.text):
        from gramway._cli.commands.submit_files import bulk_requests_in

        bulk_requests = bulk_requests_in(source, cluster=1, checks_files=False)
        if re.search(r"(?im)^\s*(requirements|rank)\s*=", source.text):
            print_error(f"{source.name}: Requirements and Rank have no RSL; they choose the site")
        sites = [bulk.site for bulk in bulk_requests]
        requests: list[Request] = [bulk.broker_request.full_request for bulk in bulk_requests]
    else:
        requests, sites = [parse(source.text)], [contact_in(source.text)]
    for site in filter(None, dict.fromkeys(sites)):
        print_error(
            f"{source.name}: the job goes to {printable(site)}, unless -r names another site"
        )
    return requests
