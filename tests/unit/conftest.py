"""The guard that keeps unit tests quick: they may not use a site or a peer."""

import pytest

from lab.ours import OurSite

# `site`, `client` and the other fixtures of a site or a peer all depend on one of these.
FORBIDDEN_FIXTURES = {"common_site", "sites_folder", "lab", "servers", "stock_clients"}
HINT = "move the test to tests/site, tests/interop or tests/root"


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if names := FORBIDDEN_FIXTURES.intersection(item.fixturenames):
        pytest.fail(f"a unit test may not use {', '.join(sorted(names))}; {HINT}", pytrace=False)


@pytest.fixture(autouse=True)
def forbid_starting_a_site(monkeypatch):
    def fail(_):
        pytest.fail(f"a unit test may not start a site; {HINT}")

    monkeypatch.setattr(OurSite, "start", fail)
