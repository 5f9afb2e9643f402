"""`gramway rsl`."""

import json
from argparse import Namespace

from clients.commands.frame import complain
from rsl.errors import RslError
from rsl.evaluate import evaluate
from rsl.parser import parse
from rsl.printer import as_json, pretty
from rsl.source import Source


def rsl(given: Namespace) -> int:
    source = Source.read(given.file)
    try:
        request = evaluate(parse(source.text), dict(given.symbols))
    except RslError as error:
        complain(source.locate(error, error.offset))
        return 1
    print(json.dumps(as_json(request)) if given.json else pretty(request))
    return 0
