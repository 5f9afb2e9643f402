"""Pools of real accounts at a shared site."""

import json
import os
import pwd
import secrets
import shutil
import string
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from gatekeeper.auth.account_leases import FILE_NAME
from gatekeeper.ca import users
from lab.issuer import LabIssuer
from lab.ports import free_port
from lab.schedulers import open_folder
from support.clusters import require_shareable, system
from support.processes import eventually, run
from support.tokens import TRUE, TokenSite, TokenUser


@pytest.fixture
def pool():
    """Yield a shared site whose group /cms has a pool of two accounts, and /ops one account."""
    if os.geteuid():
        pytest.skip("needs root, to make accounts")
    name, issuer = (
        f"gw{''.join(secrets.choice(string.ascii_lowercase) for _ in range(6))}",
        LabIssuer(),
    )
    with open_folder("pool-") as top:
        accounts = [f"{name}001", f"{name}002", f"{name}ops"]
        for account in accounts:
            system("useradd", "--create-home", "--home-dir", top / account, account)
        sections = issuer.settings(top, maps_all=False)
        sections += f'[[map]]\nissuer = "lab"\ngroup = "/ops"\naccount = "{name}ops"\n'
        sections += f'[[map]]\nissuer = "lab"\ngroup = "/cms"\npool = "{name}"\n'
        site = TokenSite(top / "it", sections, issuer, shared=True)
        site.name, (site.first, site.second, site.ops) = name, accounts
        try:
            require_shareable(site)
            yield site
            site.check_log()
        finally:
            for account in accounts:
                system("userdel", "--force", account)


def member(site, name):
    return site.token(name, ["/cms"])


def account_of(site, token):
    return site.run_script(token, "id -un").strip()


def admin(site, command, *arguments):
    return site.gramway("admin", command, site.folder, *arguments)


def holders(site):
    rows = json.loads(admin(site, "leases", "--json").stdout)
    return [row["identity"] and row["identity"].partition(",")[2] for row in rows]


def test_each_identity_keeps_an_account_of_its_own_and_the_first_match_wins(pool):
    with pool:
        assert [pool.ask(member(pool, name), path="/info").status_code for name in "xyz"] == [
            200
        ] * 3
        assert "no cache here" in pool.refusal(member(pool, "x"), "GET", "/cache")[1]
        assert [pool.refusal(member(pool, name), body={"rsl": "&(x=y)"})[0] for name in "xy"] == [
            400
        ] * 2
        assert holders(pool) == [None, None]  # Neither a query nor a refused job takes a lease.
        with ThreadPoolExecutor() as threads:
            accounts = list(
                threads.map(lambda name: account_of(pool, member(pool, name)), ["ada", "bob"] * 3)
            )
        assert (sorted(accounts[:2]), accounts) == ([pool.first, pool.second], accounts[:2] * 3)
        assert "has no free account" in pool.refusal(member(pool, "eve"))[1]
        theirs = {"rsl": TRUE, "account": accounts[1]}
        assert "you are not mapped to" in pool.refusal(member(pool, "ada"), body=theirs)[1]
        assert account_of(pool, pool.token("ada", ["/cms", "/ops"])) == pool.ops
        assert "the site maps no account" in pool.refusal(pool.token("ada", ["/cms/uk"]))[1]
        assert (
            "which it has leased"
            in admin(pool, "explain", "--identity=lab,bob", "--group=/cms").stdout
        )
    with pool:
        assert account_of(pool, member(pool, "bob")) == accounts[1]


def test_an_account_that_holds_files_is_never_handed_on_even_if_its_lease_is_lost(pool):
    with pool:
        assert (
            pool.run_script(member(pool, "ada"), "echo trap >>.bashrc; id -un") == f"{pool.first}\n"
        )
        (job,) = pool.ask(member(pool, "ada"), path="/jobs").json()["jobs"]
        assert pool.ask(member(pool, "ada"), "DELETE", f"/jobs/{job['id']}").ok
        assert pool.ask(
            member(pool, "bob"), "POST", "/jobs", {"rsl": f"{TRUE}(hold_state=start)"}
        ).ok
    (pool.settings.state_folder / FILE_NAME).unlink()
    with pool:
        assert admin(pool, "lease", pool.second, "lab,bob").returncode == 0
        assert "has a lease already" in admin(pool, "lease", pool.second, "lab,eve").stderr
        assert account_of(pool, member(pool, "bob")) == pool.second
        assert "has no free account" in pool.refusal(member(pool, "eve"))[1]
        home = Path(pwd.getpwnam(pool.first).pw_dir)
        assert "/.bashrc" in admin(pool, "check").stdout
        (home / ".bashrc").write_bytes(Path("/etc/skel/.bashrc").read_bytes())  # The mark is left.
        assert f"{pool.first} is not leased to anyone while it holds" in admin(pool, "check").stdout
        assert admin(pool, "end-lease", pool.first).returncode == 0
        assert (
            pool.run_script(
                member(pool, "eve"), "id -un; cmp .bashrc /etc/skel/.bashrc && echo new"
            )
            == f"{pool.first}\nnew\n"
        )


def test_ending_a_lease_empties_the_account_but_not_while_it_has_jobs_or_results(pool):
    (scratch := pool.folder.parent.parent / "scratch").mkdir()
    scratch.chmod(0o1777)
    (roots := scratch / "root's").touch(0o666)
    ada, home = member(pool, "ada"), Path(pwd.getpwnam(pool.first).pw_dir)
    script = f"mkdir -p shut/in; touch shut/in/x /dev/shm/{pool.name} {scratch}/x; "
    script += f"chmod 0 shut/in shut; ln -s {scratch} link; chmod 777 ."
    with pool:
        pool.run_script(ada, script)
        stray = psutil.Popen(["sleep", "600"], user=pool.first)
        rsl = "&(executable=/bin/echo)(stdout=$(GLOBUS_CACHED_STDOUT))(hold_state=start)"
        job = f"/jobs/{pool.ask(ada, 'POST', '/jobs', {'rsl': rsl}).json()['id']}"
        assert "have not ended" in admin(pool, "end-lease", pool.first).stderr
        pool.ask(ada, "POST", f"{job}/release")
        eventually(lambda: pool.ask(ada, path=job).json()["results"]["waiting"])
        assert "have results waiting" in admin(pool, "end-lease", pool.first).stderr
        assert "is not an account of a pool" in admin(pool, "end-lease", pool.ops).stderr
        assert (holders(pool), (home / "link").exists()) == (["ada", None], True)

        done = admin(pool, "end-lease", pool.first, "--discard-results", "--also", scratch)
        assert done.stdout == f"{pool.first} is empty and free; {pool.issuer.url},ada held it.\n"
        assert (sorted(os.listdir(home)), home.stat().st_mode & 0o777) == (
            sorted(os.listdir("/etc/skel")),
            0o700,
        )
        assert (list(scratch.iterdir()), Path("/dev/shm", pool.name).exists()) == ([roots], False)
        assert stray.wait(30) == -9
        assert pool.ask(ada, path=job).json()["results"]["removed"] == ["stdout"]
        assert [TokenUser(pool, ada).gramway("wait", "--all").returncode for _ in "12"] == [75, 0]
        assert account_of(pool, member(pool, "bob")) == pool.first
        assert "no longer mapped" in pool.refusal(ada, "GET", f"{job}/file?path=.bashrc")[1]
        assert account_of(pool, ada) == pool.second


def test_a_leased_account_is_not_given_to_a_second_person_by_its_name(pool):
    with pool:
        assert account_of(pool, member(pool, "ada")) == pool.first
        file = pool.folder / "gramway.toml"
        file.write_text(file.read_text().replace(pool.ops, pool.first))
        assert admin(pool, "reload").returncode == 0
        assert "someone else has leased" in pool.refusal(pool.token("bob", ["/ops"]))[1]
        assert "only its holder can use it" in admin(pool, "check").stdout
        assert account_of(pool, member(pool, "ada")) == pool.first
        assert admin(pool, "end-lease", pool.first).returncode == 0
        assert account_of(pool, pool.token("bob", ["/ops"])) == pool.first


@pytest.mark.parametrize("is_still_mapped", [True, False])
def test_a_reserved_account_that_someone_else_has_used_since_is_not_taken(pool, is_still_mapped):
    with pool:
        assert pool.ask(member(pool, "ada"), "POST", "/jobs", {"rsl": f"{TRUE}(dry_run=yes)"}).ok
        users.add_user(pool.settings, "bob", pool.first)
        assert pool.gramway("run", "/usr/bin/touch", "secret", user="bob").returncode == 0
        if not is_still_mapped:
            users.remove_user(pool.settings, "bob")
            assert "was taken in the meantime" in pool.refusal(member(pool, "ada"))[1]
        assert account_of(pool, member(pool, "ada")) == pool.second


def test_a_child_under_another_account_exits_even_if_its_command_is_killed():
    code = "from gatekeeper.admin.run_as import run_as; import os; "
    code += "run_as(None, lambda: os.kill(os.getppid(), 9))"
    assert run(sys.executable, "-c", code, timeout=30).returncode == -9  # It waits for both.


def test_neither_a_query_by_ssh_nor_a_lease_that_cannot_be_saved_uses_up_an_account(pool):
    with (pool.folder / "gramway.toml").open("a") as file:
        file.write(
            f'[services.far]\nadapter = "slurm"\n'
            f'ssh = {{ host = "127.0.0.1", port = {free_port()} }}\n'
        )
    with pool:
        assert pool.ask(member(pool, "x"), path="/info?seconds=20").ok
        assert list(Path(pwd.getpwnam(pool.first).pw_dir).glob(".gramway/jobs/.ssh-*"))
        (pool.settings.state_folder / FILE_NAME).mkdir()
        assert "cannot record the lease" in pool.refusal(member(pool, "ada"))[1]
        (pool.settings.state_folder / FILE_NAME).rmdir()
        assert account_of(pool, member(pool, "ada")) == pool.first


def test_an_account_that_could_not_be_emptied_is_given_to_nobody(pool):
    home = Path(pwd.getpwnam(pool.first).pw_dir)
    with pool:
        account_of(pool, member(pool, "ada"))
        (home / "roots").mkdir()
        (home / "roots/file").touch()
        shutil.chown(home / "roots/file", pool.first)
        assert "cannot delete" in admin(pool, "end-lease", pool.first).stderr
        assert account_of(pool, member(pool, "bob")) == pool.second
        assert "has no free account" in pool.refusal(member(pool, "ada"))[1]
        shutil.rmtree(home / "roots")
        assert admin(pool, "end-lease", pool.first).returncode == 0
        assert account_of(pool, member(pool, "ada")) == pool.first


def test_a_pool_in_the_grid_mapfile_comes_over_from_globus_with_its_leases(pool):
    old, new = pool.folder.parent / "old", pool.folder.parent / "new"
    users.add_user(pool.settings, "ada", pool.ops)
    identity, security = pool.user("ada").identity, old / "etc/grid-security"
    shutil.copytree(pool.folder, security, ignore=shutil.ignore_patterns("users"))
    (security / "grid-mapfile").write_text(f'"{identity}" .{pool.name}\n')
    (leases := security / "gridmapdir").mkdir()
    (leases / pool.second).touch()
    encoded = "".join(char if char.isalnum() else f"%{ord(char):02x}" for char in identity.lower())
    (leases / encoded).hardlink_to(leases / pool.second)
    (old / "etc/grid-services").mkdir()
    (old / "etc/grid-services/jobmanager").write_text(
        "stderr_log,local_cred - /usr/sbin/globus-job-manager globus-job-manager -type fork\n"
    )
    (old / "etc/default").mkdir()
    (old / "etc/default/globus-gatekeeper").write_text(
        f"GLOBUS_GATEKEEPER_PORT={pool.settings.port}\n"
    )
    done = pool.gramway("init", new, "--from-globus", old)
    assert (done.returncode, "gridmapdir" in done.stdout, pool.name in done.stdout) == (
        0,
        False,
        False,
    ), done
    (file := new / "gramway.toml").write_text(file.read_text().replace("0.0.0.0", "127.0.0.1"))
    pool.folder = new
    with pool:
        assert pool.gramway("run", "/usr/bin/id", "-un", user="ada").stdout == f"{pool.second}\n"


def test_a_certificate_that_an_acme_client_renews_in_root_s_folder_is_picked_up(pool, public_ca):
    (live := pool.folder.parent / "letsencrypt").mkdir(0o700)
    shutil.copy(pool.settings.host_certificate, live / "fullchain.pem")
    shutil.copy(pool.settings.host_key, live / "privkey.pem")
    file = pool.folder / "gramway.toml"
    file.write_text(
        f'host_certificate = "{live}/fullchain.pem"\nhost_key = "{live}/privkey.pem"\n'
        + file.read_text()
    )
    user = TokenUser(pool, member(pool, "ada"), X509_CERT_DIR="", SSL_CERT_FILE=public_ca.file)
    with pool:
        assert "is not trusted" in user.gramway("jobs").stderr
        shutil.copy(public_ca.certificate, live / "fullchain.pem")
        shutil.copy(public_ca.key, live / "privkey.pem")
        eventually(lambda: user.gramway("jobs").returncode == 0)
