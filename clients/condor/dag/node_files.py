"""A node's submit file or request, and the jobs that it describes."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache

from clients.broker.bulk_submitter import BulkRequest
from clients.broker.ranking import BrokerRequest
from clients.condor.dag.graph import DagNode
from clients.condor.dag.syntax import read_named_file
from clients.condor.macros import Macro
from clients.condor.statements import Statement, SubmitContext, read_statements
from clients.condor.submit_file import bulk_requests_of
from clients.jobs.defaults import with_defaults
from clients.results import pending
from clients.results.plan import OutputPlan
from clients.terminal.progress import Notify
from gram.errors import GramError
from gram.request_text import contact_in, is_submit_file, parse_request
from rsl.source import SourceText
from rsl.tree import Boolean, Request, assignment, canonical, sequence


def source_of(node: DagNode) -> SourceText:
    """Return a node's inline submit description, or its file as it is now. Raises `GramError`."""
    return node.description or read_named_file(node.line, node.folder / node.file)


def bulk_requests_for(
    node: DagNode, macros: Mapping[str, int], notify: Notify
) -> list[BulkRequest]:
    """Return the requests for a node's jobs. Raises `GramError`.

    The node's file is read only now, because a script may have written it.
    """
    bulk_requests = translate(node, source_of(node), macros, notify)
    if not bulk_requests:
        raise no_job_error(node)
    return bulk_requests


def no_job_error(node: DagNode) -> GramError:
    name = "its submit description" if node.description else node.file
    return node.line.error(f"{name} queues no job; check its queue statement")


def translate(
    node: DagNode,
    source: SourceText,
    macros: Mapping[str, int],
    notify: Notify,
    *,
    cluster: int = 0,
    checks_files: bool = True,
) -> list[BulkRequest]:
    """Return the requests that `source` gives for a node. Raises `GramError`.

    `macros` has RETRY and the like. Without `cluster`, a submit file takes the next cluster number.
    """
    parsed = _parsed(source)
    predefined = {"JOB": node.local_name} | {name: str(value) for name, value in macros.items()}
    variables, overrides = (
        {key: _substitute(macro, predefined) for key, macro in table.items()}
        for table in (node.variables, node.overrides)
    )
    if isinstance(parsed, list):
        predefined |= dict.fromkeys(["DAG_NODE_NAME", "NODE_NAME"], node.local_name)
        before = {
            name.lower(): Macro(name, text.replace("$", "$(DOLLAR)"), node.line)
            for name, text in predefined.items()
        }
        context = SubmitContext(
            folder=node.folder,
            cluster=cluster or pending.next_cluster(),
            file=source.name if node.description else node.file,
            before=before | variables,
            after=overrides,
            checks_files=checks_files,
        )
        with _environment(node.graph.environment):
            return list(bulk_requests_of(parsed, context, notify))
    values = predefined | {macro.name: macro.text for macro in (variables | overrides).values()}
    definitions = assignment("rsl_substitution", *(sequence(*pair) for pair in values.items()))
    request = Boolean("&", (definitions, parsed))
    plan = OutputPlan.of(with_defaults(request), node.folder)
    return [BulkRequest(BrokerRequest(request), node.name, contact_in(source.text), plan)]


def _substitute(macro: Macro, predefined: dict[str, str]) -> Macro:
    pattern = rf"(?ia)\$\(({'|'.join(predefined)})\)"
    return macro._replace(
        text=re.sub(pattern, lambda match: predefined[match[1].upper()], macro.text)
    )


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set the variables of ENV SET for a while, because `getenv` and $ENV read the real ones."""
    old = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables.keys() - old.keys():
            del os.environ[name]
        os.environ.update(old)


@lru_cache(maxsize=64)
def names_site(source: SourceText) -> bool:
    """True if a submit file or request names its site. Raises `GramError` for a syntax error."""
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
