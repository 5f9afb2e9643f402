"""Helpers that expand and run HTCondor submit files."""

import re
from pathlib import Path

from clients.condor.statements import SubmitContext, read_statements
from clients.condor.submit_file import bulk_requests_of
from clients.jobs.file_grants import named_files
from gram.locations import decode_path
from rsl.source import SourceText
from rsl.tree import Literal, relations, walk

START = "executable = /bin/echo\n"


def orders(text, notices=None):
    setting = SubmitContext(folder=Path.cwd(), cluster=1, file="job.sub", before={}, after={})
    notify = (notices if notices is not None else []).append
    return list(bulk_requests_of(read_statements(SourceText("job.sub", text)), setting, notify))


def fields_of_order(order):
    """Return the fields of an order that can be compared with HTCondor's job ad."""
    texts = {
        relation.name: [node.text for node in walk(relation) if isinstance(node, Literal)]
        for relation in relations(order.broker_request.request)
    }
    outputs, variables = order.outputs, texts.get("environment", [])
    return {
        "arguments": texts.get("arguments", []),
        "environment": {
            name: value
            for name, value in zip(variables[::2], variables[1::2], strict=True)
            if not re.fullmatch(r"[A-Z_]+", name)  # HTCondor adds those only as the job starts
        },
        "files": [
            decode_path(texts["stdin"][-1]) if "stdin" in texts else None,
            outputs.stdout,
            outputs.stderr,
        ],
        "inputs": [
            file.path
            for file in named_files(order.broker_request.request)
            if file.attribute == "filestagein"
        ],
        "directory": outputs.directory,
        "numbers": [
            int(texts.get(name, [0])[0]) for name in ("minmemory", "disk", "gpus", "priority")
        ],
    }


def run_file(site, text, verb="run", **options):
    Path("job.sub").write_text(text)
    return site.gramway(verb, "-f", "job.sub", **options)
