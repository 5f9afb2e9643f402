"""Files and streams, between a real site and a real client."""

import os
import socket
from pathlib import Path

import pytest

from clients.jobs.file_grants import FileAccess, FileGrants
from clients.jobs.handle import wait_for_end
from gass.console import Console
from gass.files import atomic_write
from gatekeeper.ca import users as site_users
from gram.errors import GramError
from gram.states import State
from rsl.parser import parse
from support.gram import output_of
from support.processes import Pipe, eventually
from support.rsl import KEPT, here, q, sh
from support.transfers import copier_for, serving, transfer


@pytest.mark.parametrize("name", ["a b", "100%41#?.txt", 'it\'s "\u6570"', "caf\udce9"])
@pytest.mark.parametrize("content", [b"", bytes(range(256)) * 3000], ids=["empty", "binary"])
def test_files_are_unchanged_after_stage_in_and_stage_out(site, name, content):
    Path(name).write_bytes(content)
    staging = f"(file_stage_in=({here(name)} in))(file_stage_out=(in {here(name + '.back')}))"
    assert site.run(sh("true", staging)).status.state is State.DONE
    assert Path(name + ".back").read_bytes() == content
    assert sorted(os.listdir()) == sorted([name, name + ".back", "in"])


def test_a_staged_in_file_can_be_the_executable(site):
    Path("source").write_text("#!/bin/sh\necho ran\n")
    assert (
        site.run(sh("", f"(executable=tool)(file_stage_in=({here('source')} tool))")).out == "ran\n"
    )


def test_a_shared_file_is_never_stale_and_leaves_nothing_behind(site):
    for text in ("old", "new"):
        Path("table").write_text(text)
        shared = (
            f"(file_stage_in_shared=({here('table')} ref))(gass_cache={q(Path.cwd() / 'cache')})"
        )
        result = site.run(sh("cat ref", shared))
        assert result.out == text
        eventually(lambda job=result.job: not site.job_folder(job).exists())
        assert not list(Path("cache").glob("v1/jobs/*"))
        assert not os.path.lexists("ref")


def test_a_shared_file_lasts_until_its_last_job_ends(site):
    Path("table").write_text("shared")
    go, shared = Pipe("go"), f"(file_stage_in_shared=(file:{Path.cwd()}/table ref))"
    long = site.submit(sh("read x <go; cat ref; stat -L -c %h ref", shared + KEPT))
    eventually(Path("ref").exists)
    short = site.run(sh("stat -L -c %h ref", shared))
    assert short.out == "3\n"  # one copy, with a link for the cache and one for each job
    eventually(lambda: not site.job_folder(short.job).exists())
    go.send()
    wait_for_end(long)
    assert output_of(long) == "shared2\n"
    eventually(lambda: not os.path.lexists("ref"))


def test_a_shared_file_does_not_replace_a_real_one(site):
    Path("ref").write_text("mine")
    status = site.finish(sh("true", "(file_stage_in_shared=(file:/etc/shells ref))"))
    assert (status.failure_code, Path("ref").read_text()) == (135, "mine")


def test_a_job_that_never_ran_cleans_up_only_what_it_staged(site):
    Path("input").touch()
    files = "(file_stage_in=(file:/etc/shells staged))(file_clean_up=input staged)"
    job = site.run(sh("", f"(executable=/nope){files}")).job
    eventually(lambda: not site.job_folder(job).exists())
    assert os.listdir() == ["input"]


def test_results_of_a_job_that_hit_a_limit_stay_in_its_scratch_folder(site):
    scratch = f"(scratch_dir={q(Path.cwd())})(directory=$(SCRATCH_DIRECTORY))(max_wall_time=0.01)"
    job = site.run(sh("touch a; exec sleep 60", f"{scratch}(file_stage_out=(a {here('a')}))")).job
    status = site.https().get(f"/jobs/{job.contact.job_id}").json()
    assert status["results"]["waiting"] == ["files"]
    assert len(list(Path().glob("gram_scratch_*/a"))) == 1
    job.clean()
    assert not os.listdir()


def test_writing_to_dev_stderr_truncates_nothing(site):
    result = site.run(sh("echo first >&2; echo a >/dev/stderr; echo b; echo c | tee /dev/stdout"))
    assert (result.out, result.err) == ("b\nc\nc\n", "first\na\n")
    assert site.run(sh("echo hi", "(stdout=/dev/stdout)")).out == "hi\n"


def test_a_slow_reader_gets_all_the_output_of_a_job_that_failed(site):
    written = Pipe("written")
    rsl = sh("head -c 30000000 /dev/zero; echo $GLOBUS_GRAM_JOB_CONTACT >written; exec sleep 60")
    with site.spawn("globusrun", "-o", "-r", site.address, rsl, text=False) as client:
        site.command("gramway", "cancel", written.receive(), check=True)
        assert len(client.stdout.read()) == 30_000_000
    assert client.returncode == 8


def test_clean_up_is_relative_to_the_job_and_not_to_home(site):
    (site.home / "precious").touch()
    site.run(sh("touch precious", "(file_clean_up=precious)"))
    eventually(lambda: not os.listdir())
    assert (site.home / "precious").exists()


def test_a_scratch_folder_is_deleted_even_if_read_only_and_links_are_not_followed(site):
    Path("pool").mkdir(), Path("outside").mkdir(), Path("outside/keep").touch()
    script = f"mkdir -p a/b; ln -s {Path.cwd()}/outside a/link; chmod 500 a/b a ."
    site.run(sh(script, f"(scratch_dir={q(Path.cwd() / 'pool')})(directory=$(SCRATCH_DIRECTORY))"))
    eventually(lambda: not os.listdir("pool"))
    assert Path("outside/keep").exists()


def test_a_failed_stage_out_sends_the_rest_and_deletes_nothing(site):
    out = f"(file_stage_out=(absent {here('a')})(result {here('b')}))(file_clean_up=result)"
    result = site.run(sh("echo 42 >result", out))
    assert (result.status.failure_code, result.status.exit_code) == (155, 0)
    assert "absent" in result.status.reason
    eventually(lambda: not (site.job_folder(result.job) / "proxy").exists())
    assert Path("b").read_text() == Path("result").read_text() == "42\n"


def test_a_stream_goes_to_all_its_destinations_while_the_job_runs(site):
    go = Pipe("go")
    with serving(site.user()) as url:
        places = f"(stdout=(local)({url}{Path.cwd()}/remote)($(GLOBUS_CACHED_STDOUT) tag))"
        job = site.submit(sh("echo one; read x <go; echo two", places))
        copies = [Path("local"), Path("remote")]
        eventually(lambda: all(path.exists() and path.read_text() == "one\n" for path in copies))
        assert output_of(job) == "one\n"
        go.send()
        wait_for_end(job)
    assert [path.read_text() for path in copies] == [output_of(job)] * 2 == ["one\ntwo\n"] * 2


def test_stdout_and_stderr_can_be_written_to_one_file(site):
    site.run(sh("echo a; echo b >&2; echo c", f"(stdout={here('all')})(stdErr={here('all')})"))
    assert Path("all").read_text() == "a\nb\nc\n"


def test_kept_output_can_be_staged_out(site):
    site.run(sh("echo kept", f"{KEPT}(file_stage_out=($(GLOBUS_CACHED_STDOUT) {here('back')}))"))
    assert Path("back").read_text() == "kept\n"


def test_kept_output_can_be_read_by_last_lines_or_offset_and_followed(site):
    go = Pipe("go")
    job = site.submit(sh("seq 50000; read x <go; printf end", KEPT))
    eventually(lambda: output_of(job, lines=1) == "50000\n")
    assert output_of(job, lines=49999).startswith("2\n3\n")
    assert output_of(job, lines=60000) == output_of(job) == "1\n" + output_of(job, offset=2)
    with site.spawn("globus-job-get-output", "-f", "2", str(job.contact)) as follower:
        assert follower.stdout.readline() == "49999\n"
        go.send()
        assert follower.stdout.read() == "50000\nend"
    assert follower.returncode == 0


def test_a_background_process_does_not_delay_the_end_of_its_job(site):
    go = Pipe("go")
    assert site.run(sh("(read x <go) & echo done")).out == "done\n"
    go.send()


def test_output_that_cannot_be_delivered_is_kept(site):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        closed = f"https://localhost:{probe.getsockname()[1]}"
    for path, state in [("/dev/stdout", State.DONE), ("/file", State.FAILED)]:
        job = site.submit(sh("echo precious; exit 3", f"(stdout={closed}{path})"))
        status = wait_for_end(job)
        assert (status.state, status.exit_code) == (state, 3)
        assert "globus-job-get-output" in status.reason
        assert output_of(job) == "precious\n"


def test_cancel_stops_a_transfer_and_leaves_no_partial_file(site):
    source = Pipe("slow")
    with serving(site.user()) as url:
        job = site.submit(sh("touch ran", f"(file_stage_in=({url}{source.path} input))"))
        with source.path.open("w"):
            assert job.status().state is State.STAGE_IN
            assert job.cancel().state is State.FAILED
    eventually(lambda: os.listdir() == ["slow"])


def test_a_truncated_transfer_fails_the_job(site):
    def serve(channel):
        channel.receive()
        channel.send(b"HTTP/1.0 200 Ok\r\nContent-Length: 10\r\n\r\nhalf")

    with serving(site.user(), serve) as url:
        status = site.finish(sh("touch ran", f"(file_stage_in=({url}/x input))"))
    assert (status.failure_code, "cut short" in status.reason) == (135, True)
    assert not os.listdir()


@pytest.mark.parametrize(
    ("files", "relation", "code", "hint"),
    [
        (FileAccess.NONE, "(stdin={})", 44, "needs -s"),
        (FileAccess.NONE, "(file_stage_out=(/etc/passwd {}))", 155, "needs -w"),
        (FileAccess.READ, "(file_stage_out=(/etc/passwd {}))", 155, "needs -w"),
        (FileAccess.READ, "(stdout={})", 73, "needs -w"),
    ],
)
def test_the_client_serves_only_what_its_flags_allow(site, files, relation, code, hint):
    Path("mine").write_text("untouched")
    with pytest.raises(GramError, match=hint) as raised:
        site.run(sh("touch ran", relation.format(here("mine"))), files=files)
    assert (raised.value.code, os.listdir()) == (code, ["mine"])


@pytest.mark.parametrize("files", FileAccess)
def test_the_access_mode_decides_which_client_files_a_job_may_read_and_write(site, files):
    Path("data").write_text("data"), Path("cred.p12").touch()
    Path("link").symlink_to(site.folder / "users/user/userkey.pem")
    (grants := FileGrants()).add(parse("&(executable=a)"), files, stays=True)
    server = grants._server
    names = [Path(name) for name in ("data", "link", "cred.p12")]
    assert list(map(server.may_read, names)) == [
        files in (FileAccess.READ, FileAccess.WRITE),
        False,
        False,
    ]
    assert list(map(server.may_write, names)) == [files is FileAccess.WRITE, False, False]


def test_globus_job_run_serves_only_the_named_files_and_only_to_their_owner(new_site):
    site, url_pipe, go = new_site(), Pipe("url"), Pipe("go")
    site_users.add_user(site.settings, "eve")
    Path("named").write_text("input"), Path("secret").write_text("secret")
    script = ["/bin/sh", "-c", "echo $0 >url; read x <go", "$(GLOBUSRUN_GASS_URL)"]
    line = ["globus-job-run", site.address, "-d", os.getcwd(), "-stdin", "-s", "named", *script]
    with site.spawn(*line):
        base = url_pipe.receive() + os.getcwd()
        user, eve = site.user(), site.user("eve")
        copier_for(user).copy(transfer(f"{base}/named", "got"))
        assert Path("got").read_text() == "input"
        for ends in [
            (f"{base}/secret", "x"),
            (f"{base}/named/../secret", "x"),
            ("secret", f"{base}/named"),
        ]:
            with pytest.raises(OSError, match="403"):
                copier_for(user).copy(transfer(*ends))
        eves_copier = copier_for(eve)
        object.__setattr__(eves_copier.storages.access, "identity", user.identity)
        with pytest.raises(OSError, match=r"closed the connection|reset|Broken pipe"):
            eves_copier.copy(transfer(f"{base}/named", "x"))
        go.send()
    with serving(eve) as url:
        assert (
            "is not trusted and does not have your identity"
            in site.finish(sh("cat", f"(stdin={url}/etc/passwd)")).reason
        )


def test_large_files_stream_in_bounded_memory(new_site):
    site = new_site()
    with open("big", "wb") as file:
        file.truncate(300 << 20)
    rsl = sh("cat in; read x <go", f"(file_stage_in=({here('big')} in))(file_clean_up=in)")
    go = Pipe("go")
    with site.spawn("globusrun", "-s", "-r", site.address, rsl, text=False) as client:
        for _ in range(300):
            assert len(client.stdout.read(1 << 20)) == 1 << 20
        statuses = [
            Path(f"/proc/{process.pid}/status").read_text()
            for process in (client, *site.managers())
        ]
        peaks = [status.partition("VmHWM:")[2].split()[0] for status in statuses]
        assert len(peaks) == 2
        go.send()
    assert max(map(int, peaks)) < 120 << 10


def test_a_console_shows_each_byte_once():
    with open("shown", "wb") as file:
        console = Console(file.fileno(), on_broken=None)
        for offset, data in [(0, b"abc"), (1, b"b"), (2, b"cde"), (0, b"abcdef")]:
            console.show(data, "job/stdout", offset)
    assert Path("shown").read_bytes() == b"abcdef"


def test_a_file_is_replaced_whole_or_not_at_all():
    Path("real").write_text("old"), Path("real").chmod(0o640), Path("link").symlink_to("real")

    def write(fails):
        with atomic_write(Path("link"), "us") as file:
            file.write(b"new")
            if fails:
                raise TimeoutError

    with pytest.raises(TimeoutError):
        write(fails=True)
    assert (Path("real").read_text(), len(os.listdir())) == ("old", 2)
    write(fails=False)
    assert (Path("real").read_text(), Path("real").stat().st_mode & 0o777) == ("new", 0o640)


def test_clean_up_works_after_a_job_has_changed_its_own_job_folder(site):
    script = 'touch junk; echo hi; mkdir -p "${X509_USER_PROXY%/*}/d/e"; rm "$X509_USER_PROXY"'
    job = site.submit(sh(script, KEPT + "(file_clean_up=junk)"))
    wait_for_end(job)
    eventually(lambda: sorted(os.listdir(site.job_folder(job))) == ["lock", "stdout"])
    assert not os.listdir()
