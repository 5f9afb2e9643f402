"""Helpers that expand and run HTCondor submit files."""

import re
from pathlib import Path

from clients.condor.statements import SubmitContext, read_statements
from clients.condor.submit_file import orders_of
from clients.jobs.file_grants import named_files
from gram.locations import decode_path
from rsl.source import SourceText
from rsl.tree import Literal, relations, walk

START = "executable = /bin/echo\n"


def orders(text, notices=None):
    setting = SubmitContext(folder=Path.cwd(), cluster=1, file="job.sub", before={}, after={})
    tell = (notices if notices is not None else []).append
    return list(orders_of(read_statements(SourceText("job.sub", text)), setting, tell))


def as_ours(order):
    texts = {
        each.name: [node.text for node in walk(each) if isinstance(node, Literal)]
        for each in relations(order.broker_request.request)
    }
    home, variables = order.outputs, texts.get("environment", [])
    return {
        "arguments": texts.get("arguments", []),
        "environment": {
            name: value
            for name, value in zip(variables[::2], variables[1::2], strict=True)
            if not re.fullmatch(r"[A-Z_]+", name)  # HTCondor adds those only as the job starts
        },
        "files": [
            decode_path(texts["stdin"][-1]) if "stdin" in texts else None,
            home.stdout,
            home.stderr,
        ],
        "inputs": [
            each.path
            for each in named_files(order.broker_request.request)
            if each.attribute == "filestagein"
        ],
        "directory": home.directory,
        "numbers": [
            int(texts.get(name, [0])[0]) for name in ("minmemory", "disk", "gpus", "priority")
        ],
    }


def run_file(site, text, verb="run", **options):
    Path("job.sub").write_text(text)
    return site.gramway(verb, "-f", "job.sub", **options)
