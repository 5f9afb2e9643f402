"""The `gramway dag` command, which runs or resumes a DAGMan workflow."""

import sys
from argparse import Namespace
from pathlib import Path

from clients.condor.dag.graph import DagNode, Graph
from clients.condor.dag.journal import DagJournal, NodeRecord, records_in
from clients.condor.dag.node_files import check_files
from clients.condor.dag.parser import MAX_BYTES, read_graph, read_rescue_file
from clients.condor.dag.runner import DagRunner
from clients.results.report import UnfetchedReport
from clients.terminal.command import interrupt_on_sigterm, print_error
from clients.terminal.progress import ProgressLine, bar
from clients.transport.retry import OUTAGE_SECONDS
from gram.errors import GramError
from gramway._cli.commands.submit_files import bulk_submitter
from gramway._cli.flags import EXPLAIN, INDEX, SITE_OR_PRIVATE, flag, number_flag, one_of, switch
from gramway._cli.lookup import has_no_site, user_and_site
from gramway._cli.reporting import client_command, warn
from rsl.errors import printable
from rsl.source import SourceText


@client_command(
    "diamond.dag",
    SITE_OR_PRIVATE,
    INDEX,
    EXPLAIN,
    flag("FILE", "the workflow, in DAGMan's format"),
    number_flag(
        "--max-jobs N", "the most nodes to run at once; 0 is no limit (default: 1000)", default=1000
    ),
    one_of(
        switch("--fresh", "cancel an earlier run and delete its records, then start again"),
        switch("--cancel", "only cancel the jobs that an earlier run has left"),
        switch("--abandon", "run again the jobs that were at a site which no longer exists"),
        switch("--dot", "only print the graph, in Graphviz's format"),
    ),
)
def dag(args: Namespace) -> int:
    graph = read_graph(SourceText.read(args.file, MAX_BYTES), Path.cwd())
    path = Path(f"{args.file}.journal")
    if args.dot:
        print(_as_dot(graph, records_in(path)), end="")
        return 0
    records = {} if args.fresh else records_in(path)
    rescue, done = ("", []) if args.fresh or path.exists() else read_rescue_file(args.file)
    done_names = {*done, *(name for name, record in records.items() if record.is_done)}
    names_site = args.cancel or check_files(
        graph, lambda node: node.is_done or node.name in done_names
    )
    interrupt_on_sigterm()
    with DagJournal(path) as journal:
        for name in done:
            journal.update(name, is_done=True)
        if rescue:
            print_error(f"{rescue}: its {len(done)} finished node(s) count as done")
        if journal.was_private or args.abandon:
            journal.abandon()
        try:
            if args.cancel or args.fresh:
                _cancel(args, graph, journal)
            if args.cancel:
                return 0
            journal.begin(is_private=has_no_site(args) and not (names_site or journal.in_flight()))
            return _report_result(graph, _run(args, graph, journal))
        except (KeyboardInterrupt, GramError):
            note = (
                "; the jobs keep running, unless you add --cancel "
                "(or --abandon if their site is gone)"
            )
            warn(f"repeat the command to resume{'' if journal.was_private else note}")
            raise
        finally:
            if graph.dot_file:
                Path(graph.dot_file).write_text(_as_dot(graph, journal.records))


def _cancel(args: Namespace, graph: Graph, journal: DagJournal) -> None:
    """Cancel the jobs of an earlier run. With `--fresh`, also clear its journal."""
    count = len(journal.in_flight())
    try:
        if count:
            _run(args, graph, journal, cancels=True)
        if count or args.cancel:
            print(f"Cancelled the jobs of {count:,} node(s).")
    except GramError as error:
        if not args.fresh:
            raise
        warn(f"jobs of the earlier run may still be running: {error}")
    if args.fresh:
        journal.clear()


def _run(args: Namespace, graph: Graph, journal: DagJournal, *, cancels: bool = False) -> DagRunner:
    """Run the workflow with a progress line, or with `cancels` only cancel its jobs."""
    with (
        UnfetchedReport(warn, is_private=journal.was_private) as unfetched,
        ProgressLine(sys.stderr) as line,
        user_and_site(args, may_be_private=journal.was_private) as (user, default_site),
    ):

        def report(text: str) -> None:
            line.draw("")
            print_error(text)

        def draw() -> None:
            line.draw(f"{bar(100 * len(run.done) / len(graph.nodes))} {_counts(graph, run)}")

        def announce(node: DagNode) -> None:
            if not line:
                print(f"{printable(node.name)}: done ({len(run.done)} of {len(graph.nodes)})")

        seconds = 0 if cancels else OUTAGE_SECONDS
        with bulk_submitter(
            args, user, default_site, report, outage_seconds=seconds, relay_name=journal.relay_name
        ) as submitter:
            max_jobs = args.max_jobs or sys.maxsize
            run = DagRunner(graph, journal, submitter, max_jobs, report, unfetched)
            run.on_done = announce
            run.run(draw if line else lambda: None, cancels=cancels)
    return run


def _counts(graph: Graph, run: DagRunner) -> str:
    left = len(graph.nodes) - len(run.done) - len(run.failed) - run.running
    counts = {
        "running": run.running,
        "failed": len(run.failed),
        "waiting" if run.running else "not run": left,
    }
    others = (f"{count:,} {name}" for name, count in counts.items() if count > 0)
    return ", ".join([f"{len(run.done):,} of {len(graph.nodes):,} nodes done", *others])


def _report_result(graph: Graph, run: DagRunner) -> int:
    is_complete = len(run.done) == len(graph.nodes)
    next_step = (
        "to run them again, add --fresh" if is_complete else "repeat the command to run the rest"
    )
    print(f"{_counts(graph, run)}; {next_step if run.stopped_with is None else 'it was aborted'}")
    return int(not is_complete) if run.stopped_with is None else run.stopped_with


def _as_dot(graph: Graph, records: dict[str, NodeRecord]) -> str:
    """Return the graph in Graphviz's format, with each node coloured by its state."""
    colours = {name: "palegreen" for name, node in graph.nodes.items() if node.is_done}
    for name, record in records.items():
        if record.is_done or record.has_failed or record.jobs:
            colour = "palegreen" if record.is_done else "lightblue" if record.jobs else "salmon"
            colours.setdefault(name, colour)
    return graph.as_dot(colours)
