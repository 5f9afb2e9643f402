"""The files that a node names: its scripts, and its submit file or request."""

import os
import re
from collections.abc import Callable
from functools import lru_cache

from clients.broker.bulk_submitter import BulkRequest
from clients.broker.ranking import BrokerRequest
from clients.condor.dag.graph import DagNode, Graph
from clients.condor.macros import Macro
from clients.condor.statements import Statement, SubmitContext, read_statements
from clients.condor.submit_file import bulk_requests_of
from clients.jobs.defaults import with_defaults
from clients.results import pending
from clients.results.plan import OutputPlan
from clients.terminal.progress import Notify
from gram.errors import GramError
from gram.request_text import contact_in, is_submit_file, parse_request
from rsl.errors import RslError
from rsl.source import SourceText
from rsl.tree import Boolean, Request, assignment, canonical, sequence


def check_files(graph: Graph, is_done: Callable[[DagNode], bool]) -> bool:
    """Check the files of unfinished nodes, and return True if any of them names a site.

    An empty file is accepted, because a script may write it later. Raises `GramError`.
    """
    names_site = False
    for node in (node for node in graph.nodes.values() if not is_done(node)):
        if not node.folder.is_dir():
            raise node.line.error(f"folder not found: {node.folder}; create it, or correct DIR")
        for script in node.scripts.values():
            path = node.folder / script.words[0]
            if not os.path.isfile(path):
                raise script.line.error(f"script not found: {path}; correct its path")
            if not os.access(path, os.X_OK):
                raise script.line.error(f"{path} is not executable; run chmod +x on it")
        if not node.is_noop:
            names_site |= _names_site(_source(node))
    return names_site


def bulk_requests_for(node: DagNode, attempt: int, notify: Notify) -> list[BulkRequest]:
    """Return the requests for a node's jobs. Raises `GramError`.

    The node's file is read only now, because a script may have written it.
    """
    source = _source(node)
    parsed = _parsed(source)
    predefined = {"JOB": node.name, "RETRY": str(attempt)}
    variables, overrides = (
        {key: _substitute(macro, predefined) for key, macro in table.items()}
        for table in (node.variables, node.overrides)
    )
    if isinstance(parsed, list):
        predefined |= dict.fromkeys(["DAG_NODE_NAME", "NODE_NAME"], node.name)
        before = {
            name.lower(): Macro(name, text.replace("$", "$(DOLLAR)"), node.line)
            for name, text in predefined.items()
        }
        before |= variables
        cluster = pending.next_cluster()
        context = SubmitContext(
            folder=node.folder, cluster=cluster, file=node.file, before=before, after=overrides
        )
        return list(bulk_requests_of(parsed, context, notify))
    values = predefined | {macro.name: macro.text for macro in (variables | overrides).values()}
    definitions = assignment("rsl_substitution", *(sequence(*pair) for pair in values.items()))
    request = Boolean("&", (definitions, parsed))
    plan = OutputPlan.of(with_defaults(request), node.folder)
    return [BulkRequest(BrokerRequest(request), node.name, contact_in(source.text), plan)]


def _substitute(macro: Macro, predefined: dict[str, str]) -> Macro:
    text = re.sub(r"(?i)\$\((JOB|RETRY)\)", lambda match: predefined[match[1].upper()], macro.text)
    return macro._replace(text=text)


def _source(node: DagNode) -> SourceText:
    try:
        return SourceText.read(os.path.relpath(node.folder / node.file))
    except RslError as error:
        raise node.line.error(str(error)) from None


@lru_cache(maxsize=64)
def _names_site(source: SourceText) -> bool:
    if not source.text.strip():
        return False
    parsed = _parsed(source)
    if isinstance(parsed, list):
        names = (canonical(macro.name) for macro in parsed if isinstance(macro, Macro))
        return not {"gridresource", "globusscheduler"}.isdisjoint(names)
    return bool(contact_in(source.text))


@lru_cache(maxsize=64)
def _parsed(source: SourceText) -> list[Statement] | Request:
    if is_submit_file(source.text):
        return read_statements(source)
    try:
        return parse_request(source.text)
    except GramError as error:
        raise GramError(error.code, source.locate(error, error.offset)) from None
