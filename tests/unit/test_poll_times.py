"""The pause between two polls of a scheduler."""

import pytest

from gatekeeper.polling.polls import _PollGroup


@pytest.mark.parametrize(
    ("is_at_ssh_site", "jobs", "age", "pause"),
    [(True, 1, 0, 0.5), (True, 2, 0, 1), (False, 1, 0, 1), (True, 1, 20, 5)],
)
def test_only_the_one_young_job_of_an_ssh_site_is_polled_twice_a_second(
    is_at_ssh_site, jobs, age, pause
):
    group = _PollGroup(15, is_at_ssh_site, dict.fromkeys(range(jobs)), polled_at=age)
    assert group.due(age) - age == pause
