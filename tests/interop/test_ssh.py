"""Services on another host. The remote and the local account cannot see each other's files."""

import os
import resource
import subprocess
from contextlib import ExitStack, closing
from pathlib import Path

import paramiko
import psutil
import pytest

from adapters.commands import Command
from adapters.errors import Unavailable
from adapters.service import Ssh
from adapters.ssh.shell import SshShell
from gram.errors import Code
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


def test_more_than_1024_sftp_clients_share_one_session_and_one_login(lab, tmp_path):
    """The usual soft limit on open files, and that of `select`, is 1,024."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limits[1] < 4096:
        pytest.skip("needs a limit of 4096 open files")
    shell, logins = SshShell(Ssh(**lab.own_ssh), "ada", tmp_path, 60), lab.sshd.logins()
    with ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
        stack.enter_context(closing(shell.sftp()))
        stack.callback((keeper := keeper_in(tmp_path)).kill)
        resource.setrlimit(resource.RLIMIT_NOFILE, (4096, limits[1]))
        for _ in range(1100):
            last = stack.enter_context(closing(shell.sftp()))
        last.send(SFTP_GREETING)
        assert last.recv(5)[4] == SFTP_VERSION
        assert shell.run(Command(["echo", "hi"]), 60).stdout == "hi\n"
        assert [child.name() for child in keeper.children()] == ["ssh"] * 2
    assert lab.sshd.logins() == logins + 1


def test_the_files_of_an_sftp_client_that_dies_are_closed(lab, tmp_path):
    shell = SshShell(Ssh(**lab.own_ssh), "ada", tmp_path, 60)
    (path := lab.folder / "held").write_text("data")

    def holders():
        sessions = psutil.Process(lab.sshd.pid).children(recursive=True)
        return [
            file for server in sessions for file in server.open_files() if file.path == str(path)
        ]

    with closing(shell.sftp()) as channel, ExitStack() as stack:
        stack.callback(keeper_in(tmp_path).kill)
        file = paramiko.SFTPClient(channel).open(str(path))
        assert holders()
        channel.close()
        eventually(lambda: not holders())
    file._closed = True


def test_a_command_that_times_out_or_leaves_a_child_does_not_disturb_the_next(lab, tmp_path):
    shell = SshShell(Ssh(**lab.own_ssh), "ada", tmp_path, 60)
    with pytest.raises(Unavailable, match=r"timed out after 0.5 s \(slow\)"):
        shell.run(Command(["sh", "-c", "echo slow >&2; sleep 2; echo late"]), 0.5)
    try:
        reply = shell.run(Command(["sh", "-c", "(sleep 0.2; printf child) & exit 3"]), 60)
        assert (reply.status, reply.stdout, reply.stderr) == (3, "child", "")
        assert shell.run(Command(["cat"], "no end of line"), 60).stdout == "no end of line"
    finally:
        keeper_in(tmp_path).kill()


def test_a_shared_site_asks_for_the_home_and_ignores_the_account_s_configuration(lab):
    (folder := Path(lab.ada.pw_dir, ".ssh")).mkdir(exist_ok=True)
    (folder / "config").write_text("ProxyCommand false\n")
    settings = {key: value for key, value in lab.ssh.items() if key != "home"}
    settings["scratch"] = f"{lab.far.pw_dir}/big"
    with lab.site("fork-over-ssh", ssh=settings) as site:
        rsl = "&(executable=/bin/sh)(arguments=-c 'echo $0; pwd' $(HOME))"
        rsl += "(directory=$(FRESH_DIRECTORY))"
        result = site.stream(rsl)
        directory = f"{lab.far.pw_dir}/big/gramway-jobs/{result.job.contact.job_id}"
        assert result.out.split() == [lab.far.pw_dir, directory]

        site.stop()
        lab.sshd.stop()
        try:  # An earlier job's home lets the site accept a job while the host is down.
            site.start()
            late = site.job("true")
            until_reason(late, "by SSH")
        finally:
            lab.sshd.start()
        until(late, State.DONE)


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
        ("unknown host", "add it to known_hosts"),
        ("changed host", "if the key was changed on purpose"),
        ("revoked host", "ask the host's admin about its key"),
        ("wrong key", "cannot log in"),
        ("no key", "cannot read the SSH key"),
        ("no home", "correct ssh.home"),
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
        f"# hosts\r\n@cert-authority * ssh-ed25519 AAAA\r\nbad line here\r\n {hashed}\r\n"
    )
    file.chmod(0o644)
    with lab.site("fork-over-ssh", ssh=lab.ssh | {"known_hosts": str(file)}) as site:
        job = site.job(f"echo {q('hi')}")
        until(job, State.DONE)
