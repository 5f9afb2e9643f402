"""The `gramway admin` commands, and a site's log."""

import csv
import json
import re
import shutil
import socket
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import requests

from adapters.commands import Reply
from clients.jobs.handle import wait_for_end
from gatekeeper.admin import socket_client
from gatekeeper.ca import users
from gatekeeper.config import settings_file
from gatekeeper.errors import SiteError
from gatekeeper.launcher import served
from gram.messages import OutputRequest
from gram.states import State
from gsi.masking import without_keys, without_url_secrets
from lab.ports import free_port
from support.clusters import section, until
from support.fakes import FakeAdapter
from support.gram import refusal
from support.harness import Harness
from support.processes import Pipe, eventually, run
from support.rsl import KEPT, q, sh


def admin(site, verb, *arguments):
    return site.gramway("admin", verb, site.folder, *arguments)


def as_json(site, verb, *arguments):
    return json.loads(admin(site, verb, "--json", *arguments).stdout)


def test_an_admin_can_list_inspect_and_cancel_any_user_s_jobs(new_site):
    site = new_site()
    identity = users.add_user(site.settings, "ada")
    script = 'echo percent=40 >>"$GRAMWAY_PROGRESS"; echo >started; exec sleep 100'
    started, other_job = Pipe("started"), site.submit(sh("sleep 100"))
    adas_job = site.submit(sh(script, "(project=moon)"), site.user("ada"))
    started.receive()
    until(adas_job, State.ACTIVE)
    job_id = str(adas_job.contact.job_id)
    assert [
        job["id"] for job in as_json(site, "jobs", "--identity", "ADA", "--state", "running")
    ] == [job_id]
    assert identity in admin(site, "jobs").stdout
    details = admin(site, "job", job_id[:6]).stdout
    for expected in (identity, "moon", "percent=40", "exec sleep 100", "STAGE_IN", "allow  submit"):
        assert expected in details
    assert admin(site, "cancel", "--identity", identity[:-1]).stdout == "Cancelled 0 job(s)\n"
    assert admin(site, "cancel", "--identity", identity, "--why", "too big").returncode == 0
    status = adas_job.status()
    assert (status.failure_code, status.reason) == (9, "the site's admin cancelled it: too big")
    assert not other_job.status().state.is_final
    assert (
        "1 had ended already" in admin(site, "cancel", other_job.contact, adas_job.contact).stdout
    )
    site.stop()
    assert as_json(site, "job", adas_job.contact)["state"] == "FAILED"
    assert "not being served" in admin(site, "status").stderr
    assert "no jobs have the id 0000" in admin(site, "job", "0000").stderr


def test_a_drained_service_takes_no_new_jobs_even_after_a_restart(new_site):
    site, gate = new_site(), Pipe("gate")
    running = site.submit(sh("read _ <gate"), service="jobmanager-fork")
    assert "1 job(s) have not ended" in admin(site, "drain", "fork", "--why", "back at noon").stdout
    site.stop()
    site.start()
    code, message = refusal(site.submit, sh("true"), service="jobmanager-fork")
    assert (code, "no new jobs for now (back at noon)" in message) == (94, True)
    assert "back at noon" in site.gramway("info").stdout
    assert [service["status"] for service in as_json(site, "status")["services"]] == [
        "ok",
        "drained",
    ]
    assert site.finish(sh("true")).exit_code == 0
    gate.send()
    assert until(running, State.DONE).exit_code == 0
    admin(site, "reopen")
    assert site.finish(sh("true"), service="jobmanager-fork").exit_code == 0
    assert "has no service" in admin(site, "drain", "../x").stderr


def test_a_ban_applies_at_once_and_keeps_the_other_lines_of_the_ban_list(new_site):
    site = new_site()
    identity, others = site.user().identity, "# ours\n/O=Other/CN=One"
    site.settings.ban_list.write_text(others)
    assert admin(site, "ban", identity).returncode == 0
    assert "is banned" in refusal(site.submit, sh("true"))[1]
    assert admin(site, "unban", identity.upper()).returncode == 0
    assert site.finish(sh("true")).exit_code == 0
    assert site.settings.ban_list.read_text() == others + "\n"
    assert "check its spelling" in admin(site, "ban", "/O=No/CN=Body").stderr
    assert "is not a valid identity" in admin(site, "ban", "ada").stderr


@pytest.mark.parametrize("protocol", ["https", "gram"])
def test_a_ban_closes_an_open_output_stream(new_site, protocol):
    site = new_site()
    job = site.submit(sh("echo first; exec sleep 100", KEPT))
    command = "gramway", "logs", "-f", str(job.contact)
    with site.spawn(*command, stderr=-1, env={"GRAMWAY_PROTOCOL": protocol}) as logs:
        assert logs.stdout.readline() == "first\n"
        admin(site, "ban", site.user().identity)
        assert {"https": "is banned", "gram": "broke"}[protocol] in logs.communicate()[1]
    admin(site, "cancel", job.contact)


def test_a_command_keeps_following_its_job_through_a_short_ban(new_site):
    site, gate = new_site(), Pipe("gate")
    script = f"echo first; read _ <{gate.path}; echo last; exit 3"
    with site.spawn("gramway", "run", "/bin/sh", "-c", script) as command:
        assert command.stdout.readline() == "first\n"
        admin(site, "ban", site.user().identity)
        eventually(lambda: any("/wait" in line["action"] and line["code"] for line in site.audit()))
        admin(site, "unban", site.user().identity)
        gate.send()
        assert (command.communicate()[0], command.returncode) == ("last\n", 3)


def test_a_ban_closes_the_connection_of_a_reader_who_has_stopped_reading(new_site):
    site = new_site()
    job = site.submit(sh("echo output", KEPT))
    wait_for_end(job)
    chunks = job.output(OutputRequest("stdout"))
    assert next(chunks) == b"output\n"

    def is_connected():
        return any(link.status == "ESTABLISHED" for link in site.gatekeeper().net_connections())

    assert is_connected()
    admin(site, "ban", site.user().identity)
    eventually(lambda: not is_connected())


@pytest.mark.parametrize("loss", ["ban", "mapping"])
def test_waiting_jobs_do_not_start_while_their_owner_has_no_rights(new_site, loss):
    site, gate = new_site("fork_slots = 1"), Pipe("gate")
    identity, mapfile = users.add_user(site.settings, "ada"), site.settings.grid_mapfile
    first = site.submit(sh("read _ <gate"))
    until(first, State.ACTIVE)
    waiting = [site.submit(sh("touch ran"), site.user("ada")) for _ in range(3)]
    for job in waiting:
        until(job, State.PENDING)
    text = mapfile.read_text()
    if loss == "ban":
        admin(site, "ban", identity)
    else:
        mapfile.write_text(text.replace("CN=ada", "CN=other"))
    gate.send()
    assert site.finish(sh("true")).exit_code == 0  # The waiting jobs hold no slot.
    eventually(
        lambda: "the job is not started" in as_json(site, "job", waiting[0].contact)["reason"]
    )
    assert not Path("ran").exists()
    site.settings.ban_list.unlink(missing_ok=True)
    mapfile.write_text(text)
    assert [until(job, State.DONE).exit_code for job in waiting] == [0] * 3


def test_a_reload_applies_only_valid_settings_and_jobs_keep_running(new_site):
    site, gate = new_site(), Pipe("gate")
    file = site.folder / "gramway.toml"
    text = file.read_text()
    with site.spawn(
        "gramway", "run", "--dir", Path.cwd(), "/bin/sh", "-c", "echo a; read _ <gate; echo b"
    ) as command:
        assert command.stdout.readline() == "a\n"
        before = site.gatekeeper().pid
        (site.folder / "state/link").symlink_to("none/log")
        with socket.create_server(("127.0.0.1", 0)) as other:
            for bad, expected in [
                ("max_cuont = 1\n" + text, 'toml:1: unknown setting "max_cuont"; did you mean'),
                ('trust_folder = "none"\n' + text, "folder not found"),
                ('trust_folder = "cache"\n' + text, "holds no CA"),
                ('audit_log = "state/link"\n' + text, "cannot write"),
                (text.replace(str(site.settings.port), "1"), "cannot change port"),
                ('host_key = "none"\n' + text, "none: No such file"),
                ('grid_mapfile = "none"\n' + text, "none: No such file"),
                ('audit_log = "none/log"\n' + text, "cannot write"),
                (text.replace('host = "localhost"', 'host = "other"'), "is not for other"),
                (f"monitor_port = {other.getsockname()[1]}\n" + text, "already in use"),
                (f"monitor_port = {site.settings.port}\n" + text, "the same as port"),
            ]:
                file.write_text(bad)
                assert expected in admin(site, "reload").stderr
                assert admin(site, "status").stdout.startswith(f"{site.address} is ok")
        assert site.gatekeeper().pid == before
        file.write_text(text + '[environment]\nNEW = "yes"\n')
        assert admin(site, "reload").returncode == 0
        assert site.run(sh("echo $NEW")).out == "yes\n"
        gate.send()
        assert (command.stdout.read(), command.wait()) == ("b\n", 0)
    assert "ERROR the gatekeeper" not in site.log.read_text()


def test_a_site_falls_back_to_the_old_settings_if_the_new_ones_cannot_be_served(new_site):
    site = new_site()
    file = site.folder / "gramway.toml"
    text = file.read_text()

    def assert_replaced(pid):
        eventually(lambda: admin(site, "status").returncode == 0 and site.gatekeeper().pid != pid)
        assert site.finish(sh("true")).exit_code == 0

    file.write_text('host_key = "none"\n' + text)
    assert_replaced(socket_client.call(site.settings, "reload"))  # This skips the checks.
    assert "going back to the old ones" in site.log.read_text()
    file.write_text("half = edited\n" + text)
    (gatekeeper := site.gatekeeper()).kill()
    assert_replaced(gatekeeper.pid)


def test_the_served_settings_still_apply_after_the_files_that_they_name_change(new_site):
    rvf, adapter, plugin = Path("a.rvf"), FakeAdapter(Path("puppet")).path, Path("scheme.py")
    rvf.write_text("Attribute: colour\nDefault: red")
    plugin.touch()
    sections = section("it", adapter="fork", rvf=str(rvf.absolute()), prologue=":")
    sections += section("other", adapter=str(adapter))
    site = new_site(sections=f'{sections}[staging.plugins]\nown = "{plugin.absolute()}"\n')
    rvf.write_text("Attribute: colour\nDefault: blue")
    assert "with other settings" in admin(site, "check").stdout
    rvf.write_text('Description: "half')
    adapter.unlink()
    plugin.unlink()
    assert "a.rvf:1" in admin(site, "reload").stderr
    (gatekeeper := site.gatekeeper()).kill()
    gatekeeper.wait()
    assert admin(site, "status").returncode == 0  # This waits for the next gatekeeper.
    site.finish(sh("echo $RSL_COLOUR >colour"), service="it")
    assert Path("colour").read_text() == "red\n"
    site.stop()
    listed = admin(site, "jobs", "--json")
    assert (len(json.loads(listed.stdout)), "last served" in listed.stderr) == (1, True)


def test_the_saved_settings_keep_the_launcher_s_home_and_have_a_format_version(
    tmp_path, monkeypatch
):
    folder = Harness(tmp_path / "site").folder
    (file := folder / "gramway.toml").write_text('audit_log = "~/log"\n' + file.read_text())
    monkeypatch.setenv("HOME", "/launcher")
    served.save(settings_file.load(folder))
    monkeypatch.setenv("HOME", "/gatekeeper")
    assert served.load(folder).audit_log == Path("/launcher/log")
    (copy := folder / "served.json").write_text(copy.read_text().replace('": 1', '": 2', 1))
    with pytest.raises(SiteError, match="serve it again"):
        served.load(folder)


def test_a_fallback_to_the_old_settings_is_reported_and_audited(new_site):
    site = new_site()
    file = site.folder / "gramway.toml"
    with socket.socket(socket.AF_UNIX) as unopenable:  # A socket passes the command's checks.
        unopenable.bind("log")
    file.write_text(f'audit_log = "{Path("log").absolute()}"\n' + file.read_text())
    assert "before the site is next started" in admin(site, "reload").stderr
    assert "reload, and fall back" in site.settings.audit_log.read_text()


def test_a_removed_service_is_shown_while_it_has_jobs(new_site):
    site = new_site(sections=(fork_section := section("it", adapter="fork")))
    job, file = site.submit(sh("sleep 100"), service="it"), site.folder / "gramway.toml"
    until(job, State.ACTIVE)
    file.write_text(file.read_text().replace(fork_section, ""))
    admin(site, "reload")
    assert admin(site, "status").stdout.split()[-7:] == ["it", "removed", "0", "1", "0", "0", "1"]
    assert admin(site, "cancel", job.contact, job.contact).stdout == "Cancelled 1 job(s)\n"
    assert admin(site, "status").stdout.split()[-7:] == ["it", "removed", "0", "0", "0", "1", "1"]


def test_admin_commands_are_audited_and_invalid_arguments_are_explained(new_site):
    site = new_site()
    job = site.submit(sh("sleep 100", "(name=nap)"))
    assert [job["name"] for job in as_json(site, "jobs", "--name", "nap")] == ["nap"]
    for arguments, expected in [
        (["cancel", "--service", "frok"], "has no service"),
        (["jobs", "--service", "frok"], "has no service"),
        (["cancel", "--identity", "ada"], "is not a valid identity"),
        (["jobs", "-n", "0"], "1 or more"),
        (["ban", "/O=A/CN=a\\"], "is not a valid identity"),
        (["backup", site.folder / "gramway.toml"], "is not a backup"),
        (["backup", "/dev/null"], "is not a backup"),
        (["backup", "none/copy"], "none/copy: No such file"),
    ]:
        assert expected in admin(site, *arguments).stderr
    for arguments in (
        ["cancel", job.contact],
        ["drain", "fork", "--why", "noon"],
        ["drain", "fork"],
    ):
        assert admin(site, *arguments).returncode == 0
    assert "noon" in admin(site, "status").stdout
    admin(site, "ban", "/O=A/CN=B")
    lines = map(json.loads, site.settings.audit_log.read_text().splitlines())
    assert [
        (record["action"], record["job"]) for record in lines if record["address"] == "admin"
    ] == [
        ("cancel", job.contact.job_id),
        *[("drain jobmanager-fork", None)] * 2,
        ("ban /O=A/CN=B", None),
    ]
    assert (site.settings.state_folder / "admin.socket").stat().st_mode & 0o777 == 0o600


def test_unban_does_not_remove_the_ban_of_another_identity(new_site):
    site = new_site()
    site.settings.ban_list.write_text(text := "/O=X/CN=John Smith\n")
    assert "in quotes" in admin(site, "unban", "/O=X/CN=John").stderr
    assert site.settings.ban_list.read_text() == text


def test_a_site_can_be_drained_before_it_is_first_served(tmp_path):
    site = Harness(tmp_path / "site")
    assert run("gramway", "admin", "drain", site.folder).returncode == 0
    with site:
        assert "no new jobs" in refusal(site.submit, sh("true"))[1]


def test_a_job_is_charged_no_more_time_than_it_spent_at_the_site(new_site):
    site = new_site()
    job = site.submit(sh("true"))
    until(job, State.DONE)
    site.stop()
    with sqlite3.connect(site.settings.state_folder / "jobs.sqlite") as store:
        store.execute("UPDATE jobs SET usage = 'wall_seconds=1e9 cpu_seconds=0.04'")
    _, row = csv.reader(admin(site, "usage", "--csv").stdout.splitlines())
    assert (float(row[3]) < 0.1, row[5]) == (True, "0.000011")


def test_a_site_can_be_restored_from_a_backup_made_while_it_ran(new_site):
    site = new_site()
    with site.connect() as client:
        client.submit_many([sh("true")] * 20)
        assert [admin(site, "backup", "copy").returncode for _ in range(2)] == [0, 0]
    assert Path("copy").stat().st_mode & 0o777 == 0o600
    assert (
        "name a file elsewhere"
        in admin(site, "backup", site.settings.state_folder / "jobs.sqlite").stderr
    )
    site.stop()
    for path in site.settings.state_folder.glob("jobs.sqlite*"):
        path.unlink()
    shutil.copy("copy", site.settings.state_folder / "jobs.sqlite")
    site.start()
    site.gramway("wait", "--all")
    assert len(as_json(site, "jobs", "--state", "done", "--state", "failed")) == 20
    shutil.copy(site.settings.state_folder / "jobs.sqlite", "served")
    with closing(sqlite3.connect("foreign")) as database:
        database.execute("CREATE TABLE jobs (id)")
    for name in ("served", "foreign"):
        assert "is not a backup" in admin(site, "backup", name).stderr


def test_usage_is_the_same_before_and_after_jobs_expire(new_site):
    site = new_site()
    identity = users.add_user(site.settings, "ada")
    site.finish(sh("sleep 0.3", '(project="=1+1")(count=2)'), user=site.user("ada"))
    site.finish(sh("exit 1"))
    site.finish("&(executable=/none)")
    (total,) = as_json(site, "usage", "--by", "year")
    assert (total["jobs"], total["failed"]) == (3, 1)
    before = as_json(site, "usage", "--by", "identity,project", "--by", "day")
    adas_usage = next(row for row in before if row["identity"] == identity)
    assert adas_usage["slot_hours"] == pytest.approx(2 * adas_usage["wall_hours"], abs=2e-6)
    assert adas_usage["wall_hours"] * 3600 > 0.25
    assert (
        as_json(site, "usage", "--since", "2999-01-01")
        == as_json(site, "usage", "--until", "2001-01-01")
        == []
    )
    assert (
        len(as_json(site, "usage", "--since", adas_usage["day"], "--until", adas_usage["day"])) >= 1
    )
    rows = list(csv.reader(admin(site, "usage", "--by", "project", "--csv").stdout.splitlines()))
    assert [row[:2] for row in rows] == [["project", "jobs"], ["", "2"], ["'=1+1", "1"]]
    assert admin(site, "usage").stdout.split()[:3] == ["IDENTITY", "JOBS", "FAILED"]
    file = site.folder / "gramway.toml"
    file.write_text("keep_days = 0\n" + file.read_text())
    admin(site, "reload")
    eventually(lambda: as_json(site, "jobs") == [])
    assert as_json(site, "usage", "--by", "identity,project,day") == before


@pytest.mark.parametrize("start", "A+/")
def test_a_private_key_is_masked_wherever_its_text_is_truncated(start):
    lines = [start + letter * 63 for letter in "QRSTUVWXYZ"]
    for count in range(2, 10):
        assert without_keys("said " + "; ".join([*lines[:count], "QQ=="])) == "said [a key]"
    key = "\n".join(["-----BEGIN PRIVATE KEY-----", *lines, "-----END PRIVATE KEY-----"])
    for more in range(300, 990, 7):
        assert Reply(1, "", f"{key}\n{'.' * more}").complaint == f"[a key]; {'.' * more}"


def test_secrets_in_urls_are_masked_for_the_admin_and_kept_for_the_owner(new_site):
    site = new_site(f"monitor_port = {free_port()}", sections="[staging]\nretry_seconds = 0")
    relay = "https://secret0.relay.invalid:443/.snapshot-secret1/x"
    urls = ["ftp://ada:secret2 x@y@127.0.0.1:1/a", "https://127.0.0.1:1/a?token=secret3", relay]
    script = f"curl {'x' * 160} https://ada:secret4{'x' * 50}@host/"
    jobs = [site.submit(sh(script, f"(file_stage_in=({q(url)} a))")) for url in urls[:2]]
    jobs.append(site.submit(sh("true", f"(file_stage_out=(missing {relay}))")))
    for job in jobs:
        until(job, State.FAILED)
    with site.connect() as client:
        assert "secret2" in site.https().get(f"/jobs/{client.job(jobs[0].contact).id}/request").text
    admin(site, "ban", site.user().identity)
    site.https().get("/relays/secret5")
    page = admin(site, "page").stdout.strip()
    outputs = [site.log.read_text(), site.settings.audit_log.read_text(), requests.get(page).text]
    outputs += [admin(site, "jobs", *more).stdout for more in ([], ["--json"])]
    for job in jobs:
        outputs += [admin(site, "job", job.contact, *more).stdout for more in ([], ["--json"])]
        outputs.append(requests.get(f"{page}?job={job.contact.job_id}").text)
    assert re.findall(r".{0,60}secret\d", "\n".join(outputs)) == []
    assert all(part in "".join(outputs) for part in ("ftp://ada:***@127.0.0.1:1/a", "/a?***"))


def test_a_private_key_printed_instead_of_a_scheduler_id_is_masked(new_site):
    fake_adapter = FakeAdapter(Path("puppet"))
    site = new_site(sections=section("it", adapter=str(fake_adapter.path)))
    fake_adapter.on("submit", f'cat "{site.settings.host_key}"')
    assert (
        'it printed "[a key]"' in until(site.submit(sh("true"), service="it"), State.FAILED).reason
    )


@pytest.mark.parametrize("form", ["text", "json"])
def test_each_log_event_is_one_line_with_the_job_id_and_no_private_key(new_site, form):
    fake_adapter = FakeAdapter(Path("puppet"))
    site = new_site(
        f'log_format = "{form}"', sections=section("it", adapter=str(fake_adapter.path))
    )
    fake_adapter.on(
        "submit", f'cat "{site.settings.host_key}" >&2; printf "two\\nlines" >&2; exit 1'
    )
    job = site.submit(sh("true"), service="it")
    until(job, State.FAILED)
    assert site.stop() == 0
    text = site.log.read_text()
    assert [
        line for line in site.settings.host_key.read_text().splitlines()[1:-2] if line in text
    ] == []
    *lines, last = text.splitlines()
    if form == "json":
        assert {json.loads(line)["job"] for line in lines} == {job.contact.job_id}
    else:
        assert all(f" job {job.contact.job_id}: " in line for line in lines)
    assert ("submit for" in text, "two; lines" in lines[-1], "jobs keep running" in last) == (
        True,
    ) * 3


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("gsiftp://store:2811 (timed out); tell admin@example.org", None),
        ("https://[::1]:2119/a@b ftp://store:21/run?.dat sftp://ada@lab/x https://h/a?...", None),
        ("https://ada:pass/word@host/x", "https://ada:***@host/x"),
        ("https://token@host/x", "https://***@host/x"),
        ('(a="davs://h/x?authz=a(b)c")(d=e)', '(a="davs://h/x?***")(d=e)'),
        ("(a=https://h/x?token)(d=e)", "(a=https://h/x?***)(d=e)"),
    ],
)
def test_only_passwords_and_tokens_are_masked_in_a_url(text, masked):
    assert without_url_secrets(text) == (masked or text)


def test_a_waiting_multi_request_fails_when_its_owner_is_banned(new_site):
    site, gate = new_site("fork_slots = 2"), Pipe("gate")
    identity = users.add_user(site.settings, "ada")
    until(site.submit(sh("read _ <gate")), State.ACTIVE)
    group = site.submit(f"+({sh('true')})({sh('true')})", site.user("ada"))
    eventually(lambda: len(as_json(site, "jobs", "--state", "active")) == 2)
    admin(site, "ban", identity)
    gate.send()
    eventually(lambda: as_json(site, "job", group.contact)["state"] == "FAILED")
    assert "is banned" in as_json(site, "job", group.contact)["reason"]


def test_the_list_of_jobs_says_that_a_job_waits_because_its_owner_is_banned(new_site):
    site, gate = new_site("fork_slots = 1"), Pipe("gate")
    identity = users.add_user(site.settings, "ada")
    until(site.submit(sh("read _ <gate")), State.ACTIVE)
    until(site.submit(sh("true"), site.user("ada")), State.PENDING)
    admin(site, "ban", identity)
    gate.send()
    eventually(lambda: "is banned" in as_json(site, "jobs", "--state", "pending")[0]["reason"])
    assert admin(site, "jobs").stderr == ""
    site.stop()
    assert "may be out of date" in admin(site, "jobs").stderr


def test_a_program_started_by_a_staging_plugin_does_not_inherit_the_log(new_site):
    Path("scheme.py").write_text(
        "import subprocess, gramway\n"
        "class Listing(gramway.Storage):\n"
        "    def read(self, url, offset):\n"
        "        yield subprocess.check_output(['ls', '-l', '/proc/self/fd/'], close_fds=False)\n"
    )
    site = new_site(sections=f'[staging.plugins]\nfds = "{Path("scheme.py").absolute()}"\n')
    listed = site.run(sh("cat", "(stdin=fds://here/x)")).out
    assert ("2 -> /dev/null" in listed, str(site.log) in listed) == (True, False), listed
