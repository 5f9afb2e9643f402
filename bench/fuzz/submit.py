"""The target for HTCondor's submit files, ClassAd expressions and DAG files.

The first line of an input says which of them follows. The parsers see only the files below.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache

from bench.fuzz import FOLDER
from bench.fuzz.confinement import Confinement
from bench.fuzz.rsl import read_as_site
from clients.broker.bulk_submitter import BulkRequest
from clients.condor import statements
from clients.condor.arrays import as_array
from clients.condor.dag import node_files
from clients.condor.dag.graph import DependencyCounter, Graph
from clients.condor.dag.parser import read_graph
from clients.condor.dag.syntax import LimitExceeded
from clients.condor.submit_file import bulk_requests_of
from clients.jobs.requests import local_url
from gram.classad.evaluation import evaluate
from gram.classad.syntax import names_in, parse
from gram.classad.values import Special, Value, to_int64
from gram.errors import GramError
from rsl.errors import RslError, is_plain_text
from rsl.printer import unparse
from rsl.source import SourceText

_WORK = FOLDER / "work"
_MACHINE: dict[str, Value] = {"memory": 4096, "opsys": "LINUX", "load": 0.5, "tags": ("a", 1)}
_FILES = {
    "a.out": "",
    "in0.txt": "",
    "in1.txt": "",
    "sub/app.jar": "",
    "items": "a, 1\nb 2\n",
    "job.sub": "executable = a.out\narguments = $(x) $(JOB) $(RETRY)\nqueue\n",
    "job.rsl": "&(executable=/bin/echo)(arguments=$(JOB))\n",
    "more.dag": "JOB M job.sub\nRETRY M 1\n",
    "sub/inner.dag": "JOB I ../job.sub\nJOB J ../job.sub\nPARENT I CHILD J\nMAXJOBS +all 1\n",
    "dag.config": "DAGMAN_MAX_JOBS_IDLE = 5\nDAGMAN_DEFAULT_APPEND_VARS = true\nDAGMAN_X = 1\n",
}
_SUBMIT_FILES = (
    "arguments = \"a 'b c' $(Process)\"\ninput = in$(Process).txt\noutput = o.$(Process)\nqueue 2",
    "environment = \"A=1 B='$ENV(HOME)'\"\ngetenv = H*, !X*\nlog = log\nstream_output = true",
    "request_cpus = 2*2\nrequest_memory = 1.5G\nrequest_disk = 9\nrequest_matlab = 1\nprio = 5",
    "request_gpus = 1\nrequire_gpus = Capability > 7\ncuda_version = 11.2",
    "request_gpus = 1\ngpus_minimum_capability = 7.5\ngpus_minimum_memory = 4G",
    '+Size = 2 * RequestMemory\nrequirements = Memory > Size && OpSys == "LINUX"\nrank = Load',
    "max_retries = 2\nretry_until = 3\nallowed_job_duration = 90\nhold = true",
    '+Limit = 60\nperiodic_hold = time() - QDate > Limit\nperiodic_hold_reason = "late"',
    "checkpoint_exit_code = 85\ntransfer_checkpoint_files = state\non_exit_remove = ExitCode == 0",
    "transfer_input_files = in0.txt, sub/, osdf:///a/b%20c?d\ntransfer_output_files = x, y/",
    'transfer_output_remaps = "x = sub/x; z = https://h/z"\ninitialdir = sub',
    "should_transfer_files = no\nremote_initialdir = /work\nshell = echo a\nbatch_queue = q",
    "universe = parallel\nmachine_count = 2\ninput = in$(Node).txt\nerror = e.$(Node)",
    "universe = java\njar_files = sub/app.jar\njava_vm_args = -Xmx1g\narguments = Main",
    "universe = docker\ndocker_image = debian:12\nbatch_name = b\naccounting_group = g",
    "container_image = sub\nnotification = always\nnotify_user = a@b.org",
    "universe = grid\ngrid_resource = batch slurm u@h\nglobus_rsl = (count=2)(queue=$(DOLLAR)(Q))",
    "n = 3\nn = $(n)+1\nargs = $INT(n,%03d) $REAL(n) $CHOICE(1,a,b) $SUBSTR(n,1,-1) $(u:d)",
    "p = sub/app.jar\nargs = $Fqanx(p) $Ffdb(p) $BASENAME(p) $DIRNAME(p) $RANDOM_INTEGER(1,1)",
    "if defined x\nx = 1\nelif 1 < 2\nx @= end\na \\\n b\n@end\nelse\nerror : no\nendif",
    "if ! defined x\nx = 1\nelif 1 < 2\nx @= end\na \\\n b\n@end\nelse\nx = 2\nendif",
    "args = $(a) $(b)\nqueue a, b from items\nqueue 2 a in [1:9:2] (x, y)\nqueue from (\nz\n)",
    "input = $(item)\nqueue matching files in*.txt s?b/*\nqueue matching dirs [a-z]*",
    "include command : true\nqueue from true |",
)
_EXPRESSIONS = (
    'TARGET.Memory >= 32 && (OpSys =?= "linux" || !isUndefined(MY.Self)) ? 1.5e3 : x ?: error',
    "-7 / 2 % 3 + (1 << 62) * 4 - (~5 >>> 1 & 3 | 4 ^ 1) isnt Load / 0",
    'regexp("^(l|i)+[m-x]{1,3}.*$", OpSys, "i") && stringListIMember("a", "A;b", ";")',
    'strcat(toUpper("a\\"b"), substr(OpSys, 1, -1), string(Load), size(Tags), strcmp("a", 1))',
    'ifThenElse(member(1, Tags), max({1, 2.5, undefined}), int("1.5") + round(real("2e9")))',
)
_DAGS = (
    "JOB A job.sub\nJOB B job.sub\nPARENT A CHILD B\nPARENT B CHILD A",
    'JOB A job.sub\nNODE B job.rsl DIR "." NOOP DONE\nPARENT A CHILD B\nVARS A x="a\\"b" +y="1"',
    "JOB A {\nexecutable = a.out\n} DIR .\nFINAL F @=end\nshell = $(x)\nqueue 2\n@end",
    'SUBMIT-DESCRIPTION d {\nshell = $ENV(A)\n}\nSERVICE S d\nVARS ALL_NODES APPEND x="$(JOB)"',
    "INCLUDE more.dag\nSPLICE S inner.dag DIR sub\nPARENT M CHILD S\nSUBDAG EXTERNAL U more.dag",
    "JOB A job.sub\nSCRIPT DEFER 1 5 DEBUG log ALL PRE A a.out $JOB\nPRE_SKIP A 2\nDONE a",
    "JOB A job.sub\nRETRY A 2 UNLESS-EXIT 3\nPRIORITY A -1\nABORT-DAG-ON A 1 RETURN 0",
    "JOB A job.sub\nCATEGORY A c\nMAXJOBS c 2\nDOT a.dot UPDATE\nNODE_STATUS_FILE s 5",
    "JOB A job.sub\nCONFIG dag.config\nENV SET A=1;B=2\nSET_JOB_ATTR a = 1\nSAVE_POINT_FILE A",
)


@cache
def _confinement() -> Confinement:
    for name, text in _FILES.items():
        (_WORK / name).parent.mkdir(parents=True, exist_ok=True)
        (_WORK / name).write_text(text)
    os.environ.clear()  # `getenv` and $ENV must not see the real variables.
    os.environ["HOME"] = str(_WORK)
    statements.MAX_JOBS = 5  # Many jobs are slow, and reach no other code.
    return Confinement(_WORK)


def fuzz(data: bytes) -> None:
    kind, _, text = data.partition(b"\n")
    read = {b"ad": _read_expression, b"dag": _read_dag}.get(kind, _read_submit_file)
    try:
        source = SourceText.of("input", text)
    except RslError:
        return
    with _confinement().active():
        read(source)


def _check_message(message: object) -> None:
    assert is_plain_text(str(message)), ascii(message)


def _read_expression(source: SourceText) -> None:
    try:
        tree = parse(source.text)
    except ValueError as error:
        assert "; " in str(error)  # noqa: PT017 - gramway's messages have a hint, unlike Python's
        return
    assert all(name == name.lower() for name in names_in(tree))
    value = evaluate(tree, {"self": tree}, _MACHINE)
    assert isinstance(value, int | float | str | tuple | Special)
    assert not isinstance(value, int) or value == to_int64(value)


def _read_submit_file(source: SourceText) -> None:
    context = statements.SubmitContext(
        folder=_WORK,
        cluster=1,
        file=source.name,
        before={},
        after={},
        checks_files=len(source.text) % 2 == 0,
        image_url=lambda path: local_url(str(path)),  # The real one writes an archive.
    )
    try:
        jobs = list(bulk_requests_of(statements.read_statements(source), context, _check_message))
    except GramError as error:
        _check_message(error)
        return
    with suppress(GramError):
        jobs += filter(None, [as_array(jobs)] if jobs else [])
    _check_jobs(jobs)


def _check_jobs(jobs: list[BulkRequest]) -> None:
    for job in jobs[:1] + jobs[1:][-1:]:
        if len(unparse(job.broker_request.request)) < 50_000:  # Longer ones are only slower.
            read_as_site(job.broker_request.request)
        ad = job.conditions if isinstance(job.conditions, dict) else {}
        for condition in ad.values():
            evaluate(condition, ad, _MACHINE)


def _read_dag(source: SourceText) -> None:
    faults: list[GramError] = []
    try:
        graph = read_graph(source, _WORK, faults.append)
    except LimitExceeded:
        return
    for message in (*faults, *graph.notices):
        _check_message(message)
    if not faults:
        _check_order(graph)
    graph.as_dot({})
    for node in list(graph.nodes.values())[:2]:
        try:
            text, macros = node_files.source_of(node), {"RETRY": 0}
            jobs = node_files.translate(
                node, text, macros, _check_message, cluster=1, checks_files=False
            )
        except GramError as error:
            _check_message(error)
        else:
            _check_jobs(jobs)


def _check_order(graph: Graph) -> None:
    """Check that each node of an accepted DAG becomes ready once, after all of its parents."""
    counter = DependencyCounter(graph)
    order = [node for node in graph.nodes.values() if not node.parent_links]
    for node in order:
        order += counter.finish(node)
    assert sorted(node.name for node in order) == sorted(graph.nodes)
    for link in graph.links:
        assert max(map(order.index, link.parents)) < min(map(order.index, link.children))


def seeds() -> Iterator[bytes]:
    yield from (f"submit\nexecutable = a.out\n{text}\nqueue\n".encode() for text in _SUBMIT_FILES)
    yield from (f"ad\n{text}".encode() for text in _EXPRESSIONS)
    yield from (f"dag\n{text}\n".encode() for text in _DAGS)
