"""The checks of a workflow's files, before a run and for `gramway dag --check`."""

import os
import re
from collections.abc import Iterator, Set
from pathlib import Path

from clients.condor.dag.graph import DagNode, Graph, NodeKind
from clients.condor.dag.node_files import names_site, no_job_error, source_of, translate
from clients.condor.dag.open_dag import job_macros
from clients.condor.dag.parser import read_graph
from clients.condor.dag.sub_dags import existing_graphs
from clients.condor.dag.syntax import LimitExceeded
from clients.lines import SourceLine, statements_of
from clients.terminal.progress import Notify
from gram.errors import GramError
from rsl.errors import printable
from rsl.source import SourceText

_MAX_FAULTS_PER_FILE = 100
# Without such a line, the rest of a submit file would mean something else.
_STRUCTURE = re.compile(r"(?i)(?:queue|if|elif|else|endif)\b|\S+\s*@=")


def check_before_run(top: Graph, done_names: Set[str], notify: Notify) -> bool:
    """Check the files of unfinished nodes, and return True if any of them names a site.

    Raises `GramError`, but not for a sub-DAG's contents, which may yet be rewritten.
    """
    has_site, absent = False, list[DagNode]()
    for graph in existing_graphs(top, done_names=done_names):
        for node in graph.nodes.values():
            if node.is_done or node.name in done_names:
                continue
            try:
                for fault in _place_faults(node):
                    raise fault
                source = _source_to_check(node, absent)
                has_site |= source is not None and names_site(source)
            except GramError:
                if graph is top:
                    raise
    if absent:
        others = f", as must the files of {len(absent) - 1:,} other node(s)" if absent[1:] else ""
        notify(_absence_notice(absent[0]) + others)
    return has_site


def faults_in(source: SourceText, folder: Path, notify: Notify) -> list[str]:
    """Return the faults in all files of a workflow, each once. No site is used."""
    faults, absent = dict[str, None](), list[DagNode]()

    def add(fault: GramError) -> None:
        faults[str(fault)] = None

    try:
        top = read_graph(source, folder, add)
    except LimitExceeded as error:
        return [*faults, str(error)]
    for graph in existing_graphs(top, add):
        for notice in graph.notices:
            notify(notice)
        for node in (node for node in graph.nodes.values() if not node.is_done):
            for fault in _node_faults(node, absent, notify):
                add(fault)
    for node in {node.folder / node.file: node for node in absent}.values():
        notify(_absence_notice(node))
    return list(faults)


def _may_be_prepared(node: DagNode) -> bool:
    return any(owner.has_earlier_step for owner in node.with_owners())


def _absence_notice(node: DagNode) -> str:
    path = printable(os.path.relpath(node.folder / node.file))
    return node.line.locate(f"{path} does not exist yet, so it must be written during the run")


def _place_faults(node: DagNode) -> Iterator[GramError]:
    """Yield the faults of a node's folder and scripts."""
    if not os.path.isdir(node.folder):
        yield node.line.error(f"folder not found: {node.folder}; create it, or correct DIR")
        return
    for script in node.scripts.values():
        path = node.folder / script.words[0]
        if not os.path.isfile(path):
            yield script.line.error(f"script not found: {path}; correct its path")
        elif not os.access(path, os.X_OK):
            yield script.line.error(f"{path} is not executable; run chmod +x on it")


def _source_to_check(node: DagNode, absent: list[DagNode]) -> SourceText | None:
    """Return the description of a node's jobs, or None if there is none yet. Raises `GramError`.

    A node whose file an earlier step may write is added to `absent`.
    """
    if node.is_noop:
        return None
    exists = bool(node.description) or os.path.exists(node.folder / node.file)
    if not exists and _may_be_prepared(node):
        absent.append(node)
        return None
    if exists and node.kind is NodeKind.SUBDAG:
        return None
    source = source_of(node)
    return source if source.text.strip() or not _may_be_prepared(node) else None


def _node_faults(node: DagNode, absent: list[DagNode], notify: Notify) -> Iterator[GramError]:
    yield from _place_faults(node)
    try:
        source = _source_to_check(node, absent) if os.path.isdir(node.folder) else None
    except GramError as error:
        yield error
        return
    # Reading stops at the first fault, so the faulty line is removed to find the next one.
    for count in range(_MAX_FAULTS_PER_FILE):
        if not (source and (fault := _first_fault(node, source, notify))):
            return
        line = _removable_line(source, fault)
        if line or not count:  # Any other fault may only be due to a removed line.
            yield fault
        source = _without(source, line) if line else None


def _first_fault(node: DagNode, source: SourceText, notify: Notify) -> GramError | None:
    is_prepared = _may_be_prepared(node)
    try:
        jobs = translate(
            node, source, job_macros(), notify, cluster=1, checks_files=not is_prepared
        )
    except GramError as error:
        return None if is_prepared and _is_about_missing_file(error) else error
    return None if jobs or is_prepared else no_job_error(node)


def _is_about_missing_file(error: BaseException | None) -> bool:
    """True if a file was not found, such as the one from which a queue statement takes items."""
    while error and not isinstance(error, FileNotFoundError):
        error = error.__context__
    return error is not None


def _removable_line(source: SourceText, fault: GramError) -> SourceLine | None:
    lines = (line for line in statements_of(source) if str(fault).startswith(line.locate("")))
    return next((line for line in lines if not _STRUCTURE.match(line.text)), None)


def _without(source: SourceText, line: SourceLine) -> SourceText:
    """Return the text with empty lines in place of a statement and its continuations."""
    texts = source.text.split("\n")
    for index in range(line.number - source.first_line, len(texts)):
        is_continued, texts[index] = texts[index].rstrip().endswith("\\"), ""
        if not is_continued:
            break
    return SourceText(source.name, "\n".join(texts), source.first_line)
