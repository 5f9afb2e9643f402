"""The status page in a real browser, and the `gramway admin` commands with the same data."""

import json
import os
import time
from collections import Counter
from datetime import datetime
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest
from selenium.webdriver.common.by import By
from selenium.webdriver.support.expected_conditions import staleness_of
from selenium.webdriver.support.select import Select
from selenium.webdriver.support.wait import WebDriverWait

from gatekeeper.ca import users
from gram.states import LIFECYCLE_ORDER, State
from lab import browser
from lab.ports import free_port
from support.clusters import section, until, until_reason
from support.fakes import FakeAdapter, executable
from support.harness import Harness
from support.processes import Pipe, eventually
from support.rsl import q, sh

pytestmark = pytest.mark.xdist_group(__name__)

HOSTILE = ["<script>document.title=1<", "\"'><img src=x onerror=alert(1)>", "&amp;{{7*7}}"]
GREEN, RED = "rgb(21, 128, 61)", "rgb(185, 28, 28)"
NAME = "Straße\u00a0ΟΔΌΣ İki \U0001f469\u200d\U0001f52c"  # noqa: RUF001 - it is Greek
FILLERS = 105


def id_of(job):
    return str(job.contact.job_id)


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    """Yield a site with jobs in all eight states and a removed service. No test changes a state."""
    top = tmp_path_factory.mktemp("page")
    fake_adapter, old = FakeAdapter(top / "puppet"), section("old", adapter="fork")
    sections = section("it", adapter=str(fake_adapter.path), poll_seconds=0.2) + old
    settings = f"monitor_port = {free_port()}\nfork_slots = 20"
    with (
        Harness(top / "site", settings, sections=sections) as site,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.chdir(top)
        users.add_user(site.settings, "Émile")
        user = site.user()
        for _ in range(FILLERS):  # none is committed, so they stay UNSUBMITTED and cost no process
            site.submit(sh("true", "(name=filler)(two_phase=900)"), user)
        jobs, started = {}, Pipe("started")

        def add(key, state, rsl, **options):
            jobs[key] = site.submit(rsl, **options)
            until(jobs[key], state)

        add("staging in", State.STAGE_IN, sh("true", "(hold_state=stage-in)"))
        add("staging out", State.STAGE_OUT, sh("true", "(hold_state=stage-out)"))
        add("good", State.DONE, sh("true", f"(name={q(NAME)})"), user=site.user("Émile"))
        add("exit 3", State.DONE, sh("exit 3"))
        add("killed", State.DONE, sh("kill -9 $$"))
        add("absent", State.FAILED, f"&(executable={q('/' + HOSTILE[1])})")
        add("long", State.DONE, sh(f"true {'x' * 300}\ntrue", f"(name={'w' * 200})"))
        add("old", State.DONE, sh("true"), service="old")
        add("queued", State.PENDING, sh("echo hello", "(name=queued)"), service="it")
        until_reason(jobs["queued"], "Priority")
        add("suspended", State.ACTIVE, sh("exec sleep 900"))
        assert site.gramway("suspend", jobs["suspended"].contact).returncode == 0
        script = 'ln -s "$GRAMWAY_PROGRESS" progress; echo >started; exec sleep 900'
        add("running", State.ACTIVE, sh(script, "(name=running)"))
        started.receive()
        for name in HOSTILE:
            script = 'printf "note=%s\\n" "$0" >>"$GRAMWAY_PROGRESS"; echo >started; exec sleep 900'
            program = executable(top / name, script)
            rsl = f"&(executable={q(program)})(directory={q(os.getcwd())})(project={q(name)})"
            add(name, State.ACTIVE, rsl)
            started.receive()
        file = site.folder / "gramway.toml"
        file.write_text(file.read_text().replace(old, ""))

        def admin(verb, *arguments):
            return site.gramway("admin", verb, site.folder, *arguments)

        assert admin("reload").returncode == 0
        yield SimpleNamespace(
            site=site,
            top=top,
            fake_adapter=fake_adapter,
            jobs=jobs,
            ids={key: id_of(job) for key, job in jobs.items()},
            admin=admin,
            json=lambda *arguments: json.loads(admin(*arguments, "--json").stdout),
            address=admin("page").stdout.strip(),
        )
        site.gramway("cancel", *(job.contact for job in jobs.values()))
        site.check_log()


class Page:
    def __init__(self, driver, address):
        self.driver, self.address = driver, address

    def open(self, **query):
        """Open the page, by default without refresh, so that none comes between two steps."""
        self.driver.get(f"{self.address}?{urlencode({'refresh': 0, **query})}")

    def find(self, selector):
        return self.driver.find_element(By.CSS_SELECTOR, selector)

    def texts(self, selector):
        """Return the elements' texts, read in one step that a refresh cannot interrupt."""
        script = "return [...document.querySelectorAll(arguments[0])].map(each => each.textContent)"
        return [text.strip() for text in self.driver.execute_script(script, selector)]

    def column(self, table, heading):
        return self.texts(f'#{table} td[data-label="{heading}"]')

    def details(self):
        return dict(zip(self.texts("#details th"), self.texts("#details td"), strict=True))

    def click(self, element):
        before = self.find("html")
        element.click()
        WebDriverWait(self.driver, 30, 0.02, [Exception]).until(staleness_of(before))

    def follow(self, text):
        self.click(self.driver.find_element(By.LINK_TEXT, text))

    def search(self, **fields):
        self.open(view="jobs")
        for name, text in fields.items():
            self.find(f"input[name={name}]").send_keys(text)
        self.click(self.find("button"))
        return self.column("jobs", "Id")


@pytest.fixture(scope="module")
def chromium():
    if missing := browser.missing():
        pytest.skip(missing)
    with browser.chromium() as driver:
        yield driver


@pytest.fixture
def page(chromium, sample):
    yield Page(chromium, sample.address)
    chromium.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
    chromium.get("about:blank")


def test_users_texts_never_become_markup(page, sample):
    def assert_inert():
        assert page.texts("script, img, link, iframe") == []
        assert page.driver.title == f"gramway at {sample.site.address}"
        assert page.driver.execute_script("return performance.getEntriesByType('resource')") == []

    page.open()
    assert_inert()
    assert page.column("jobs", "Name")[:3] == HOSTILE[::-1]
    page.find("[name=name]").send_keys(HOSTILE[1])
    Select(page.find("[name=state]")).select_by_value("ACTIVE")
    page.click(page.find("button"))
    assert page.column("jobs", "Name") == [HOSTILE[1]]
    assert page.find("[name=name]").get_attribute("value") == HOSTILE[1]
    page.follow("Resume")
    assert_inert()
    page.click(page.find("#jobs a"))
    assert page.column("timeline", "State") == ["UNSUBMITTED", "STAGE_IN", "PENDING", "ACTIVE"]
    assert page.texts("#progress td") == [str(sample.top / HOSTILE[1])]
    assert_inert()
    page.open(job=sample.ids["absent"])
    assert f"/{HOSTILE[1]}" in page.details()["reason"]
    assert_inert()
    page.open(job=HOSTILE[1])
    assert_inert()


def test_a_job_that_exits_non_zero_or_is_killed_is_marked_and_can_be_filtered(page, sample):
    failed = [sample.ids[key] for key in ("absent", "killed", "exit 3")]
    page.open(state="DONE")
    badges = page.driver.find_elements(By.CSS_SELECTOR, "#jobs .badge")
    colours = [
        (badge.text, "21, 128, 61" in badge.value_of_css_property("background-color"))
        for badge in badges
    ]
    assert Counter(colours) == {("DONE", True): 3, ("DONE, failed", False): 2}
    bars = Counter()
    for bar in page.driver.find_elements(By.CSS_SELECTOR, "figure + figure rect"):
        bars[bar.value_of_css_property("fill")] += int(bar.get_attribute("textContent").split()[0])
    assert (bars.pop(GREEN), bars.pop(RED), list(bars.values())) == (3, 1, [2])
    page.follow("2 failed")
    assert page.column("jobs", "Id") == failed[1:]
    assert page.search(failed=" ") == failed
    notes = [
        "the job failed with exit code 137, which stands for SIGKILL",
        "the job failed with exit code 3",
    ]
    assert page.column("jobs", "Note")[1:] == notes

    assert [job["id"] for job in sample.json("jobs") if job["failed"]] == failed
    _, exited, killed, _ = sample.admin("jobs", "--failed").stdout.splitlines()
    assert killed.endswith(notes[0])
    assert exited.endswith(notes[1])


def test_the_counts_add_up_to_the_list_of_jobs(page, sample):
    jobs = sample.json("jobs")
    expected = Counter((job["service"], job["state"]) for job in jobs)
    states, services = (
        [state.name for state in LIFECYCLE_ORDER],
        ["jobmanager", "jobmanager-fork", "it", "old"],
    )
    assert {state for _, state in expected} == set(State.__members__)
    table = [[expected[service, state] for state in states] for service in services]
    table = [[*row, sum(row)] for row in table]

    _, head, *rows = map(str.split, sample.admin("status").stdout.splitlines())
    assert head[2:11] == [*states, "TOTAL"]
    assert [list(map(int, row[2:11])) for row in rows] == table
    assert " ".join(rows[0][11:]) == "2 DONE job(s) exited non-zero"
    first = sample.json("status")["services"][0]
    assert (first["total"], first["failed"]) == (table[0][-1], 3)

    page.open()
    assert page.column("services", "Service") == services
    assert [th.upper().replace(" ", "_") for th in page.texts("#services th")[3:]] == head[2:11]
    cells = page.texts("#services td:nth-child(n+4)")
    assert [int(cell.split()[0]) for cell in cells] == [count for row in table for count in row]
    assert page.texts("#matches")[0].startswith(f"{len(jobs)} jobs match.")


def test_a_removed_service_is_shown_and_can_be_chosen(page, sample):
    page.open()
    assert page.column("services", "Health")[-1] == "removed"
    Select(page.find("[name=service]")).select_by_value("old")
    page.click(page.find("button"))
    assert page.column("jobs", "Id") == [sample.ids["old"]]


def test_progress_in_the_list_is_current_and_has_its_time(page, sample):
    def report(percent):
        with (sample.top / "progress").open("a") as file:
            file.write(f"percent={percent}\n")

    page.open(view="jobs", name="running", refresh=1)
    start = int(time.time())
    report(40)  # only the page's own refresh can show this
    (note,) = eventually(lambda: [note for note in page.column("jobs", "Note") if "=40" in note])
    note_text, read_at = note.split(" read at ")
    assert note_text == "percent=40"
    assert (
        start - 1 <= datetime.fromisoformat(read_at.replace(" UTC", "Z")).timestamp() <= time.time()
    )
    page.open()
    report(70)

    def listed():
        (job,) = sample.json("jobs", "--name", "running")
        return job["progress"] == {"percent": "70"} and job["progress_read_at"]

    assert datetime.fromisoformat(eventually(listed)).timestamp() >= start


def test_no_page_that_refreshes_has_a_field_to_type_in(page):
    def parts():
        return bool(page.texts("meta[http-equiv=refresh]")), bool(page.texts("input"))

    page.driver.get(page.address)
    assert parts() == (True, False)
    page.follow("Search")
    assert parts() == (False, True)
    page.find("[name=name]").send_keys("running")
    page.click(page.find("button"))
    assert parts() == (False, True)
    page.follow("Resume")
    assert (parts(), page.column("jobs", "Name")) == ((True, False), ["running"])
    page.follow("Pause")
    assert (parts(), page.find("[name=name]").get_attribute("value")) == ((False, True), "running")


def test_a_job_s_page_shows_the_same_details_as_admin_job(page, sample):
    job = sample.jobs["queued"]
    sample.fake_adapter.on("hold", "echo no holds here >&2; exit 1")
    sample.site.gramway("hold", job.contact)
    sample.fake_adapter.on("poll", "echo the controller is down >&2; exit 1")
    try:
        until_reason(job, "the controller is down")
        summary, history, audit = sample.admin("job", id_of(job)).stdout.split("\n\n")
        page.open(service="it")
        assert "the controller is down" in page.column("jobs", "Note")[0]
        page.open(job=id_of(job))
    finally:
        sample.fake_adapter.on("poll", 'for id; do echo "$id pending Priority"; done')
    details = page.details()
    printed = [line.split("  ", 1) for line in summary.splitlines()]
    printed += [line.split(": ", 1) for line in history.splitlines()[1:] if ": " in line]
    printed = {label.strip(): value.strip() for label, value in printed}
    assert printed.keys() >= {"command", "folder", "request", "scheduler's id", "refused order"}
    assert printed.items() <= details.items()
    assert details["command"] == "sh -c 'echo hello'"
    assert "no holds here" in details["refused order"]
    assert history.splitlines()[0] == f"PENDING: {details['reason']}"
    actions = [line.split()[2] for line in audit.splitlines()[1:]]
    assert page.column("audit", "Action") == actions
    assert {"submit", "hold"} <= set(actions)


def test_a_job_is_found_by_its_id_its_first_digits_or_its_contact(page, sample):
    job_id, contact = sample.ids["good"], str(sample.jobs["good"].contact)
    for text in (job_id, f" {job_id[:8]} ", contact):
        assert (page.search(id=text), page.texts("#matches")) == ([job_id], ["1 job matches."])
    assert [job["id"] for job in sample.json("jobs", "--id", contact)] == [job_id]
    assert [job["id"] for job in sample.json("jobs", "--id", job_id[0])] == [
        job["id"] for job in sample.json("jobs") if job["id"][0] == job_id[0]
    ]
    assert (page.search(id="0"), page.texts("#matches")) == ([], ["No jobs match."])
    assert page.search(id="seven") == []
    assert "digits of its id" in page.texts("#matches")[0]
    assert "digits of its id" in sample.admin("jobs", "--id", "seven").stderr


def test_a_search_ignores_letter_case_in_any_alphabet(page, sample):
    searches = [
        ("name", "STRASSE οδός iki"),
        ("identity", "cn=éMILE"),
        ("identity", "e\u0301mile"),  # the accent as a character of its own
        ("identity", r"/CN=\xC3\x89mile"),  # as it is listed
    ]
    for field, text in searches:
        assert page.search(**{field: text}) == [sample.ids["good"]], text
    assert page.column("jobs", "Name") == [NAME]
    for field, text in searches[:2]:
        assert [job["id"] for job in sample.json("jobs", f"--{field}", text)] == [
            sample.ids["good"]
        ]


def test_the_job_list_links_to_older_and_newer_pages(page, sample):
    ids = [job["id"] for job in sample.json("jobs", "--name", "filler")]
    page.open(name="filler")
    for link, start in [("Older", 50), ("Older", 100), ("Newer", 50), ("Newer", 0)]:
        page.follow(link)
        end = min(start + 50, FILLERS)
        assert page.column("jobs", "Id") == ids[start:end]
        assert page.texts("#matches") == [f"{FILLERS} jobs match. These are {start + 1} to {end}."]
        assert ("Newer" in page.texts("a"), "Older" in page.texts("a")) == (start > 0, start < 100)
    assert f"newest 50 of {FILLERS} jobs" in sample.admin("jobs", "--name", "filler").stderr


@pytest.mark.parametrize("width", [390, 1280])
def test_no_element_overflows_the_window(page, sample, width):
    size = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    page.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    overflowing = """return [...document.querySelectorAll('body *')].filter(
        each => each.getBoundingClientRect().right > innerWidth || each.matches('div, pre, td')
            && each.scrollWidth > each.clientWidth + 1 && each.clientWidth
        ).map(each => each.tagName)"""
    for query in [{}, {"refresh": 60, "name": "w" * 200}, {"job": sample.ids["long"]}]:
        page.open(**query)
        assert page.driver.execute_script(overflowing) == [], query


def test_the_address_works_without_its_last_slash(page, sample):
    page.driver.get(page.address.removesuffix("/"))
    page.click(page.find("#jobs a"))
    assert page.details()["name"] == HOSTILE[-1]
    page.click(page.find("h1 a"))
    assert page.column("services", "Service")[0] == "jobmanager"
