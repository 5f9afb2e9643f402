"""A store that is removed, damaged or restored from a backup."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from clients.jobs.handle import wait_for_end
from gatekeeper.launcher import served
from gram.states import State
from support.clusters import ETC, QUICK, section, until
from support.gram import output_of, refusal
from support.harness import Harness
from support.processes import Pipe, eventually, require_programs, run
from support.rsl import KEPT, q, sh
from support.servers import write_files
from support.transfers import serving

RESTORE_HINT = "run gramway admin restore"


def admin(site, verb, *arguments):
    return run("gramway", "admin", verb, site.folder, *arguments)


def store_of(site):
    return site.settings.state_folder / "jobs.sqlite"


def remove_store(site):
    for path in site.settings.state_folder.glob("jobs.sqlite*"):
        path.unlink()


def restart_from(site, backup):
    site.stop()
    assert admin(site, "restore", backup).returncode == 0
    site.start()


def damage_table(path, table):
    with closing(sqlite3.connect(path)) as store:
        store.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        query = "SELECT rootpage FROM sqlite_schema WHERE name = ?"
        (page,) = store.execute(query, [table]).fetchone()
    with path.open("r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(b"\xff" * 4096)


@pytest.mark.parametrize("pattern", ["jobs.sqlite*", "jobs.sqlite-wal"])
def test_a_site_whose_store_is_removed_while_it_runs_accepts_no_jobs_and_loses_none(
    new_site, pattern
):
    site, gate = new_site(), Pipe("gate")
    done, running = site.submit(sh("echo kept", KEPT)), site.submit(sh("read _ <gate; exit 3"))
    wait_for_end(done)
    until(running, State.ACTIVE)
    for path in site.settings.state_folder.glob(pattern):
        path.unlink()
    code, message = refusal(site.submit, sh("touch ran"))
    assert (code, "job store is unusable" in message) == (3, True)
    assert RESTORE_HINT in admin(site, "check").stdout
    assert RESTORE_HINT in admin(site, "reload").stderr
    assert "being served" in admin(site, "restore").stderr
    site.stop()
    assert RESTORE_HINT in run("gramway", "serve", site.folder).stderr
    assert "has 2 job(s)" in admin(site, "restore").stdout
    site.start()
    gate.send()
    assert (output_of(done), wait_for_end(running).exit_code) == ("kept\n", 3)
    assert (admin(site, "check").returncode, Path("ran").exists()) == (0, False)


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (remove_store, "has been removed"),
        (lambda site: shutil.rmtree(site.settings.state_folder), "has gone with its folder"),
        (lambda site: store_of(site).write_bytes(b""), "is empty"),
        (lambda site: store_of(site).write_bytes(b"text\n" * 1000), "is damaged"),
        (lambda site: damage_table(store_of(site), "jobs"), "is damaged"),
    ],
)
def test_a_site_does_not_start_with_a_missing_or_damaged_store(new_site, damage, expected):
    site = new_site()
    site.finish(sh("true"))
    site.stop()
    damage(site)
    admin(site, "ban", "/CN=someone")  # This writes a file in the state folder, if it can.
    for output in (run("gramway", "serve", site.folder).stderr, admin(site, "check").stdout):
        assert (expected in output, RESTORE_HINT in output) == (True, True), output
    assert "--empty" in admin(site, "restore").stderr
    assert admin(site, "restore", "--empty").returncode == 0
    site.start()
    assert site.finish(sh("true")).exit_code == 0


def test_no_job_runs_again_after_the_store_has_lost_its_wal_file(new_site):
    site = new_site()
    job = site.submit(sh("echo ran >>runs", "(hold_state=start)"))
    until(job, State.PENDING)
    site.stop()  # This moves the WAL's contents into the store's main file.
    main_file = Path(store_of(site)).read_bytes()
    site.start()
    job.release()
    wait_for_end(job)
    job.clean()
    site.kill()
    Path(f"{store_of(site)}-wal").unlink(missing_ok=True)
    Path(store_of(site)).write_bytes(main_file)  # A checkpoint may have brought it up to date.
    for output in (admin(site, "check").stdout, run("gramway", "serve", site.folder).stderr):
        assert "lacks its latest changes" in output
    assert admin(site, "restore", store_of(site)).returncode == 0
    assert admin(site, "check").returncode == 0
    site.start()
    assert (wait_for_end(job).failure_code, Path("runs").read_text()) == (126, "ran\n")


def test_a_site_starts_if_its_first_start_ended_before_the_store_was_created(sites_folder):
    site = Harness(sites_folder)
    served.save(site.settings)  # The launcher does this before it starts a gatekeeper.
    with site:
        assert site.finish(sh("true")).exit_code == 0


def test_a_state_folder_that_is_removed_while_the_site_runs_can_be_restored(new_site):
    site = new_site()
    job = site.submit(sh("true"))
    wait_for_end(job)
    shutil.rmtree(site.settings.state_folder)
    assert RESTORE_HINT in admin(site, "status").stderr
    assert "job store is unusable" in refusal(site.submit, sh("true"))[1]
    assert RESTORE_HINT in admin(site, "status").stderr
    site.stop()
    assert admin(site, "restore").returncode == 0
    site.start()
    assert job.status().exit_code == 0


def test_a_site_with_a_damaged_store_accepts_no_jobs_and_overwrites_no_backup(new_site):
    site = new_site()
    job = site.submit(sh("true"))
    wait_for_end(job)
    admin(site, "backup", "copy")
    eventually(lambda: not site.managers())
    damage_table(store_of(site), "usage")
    assert RESTORE_HINT in admin(site, "check").stdout
    assert "job store is unusable" in refusal(site.submit, sh("true"))[1]
    assert RESTORE_HINT in admin(site, "backup", "copy").stderr
    site.stop()
    shutil.copy("copy", "spoilt")
    damage_table(Path("spoilt"), "jobs")
    Path("empty").touch()
    for name in ("spoilt", "empty", site.folder / "gramway.toml"):
        assert "is not a usable backup" in admin(site, "restore", name).stderr
    assert admin(site, "restore", "copy").returncode == 0
    assert list(site.settings.state_folder.glob("replaced/*/jobs.sqlite"))
    site.start()
    assert job.status().exit_code == 0


@pytest.mark.parametrize("service", ["jobmanager", "it"])
@pytest.mark.parametrize("with_folders", [False, True], ids=["store alone", "with jobs' folders"])
def test_a_restored_site_runs_nothing_that_may_have_run(new_site, service, with_folders):
    require_programs("ps")
    site = new_site(sections=section("it", adapter=str(ETC / "adapters/background.sh"), **QUICK))
    gate = Pipe("gate")

    def submit(name, script, more):
        return site.submit(sh(f"echo {name} >>runs; {script}", more), service=service)

    with serving(site.user()) as url:
        sent = f"(stdout={url}{Path.cwd()}/sent)"
        ended = {
            "held": submit("held", "echo kept", f"{KEPT}(hold_state=start)"),
            "unstaged": submit("unstaged", "echo sent", f"{sent}(hold_state=stage-in)"),
        }
        ended["next"] = submit("next", "", f"(depends_on={ended['held'].contact.job_id})")
        running = submit(
            "running", 'rm "$X509_USER_PROXY"; read _ <gate; exit 3', "(hold_state=start)"
        )
        for job in (ended["held"], ended["next"], running):
            until(job, State.PENDING)
        until(ended["unstaged"], State.STAGE_IN)
        admin(site, "backup", "copy")
        shutil.copytree(site.settings.jobs_folder, "folders")
        for job in (ended["held"], ended["unstaged"], running):
            job.release()
        assert [wait_for_end(job).exit_code for job in ended.values()] == [0, 0, 0]
        eventually(
            lambda: not any((site.job_folder(job) / "script").exists() for job in ended.values())
        )
        eventually(lambda: "running" in Path("runs").read_text())
        site.stop()
        remove_store(site)
        shutil.copy("copy", store_of(site))
        if with_folders:
            shutil.copytree("folders", site.settings.jobs_folder, dirs_exist_ok=True)
        site.start()
        for status in map(wait_for_end, ended.values()):
            assert (status.failure_code, "restored from a backup" in status.reason) == (126, True)
        until(running, State.ACTIVE)
        gate.send()
        assert wait_for_end(running).exit_code == 3
    assert sorted(Path("runs").read_text().split()) == ["held", "next", "running", "unstaged"]
    assert Path("sent").read_text() == "sent\n"
    assert output_of(ended["held"]) == ("" if with_folders else "kept\n")

    later = submit("later", "", "(hold_state=start)")  # The store is no longer a backup.
    until(later, State.PENDING)
    site.stop()
    site.start()
    later.release()
    assert wait_for_end(later).exit_code == 0


@pytest.mark.parametrize(
    "more",
    ["(results=$(SCRATCH_DIRECTORY)/r)", "(file_stage_out=($(SCRATCH_DIRECTORY)/r file:/none/r))"],
)
def test_a_restore_deletes_no_result_of_a_job_that_has_run_since(new_site, more):
    site, script = new_site(), 'echo precious >"$SCRATCH_DIRECTORY/r"'
    job = site.submit(sh(script, f"(scratch_dir={q(Path.cwd())})(hold_state=start){more}"))
    until(job, State.PENDING)
    admin(site, "backup", "copy")
    job.release()
    wait_for_end(job)
    eventually(lambda: not (site.job_folder(job) / "proxy").exists())
    restart_from(site, "copy")
    assert wait_for_end(job).failure_code == 126
    # This request waits until the clean-up has finished.
    site.https().post(f"/jobs/{job.contact.job_id}/results", json={})
    assert [path.read_text() for path in Path().glob("gram_scratch_*/r")] == ["precious\n"]


def test_a_restore_does_not_send_an_old_result_over_a_new_one(new_site):
    site, gate = new_site(), Pipe("gate")
    out = f"(file_stage_out=(old {q(f'file:{Path.cwd()}/later/result')}))"
    job = site.submit(sh("read _ <gate; echo old >old", out))
    until(job, State.ACTIVE)
    admin(site, "backup", "copy")
    gate.send()
    assert wait_for_end(job).failure_code == 155
    eventually(lambda: not (site.job_folder(job) / "proxy").exists())
    write_files(Path("later"), {"result": "new"})
    restart_from(site, "copy")
    assert (wait_for_end(job).failure_code, Path("later/result").read_text()) == (126, "new")
