import os
import signal

import pytest
from hypothesis import settings

from lab import stock
from support.clusters import lab  # noqa: F401 - a fixture
from support.harness import SHORT_RETRIES, Harness
from support.laptops import new_user, node  # noqa: F401 - fixtures
from support.servers import servers  # noqa: F401 - a fixture
from support.tokens import common_token_site, provider, public_ca, token_site  # noqa: F401 - fixtures

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A shell's `&` makes a process ignore SIGINT, and commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Turn a skip into a failure if GRAMWAY_NO_SKIPS says that every peer is installed."""
    report = yield
    if report.skipped and os.environ.get("GRAMWAY_NO_SKIPS"):
        report.outcome = "failed"
        report.longrepr = f"GRAMWAY_NO_SKIPS is set: {report.longrepr}"
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep each module with schedulers or servers on one worker, so that they start only once.

    Tests with schedulers run first, since they mostly wait.
    """
    items.sort(key=lambda item: "lab" not in item.fixturenames)
    for item in items:
        if {"lab", "servers"}.intersection(item.fixturenames):
            item.add_marker(pytest.mark.xdist_group(item.module.__name__))


@pytest.fixture(scope="session")
def common_site(tmp_path_factory):
    # The path has a quote in it, so that every test also tests the quoting of paths.
    with Harness(
        tmp_path_factory.mktemp("site") / "ada's",
        "cancel_grace_seconds = 1",
        sections=SHORT_RETRIES,
    ) as site:
        yield site


@pytest.fixture
def site(common_site):
    """Yield the site that all tests share unless they change or kill their site."""
    yield common_site
    common_site.check_log()


@pytest.fixture
def client(site):
    with site.connect() as connected:
        yield connected


@pytest.fixture
def sites_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("sites")


@pytest.fixture
def new_site(sites_folder):
    """Yield a function that starts a new site, for tests that change or kill one."""
    sites = []

    def make(settings_text="", sabotage=False, sections=""):
        sites.append(Harness(sites_folder / f"site {len(sites)}", settings_text, sections=sections))
        if sabotage:
            sites[-1].allow_sabotage()
        sites[-1].start()
        return sites[-1]

    yield make
    for site in sites:
        site.stop()
        site.check_log()


@pytest.fixture
def stock_clients():
    if missing := stock.missing_for_clients():
        pytest.skip(missing)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
