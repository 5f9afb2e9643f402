"""Shell scripts, with what they print under stock Globus."""

import pytest

from support.cases import cases, run_case


@pytest.mark.parametrize("case", cases("jobs.jsonl"), ids=lambda case: case["name"])
def test_our_commands_at_our_site(site, case):
    run_case(case, site.environment())
