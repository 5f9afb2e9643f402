"""The gatekeeper's bookkeeping of multi-requests."""

from unittest.mock import Mock

from twisted.internet.task import Clock

from gatekeeper.coallocation.groups import Groups
from gatekeeper.store.job_rows import NoSuchJob


def test_an_ended_group_does_nothing_when_it_is_woken_late():
    clock, store = Clock(), Mock(**{"job.side_effect": NoSuchJob()})
    groups = Groups(clock, store, Mock())
    groups.observe(Mock(id=7, is_group=True))
    group = groups._groups[7]
    clock.advance(0)
    assert (groups._groups, store.job.call_count) == ({}, 1)
    group.wake()
    clock.advance(0)
    assert store.job.call_count == 1
