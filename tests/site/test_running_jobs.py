"""A running job's stdin, files and progress."""

import os
import pty
import signal
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest

import gramway
from support.dialogue import check_dialogue, spawn_with_stdin
from support.gram import refusal
from support.processes import Pipe, eventually, is_gone
from support.rsl import sh


def test_an_interactive_job_exchanges_input_and_output_on_fork(site):
    check_dialogue(site, site.address, Path.cwd(), "user")


def test_stdin_arrives_whole_and_globus_job_run_sends_none(site):
    data = "".join(f"{number}\n" for number in range(1_000_000))
    assert site.gramway("run", "/bin/cat", input=data).stdout == data
    assert site.command("globus-job-run", site.address, "/bin/cat", input="text").stdout == ""
    assert site.gramway("run", "--no-stdin", "/bin/cat", input="text").stdout == ""


def test_a_job_that_does_not_read_its_stdin_blocks_the_writer(site, client):
    go, sent = Pipe("go"), []
    job = client.submit(sh("read x <go; wc -c"), interactive=True)

    def write():
        for number in range(12):
            sent.append(job.write(bytes(1 << 20), end=number == 11))

    (writer := threading.Thread(target=write)).start()
    eventually(lambda: len(sent) == 4)
    writer.join(1)
    assert len(sent) == 4
    go.send()
    writer.join()
    assert (job.wait().exit_code, int(job.output())) == (0, 12 << 20)
    assert "has ended" in refusal(job.write, "more")[1]


def test_an_interactive_job_continues_after_a_crash_of_the_site(new_site):
    site = new_site()
    with spawn_with_stdin(site, "run", "/bin/cat") as console:
        for word in ("before\n", "after\n"):
            console.stdin.write(word)
            assert console.stdout.readline() == word
            site.kill()
            site.start()
        assert console.communicate("last\n")[0] == "last\n"
    assert console.returncode == 0


def test_ctrl_c_cancels_a_run(site):
    with spawn_with_stdin(site, "run", "/bin/sh", "-c", "echo $$; exec cat") as console:
        pid = console.stdout.readline()
        console.send_signal(signal.SIGINT)
        assert console.wait() == 8
    assert is_gone(pid)


def test_several_consoles_share_a_job_and_ctrl_c_only_detaches(site):
    job = site.gramway("submit", "--interactive", "/bin/sh", "-c", "cat; exit 3").stdout.strip()
    with ExitStack() as stack:
        one, other = (stack.enter_context(spawn_with_stdin(site, "attach", job)) for _ in range(2))
        for sender, line in [(one, "first\n"), (other, "second\n")]:
            sender.stdin.write(line)
            assert one.stdout.readline() == other.stdout.readline() == line
        one.send_signal(signal.SIGINT)
        one.wait()
        assert other.communicate("third\n")[0] == "third\n"
        assert other.returncode == 3


@pytest.fixture
def running_job(client):
    """Yield a job that is running in the folder `work`."""
    Path("work").mkdir()
    Pipe("never")
    job = client.submit(sh("echo; read x <../never"), directory=Path("work").absolute())
    next(job.follow())
    yield job
    job.cancel()


@pytest.mark.parametrize(
    "path", ["../secret", "link", "up/secret", "{top}/secret", "a/../../secret"]
)
def test_get_put_and_ls_refuse_a_path_outside_the_job_s_directory(running_job, path):
    path = path.format(top=Path.cwd())
    Path("secret").write_text("kept")
    Path("other").write_text("changed")
    Path("work/link").symlink_to("../secret")
    Path("work/up").symlink_to("..")
    assert refusal(running_job.get, path, "copy")[0] == 162
    assert refusal(running_job.put, "other", path)[0] == 162
    assert refusal(running_job.ls, path)[0] == 162
    assert (Path("secret").read_text(), Path("copy").exists()) == ("kept", False)


@pytest.mark.parametrize("name", ["a b%20#?&+'\"", "-ü\n", os.fsdecode(b"\xff")])
def test_put_and_get_keep_any_file_name_and_content(running_job, name):
    Path("mine").write_bytes(data := os.urandom(3 << 20))
    running_job.put("mine", name)
    assert [(entry.name, entry.size) for entry in running_job.ls()] == [(name, len(data))]
    running_job.get(name, "back")
    assert Path("back").read_bytes() == data
    assert b"".join(running_job.read(name, offset=1000)) == data[1000:]


def test_get_and_put_explain_a_path_that_is_not_a_regular_file(running_job):
    os.mkfifo("work/fifo")
    Path("mine").touch()
    assert "the file was not found" in refusal(running_job.get, "absent", "copy")[1]
    assert "not a regular file" in refusal(running_job.get, "fifo", "copy")[1]
    assert "is a folder" in refusal(running_job.get, ".", "copy")[1]
    assert "folder was not found" in refusal(running_job.put, "mine", "absent/x")[1]
    assert refusal(running_job.get, "nul\0", "copy")[0] != 0


def test_an_interrupted_put_leaves_the_old_file(site, running_job):
    Path("work/file").write_text("old")
    with spawn_with_stdin(site, "put", running_job.id, "-", "file") as sender:
        sender.stdin.write("new\n")
        eventually(lambda: len(os.listdir("work")) == 2)
        sender.kill()
    eventually(lambda: os.listdir("work") == ["file"])
    assert Path("work/file").read_text() == "old"


def test_logs_follows_a_file_through_a_crash_of_the_site(new_site):
    site, go = new_site(), Pipe("go")
    job = site.connect().submit(sh("echo one >log; read x <go; echo two >>log"))
    with site.spawn("gramway", "logs", "-f", job.contact, "log") as follower:
        assert follower.stdout.readline() == "one\n"
        site.kill()
        site.start()
        go.send()
        assert follower.stdout.read() == "two\n"
    assert follower.returncode == 0


def test_a_failed_run_leaves_its_last_checkpoint(client):
    go, home = Pipe("go"), Path("home")
    home.mkdir()
    Pipe("never")
    script = "echo 1 >a.ckpt; echo >other; read x <go; echo 22 >a.ckpt; read x <never"
    job = client.submit(sh(script), file_sync_out=[("*.ckpt", gramway.local(home))])
    eventually(lambda: (home / "a.ckpt").exists())
    go.send()
    eventually(lambda: (home / "a.ckpt").read_text() == "22\n")
    assert job.cancel().state == "FAILED"
    assert os.listdir(home) == ["a.ckpt"]


def test_the_last_checkpoint_is_sent_despite_a_missing_result_but_not_after_a_kill(client):
    Path("home").mkdir()
    sync, result = [("*.ckpt", gramway.local("home"))], [("absent", gramway.local("result"))]
    job = client.submit(sh("echo whole >a.ckpt; exit 1"), file_sync_out=sync, file_stage_out=result)
    assert job.wait().error_code == 155
    assert (
        client.submit(sh("echo to >a.ckpt; kill -9 $$"), file_sync_out=sync).wait().exit_code == 137
    )
    assert Path("home/a.ckpt").read_text() == "whole\n"


def test_a_followed_file_is_read_to_its_end_even_if_its_folder_is_deleted(client):
    go = Pipe("go")
    script = f"echo >log; read x <{go.path}; head -c 30000000 /dev/zero >>log"
    job = client.submit(sh(script, "(scratch_dir=.)(directory=$(SCRATCH_DIRECTORY))"))
    assert next(pieces := job.read("log", follow=True)) == b"\n"
    go.send()
    job.wait()
    assert sum(map(len, pieces)) == 30_000_000


def test_an_output_file_can_be_added_until_the_job_ends(site, client):
    go = Pipe("go")
    job = client.submit(sh("read x <go; echo late >result"))
    site.gramway("add-output", job.id, "result", Path("copy").absolute().as_uri(), check=True)
    go.send()
    assert job.wait().state == "DONE"
    assert Path("copy").read_text() == "late\n"
    assert refusal(job.add_output, "result", "file:/tmp/never")[0] == 94


def test_progress_is_reported_as_events_and_is_kept_after_the_job_ends(client):
    go, events = Pipe("go"), client.events()
    lines = r"\357\273\277step=1\r\n note = \033[2Jfine \nnoise\nstep=2\npercent=9"
    job = client.submit(sh(f"exec >>\"$GRAMWAY_PROGRESS\"; printf '{lines}'; read x <go; echo 9"))
    first = next(event for event in events if event.id == job.id and event.progress)
    assert (first.state, first.progress) == ("ACTIVE", {"step": "2", "note": r"\x1b[2Jfine"})
    go.send()
    assert job.wait().progress == {**first.progress, "percent": "99"}


def test_wait_draws_a_progress_bar_on_a_terminal(site, client):
    go, (terminal, child_end), shown = Pipe("go"), pty.openpty(), b""
    job = client.submit(sh("printf 'percent=50\nstep=7\n' >>\"$GRAMWAY_PROGRESS\"; read x <go"))
    with site.spawn("gramway", "wait", job.id, stderr=child_end) as waiter:
        while b"step=7" not in shown:
            shown += os.read(terminal, 1000)
        go.send()
    os.close(terminal), os.close(child_end)
    assert b"ACTIVE [############            ]  50% step=7" in shown
    assert waiter.returncode == 0
