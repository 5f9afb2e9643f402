"""`gramway dag`."""

import sys
from argparse import Namespace
from functools import partial
from pathlib import Path

from clients.condor.dag.graph import Graph, Node
from clients.condor.dag.journal import Journal, Record, records_in
from clients.condor.dag.node_files import check_files
from clients.condor.dag.parser import MAX_BYTES, read_graph, rescued
from clients.condor.dag.runner import Run
from clients.jobs.bulk_submitter import Dispatch
from clients.results.report import Leftovers
from clients.terminal.command import complain, interrupt_on_sigterm
from clients.terminal.progress import ProgressLine, bar
from clients.transport.retry import PATIENCE_SECONDS
from gram.errors import GramError
from gramway._cli.naming import exits_with_gram_code, site_for
from gramway._cli.submit_commands import is_unplaced, somewhere
from rsl.errors import printable
from rsl.source import Source


@exits_with_gram_code
def dag(given: Namespace) -> int:
    graph = read_graph(Source.read(given.file, MAX_BYTES), Path.cwd())
    path = Path(f"{given.file}.journal")
    if given.dot:
        print(_drawing(graph, records_in(path)), end="")
        return 0
    records = {} if given.fresh else records_in(path)
    rescue, done = ("", []) if given.fresh or path.exists() else rescued(given.file)
    is_done = {*done, *(name for name, each in records.items() if each.is_done)}
    names_site = given.cancel or check_files(
        graph, lambda node: node.is_done or node.name in is_done
    )
    interrupt_on_sigterm()
    with Journal(path) as journal:
        for name in done:
            journal.note(name, is_done=True)
        if rescue:
            complain(f"{rescue}: its {len(done)} finished node(s) count as done")
        if journal.was_private or given.abandon:
            journal.abandon()
        try:
            if given.cancel or given.fresh:
                _cancel(given, graph, journal)
            if given.cancel:
                return 0
            journal.begin(is_private=is_unplaced(given) and not (names_site or journal.in_flight()))
            return _conclude(graph, _run(given, graph, journal))
        except (KeyboardInterrupt, GramError):
            more = (
                "; its jobs run on, unless you add --cancel (or --abandon, if their site has gone)"
            )
            complain("gramway: repeat the command to resume" + more * (not journal.was_private))
            raise
        finally:
            if graph.dot_file:
                Path(graph.dot_file).write_text(_drawing(graph, journal.records))


def _cancel(given: Namespace, graph: Graph, journal: Journal) -> None:
    count = len(journal.in_flight())
    try:
        if count:
            _run(given, graph, journal, cancels=True)
        if count or given.cancel:
            print(f"Ended the jobs of {count:,} node(s).")
    except GramError as error:
        if not given.fresh:
            raise
        complain(f"gramway: jobs of the earlier run may still be running: {error}")
    if given.fresh:
        journal.clear()


def _run(given: Namespace, graph: Graph, journal: Journal, *, cancels: bool = False) -> Run:
    with (
        Leftovers(
            lambda text: complain(f"gramway: {text}"), is_private=journal.was_private
        ) as leftovers,
        ProgressLine(sys.stderr) as line,
        somewhere(given, may_be_private=journal.was_private) as (user, usual),
    ):

        def tell(text: str) -> None:
            line.draw("")
            complain(text)

        def draw() -> None:
            line.draw(f"{bar(100 * len(run.done) / len(graph.nodes))} {_counts(graph, run)}")

        def announce(node: Node) -> None:
            if not line:
                print(f"{printable(node.name)}: done ({len(run.done)} of {len(graph.nodes)})")

        site = partial(site_for, given, usual)
        with Dispatch(
            user,
            lambda order: site(order.site),
            tell,
            explains=given.explain,
            patience=0 if cancels else PATIENCE_SECONDS,
            relay_name=journal.relay_name,
        ) as dispatch:
            run = Run(graph, journal, dispatch, given.max_jobs or sys.maxsize, tell, leftovers)
            run.on_done = announce
            run.run(draw if line else lambda: None, cancels=cancels)
    return run


def _counts(graph: Graph, run: Run) -> str:
    left = len(graph.nodes) - len(run.done) - len(run.failed) - run.running
    counts = {
        "running": run.running,
        "failed": len(run.failed),
        "waiting" if run.running else "not run": left,
    }
    more = (f"{count:,} {what}" for what, count in counts.items() if count > 0)
    return ", ".join([f"{len(run.done):,} of {len(graph.nodes):,} nodes done", *more])


def _conclude(graph: Graph, run: Run) -> int:
    is_whole = len(run.done) == len(graph.nodes)
    next_step = (
        "to run them again, add --fresh" if is_whole else "repeat the command to run the rest"
    )
    print(f"{_counts(graph, run)}; {next_step if run.stopped_with is None else 'it was aborted'}")
    return int(not is_whole) if run.stopped_with is None else run.stopped_with


def _drawing(graph: Graph, records: dict[str, Record]) -> str:
    colours = {name: "palegreen" for name, node in graph.nodes.items() if node.is_done}
    for name, record in records.items():
        if record.is_done or record.has_failed or record.jobs:
            colour = "palegreen" if record.is_done else "lightblue" if record.jobs else "salmon"
            colours.setdefault(name, colour)
    return graph.as_dot(colours)
