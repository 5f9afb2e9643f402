"""Services on another host. The remote and the local account cannot see each other's files."""

import os
import resource
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil
import pytest

from adapters.commands import Command
from adapters.errors import Unavailable
from adapters.service import Ssh
from adapters.ssh.shell import SshShell
from gram.errors import Code
from gram.messages import OutputRequest
from gram.states import State
from support.clusters import until, until_reason
from support.gram import output_of, refusal
from support.processes import Pipe, Process, eventually
from support.rsl import KEPT, here, q
from support.servers import tree, write_files

SFTP_GREETING = b"\0\0\0\5\1\0\0\0\3"
SFTP_VERSION = 2  # the type of the server's reply to the greeting

pytestmark = pytest.mark.timeout(240)


@pytest.fixture(scope="module")
def remote(lab):
    with lab.site("fork-over-ssh") as site:
        yield site


def remote_job_folders(site):
    return [path.name for path in Path(site.account.pw_dir).glob(".gramway/*/*")]


def test_files_are_staged_to_and_from_the_remote_host(remote):
    home, data = Path(remote.account.pw_dir), os.urandom(300_000)
    Path("program").write_text('#!/bin/sh\ncat - "in put" shared >out; id -un; echo "$PWD" >&2\n')
    for name, content in [("stdin", b"first "), ("in", data), ("shared", b" last")]:
        Path(name).write_bytes(content)
    result = remote.stream(
        f"&(executable={here('program')})(stdin={here('stdin')})"
        "(scratch_dir=$(HOME))(directory=$(SCRATCH_DIRECTORY))"
        f'(file_stage_in=({here("in")} "in put"))(file_stage_in_shared=({here("shared")} shared))'
        f"(file_stage_out=(out {here('out')})(out file:$(HOME)/copy))"
        f"(stderr=(~/errors)({here('errors')}))"
    )
    assert (result.status.exit_code, result.out) == (0, f"{remote.account.pw_name}\n"), result
    assert Path("out").read_bytes() == (home / "copy").read_bytes() == b"first " + data + b" last"
    scratch = home / f"gram_scratch_{result.job.contact.job_id}"
    assert Path("errors").read_text() == (home / "errors").read_text() == f"{scratch}\n"
    eventually(lambda: not scratch.exists() and not remote_job_folders(remote))


def test_folders_are_staged_to_and_from_the_remote_host(remote):
    write_files("in", {"a b/数": "1", "tool": "#!/bin/sh\n", "big": os.urandom(5 << 20)})
    Path("in/tool").chmod(0o755)
    result = remote.stream(
        "&(executable=in/tool)(scratch_dir=$(HOME))(directory=$(SCRATCH_DIRECTORY))"
        f"(file_stage_in=({here('in/')} in/))(file_stage_in_shared=({here('in/a b/')} in/set/))"
        f"(file_stage_out=(in {here('out')}))"
    )
    assert result.status.reason == ""
    assert tree("out") == tree("in") | {"set": False, "set/数": (b"1", True)}


def test_a_job_has_its_proxy_and_its_paths_are_checked_on_the_remote_host(remote):
    job = remote.job('stat -c %a "$X509_USER_PROXY"; grep -c "PRIVATE KEY" "$X509_USER_PROXY"')
    until(job, State.DONE)
    assert output_of(job) == "600\n2\n"
    missing = remote.submit("&(executable=sim)", remote.ada, service="it")
    assert f"{remote.account.pw_dir}/sim was not found" in until(missing, State.FAILED).reason
    assert refusal(remote.job, "true", "(directory=/none)(dry_run=yes)")[0] == Code.NO_DIRECTORY


def test_gass_cache_is_on_the_site_s_host_and_matters_only_for_staging(remote):
    cache = "(gass_cache=/dev/null/cache)(dry_run=yes)"
    assert refusal(remote.job, "true", cache)[0] == Code.DRY_RUN
    staged = f"{cache}(file_stage_in_shared=(file:/bin/sh shell))"
    assert refusal(remote.job, "true", staged)[0] == Code.GASS_CACHE_UNUSABLE


def test_one_connection_serves_many_jobs(lab, remote):
    until(remote.job("true"), State.DONE)
    before = lab.sshd.logins()
    for _ in range(4):
        until(remote.job("true"), State.DONE)
    assert lab.sshd.logins() == before


def test_jobs_can_have_more_streams_than_one_connection_has_channels(remote):
    copied = "(stdout=(one)(two)(three)(four))(stderr=$(GLOBUS_CACHED_STDERR))"
    jobs = [remote.job("echo up; until [ -e go ]; do sleep 0.2; done", copied) for _ in range(3)]
    copies = [remote.work / name for name in ("one", "two", "three", "four")]
    eventually(lambda: all(path.exists() and path.read_text() == "up\n" * 3 for path in copies))
    (remote.work / "go").touch()
    assert [until(job, State.DONE).exit_code for job in jobs] == [0] * 3


def keeper_in(folder):
    children = psutil.Process().children()  # other tests leave zombies, which have no `cmdline()`
    [keeper] = (child for child in children if str(folder) in str(child.as_dict(["cmdline"])))
    return keeper


def test_the_keeper_can_use_more_than_1024_descriptors(lab, tmp_path):
    """A stream takes 3 descriptors. The usual soft limit, and that of `select`, is 1,024."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limits[1] < 4096:
        pytest.skip("needs a limit of 4096 open files")
    shell = SshShell(Ssh(**lab.ssh), "ada", tmp_path, 60)
    with ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
        stack.enter_context(closing(shell.sftp()))
        keeper = keeper_in(tmp_path)
        stack.callback(keeper.kill)
        for _ in range(350):
            last = stack.enter_context(closing(shell.sftp()))
        last.send(SFTP_GREETING)
        assert last.recv(5)[4] == SFTP_VERSION
        assert shell.run(Command(["echo", "hi"]), 60).stdout == "hi\n"
        assert keeper.num_fds() > 1024


def test_streams_past_the_hard_limit_are_refused_and_open_ones_still_work(lab, tmp_path):
    shell = SshShell(Ssh(**lab.ssh), "ada", tmp_path, 60)
    with ExitStack() as stack:
        first = stack.enter_context(closing(shell.sftp()))
        keeper = keeper_in(tmp_path)
        stack.callback(keeper.kill)
        keeper.rlimit(resource.RLIMIT_NOFILE, (100, 100))
        for _ in range(19):
            last = stack.enter_context(closing(shell.sftp()))
        for _ in range(100):
            with pytest.raises(Unavailable, match=r"20 streams.*limit on open files"):
                shell.sftp()
        first.send(SFTP_GREETING)
        assert first.recv(5)[4] == SFTP_VERSION
        assert shell.run(Command(["echo", "hi"]), 60).stdout == "hi\n"

        def has_room():
            with suppress(Unavailable), closing(shell.sftp()):
                return True

        last.close()
        eventually(has_room)


def test_streams_are_reserved_again_from_a_new_keeper(lab, tmp_path):
    shell, other_shell = (SshShell(Ssh(**lab.ssh), "ada", tmp_path, 60) for _ in range(2))
    assert shell.reserve(1) == ""
    (keeper := keeper_in(tmp_path)).kill(), keeper.wait()
    assert other_shell.reserve(1) == ""
    with ExitStack() as stack:
        stack.callback((keeper := keeper_in(tmp_path)).kill)
        keeper.rlimit(resource.RLIMIT_NOFILE, (19, 19))
        with pytest.raises(Unavailable, match="only 1 streams can"):
            shell.sftp()


def keeper_of(site):
    [keeper] = (
        process
        for process in psutil.process_iter(["cmdline"])
        if f'"owner": {site.launcher.pid},' in str(process.info)
    )
    return keeper


def managers_of(site, job):
    lock, holders = f"/{job.contact.job_id}/lock", []
    for manager in site.managers():
        with suppress(psutil.NoSuchProcess):
            if any(file.path.endswith(lock) for file in manager.open_files()):
                holders.append(manager)
    return holders


def test_streams_leave_enough_channels_to_end_their_jobs(lab):
    waiting = "echo a; until [ -e go ]; do sleep 0.5; done; echo b"
    with lab.site("fork-over-ssh") as site:
        client = site.connect("ada", "it")
        client.submit(site.rsl("true")).wait()
        keeper = keeper_of(site)
        # This limit allows 12 channels, half of them streams.
        # Ada sets it, since root may lack the right to change another account's limits.
        assert lab.as_ada("prlimit", f"--pid={keeper.pid}", "--nofile=60:60").wait() == 0
        jobs = [client.submit(site.rsl(waiting)) for _ in range(8)]
        eventually(lambda: all(job.status().state == "ACTIVE" for job in jobs), 90)
        eventually(lambda: all(job.output() == b"a\n" for job in jobs))
        followers = [job.follow() for job in jobs[:6]]
        assert [next(follower) for follower in followers] == [b"a\n"] * 6
        file = jobs[6]._job.read_file("absent", OutputRequest("stdout", follow=True))
        for follower in (jobs[6].follow(), file):
            assert "only 6 streams can" in refusal(next, follower)[1]
        assert jobs[7].cancel().error_code == Code.USER_CANCELLED
        streaming = [client.submit(site.rsl(waiting, f"(stdout=({n})(all))")) for n in range(3)]
        eventually(lambda: all(job.status().state == "ACTIVE" for job in streaming), 90)
        eventually(lambda: all("must wait: only 6" in (j.status().reason or "") for j in streaming))
        assert not (site.work / "all").exists()
        run = site.command(
            "gramway", "run", "-r", f"{site.address}/it", "/bin/echo", "hi", user="ada"
        )
        assert (run.returncode, run.stdout) == (0, "hi\n"), run.stderr
        for _ in range(3):  # This makes room for one of the streaming jobs.
            followers.pop().close()
        eventually(lambda: [bool(job.status().reason) for job in streaming].count(False) == 1)
        eventually(lambda: (site.work / "all").exists() and (site.work / "all").read_text())
        (site.work / "go").touch()
        assert [b"".join(follower) for follower in followers] == [b"b\n"] * 3
        assert [job.wait().exit_code for job in jobs[:7] + streaming] == [0] * 10
        assert [(site.work / str(n)).read_text() for n in range(3)] == ["a\nb\n"] * 3


def test_a_cancel_takes_effect_while_a_manager_reserves_streams(lab):
    with lab.site("fork-over-ssh") as site, ThreadPoolExecutor() as pool:
        job = site.job("echo a; exec sleep 100", "(stdout=(one)(two))")
        eventually(lambda: (site.work / "two").exists() and (site.work / "two").read_text())
        keeper = keeper_of(site)
        keeper.suspend()
        try:
            [first] = eventually(lambda: managers_of(site, job))
            first.kill()
            eventually(lambda: managers_of(site, job) not in ([], [first]))  # it reserves streams
            cancelled = pool.submit(job.cancel)
            until_reason(job, "cancel")
        finally:
            keeper.resume()
        assert cancelled.result().state is State.FAILED


def test_a_dropped_connection_loses_no_job_and_no_output(lab):
    with lab.site("slurm-over-ssh") as site:
        pipe = Pipe(site.work / "pipe")
        rsl = site.rsl("echo before; read _ <pipe; echo after; exit 3")
        command = ["globusrun", "-o", "-q", "-r", f"{site.address}/it", rsl]
        with Process(command, env=site.environment("ada"), stdout=subprocess.PIPE) as client:
            assert client.stdout.readline() == b"before\n"
            lab.sshd.stop()
            try:
                late = site.job("echo ran >>late")
                assert until_reason(late, "by SSH").state is State.STAGE_IN
                pipe.send()
                eventually(lambda: not site.cluster.run("squeue", "-h"))
            finally:
                lab.sshd.start()
            assert (client.stdout.read(), client.wait()) == (b"after\n", 3)
        until(late, State.DONE)
        assert (site.work / "late").read_text() == "ran\n"


def test_a_site_s_script_adapter_runs_on_the_remote_host(lab):
    with lab.site("script-over-ssh") as site:
        job = site.job("id -un")
        until(job, State.DONE)
        assert output_of(job) == f"{site.account.pw_name}\n"


@pytest.mark.parametrize(
    ("problem", "message"),
    [
        ("unknown host", "is not in"),
        ("changed host", "does not match"),
        ("revoked host", "is not in"),
        ("wrong key", "cannot log in"),
        ("no key", "cannot read the SSH key"),
        ("no home", "set its ssh.home"),
    ],
)
def test_a_job_fails_and_sends_nothing_if_host_key_or_login_is_wrong(lab, problem, message):
    known = lab.sshd.known_hosts.read_text()
    other_key = lab.sshd.client_key.with_suffix(".pub").read_text()
    texts = {
        "unknown host": "",
        "changed host": f"{known.split()[0]} {other_key}",
        "revoked host": f"{known}@revoked {known}",
        "wrong key": lab.sshd.client_key.with_name("host").read_text(),
    }
    (file := lab.folder / problem).write_text(texts.get(problem, ""))
    setting = {
        "wrong key": {"key": str(file)},
        "no key": {"key": "~/none"},
        "no home": {"home": "/none"},
    }.get(problem, {"known_hosts": str(file)})
    with lab.site("fork-over-ssh", ssh=lab.ssh | setting) as site:
        job = site.submit(f"&(executable=/bin/true){KEPT}", site.ada, service="it")
        assert message in until(job, State.FAILED).reason
        assert str(job.contact.job_id) not in remote_job_folders(site)
        job.clean()


def test_known_hosts_may_have_hashed_names_comments_and_bad_lines(lab):
    file = lab.folder / "untidy"
    file.write_text(lab.sshd.known_hosts.read_text())
    subprocess.run(["ssh-keygen", "-q", "-H", "-f", file], check=True, capture_output=True)
    hashed = file.read_text().strip()
    file.write_text(
        f"\ufeff# hosts\r\n@cert-authority * ssh-ed25519 AAAA\r\nbad line here\r\n {hashed}\r\n"
    )
    file.chmod(0o644)
    with lab.site("fork-over-ssh", ssh=lab.ssh | {"known_hosts": str(file)}) as site:
        job = site.job(f"echo {q('hi')}")
        until(job, State.DONE)
