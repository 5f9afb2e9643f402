"""The information that sites publish, and the index that lists sites."""

import re
from pathlib import Path

import pytest

from clients.transport.index import MAX_SITES, read_index
from gram.queues import Queue
from rsl.source import SourceText
from support.fakes import Replay
from support.gram import refusal
from support.processes import run

HOST = "Linux x86_64\n"
PBS_QUEUES = """Queue: work
    queue_type = Execution
    state_count = Transit:0 Queued:7 Held:1 Waiting:0 Running:2 Exiting:0 Beg
\tun:0
    resources_max.walltime = 48:00:00
    resources_max.ncpus = 24
    enabled = True

Queue: shut
    enabled = False
"""
OPENPBS_NODES = """n1
     state = free
     resources_available.mem = 8388608kb
     resources_available.ncpus = 16
     resources_assigned.ncpus = 5

n2
     state = state-unknown,down
     resources_available.ncpus = 16
"""
TORQUE_NODES = """n1
     state = free
     np = 16
     jobs = 0-2,6/71.head, 7/72.head
     status = opsys=linux,physmem=8388608kb,ncpus=16

n2
     state = down,offline
     np = 16
"""
LSF = [
    "HOST_NAME type model cpuf ncpus maxmem maxswp server RESOURCES\n"
    "n1 X86_64 Intel 60.0 16 8G 4G Yes (mg)\n",
    "HOST_NAME STATUS JL/U MAX NJOBS RUN SSUSP USUSP RSV\n"
    "n1 ok - 16 5 5 0 0 0\nn2 unavail - 16 0 0 0 0 0\n",
    "\nQUEUE: work\n  -- For most.  This is the default queue.\n\nDEFAULT LIMITS:\n RUNLIMIT\n"
    " 60.0 min\n\nMAXIMUM LIMITS:\n RUNLIMIT\n 2880.0 min of n1\n\nQUEUE: shut\n",
    "QUEUE_NAME PRIO STATUS MAX JL/U JL/P JL/H NJOBS PEND RUN SUSP\n"
    "work 30 Open:Active - - - - 12 7 5 0\nshut 30 Closed:Inact - - - - 0 0 0 0\n",
]


@pytest.mark.parametrize(
    ("adapter", "replies"),
    [
        ("openpbs", [OPENPBS_NODES, "Server: head\n    default_queue = work\n", PBS_QUEUES]),
        ("torque", [TORQUE_NODES, "Server: head\n    default_queue = work\n", PBS_QUEUES]),
        ("lsf", LSF),
    ],
)
def test_queues_are_read_from_the_replies_of_pbs_torque_and_lsf(adapter, replies):
    figures = {"total_slots": 16, "free_slots": 11, "waiting_jobs": 7, "hosts": 1, "memory": 8192}
    figures |= {"max_wall_time": 2880, "max_count": None if adapter == "lsf" else 24}
    assert Replay(adapter, *replies, HOST).scheduler.queues() == [
        Queue(name="work", is_default=True, arch="x86_64", opsys="linux", **figures)
    ]


@pytest.mark.parametrize("text", ["count = 3", "memory = 'much'", "x = {}", '"a b" = 1'])
def test_a_bad_fact_is_named_with_its_line(tmp_path, text):
    run("gramway", "init", "site", "--port", "0")
    file = Path("site/gramway.toml")
    file.write_text(whole := f"{file.read_text()}[facts]\n{text}\n")
    assert f"gramway.toml:{whole.count(chr(10))}: " in run("gramway", "serve", "site").stderr


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a x\n\nA y", "index:3: a is listed twice"),
        ("site.example.org", 'index:1: "site.example.org" lists no site'),
        ("a x:99999", "index:1: .* is not a contact"),
        ("# none", "index lists no site"),
        ("".join(f"s{n} x\n" for n in range(MAX_SITES + 1)), "at most 1000 sites"),
    ],
    ids=lambda text: text[:20],
)
def test_an_invalid_index_is_refused_with_the_cause(text, message):

    assert re.search(message, refusal(read_index, SourceText("index", text))[1])
