"""`gramway rsl`."""

import json
import re
from argparse import Namespace

from clients.terminal.command import complain
from gram.request_text import is_submit_file, is_xml, parse, site_in
from gram.substitutions import GASS_URL, SCRATCH, stand_ins
from rsl.errors import RslError, printable
from rsl.evaluate import evaluate
from rsl.printer import as_json, pretty
from rsl.source import Source
from rsl.tree import Request


def rsl(given: Namespace) -> int:
    source, symbols = Source.read(given.file), dict(given.symbols)
    is_translated = is_submit_file(source.text) or is_xml(source.text)
    try:
        requests = _requests(source)
        if given.json or symbols or not is_translated:
            # The variables of a translation are ours, so they may stay as they are.
            ours = {
                name: f"$({name})" for name in (*stand_ins(), GASS_URL, SCRATCH) if is_translated
            }
            requests = [evaluate(each, ours | symbols) for each in requests]
    except RslError as error:
        complain(source.locate(error, error.offset))
        return 1
    texts = (json.dumps(as_json(each)) if given.json else pretty(each) for each in requests)
    print(*texts, sep="\n" if given.json else "\n\n")
    return 0


def _requests(source: Source) -> list[Request]:
    if is_submit_file(source.text):
        from gramway._cli.sweep_commands import orders_in

        orders = orders_in(source, cluster=1, checks_files=False)
        if re.search(r"(?im)^\s*(requirements|rank)\s*=", source.text):
            complain(f"{source.name}: Requirements and Rank have no RSL; they choose the site")
        sites = [each.site for each in orders]
        requests: list[Request] = [each.wanted.whole for each in orders]
    else:
        requests, sites = [parse(source.text)], [site_in(source.text)]
    for site in filter(None, dict.fromkeys(sites)):
        complain(f"{source.name}: it goes to {printable(site)}, unless -r names another site")
    return requests
