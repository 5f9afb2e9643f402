"""The broker's choice of a site, and the request that it makes for that site."""

import pytest

from clients.broker.matcher import RuledOut, alternatives_of, resolve
from clients.broker.site_query import QueueOffer
from gram.contacts import ServiceContact
from gram.queues import Queue
from gram.request_text import parse_request
from rsl.printer import unparse
from support.gram import refusal

OFFER = QueueOffer(
    site="big",
    contact=ServiceContact("big"),
    scheduler="slurm",
    queue=Queue(name="long", total_slots=64, hosts=4, memory=16000, arch="x86_64", opsys="linux"),
    limits={"count": 64, "maxwalltime": 600, "priority": 0},
    attributes=frozenset(
        {"executable", "count", "queue", "minmemory", "hostcount", "maxwalltime"}
        | {"qos", "arguments", "rslsubstitution"}
    ),
    added_facts={"has_java": True, "software": ["Blast", "gromacs"], "bits": 64},
    applications=(),
    is_general_purpose=True,
    service_error="",
    closed="",
)


def verdict(relations):
    (alternative,) = alternatives_of(parse_request(f"&{relations}"))
    try:
        return unparse(resolve(alternative, OFFER).request).removesuffix("(queue=long)")[1:]
    except RuledOut as reason:
        return str(reason)


@pytest.mark.parametrize(
    ("relations", "expected"),
    [
        ("(count=8)(memory>=4096)(arch=X86_64)", "(count=8)(min_memory=4096)"),
        ("(count=13)(memory>4095)", "13 times 4096 MB does not fit on its host(s) of 16000 MB"),
        ("(memory=100)(min_memory=50)", "(min_memory=50)(min_memory=100)"),
        ("(memory>=16001)", "(memory>=16001) is not met, because its memory is 16000"),
        ("(count>=5)(count<=9)(count!=5)", "(count=6)"),
        ("(count<100)", "(count=64)"),
        ("(count>64)", "its count is at most 64"),
        ("(count>=5)(count<5)", "(count<5) contradicts the rest of the request"),
        ("(max_wall_time=601)", "its max_wall_time is at most 600"),
        ("(host_count=5)", "it has 4 host(s) up"),
        ("(priority<=10)", ""),
        ("(gpus=1)", "it does not support gpus"),
        ("(queue!=long)", "(queue!=long) requires another queue"),
        ("(qos=high)(os=Linux)(hasJava=yes)(software=blast)(bits=64.0)", "(qos=high)"),
        ("(arch=aarch64 x86_64)(software!=amber)", ""),
        ("(arch!=x86_64)", "(arch!=x86_64) is not met, because its arch is x86_64"),
        ("(region!=eu)", 'it does not report "region"'),
        ("(exectuable=a)", 'it does not report "exectuable"; did you mean "executable"?'),
        ("(rsl_substitution=(N 70))(count>=$(N))", "its count is at most 64"),
        ("(arguments=$(HOME))", "(arguments=$(HOME))"),
    ],
)
def test_a_request_is_resolved_for_an_offer_or_ruled_out_with_a_reason(relations, expected):
    assert verdict(relations) == expected


@pytest.mark.parametrize(
    ("relations", "message"),
    [
        ("(memory>=4G)", "sizes are megabytes"),
        ("(executable!=a)", 'executable takes only "="'),
        ("(|(a=1)(a=2))" * 40, "over 64 alternatives"),
    ],
)
def test_a_request_that_no_site_could_match_is_refused(relations, message):
    assert message in refusal(alternatives_of, parse_request(f"&{relations}"))[1]
