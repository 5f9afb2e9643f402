"""The files that a node names: its scripts, and its submit file or request."""

import os
import re
from collections.abc import Callable
from functools import lru_cache

from clients.broker.ranking import Wanted
from clients.condor.dag.graph import Graph, Node
from clients.condor.macros import Macro
from clients.condor.statements import Setting, Statement, read_statements
from clients.condor.submit_file import orders_of
from clients.jobs.bulk_submitter import Order
from clients.jobs.defaults import with_defaults
from clients.results.plan import OutputPlan
from gram.errors import GramError
from gram.request_text import is_submit_file, parse_request, site_in
from rsl.errors import RslError
from rsl.source import Source
from rsl.tree import Boolean, Request, assignment, canonical, sequence


def check_files(graph: Graph, is_done: Callable[[Node], bool]) -> bool:
    """Returns whether any names a site. Raises `GramError`. An empty one is left to a script."""
    names_site = False
    for node in (each for each in graph.nodes.values() if not is_done(each)):
        if not node.folder.is_dir():
            raise node.line.fault(f"there is no folder {node.folder}; make it, or correct DIR")
        for script in node.scripts.values():
            if not os.path.isfile(path := node.folder / script.words[0]):
                raise script.line.fault(f"there is no script {path}; correct its path")
            if not os.access(path, os.X_OK):
                raise script.line.fault(f"{path} is not executable; run chmod +x on it")
        if not node.is_noop and (source := _source(node)).text.strip():
            names_site |= _names_site(source)
    return names_site


def orders_for(
    node: Node, attempt: int, cluster: Callable[[], int], tell: Callable[[str], object]
) -> list[Order]:
    """The file is read now, since a script may have written it. Raises `GramError`."""
    parsed = _parsed(source := _source(node))
    ours = {"JOB": node.name, "RETRY": str(attempt)}
    if isinstance(parsed, list):
        ours |= dict.fromkeys(["DAG_NODE_NAME", "NODE_NAME"], node.name)
        before = {
            name.lower(): Macro(name, text.replace("$", "$(DOLLAR)"), node.line)
            for name, text in ours.items()
        }
        variables, overrides = (
            {key: each._replace(text=_filled(each.text, ours)) for key, each in table.items()}
            for table in (node.variables, node.overrides)
        )
        setting = Setting(
            folder=node.folder,
            cluster=cluster(),
            file=node.file,
            before=before | variables,
            after=overrides,
        )
        return list(orders_of(parsed, setting, tell))
    given = {
        each.name: _filled(each.text, ours) for each in (node.variables | node.overrides).values()
    }
    definitions = assignment(
        "rsl_substitution", *(sequence(*each) for each in (ours | given).items())
    )
    request = Boolean("&", (definitions, parsed))
    plan = OutputPlan.of(with_defaults(request), node.folder)
    return [Order(Wanted(request), node.name, site_in(source.text), plan)]


def _filled(text: str, ours: dict[str, str]) -> str:
    return re.sub(r"(?i)\$\((JOB|RETRY)\)", lambda found: ours[found[1].upper()], text)


def _source(node: Node) -> Source:
    try:
        return Source.read(os.path.relpath(node.folder / node.file))
    except RslError as error:
        raise node.line.fault(str(error)) from None


@lru_cache(maxsize=64)
def _names_site(source: Source) -> bool:
    if isinstance(parsed := _parsed(source), list):
        names = (canonical(each.name) for each in parsed if isinstance(each, Macro))
        return not {"gridresource", "globusscheduler"}.isdisjoint(names)
    return bool(site_in(source.text))


@lru_cache(maxsize=64)
def _parsed(source: Source) -> list[Statement] | Request:
    if is_submit_file(source.text):
        return read_statements(source)
    try:
        return parse_request(source.text)
    except GramError as error:
        raise GramError(error.code, source.locate(error, error.offset)) from None
