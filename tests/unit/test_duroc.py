"""The language of multi-requests, and the barrier."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from duroc.barrier import Barrier, SubjobStatus
from duroc.request import StartType, SubjobTerms, Timing, split
from duroc.routing import RoutingTable
from gram.errors import GramError
from gram.subjob import World, host_runs, pack_hosts
from rsl.parser import parse
from rsl.printer import unparse

# The language


def test_attributes_outside_the_subjobs_apply_to_each_subjob():
    request = split(
        parse("""&(rsl_substitution=(S east))(count=2)(environment=(A 1))(lease=9)
        (resourceManagerContact=z)
        (+(&(resourceManagerContact=$(S)/pbs)(label=$(S))(count=3)(environment=(B 2)))
          (+(&(subjob_start_type=Loose-Barrier)(gramMyjob=independent)
              (|(resourceManagerName=a)(&(resourceManagerContact=b)(queue=short))))))""")
    )
    first, second = request.subjobs
    assert (first.terms.label, second.terms.label, request.timing.lease_seconds) == (
        "east",
        "subjob 1",
        9,
    )
    assert (second.terms.start, second.terms.is_hidden) == (StartType.LOOSE, True)
    assert [option.contact for option in first.alternatives + second.alternatives] == [
        "east/pbs",
        "a",
        "b",
    ]
    assert first.alternatives[0].request == parse(
        "&(rsl_substitution=(S east))(count=3)(environment=(A 1)(B 2))"
    )
    assert ["queue" in unparse(option.request) for option in second.alternatives] == [False, True]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("+(count=1)", "no subjob"),
        ("+(&(label=a))(&(label=a))", 'two subjobs have the label "a"'),
        ("+(&(subjobStartType=strict))", "strict-barrier"),
        ("+(&(subjobCommsType=x))", "blocking-join"),
        ("+(&(label=$(X)))", "undefined variable"),
        ('+(&(label="a\nb"))', "printable"),
        ("+(&(barrier_timeout=1))", 'outside the "+"'),
        ("+(&(a=b))(&(lease=1)(+(&(a=b))))", 'outside the "+"'),
        ("&(lease=0)(+(&(a=b)))", "1 or more"),
        ("+(&(restart=x))", "is not allowed in a multi-request"),
        ("+(|(&(label=a))(&(label=b)))", "differ in label"),
        ("+(|(+(&(a=b)))(a=c))", "cannot be an alternative"),
        ("+(&" + "(|(a=1)(a=2))" * 40 + ")", "more than 16 alternatives"),
        ("+" + "(&(a=b))" * 257, "over 256 subjobs"),
    ],
)
def test_an_invalid_multi_request_gets_a_hint_and_a_position(text, message):
    with pytest.raises(GramError, match=re.escape(message)) as raised:
        split(parse(text))
    assert raised.value.offset is not None


@given(st.lists(st.sampled_from(["a", "b.c", "d e", ""]), min_size=1))
def test_hosts_are_the_same_after_packing_and_unpacking(hosts):
    tidy = [{"d e": "d_e", "": "unknown"}.get(host, host) for host in hosts]
    assert [host for host, count in host_runs(pack_hosts(hosts)) for _ in range(count)] == tidy


@given(
    st.lists(st.tuples(st.sampled_from(StartType), st.booleans()), min_size=1, max_size=5),
    st.lists(st.floats(0, 100), min_size=1, max_size=4).map(sorted),
)
def test_the_barrier_never_opens_without_a_strict_subjob(subjobs, times):
    subjob_statuses = [
        SubjobStatus(
            terms=SubjobTerms(index=0, label="", start=start, is_hidden=False),
            hosts="h" if is_in else None,
        )
        for start, is_in in subjobs
    ]
    barrier, missing = (
        Barrier(Timing(barrier_seconds=50), 1),
        {s for s, is_in in subjobs if not is_in},
    )
    for now in (1 + offset for offset in times):
        is_ready = barrier.is_ready(subjob_statuses, now)
        assert not (is_ready and StartType.STRICT in missing)
        assert is_ready or missing - {StartType.NONE}
        assert bool(barrier.timeout_failure(subjob_statuses, now)) == (now >= 51 and not is_ready)


def test_messages_are_routed_once_and_only_from_a_subjob_s_own_ranks():
    router = RoutingTable(World({0: "a*2", 3: "b", 4: "c"}, is_relayed=True))
    sent = {"0.2.0": "x", "1.all.0": "y", "2.3.0": "forged", "../x": "", "gone.1": ""}
    assert router.route(0, sent) == {3: {"0.2.0": "x", "1.all.0": "y"}, 4: {"1.all.0": "y"}}
    assert router.route(0, sent) == {}
    assert router.route(3, {"listening": ""}) == {}  # its message may still be on its way
    assert router.rank_exit_notices(0, sent) == {3: {"gone.1": ""}}
    assert router.route(4, {"listening": ""}) == {4: {"gone.1": ""}}
    assert router.subjob_exit_notices(3) == {4: {"ended.2.3": ""}}
