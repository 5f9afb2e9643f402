"""Shell scripts, with what they print under stock Globus."""

import pytest

from support.cases import cases, run_case
from support.processes import require_programs


@pytest.mark.parametrize("case", cases("jobs.jsonl"), ids=lambda case: case["name"])
def test_gramway_s_commands_and_site_print_the_same_as_stock_globus(site, case):
    if "openssl" in case["script"]:
        require_programs("openssl")
    run_case(case, site.environment())
