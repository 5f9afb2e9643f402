"""A site that root serves for two real accounts."""

import grp
import json
import os
import pwd
import secrets
import shutil
import subprocess
import tempfile
from datetime import timedelta
from pathlib import Path
from unittest import mock

import psutil
import pytest

from clients.jobs.gram_job import GramJob
from clients.jobs.handle import wait_for_end
from clients.transport import gram_client
from clients.transport.user import User
from gatekeeper.ca import users as site_users
from gatekeeper.errors import SiteError
from gatekeeper.faces.rest.paths import SPEC
from gatekeeper.launcher import permissions
from gram.states import State
from gsi import gridmap
from gsi.ca import CertificateAuthority
from gsi.credential import certificate_pem, key_pem
from gsi.framing import token
from gsi.proxy import make_proxy
from gsi.trust import TrustFolder
from jobmanager.model import protocol
from jobmanager.model.lifecycle import Event
from jobmanager.model.reports import Report
from lab.ours import BIN
from support.clusters import ETC, require_shareable, system, until
from support.gram import output_of, refusal
from support.harness import Harness
from support.processes import Pipe, eventually, run
from support.rsl import KEPT, q
from support.servers import web
from support.transfers import serving


def sh(script, more=""):
    return f"&(executable=/bin/sh)(arguments=-c {q(script)}){more}"


@pytest.fixture(scope="session")
def people():
    """Yield Ada's and Bob's accounts. Ada has an extra group.

    Anyone can read their homes, as on many older systems.
    """
    if os.geteuid():
        pytest.skip("needs root, to make accounts")
    tag, homes = secrets.token_hex(3), Path(tempfile.mkdtemp())
    homes.chmod(0o755)
    names = {"ada": f"gw-ada-{tag}", "bob": f"gw-bob-{tag}"}
    system("groupadd", f"gw-team-{tag}")
    for person, name in names.items():
        extra = ["--groups", f"gw-team-{tag}"] if person == "ada" else []
        system("useradd", "--create-home", "--home-dir", homes / person, *extra, name)
        (homes / person).chmod(0o755)
    yield {person: pwd.getpwnam(name) for person, name in names.items()}
    for name in names.values():
        system("userdel", "--force", name)
    system("groupdel", f"gw-team-{tag}")
    shutil.rmtree(homes)


@pytest.fixture
def idle(people):
    """Yield a shared site that has been created but not started."""
    top = Path(tempfile.mkdtemp())
    top.chmod(0o755)
    site = Harness(top, shared=True)
    require_shareable(site)
    for person, entry in people.items():
        site_users.add_user(site.settings, person, entry.pw_name)
    site.ada, site.bob = site.user("ada"), site.user("bob")
    yield site
    shutil.rmtree(top)


@pytest.fixture
def shared(idle):
    idle.allow_sabotage()
    with idle:
        yield idle
    idle.check_log()


def pipe_for_all(site, name):
    return Pipe(site.folder.parent / name)


def test_a_job_runs_as_its_account_and_the_gatekeeper_as_gramway(shared, people):
    ada = people["ada"]
    script = "grep -E '^(Uid|Gid|Groups|CapPrm)' /proc/self/status; "
    script += "pwd; umask; env >&2; exec ls /proc/self/fd"
    result = shared.run(sh(script), shared.ada)
    uids, gids, groups, rights, *rest = (
        line.split()[1:] or line for line in result.out.splitlines()
    )
    assert (uids, gids, rights) == ([str(ada.pw_uid)] * 4, [str(ada.pw_gid)] * 4, ["0" * 16])
    team = grp.getgrnam(ada.pw_name.replace("ada", "team")).gr_gid
    assert set(groups) == {str(ada.pw_gid), str(team)}
    assert rest == [ada.pw_dir, "0077", "0", "1", "2", "3"]
    assert "SABOTAGE" not in result.err
    gatekeeper = shared.gatekeeper()
    assert set(gatekeeper.uids()) == {pwd.getpwnam("gramway").pw_uid}
    assert "SABOTAGE_PLAN" not in gatekeeper.environ()


def test_one_account_cannot_access_another_s_job(shared, people):
    report, go = pipe_for_all(shared, "told"), pipe_for_all(shared, "go")
    script = f"echo secret | tee result; echo $$ $X509_USER_PROXY >{report.path}; read x <{go.path}"
    job = shared.submit(sh(script, KEPT), shared.ada)
    pid, proxy = report.receive().split()
    folder, site = Path(proxy).parent, shared.folder
    attempts = [
        f"kill -0 {pid}",
        f"cat /proc/{pid}/environ",
        f"kill -0 {shared.gatekeeper().pid}",
        *(f"ls {path}" for path in (folder, folder.parent, site / "state", site / "users/ada")),
        *(f"cat {path}" for path in (proxy, folder / "stdout", f"{people['ada'].pw_dir}/result")),
        *(f"cat {site / name}" for name in ("hostkey.pem", "ca.pem", "state/jobs.sqlite")),
        *(f"touch {path}" for path in (folder / "exit", site / "grid-mapfile", site / "ban-list")),
    ]
    tries = "; ".join(f"{line} >/dev/null 2>&1 && echo {q(line)}" for line in [*attempts, "true"])
    assert shared.run(sh(tries), shared.bob).out == "true\n"
    for relation, code in [
        (f"(stdin={proxy})", 11),
        (f"(file_stage_in=(file:{proxy} x))", 135),
        (f"(stdout={folder}/stdout)", 73),
    ]:
        assert shared.run(sh("true", relation), shared.bob).status.failure_code == code

    bobs = GramJob(shared.bob, job.contact)
    for attempt in (
        bobs.status,
        bobs.cancel,
        bobs.release,
        bobs.clean,
        bobs.renew,
        lambda: bobs.signal(2),
        lambda: output_of(bobs),
    ):
        assert refusal(attempt)[0] == 162
    assert refusal(shared.submit, f"&(restart={job.contact})", shared.bob)[0] == 162
    assert (
        refusal(
            shared.submit, sh("true"), shared.bob, service=f"jobmanager@{people['ada'].pw_name}"
        )[0]
        == 7
    )
    go.send()
    assert (wait_for_end(job).exit_code, output_of(job)) == (0, "secret\n")


def test_a_link_at_a_staged_path_gives_a_job_no_extra_access(shared, people):
    victim = Path(people["ada"].pw_dir, "thesis")
    shared.run(sh("echo mine >thesis"), shared.ada)
    copy = Path(people["bob"].pw_dir, "loot")
    for target in (shared.settings.host_key, victim):
        out = f"(file_stage_out=(out file:{copy}))"
        assert shared.run(sh(f"ln -sf {target} out", out), shared.bob).status.failure_code == 155
        assert (
            shared.run(
                sh("true", "(file_stage_in=(file:/etc/shells out))"), shared.bob
            ).status.failure_code
            == 135
        )
        swap = f"ln -sf {target} $(dirname $X509_USER_PROXY)/stdout"
        job = shared.submit(sh(swap, KEPT + "(file_clean_up=out)"), shared.bob)
        wait_for_end(job)
        assert "Permission denied" in refusal(output_of, job)[1]
    assert (victim.read_text(), copy.exists()) == ("mine\n", False)


def test_a_manager_that_sends_invalid_messages_harms_only_its_own_job(shared):
    go = pipe_for_all(shared, "go")
    honest = shared.submit(sh(f"read x <{go.path}; exit 3"), shared.ada)
    failure = json.loads(protocol.encode(Report(events=(Event.FAILED,), failure_code=9))[4:])
    failure[1] |= {"id": honest.contact.job_id, "job": honest.contact.job_id, "account": "root"}
    for data in [
        b"\xff" * 100,
        token(b"\xff{"),
        token(b"[" * 100_000),
        token(b'["Report", {"events": 7}]'),
        token(b'["Wait", {"revision": 0, "until": NaN}]'),
        protocol.encode(Report(events=(Event.DELIVERED,))),
        protocol.encode(Report(events=(Event.BEGUN, Event.QUEUED, Event.STARTED))),
    ]:
        errors = shared.log.read_text().count("dropping its manager")
        shared.plan.write_text(json.dumps({"say": data.hex()}))
        rogue = shared.submit(sh(": rogue"), shared.bob)
        eventually(lambda errors=errors: shared.log.read_text().count("dropping its") > errors)
        assert rogue.status().state is State.UNSUBMITTED
        shared.plan.unlink()
        assert wait_for_end(rogue).state is State.DONE
    shared.plan.write_text(json.dumps({"say": token(json.dumps(failure).encode()).hex()}))
    assert shared.finish(sh(": rogue"), user=shared.bob).failure_code == 9
    go.send()
    assert wait_for_end(honest).exit_code == 3


def test_no_job_runs_as_root_a_system_account_or_the_gatekeeper(shared, people):
    for account, message in [
        ("root", "as root"),
        ("daemon", "system account"),
        ("nobody", "system account"),
        ("gramway", "the gatekeeper"),
        ("gw-absent", "no such account"),
    ]:
        shared.settings.grid_mapfile.write_text(gridmap.entry(shared.ada.identity, account))
        assert message in refusal(shared.submit, sh("true"), shared.ada)[1]
        assert (
            message in run("gramway", "add-user", shared.folder, "eve", "--account", account).stderr
        )


def test_the_launcher_refuses_forbidden_requests_from_the_gatekeeper(idle, people):
    """The test acts as a gatekeeper that an attacker controls."""
    idle.settings.grid_mapfile.write_text(gridmap.entry("/CN=a", f"root,{people['ada'].pw_name}"))
    script = f"""
import socket, sys, threading
from pathlib import Path
from gatekeeper.launcher import process

def play(control):
    for request in sys.argv[1:]:
        ours, theirs = socket.socketpair()
        socket.send_fds(control, [request.encode()], [theirs.fileno()])
        theirs.close()
        print(request, "->", ours.recv(100), flush=True)
    control.close()

def start(_):
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    threading.Thread(target=play, args=[theirs]).start()
    return ours

process._Launcher._start_gatekeeper = start
process.manager_process.main = lambda connection: connection.send(b"forked")
process.serve(Path({str(idle.folder)!r}))
"""
    lines = [
        f"fork-manager {name}" for name in (people["ada"].pw_name, people["bob"].pw_name, "root")
    ]
    lines += [f"mark-as-leased {people['bob'].pw_name}", "check-empty root"]
    done = subprocess.run(
        [BIN / "python", "-c", script, *lines, "open host_key", "open folder", "open /etc/shadow"],
        capture_output=True,
        text=True,
    )
    replies = [line.partition(" -> ")[2] for line in done.stdout.splitlines()]
    assert replies == ["b'forked'", *["b''"] * 4, "b'ok'", "b''", "b''"], done.stderr


def test_identities_can_choose_and_share_accounts(shared, people):
    ada, bob = people["ada"].pw_name, people["bob"].pw_name
    added = run("gramway", "add-user", shared.folder, "twin", "--account", ada, check=True)
    assert "each other's proxies" in added.stderr
    gridmap.append(shared.settings.grid_mapfile, shared.ada.identity, bob)
    assert shared.run(sh("id -un"), shared.ada).out == f"{ada}\n"
    result = shared.run(sh("id -un", f"(username={bob})"), shared.ada)
    assert result.out == f"{bob}\n"
    adas_job = shared.run(sh("true"), shared.ada).job
    assert refusal(GramJob(shared.user("twin"), adas_job.contact).status)[0] == 162


def test_an_account_can_use_only_its_own_user_s_credentials(shared, people):
    def as_ada(script):
        ada = people["ada"]
        return run(
            "sh",
            "-c",
            script,
            shared.folder,
            user=ada.pw_uid,
            group=ada.pw_gid,
            extra_groups=[],
            cwd="/",
        )

    done = as_ada('eval "$(gramway env "$0" --user ada)"; gramway run /usr/bin/id -un')
    assert done.stdout == f"{people['ada'].pw_name}\n"
    assert "another account's" in as_ada('gramway env "$0" --user bob').stderr
    assert "as root" in as_ada('gramway serve "$0"').stderr
    assert "as root" in as_ada('gramway remove-user "$0" bob').stderr
    as_root = run("sh", "-c", 'eval "$(gramway env "$0" --user ada)"; gramway jobs', shared.folder)
    assert "use these settings in a shell of that account" in as_root.stderr
    assert (as_root.returncode != 0, "so root will not use it" in as_root.stderr) == (True, True)
    # Only root can renew her certificate.
    with mock.patch("gsi.ca.USER_LIFETIME", timedelta(0)):
        site_users.renew_user(shared.settings, "ada")
    renew = 'rm -f "$0/users/ada/proxy.pem"; eval "$(gramway env "$0" --user ada)"; gramway jobs'
    assert "gramway renew-user" in as_ada(renew).stderr
    assert "of ada is renewed" in run("gramway", "renew-user", shared.folder).stdout
    assert as_ada(renew).returncode == 0
    # Root must not be tricked into making Ada a proxy of the host.
    as_ada('cd "$0/users/ada"; rm *; for f in cert key; do ln -s ../../host$f.pem user$f.pem; done')
    assert "Permission denied" in run("gramway", "env", shared.folder, "--user", "ada").stderr


@pytest.mark.parametrize("name", ["gramway.toml", "grid-mapfile", "certificates", ".", "ban-list"])
def test_serve_refuses_what_others_can_write(idle, people, name):
    path = idle.folder / name
    path.touch()
    mode = path.stat().st_mode
    path.chmod(mode | 0o020)
    assert "run chmod go-w" in run("gramway", "serve", idle.folder).stderr
    path.chmod(mode)
    os.chown(path, people["bob"].pw_uid, -1)
    assert "run chown root" in run("gramway", "serve", idle.folder).stderr


def test_serve_refuses_writable_adapter_code_links_and_closed_folders(idle, people, monkeypatch):
    def error_text():
        with pytest.raises(SiteError) as raised:
            permissions.check_shared(idle.settings)
        return str(raised.value)

    with monkeypatch.context() as patch:
        copy = shutil.copytree(Path(permissions.adapters.__file__).parent, idle.home / "adapters")
        (copy / "fork.py").chmod(0o666)
        patch.setattr(permissions.adapters, "__file__", str(copy / "__init__.py"))
        assert "chmod go-w " + str(copy / "fork.py") in error_text()
    with monkeypatch.context() as patch:
        (idle.home / "late.pth").touch(), (idle.home / "late.pth").chmod(0o666)
        patch.syspath_prepend(idle.home)
        assert "late.pth" in error_text()
    (policy,) = idle.settings.trust_folder.glob("*.signing_policy")
    policy.chmod(0o666)
    assert policy.name in error_text()
    policy.chmod(0o644)
    idle.folder.parent.chmod(0o700)
    assert "other accounts cannot read" in error_text()
    idle.settings.grid_mapfile.unlink()
    idle.settings.grid_mapfile.symlink_to(Path(people["bob"].pw_dir, "map"))
    assert "run chown root " + people["bob"].pw_dir in error_text()


def test_an_existing_grid_security_folder_works_as_it_is(idle, people):
    etc, authority = (idle.home / "grid-security", CertificateAuthority.create("Campus", "Grid"))
    ca_file = authority.install(etc / "certificates")
    for path in list(ca_file.parent.iterdir()):  # as the IGTF's packages lay them out
        path.symlink_to(path.rename(path.with_stem("Campus-CA")).name)
    host, user = authority.issue_host(["localhost"]), authority.issue_user("Ada")
    for name, data, mode in [
        ("hostcert.pem", certificate_pem(host.certificate), 0o644),
        ("hostkey.pem", key_pem(host.key), 0o400),
        ("grid-mapfile", f'"/O=Campus/OU=Grid/CN=Ada" {people["ada"].pw_name}\n'.encode(), 0o600),
    ]:
        (etc / name).write_bytes(data)
        (etc / name).chmod(mode)
    toml = idle.folder / "gramway.toml"
    toml.write_text(f'grid_security = "{etc}"\n{toml.read_text()}')
    with idle:
        visitor = User(make_proxy(user), TrustFolder(ca_file.parent))
        assert idle.run(sh("id -un"), visitor).out == f"{people['ada'].pw_name}\n"


def test_changes_apply_without_a_restart_and_each_decision_is_audited(shared, people):
    site, gatekeeper = shared.settings, shared.gatekeeper()
    job = shared.submit(sh("true"), shared.bob)
    site.ban_list.write_text(shared.bob.identity)
    assert "is banned" in refusal(gram_client.ping, shared.bob, shared.contact)[1]
    site.ban_list.unlink()
    job.status()
    entries = [
        (row["decision"], row["action"], row["identity"], row["job"]) for row in shared.audit()
    ]
    assert entries == [
        ("allow", "submit", shared.bob.identity, job.contact.job_id),
        ("deny", "ping", shared.bob.identity, None),
        ("allow", "status", shared.bob.identity, job.contact.job_id),
    ]
    assert shared.audit()[0]["account"] == people["bob"].pw_name
    site.ban_list.write_text(shared.bob.identity)
    assert "is banned" in refusal(job.cancel)[1]

    site.grid_mapfile.chmod(0o666)
    assert refusal(gram_client.ping, shared.ada, shared.contact)[0] == 47
    site.grid_mapfile.chmod(0o644)

    def host_certificate():
        with gram_client.gatekeeper_connection(shared.ada, shared.contact) as channel:
            return channel.peer.end_entity

    old, other = host_certificate(), CertificateAuthority.create("Other", "Grid")
    other.install(site.trust_folder)
    new = other.issue_host(["localhost"])
    site.host_certificate.write_bytes(certificate_pem(new.certificate))
    assert host_certificate() == old
    site.host_key.write_bytes(key_pem(new.key))
    assert host_certificate() == new.certificate

    newcomer = User(make_proxy(other.issue_user("Cy")), shared.ada.trust)
    gridmap.append(site.grid_mapfile, newcomer.identity, people["ada"].pw_name)
    assert shared.finish(sh("true"), user=newcomer).state is State.DONE
    assert shared.gatekeeper() == gatekeeper


def test_stock_batch_commands_need_no_globus_at_the_site(shared, stock_clients):
    def stock(*argv):
        return run(*argv, env=shared.environment("ada", stock=True) | {"X509_USER_PROXY": "proxy"})

    shared.ada.proxy.save(Path("proxy"))
    job = stock("globus-job-submit", shared.address, "/usr/bin/seq", "3").stdout.strip()
    shared.command("gramway", "wait", job, user="ada", check=True)
    assert stock("globus-job-get-output", "-r", shared.address, "-t", "2", job).stdout == "2\n3\n"
    assert stock("globus-job-clean", "-q", "-r", shared.address, job).returncode == 0
    assert stock("globus-job-get-output", "-r", shared.address, job).returncode == 1


def test_an_unreachable_job_says_why_and_frees_its_slot(idle):
    toml, mapfile = idle.folder / "gramway.toml", idle.settings.grid_mapfile
    toml.write_text(f"fork_slots = 1\n{toml.read_text()}")
    mapped = mapfile.read_text()
    with idle:
        bobs = idle.submit(sh("exec sleep 100"), idle.bob)
        eventually(lambda: bobs.status().state is State.ACTIVE)
    mapfile.write_text("".join(line for line in mapped.splitlines(True) if "CN=bob" not in line))
    with idle:
        assert idle.finish(sh("true"), user=idle.ada).state is State.DONE
        assert "account or folder is unavailable" in bobs.status().reason
        assert refusal(bobs.cancel)[0] == 31
        assert f"job {bobs.contact.job_id}: no manager will run as" in idle.log.read_text()
        mapfile.write_text(mapped)
        assert wait_for_end(bobs).failure_code == 8


def test_a_rerun_and_another_service_keep_the_account(shared, people):
    ada, bob = (people[name].pw_name for name in ("ada", "bob"))
    shared.settings.grid_mapfile.write_text(f'"{shared.ada.identity}" {ada},{bob}\n')
    with shared.connect("ada", f"jobmanager@{bob}") as client:
        first = client.submit(sh("id -un"), service="fork")
        again = shared.gramway("rerun", first.contact, user="ada", check=True).stdout.strip()
    with shared.connect("ada") as client:
        for job in (client.job(first.id), client.job(again), client.job(first.id).rerun()):
            assert (job.wait().service, job.output()) == ("jobmanager-fork", f"{bob}\n".encode())


def test_an_identity_that_is_mapped_elsewhere_cannot_act_as_its_old_account(shared, people):
    ada, go = people["ada"], pipe_for_all(shared, "go")
    job = shared.submit(sh(f"echo mine; read _ <{go.path}", KEPT), shared.ada)
    held = shared.submit(sh("touch planted", "(hold_state=start)"), shared.ada)
    eventually(lambda: job.status().state is State.ACTIVE)
    with shared.spawn("gramway", "logs", "-f", str(job.contact), user="ada", stderr=-1) as logs:
        assert logs.stdout.readline() == "mine\n"
        mapped = gridmap.entry(shared.ada.identity, people["bob"].pw_name)
        shared.settings.grid_mapfile.write_text(mapped)
        assert "no longer mapped" in logs.communicate()[1]
    restart = f"&(restart={job.contact})(stdout={ada.pw_dir}/planted)"
    for attempt in (
        lambda: shared.submit(restart, shared.ada),
        lambda: output_of(job),
        lambda: job.signal(2),
        job.renew,
        job.clean,
        held.release,
    ):
        assert "no longer mapped" in refusal(attempt)[1]
    session, still_allowed = shared.https("ada"), {"", "/wait", "/request", "/cancel"}
    for path, methods in SPEC["paths"].items():
        if (tail := path.partition("/jobs/{id}")[2]) not in still_allowed:
            for method in methods.keys() - {"parameters"}:
                query = "?path=x" if tail in ("/file", "/folder") else ""
                response = session.request(method, f"/jobs/{job.contact.job_id}{tail}{query}")
                assert "no longer mapped" in response.text, (method, tail)
    for cancelled in (job, held):
        cancelled.cancel()
        assert cancelled.status().failure_code == 8
    assert not Path(ada.pw_dir, "planted").exists()


def test_an_expired_account_is_refused_and_a_locked_password_is_not(shared, people):
    bob = people["bob"].pw_name
    system("usermod", "--lock", "--expiredate", "2999-01-01", bob)
    job = shared.submit(sh("echo ran", KEPT), shared.bob)
    assert wait_for_end(job).exit_code == 0
    system("usermod", "--expiredate", "1", bob)
    try:
        assert "has expired" in refusal(shared.submit, sh("true"), shared.bob)[1]
        assert "has expired" in refusal(output_of, job)[1]
        assert "has expired" in run("gramway", "admin", "check", shared.folder).stdout
    finally:
        system("usermod", "--expiredate", "", bob)
    assert output_of(job) == "ran\n"


def test_a_jobs_folder_that_an_account_cannot_write_is_reported(idle, people):
    toml = idle.folder / "gramway.toml"
    toml.write_text(f'jobs_folder = "/{{account}}/jobs"\n{toml.read_text()}')
    assert "is not writable for gw-" in run("gramway", "admin", "check", idle.folder).stdout
    with idle:
        assert [idle.finish(sh("true"), user=idle.ada).failure_code for _ in range(3)] == [3] * 3
        done = run("gramway", "admin", "status", idle.folder)
    assert (done.returncode, "cannot make the job's folder" in done.stdout) == (1, True)


def test_with_a_scheduler_nothing_runs_on_the_head_node(people, stock_clients):
    top = Path(tempfile.mkdtemp())
    top.chmod(0o755)
    site = Harness(top, shared=True, services=[f"batch={ETC / 'adapters/background.sh'}"])
    require_shareable(site)
    site_users.add_user(site.settings, "ada", people["ada"].pw_name)
    site.user("ada").proxy.save(Path("proxy"))

    def stock(*argv):
        return run(*argv, env=site.environment("ada", stock=True) | {"X509_USER_PROXY": "proxy"})

    with site, site.connect("ada") as client:
        assert client.submit(sh("true")).wait().service == "jobmanager-batch"
        fork = {"user": site.user("ada"), "service": "jobmanager-fork"}
        assert refusal(site.submit, sh("true"), **fork)[0] == 93
        job = stock("globus-job-submit", site.address, "/usr/bin/seq", "3").stdout.strip()
        assert client.job(job).wait().scheduler_id
        assert stock("globus-job-get-output", "-r", site.address, job).stdout == "1\n2\n3\n"
        assert stock("globus-job-clean", "-q", "-r", site.address, job).returncode == 0
        assert len(list(client.jobs(service="jobmanager"))) == 2
        for argv in (["info", f"{site.address}/jobmanager"], ["cache"]):
            assert site.gramway(*argv, user="ada").returncode == 0
    shutil.rmtree(top)


def test_staging_from_the_site_s_own_host_is_allowed_only_from_the_owner_s_server(shared):
    with web(print) as server:
        literal, named = (
            f"(stdin=http://{host}:{server.server_port}/x)" for host in ("127.0.0.1", "localhost")
        )
        assert "site's own host" in refusal(shared.submit, sh("cat", literal), shared.ada)[1]
        assert "site's own host" in shared.finish(sh("cat", named), user=shared.ada).reason
    assert not server.requests
    with serving(shared.ada) as adas_url:
        request = sh("wc -l", f"(stdin={adas_url}/etc/shells)")
        assert shared.finish(request, user=shared.ada).exit_code == 0
        assert "site's own host" in shared.finish(request, user=shared.bob).reason


def test_no_program_that_a_manager_starts_inherits_the_log(lab):
    with lab.site("script-over-ssh") as site:
        until(site.job("true"), State.DONE)
        (keeper,) = (
            process
            for process in psutil.process_iter(["cmdline", "username"])
            if process.info["username"] == lab.ada.pw_name
            and "adapters.ssh.keeper" in process.info["cmdline"]
        )
        assert [os.readlink(f"/proc/{keeper.pid}/fd/{number}") for number in (1, 2)] == [
            os.devnull
        ] * 2
        assert str(site.log) not in {file.path for file in keeper.open_files()}
