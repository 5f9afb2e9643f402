"""The HTTPS face, tested with third-party clients."""

import json
import re
from pathlib import Path

import jsonschema
import pytest

from clients.jobs.gram_job import GramJob
from clients.jobs.handle import wait_for_end
from gatekeeper.ca import users
from gatekeeper.faces.rest.paths import SPEC
from gram.contacts import JobContact
from gram.states import Signal
from gsi import proxy
from support.gram import refusal, with_proxy
from support.processes import Pipe, eventually
from support.rsl import KEPT, sh


def error_codes(response):
    jsonschema.validate(response.json(), {**SPEC, "$ref": "#/components/schemas/Error"})
    return response.status_code, response.json()["error"]["code"]


def events(response):
    for line in response.iter_lines(chunk_size=None):
        if line.startswith(b"data: "):
            yield json.loads(line[6:])


def test_all_error_responses_have_the_same_schema(site, client):
    client.submit(executable="/bin/true")  # This delegates a proxy to the site.
    https = site.https()
    misspelt = https.post("/jobs", json={"rsl": "&(exectuable=/bin/true)"})
    assert error_codes(misspelt) == (400, 1)
    assert misspelt.json()["error"]["offset"] == 2
    assert error_codes(https.get("/jobs/00000")) == (404, 156)
    assert error_codes(https.post("/jobs", json={"rsl": "&(a=b)", "service": "no"})) == (404, 93)
    assert "servce" in https.post("/jobs", json={"rsl": "", "servce": "x"}).text
    assert error_codes(https.post("/jobs", data="[" * 100_000))[0] == 400
    assert error_codes(https.get("/jobs", params={"limit": "many"}))[0] == 400
    assert error_codes(https.post("/delegations", data=b" " * 200_000))[0] == 413
    assert "at most 1000" in https.post("/batches", json={"jobs": [1] * 1_000_000}).text
    assert "4 of its first digits" in https.get("/jobs/12").text
    assert error_codes(https.get("/nothing"))[0] == 404
    assert https.delete("/jobs").headers["Allow"] == "POST, GET"


@pytest.mark.parametrize(
    ("query", "body", "message"),
    [
        ({"page": "2"}, None, "page: give the value of `next`"),
        ({"page": "1.1-1\n"}, None, "page: give the value of `next`"),
        ({"failed": "yes"}, None, "failed: give true or false"),
        ({"state": "running"}, None, "give one of PENDING, "),
        (None, {"rsl": None}, "rsl: give a string"),
        (None, {"rsl": "", "submission_id": 123}, "submission_id: give a string"),
        (None, {"rsl": "", "submission_id": ""}, "it is empty"),
        (None, {"rsl": "", "service": "x" * 201}, "at most 200 characters"),
    ],
)
def test_the_error_for_a_parameter_says_what_to_give(site, query, body, message):
    https = site.https()
    response = https.post("/jobs", json=body) if body else https.get("/jobs", params=query)
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]


def test_a_repeated_submission_id_gives_one_job(site, client):
    client.submit(executable="/bin/true")
    request = {"rsl": sh("echo ran >>count"), "submission_id": str(Path.cwd()).replace(" ", "")}
    (job_id,) = {site.https().post("/jobs", json=request).json()["id"] for _ in range(3)}
    client.job(job_id).wait()
    assert Path("count").read_text() == "ran\n"


def test_a_request_with_an_origin_header_is_refused(site):
    assert site.https().get("/jobs").status_code == 200
    assert error_codes(site.https().get("/jobs", headers={"Origin": "null"})) == (403, 7)


def test_a_limited_proxy_may_only_read_status_and_cancel(site, client):
    Pipe("never")
    job = client.submit(sh('cp "$X509_USER_PROXY" limited; echo copied; read x <never'))
    next(job.follow())
    https, allowed = site.https(proxy=Path("limited").absolute()), set()
    for path, item in SPEC["paths"].items():
        url = re.sub("{.*}", "a" * 32, path.replace("{id}", job.id)).removeprefix("/v1")
        for method in item.keys() - {"parameters"}:
            waits = {"seconds": 0} if url.endswith("/wait") else {}
            if (response := https.request(method, url, params=waits)).ok:
                allowed.add(item[method]["operationId"])
            else:
                assert error_codes(response) == (403, 7)
    assert allowed == {"login", "describe", "status", "wait", "cancel"}
    assert job.wait().error_code == 8


def test_a_limited_proxy_cannot_make_the_site_write_a_file_over_gram(site):
    job = site.submit(sh("echo text", KEPT + "(hold_state=start)"))
    limited, target = (
        with_proxy(site.user(), info=proxy.cert_info(proxy.LIMITED)),
        f"(stdout={Path('x').absolute()})",
    )
    update = GramJob(limited, job.contact).signal
    assert "limited" in refusal(update, Signal.STDIO_UPDATE, f"&{target}")[1]
    assert "limited" in refusal(site.submit, f"&(restart={job.contact}){target}", limited)[1]
    job.release()
    wait_for_end(job)
    assert not Path("x").exists()


def test_other_users_cannot_see_or_control_a_job_and_a_ban_applies_to_open_connections(new_site):
    site = new_site()
    users.add_user(site.settings, "bob", None)
    job, bob = site.connect().submit(sh("true"), hold_state="start"), site.https("bob")
    assert bob.get("/jobs").json()["jobs"] == bob.get("/events?after=0").json()["jobs"] == []
    for path, item in SPEC["paths"].items():
        for method in (item.keys() - {"parameters"}) if "{id}" in path else ():
            query = {"path": "x"} if path.endswith("/file") else {}
            response = bob.request(method, path.format(id=job.id)[3:], params=query)
            assert error_codes(response) == (403, 162)
    assert error_codes(bob.get(f"/jobs/{job.id[:8]}")) == (404, 156)
    site.settings.ban_list.write_text(f'"{bob.get("").json()["identity"]}"\n')
    eventually(lambda: bob.get("/jobs").status_code == 403)


def test_an_unmapped_owner_can_cancel_a_job_but_not_use_its_account(new_site):
    site = new_site()
    job = site.connect().submit(sh("true"), hold_state="start")
    Path("mine").touch()
    site.settings.grid_mapfile.write_text("")
    update = GramJob(site.user(), JobContact.parse(job.contact)).signal
    assert refusal(update, Signal.STDIO_UPDATE, "&(stdout=new)")[0] == 7
    assert refusal(job.put, "mine", "new")[0] == refusal(job.ls)[0] == 7
    assert job.cancel().error_code == 8


def test_the_job_list_can_be_filtered_and_paged(new_site):
    site = new_site()
    client, https = site.connect(), site.https()
    held = client.submit_many([{"executable": "/bin/true", "hold_state": "stage-in"}] * 5)
    (done := client.submit(executable="/bin/date")).wait()
    eventually(lambda: len(list(client.jobs("stage_in"))) == 5)
    seen, page = [], None
    for _ in range(3):
        response = https.get("/jobs", params={"state": "STAGE_IN", "limit": 2, "page": page}).json()
        seen, page = seen + [job["id"] for job in response["jobs"]], response["next"]
    assert (sorted(seen), page) == (sorted(job.id for job in held), None)
    assert list(client.jobs(name="date")) == list(client.jobs("done")) == [done]
    assert next(client.jobs()) == done
    assert list(client.jobs(service="jobmanager-fork")) == []


def test_events_resume_after_a_restart_of_the_site(new_site):
    site, go = new_site(), Pipe("go")
    job = site.connect().submit(sh("read x <go; exit 5"))
    stream = {"Accept": "text/event-stream"}
    with site.https().get(f"/events?job={job.id}", headers=stream, stream=True) as response:
        cursor = next(event for event in events(response) if event["state"] == "ACTIVE")["cursor"]
    site.kill()
    go.send()
    site.start()
    stream["Last-Event-ID"] = str(cursor)
    with site.https().get("/events", headers=stream, stream=True) as response:
        last = next(event for event in events(response) if event["state"] == "DONE")
    jsonschema.validate(last, {**SPEC, "$ref": "#/components/schemas/Job"})
    assert (last["exit_code"], last["cursor"] > cursor) == (5, True)


def test_a_stalled_reader_and_a_huge_output_use_little_gatekeeper_memory(new_site):
    site = new_site()
    client = site.connect()
    client.submit(executable="/bin/true").wait()
    before = site.gatekeeper().memory_info().rss
    flood = 'seq 2000000 | sed "s/.*/name&=1/" >>"$GRAMWAY_PROGRESS"; head -c 100000000 /dev/zero'
    job = client.submit(sh(flood))
    with site.https().get(f"/jobs/{job.id}/stdout?follow=true", stream=True) as stalled:
        assert len(job.wait().progress) == 32
        assert client.submit(executable="/bin/true").wait().exit_code == 0
        assert site.gatekeeper().memory_info().rss - before < 15 << 20
        assert sum(map(len, stalled.iter_content(1 << 20))) == 100_000_000


def test_a_connection_over_max_connections_is_refused(new_site):
    site = new_site("max_connections = 2")
    kept = [site.https() for _ in range(3)]
    assert [session.get("").status_code for session in kept] == [200, 200, 409]
    kept[0].close()
    eventually(lambda: kept[2].get("").ok)
