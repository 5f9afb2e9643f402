"""The `gramway dag` command, which runs or resumes a DAGMan workflow."""

import sys
from argparse import Namespace
from pathlib import Path

from clients.condor.dag.check import check_before_run, faults_in
from clients.condor.dag.graph import DagNode, Graph
from clients.condor.dag.journal import DagJournal, records_in
from clients.condor.dag.open_dag import OpenDag
from clients.condor.dag.parser import read_graph
from clients.condor.dag.reports import as_dot
from clients.condor.dag.rescue_files import rescued_nodes
from clients.condor.dag.runner import DagRunner
from clients.condor.dag.syntax import MAX_BYTES
from clients.results.report import UnfetchedReport
from clients.terminal.command import interrupt_on_sigterm, print_error
from clients.terminal.progress import ProgressLine, bar, without_repeats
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
        switch("--check", "only report the faults in the workflow's files, without using a site"),
    ),
)
def dag(args: Namespace) -> int:
    source = SourceText.read(args.file, MAX_BYTES)
    if args.check:
        return _check(source)
    graph = read_graph(source, Path.cwd())
    path = Path(f"{args.file}.journal")
    if args.dot:
        print(as_dot(graph, records_in(path)), end="")
        return 0
    records = {} if args.fresh else records_in(path)
    rescued = {} if args.fresh or path.exists() else rescued_nodes(graph)
    done_names = {name for name, record in records.items() if record.is_done}
    done_names.update(*rescued.values())
    names_site = args.cancel or check_before_run(graph, done_names, print_error)
    interrupt_on_sigterm()
    with DagJournal(path) as journal:
        for rescue_file, names in rescued.items():
            for name in names:
                journal.update(name, is_done=True)
            print_error(f"{rescue_file}: its {len(names)} finished node(s) count as done")
        if journal.was_private or args.abandon:
            journal.abandon()
        try:
            if args.cancel or args.fresh:
                _cancel(args, graph, journal)
            if args.cancel:
                return 0
            journal.begin(is_private=has_no_site(args) and not (names_site or journal.in_flight()))
            return _report_result(_run(args, graph, journal))
        except (KeyboardInterrupt, GramError):
            note = (
                "; the jobs keep running, unless you add --cancel "
                "(or --abandon if their site is gone)"
            )
            warn(f"repeat the command to resume{'' if journal.was_private else note}")
            raise


def _check(source: SourceText) -> int:
    faults = faults_in(source, Path.cwd(), without_repeats(print_error))
    summary = f"{len(faults):,} fault(s)" if faults else "no faults"
    for text in (*faults, f"{source.name} has {summary}."):
        print(printable(text))
    return int(bool(faults))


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


def _run(args: Namespace, graph: Graph, journal: DagJournal, *, cancels: bool = False) -> OpenDag:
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
            line.draw(f"{bar(100 * len(run.top.done) / (run.top.size or 1))} {_counts(run.top)}")

        def announce(node: DagNode, own: OpenDag) -> None:
            if not line:
                print(f"{printable(node.name)}: done ({len(own.done)} of {own.size})")

        seconds = 0 if cancels else OUTAGE_SECONDS
        with bulk_submitter(
            args, user, default_site, report, outage_seconds=seconds, relay_name=journal.relay_name
        ) as submitter:
            max_jobs = args.max_jobs or sys.maxsize
            run = DagRunner(graph, journal, submitter, max_jobs, report, unfetched)
            run.on_done = announce
            run.run(draw if line else lambda: None, cancels=cancels)
    return run.top


def _counts(top: OpenDag) -> str:
    running = len(top.running)
    counts = {
        "running": running,
        "failed": len(top.failed),
        "waiting" if running else "not run": top.size - len(top.done) - len(top.failed) - running,
    }
    others = (f"{count:,} {name}" for name, count in counts.items() if count > 0)
    return ", ".join([f"{len(top.done):,} of {top.size:,} nodes done", *others])


def _report_result(top: OpenDag) -> int:
    next_step = (
        "to run them again, add --fresh"
        if top.is_complete
        else "repeat the command to run the rest"
    )
    print(f"{_counts(top)}; {next_step if top.abort_status is None else 'it was aborted'}")
    return top.exit_status
