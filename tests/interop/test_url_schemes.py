"""Each scheme against its real server."""

import hashlib
import os
import subprocess
from pathlib import Path

import pytest

from clients.jobs.handle import wait_for_end
from gass.meter import ProgressMeter
from gram.states import State
from lab import storage
from support.processes import eventually
from support.rsl import q, sh
from support.servers import StallingProxy, tree, write_files
from support.transfers import copier_for, transfer

WITH_FOLDERS = ["https", "http", "gsiftp", "ftp", "proftpd", "sftp", "gass", "file"]
NAMES = [
    "a b",
    " lead",
    "trail ",
    "100%41 %.txt",
    "#?&=;+",
    'it\'s "q"',
    "数据",
    "-rf",
    ".dot",
    "[x]*",
]
BIG = 48 << 20  # more than any buffer on the way


@pytest.fixture(scope="module")
def big(servers):
    (path := servers.top / "big").write_bytes(data := os.urandom(BIG))
    os.utime(path, (1e9, 1e9))  # Apache gives a new file a weak ETag, on which nothing is resumed
    return path, f"sha256:{hashlib.sha256(data).hexdigest()}"


@pytest.mark.parametrize("kind", [*WITH_FOLDERS, "stock"])
def test_every_staging_attribute_works_with_every_scheme(servers, kind):
    far = servers.folder()
    write_files(far, {"run me": "#!/bin/sh\ncat - in ref; echo oops >&2; echo 1 >ckpt; : >empty"})
    write_files(far, {"stdin": "1", (odd := "in %#'数"): "2", "ref": "3"})

    def url(name):
        return q(servers.url(kind, far / name))

    rsl = (
        f"&(directory={q(Path.cwd())})(executable={url('run me')})(stdin={url('stdin')})"
        f"(stdout={url('out')})(stderr={url('err')})(file_sync_out=(ckpt {url('')}))"
        f"(file_stage_in=({url(odd)} in))"
        f"(file_stage_in_shared=({url('ref')} ref))"
        f"(file_stage_out=(in {url('back %#数')})(empty {url('empty')}))"
    )
    (far / "run me").chmod(0o755 if kind == "file" else 0o644)
    status = servers.site.finish(rsl)
    assert (status.state, status.reason) == (State.DONE, "")
    names = ["out", "err", "ckpt", "back %#数", "empty"]
    assert [(far / name).read_text() for name in names] == ["123", "oops\n", "1\n", "2", ""]
    assert len(os.listdir(far)) == 9


@pytest.mark.parametrize("kind", WITH_FOLDERS)
def test_a_folder_is_unchanged_after_upload_and_download(servers, kind):
    far = servers.folder()
    star = "" if kind == "proftpd" else "*"  # ProFTPD makes no folder with a * in its name
    files = {f"{name.replace('*', star)}/{name}": name for name in NAMES}
    write_files("a", {**files, "x/y/z/tool": "run", "void": ""})
    Path("a/hollow").mkdir(), Path("a/x/y/z/tool").chmod(0o755)
    url = q(servers.url(kind, far / "new/b") + "/")
    assert servers.site.finish(sh("true", f"(file_stage_out=(a/ {url}))")).reason == ""
    if kind == "ftp":  # vsftpd lets no guest set a mode
        (far / "new/b/x/y/z/tool").chmod(0o755)
    assert tree(far / "new/b") == tree("a")
    assert servers.site.finish(sh("true", f"(file_stage_in=({url} c/d/))")).reason == ""
    assert tree("c/d") == tree("a")


@pytest.mark.parametrize("kind", WITH_FOLDERS)
def test_patterns_select_files_and_a_missing_source_fails_without_retries(servers, kind):
    far = servers.folder()
    write_files(far, {"1.txt": "1", "2.txt": "2", "3.dat": "3", ".4.txt": "4"})
    url = servers.url(kind, far)
    files = f"(file_stage_in=({q(url + '/*.txt')} in))(file_stage_out=(in/2* {q(url + '/out/')}))"
    assert servers.site.finish(sh("true", files)).reason == ""
    assert (sorted(os.listdir("in")), os.listdir(far / "out")) == (["1.txt", "2.txt"], ["2.txt"])
    for name, message in [
        ("*.png", "no file in the folder matches"),
        ("absent", "absent"),
        ("no/", "no/"),
    ]:
        status = servers.site.finish(sh("true", f"(file_stage_in=({q(f'{url}/{name}')} x))"))
        assert (status.failure_code, message in status.reason) == (135, True)
        assert "tried" not in status.reason
    assert os.listdir() == ["in"]


@pytest.mark.parametrize("direction", ["in", "out"])
@pytest.mark.parametrize("kind", ["https", "gsiftp", "ftp", "sftp"])
def test_a_transfer_completes_after_the_server_interrupts_it(servers, big, kind, direction):
    (path, checksum), copy = big, servers.folder() / "copy"
    ends = (servers.url(kind, path), copy) if direction == "in" else (path, servers.url(kind, copy))
    retried_at = []

    class InterruptingMeter(ProgressMeter):
        positions = ()

        def update(self, file, position, size, **more):
            if position > BIG / 3 and max(self.positions, default=0) <= BIG / 3:
                servers[kind].cut()
            self.positions += (position,)
            retried_at.extend([position] if self.retry_reason else [])

    copier = copier_for(servers.user, seconds=20, meter=InterruptingMeter())
    with copier.storages:
        copier.copy(transfer(*ends, checksum))
    assert copy.read_bytes() == path.read_bytes()
    # HTTP has no way to add to an upload, and the killed Apache could not delete its partial file.
    is_resumed = (kind, direction) != ("https", "out")
    assert (retried_at[0] > 1 << 20) == is_resumed
    assert not is_resumed or os.listdir(copy.parent) == ["copy"]


@pytest.mark.parametrize(("kind", "direction"), [("https", "in"), ("sftp", "out")])
def test_a_transfer_resumes_after_the_site_is_killed(servers, big, kind, direction):
    site, (path, checksum), far = servers.site, big, servers.folder()
    base, _, port = servers[kind].url.rpartition(":")
    with StallingProxy(int(port), limit=BIG // 2) as tcp_proxy:
        if kind == "sftp":
            with (site.home / ".ssh/known_hosts").open("a") as known:
                known.write(
                    servers.sshd.known_hosts.read_text().replace(port, str(tcp_proxy.port), 1)
                )
        url = f"{base}:{tcp_proxy.port}"
        pair = f"{url}{path} {far}/copy" if direction == "in" else f"{path} {url}{far}/copy"
        job = site.submit(sh("true", f"(file_stage_{direction}=({pair} {checksum}))"))
        tcp_proxy.is_holding.wait()
        with site.connect() as client:
            watched = client.job(str(job.contact))
            moved = eventually(lambda: getattr(watched.status(), f"staged_{direction}"))
        assert (moved.bytes < BIG, moved.files, (far / "copy").exists()) == (True, 0, False)
        site.kill()
        site.start()
        assert wait_for_end(job).reason == ""
        assert tcp_proxy.passed < 1.2 * BIG
    assert (os.listdir(far), (far / "copy").read_bytes() == path.read_bytes()) == (["copy"], True)


def test_a_cancel_leaves_no_partial_file_at_the_server(servers, big):
    far, port = servers.folder(), str(servers.sshd.port)
    with StallingProxy(int(port), limit=1 << 20) as tcp_proxy:
        with (servers.site.home / ".ssh/known_hosts").open("a") as known:
            known.write(servers.sshd.known_hosts.read_text().replace(port, str(tcp_proxy.port), 1))
        out = f"(file_stage_out=({big[0]} sftp://127.0.0.1:{tcp_proxy.port}{far}/copy))"
        job = servers.site.submit(sh("true", out))
        tcp_proxy.is_holding.wait()
        assert len(os.listdir(far)) == 1
        assert job.cancel().state is State.FAILED
        eventually(lambda: not os.listdir(far))


@pytest.fixture
def small_disk(servers):
    folder = servers.folder()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "none", folder], check=True)
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.parametrize("kind", WITH_FOLDERS)
def test_a_full_disk_is_reported_and_leaves_no_partial_file(servers, big, small_disk, kind):
    out = f"(file_stage_out=({big[0]} {servers.url(kind, small_disk)}/copy))"
    status = servers.site.finish(sh("true", out))
    special = {"sftp": "may be full", "ftp": "Failure writing", "proftpd": "may be full|No space"}
    message = special.get(kind, "No space|Insufficient")
    assert status.failure_code == 155
    assert any(part in status.reason for part in message.split("|")), status.reason
    eventually(lambda: not os.listdir(small_disk))


def test_small_files_share_a_few_connections(servers):
    far, log = servers.folder(), servers.top / "access.log"
    write_files(far, {str(number): "x" for number in range(60)})
    logins = servers.sshd.logins()
    pairs = "".join(f"({servers.url(kind, far)}/ {kind}/)" for kind in ("https", "sftp"))
    assert servers.site.finish(sh("true", f"(file_stage_in={pairs})")).reason == ""
    ports = [line.split()[-1] for line in log.read_text().splitlines() if f"GET {far}/" in line]
    assert (len(ports), 1 < len(set(ports)) <= 4) == (60, True)
    assert servers.sshd.logins() - logins <= 4


def test_sftp_requires_a_known_host_key(servers):
    status = servers.site.finish(
        sh("cat", f"(stdin=sftp://localhost:{servers.sshd.port}/etc/passwd)")
    )
    assert (status.failure_code, "add it to known_hosts" in status.reason) == (44, True)


def test_gridftp_encrypts_data_and_checks_its_server(servers):
    with servers.gridftp("-encrypt-data") as server:
        copier_for(servers.user).copy(transfer(f"{server.url}/etc/shells", "got"))
    assert Path("got").read_text() == Path("/etc/shells").read_text()
    url = servers.url("gsiftp", "/etc/shells").replace("localhost", "127.1")  # not its name
    with pytest.raises(OSError, match="is not trusted and does not have your identity"):
        copier_for(servers.user).copy(transfer(url, "x"))


def test_gridftp_works_without_encryption_unless_the_user_requires_it(servers):
    with servers.gridftp("-disable-command-list", "PROT") as server:
        copier = copier_for(servers.user)
        copier.copy(transfer("/etc/shells", remote_url := f"{server.url}{os.getcwd()}/there"))
        copier.copy(transfer(remote_url, "back"))
        copy = ["globus-url-copy", remote_url, "again"]
        assert "will not encrypt" in servers.site.command(*copy, "-dcpriv").stderr
        servers.site.command(*copy, "-nodcau", check=True)
    assert Path("back").read_text() == Path("again").read_text() == Path("/etc/shells").read_text()


def test_a_web_server_is_accepted_if_the_system_trusts_its_certificate(servers, monkeypatch):
    subprocess.run(
        [
            "openssl",
            "req",
            "-x509",
            "-newkey",
            "ec",
            "-pkeyopt",
            "ec_paramgen_curve:P-256",
            "-nodes",
            "-keyout",
            "key",
            "-out",
            "cert",
            "-subj",
            "/CN=localhost",
            "-addext",
            "subjectAltName=DNS:localhost",
        ],
        check=True,
        capture_output=True,
    )
    with storage.apache(servers.folder(), Path("cert").absolute(), Path("key").absolute()) as both:
        download = transfer(f"{both[1].url}/etc/shells", "got")
        with pytest.raises(OSError, match=r"is not trusted.* set SSL_CERT_FILE"):
            copier_for(servers.user).copy(download)
        monkeypatch.setenv("SSL_CERT_FILE", os.path.abspath("cert"))
        copier_for(servers.user).copy(download)
    assert Path("got").read_text() == Path("/etc/shells").read_text()


def test_stock_url_copy_works_against_our_server(servers):
    site, data = servers.site, os.urandom(300_000)
    Path("a b").write_bytes(data), Path("none").touch()
    with site.spawn(
        "globus-gass-server", "-r", "-w", "-o", "-c", env={"GLOBUS_HOSTNAME": "localhost"}
    ) as server:
        url, folder = server.stdout.readline().strip(), os.getcwd()
        copy = ["globus-url-copy", "-s", servers.user.identity]
        for source, destination in [
            (f"file:{folder}/a%20b", f"{url}{folder}/up"),
            (f"{url}/./up", f"file:{folder}/down"),
            (f"file:{folder}/none", f"{url}/./none-up"),
            (f"{url}/./none-up", f"file:{folder}/none-down"),
            ("file:/etc/hostname", f"{url}/dev/stdout"),
        ]:
            site.command(*copy, source, destination, stock=True, check=True)
        assert site.command(*copy, f"{url}/./absent", "-", stock=True).returncode
        site.command("globus-gass-server-shutdown", url, stock=True)
        assert (server.stdout.read(), server.wait()) == (Path("/etc/hostname").read_text(), 0)
    assert (Path("down").read_bytes(), Path("none-down").read_bytes()) == (data, b"")
