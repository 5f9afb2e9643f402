"""Real file servers that change names, hide links, or forbid a part of an upload."""

import errno
import os
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest

from gass.batch import Batch
from gass.meter import ProgressMeter
from gram.locations import encode_path
from lab.storage import Server
from support.servers import OBEYING_MODES, tree, write_files
from support.transfers import copier_for, serving, transfer

BIG = 48 << 20  # more than any buffer on the way
NOBODY = 65534


def url_of(server, path):
    return server.url + encode_path(str(path))


def copy(servers, source, destination, **options):
    """Copy as a job does, and return the failures as one text."""
    copier = copier_for(servers.user, **options)
    copier.retry_policy.retries = 1
    with copier.storages:
        failures = Batch(copier, keeps_going=True).run([transfer(source, destination)])
    return "\n".join(map(str, failures))


def mode_of(path):
    return Path(path).stat().st_mode & 0o777


class InterruptingMeter(ProgressMeter):
    """A meter that kills the server's connections once, a third of the way through the big file."""

    server = None

    def update(self, file, position, size, **more):
        if self.server and position > BIG / 3:
            self.server.cut()
            self.server = None


def copy_with_interruption(servers, server, source, destination):
    (meter := InterruptingMeter()).server = server
    failures = copy(servers, source, destination, seconds=20, meter=meter)
    assert meter.server is None
    return failures


@pytest.fixture(scope="module")
def big(servers):
    (path := servers.top / "big").write_bytes(os.urandom(BIG))
    return path


# Names


@pytest.mark.parametrize("name", ["café", "caf\x01", "caf\udcfb"])
def test_a_name_that_the_server_would_shorten_is_refused(servers, name):
    far = servers.folder()
    write_files(".", {"new": "new", "folder/new": "new"})
    write_files(far, {"caf": "precious", "d/caf/file": "precious", name: "other", "a.txt": "a"})
    for path in (far / "d", far / "d/caf"):
        path.chmod(0o777)
    before = tree(far)
    with servers.plain_gridftp() as server:
        file, folder = url_of(server, far / name), url_of(server, far / "d" / name)
        for pair in [
            ("new", file),
            ("new", f"{folder}/file"),
            ("folder/", f"{folder}/inner/"),
            (file, "got"),
            (f"{folder}/", "got/"),
        ]:
            assert "use gsiftp://" in copy(servers, *pair)
        assert copy(servers, f"{url_of(server, far)}/*.txt", "texts/") == ""
        assert "use gsiftp://" in copy(servers, f"{url_of(server, far)}/caf*", "some/")
    assert (tree(far), Path("got").exists()) == (before, False)
    assert (os.listdir("texts"), os.listdir("some")) == (["a.txt"], ["caf"])


@pytest.mark.parametrize("kind", ["gsiftp", "ftp", "proftpd"])
def test_other_ftp_servers_get_unusual_names_unchanged(servers, kind):
    far = servers.folder()
    write_files("a", {name: name for name in ["caf", "café", "caf\x01", "caf\udcfb", "caf\udcff"]})
    assert copy(servers, "a/", f"{servers.url(kind, far)}/") == ""
    assert copy(servers, f"{servers.url(kind, far)}/", "b/") == ""
    assert tree(far) == tree("b") == tree("a")


def test_a_name_that_holds_a_telnet_command_is_refused(servers):
    write_files(far := servers.folder(), {"ab": "precious"})
    write_files(".", {"new": "new"})
    os.chown(far / "ab", NOBODY, NOBODY)
    failure = copy(servers, "new", servers.url("proftpd", far / "a\udcff\udcf4b"))
    assert (tree(far), "rename the file" in failure) == ({"ab": (b"precious", False)}, True)


# Links


@pytest.mark.parametrize("lines", [[], ["ShowSymlinks on"], ["ShowSymlinks off"]], ids=str)
def test_proftpd_s_links_are_copied_as_their_targets(servers, lines):
    far = servers.folder()
    write_files(far, {"data": "x" * 1000, "tool": "four", "open": "o", "sub/file": "f"})
    (far / "tool").chmod(0o755), (far / "open").chmod(0o777)
    for name in ("data", "tool", "sub"):
        (far / f"to-{name}").symlink_to(name)
    with servers.proftpd(*lines) as server:
        assert copy(servers, url_of(server, far / "to-data"), "one") == ""
        assert copy(servers, f"{url_of(server, far)}/", "all/") == ""
    assert Path("one").read_text() == "x" * 1000
    assert tree("all") == tree(far) | {"to-sub/file": (b"f", False)}


@pytest.mark.parametrize(
    "start",
    [
        pytest.param(lambda servers: nullcontext(Server("", None)), id="file"),
        pytest.param(lambda servers: servers.sftp_server(), id="sftp"),
        pytest.param(lambda servers: servers.vsftpd(), id="vsftpd"),
        pytest.param(lambda servers: servers.proftpd(), id="proftpd"),
        pytest.param(lambda servers: servers.proftpd("ShowSymlinks on"), id="proftpd-shown"),
        pytest.param(lambda servers: servers.proftpd("ShowSymlinks off"), id="proftpd-hidden"),
        pytest.param(lambda servers: servers.plain_gridftp(), id="gridftp"),
    ],
)
def test_only_links_that_form_a_loop_are_skipped(servers, start):
    write_files(far := servers.folder(), {"a/one": "1", "b/two": "2"})
    (far / "b").chmod(0o777)
    links = {"a/self": ".", "a/up": "..", "a/to-b": "../b", "b/to-a": "../a", "a/x -> y": "one"}
    for name, target in links.items():
        (far / name).symlink_to(target)
    with start(servers) as server:
        assert copy(servers, f"{url_of(server, far)}/", "all/") == ""
    files = {name for name, content in tree("all").items() if content}
    assert files == {
        *("a/one", "a/x -> y", "a/to-b/two"),
        *("b/two", "b/to-a/one", "b/to-a/x -> y"),
    }


def test_an_unreadable_ftp_folder_is_reported_as_unreadable(servers):
    write_files(
        far := servers.folder(), {"drop/file": "1", "locked/file": "2", "same/same/file": "3"}
    )
    (far / "drop").chmod(0o333), (far / "locked").chmod(0)
    with servers.vsftpd() as server:
        assert "permission denied to list the folder" in copy(
            servers, f"{url_of(server, far)}/drop/", "a/"
        )
        assert "you may not read it" in copy(servers, f"{url_of(server, far)}/locked/", "b/")
        assert copy(servers, f"{url_of(server, far)}/same/", "c/") == ""
    assert Path("c/same/file").read_text() == "3"


def test_a_file_that_replaces_a_link_does_not_get_the_link_s_mode(servers):
    write_files(far := servers.folder(), {"data": "four"})
    write_files(".", {"new": "new"})
    (far / "data").chmod(0o640), (far / "link").symlink_to("data")
    os.chown(far / "data", NOBODY, NOBODY)
    assert copy(servers, "new", servers.url("proftpd", far / "link")) == ""
    assert ((far / "link").read_text(), mode_of(far / "link")) == ("new", 0o640)


@contextmanager
def our_gass_server(servers):
    command = [*OBEYING_MODES, "globus-gass-server", "-r"]
    with servers.site.spawn(*command, env={"GLOBUS_HOSTNAME": "localhost"}) as process:
        try:
            yield Server(process.stdout.readline().strip(), None)
        finally:
            process.terminate()


@pytest.mark.parametrize(
    ("start", "is_listed"),
    [
        pytest.param(lambda servers: nullcontext(servers["file"]), True, id="file"),
        pytest.param(our_gass_server, True, id="gass"),
        pytest.param(lambda servers: servers.sftp_server(), True, id="sftp"),
        pytest.param(lambda servers: servers.vsftpd(), False, id="vsftpd"),
        pytest.param(lambda servers: servers.proftpd(), False, id="proftpd"),
        pytest.param(lambda servers: servers.plain_gridftp(), False, id="gridftp"),
        pytest.param(lambda servers: nullcontext(servers["http"]), False, id="apache"),
    ],
)
def test_an_unreadable_link_fails_only_a_copy_that_includes_it(servers, start, is_listed):
    far, locked = servers.folder(), servers.folder()
    write_files(far, {"a.txt": "a"}), write_files(locked, {"file": "secret"})
    links = {"unreadable": locked / "file", "broken.txt": "nowhere", "loop.txt": "loop.txt"}
    for name, target in {**links, "through.txt": "a.txt/x"}.items():
        (far / name).symlink_to(target)
    locked.chmod(0)
    with start(servers) as server:
        command, url = [*OBEYING_MODES, "globus-url-copy", "-c"], url_of(server, far)
        servers.site.command(*command, f"{url}/*.txt", "texts/", check=True)
        whole = servers.site.command(*command, f"{url}/", "all/")
    assert os.listdir("texts") == os.listdir("all") == ["a.txt"]
    assert (whole.returncode, "Permission denied" in whole.stderr) == (is_listed, is_listed)


def test_apache_lists_no_links_but_serves_one_by_name(servers):
    write_files(far := servers.folder(), {"file": "1", "sub/inner": "2"})
    (far / "link").symlink_to("file"), (far / "to-sub").symlink_to("sub")
    assert copy(servers, f"{servers.url('http', far)}/", "all/") == ""
    assert copy(servers, servers.url("http", far / "link"), "one") == ""
    assert (sorted(os.listdir("all")), Path("one").read_text()) == (["file", "sub"], "1")


# Servers that will not resume


@pytest.mark.parametrize("direction", ["in", "out"])
@pytest.mark.parametrize(
    "start",
    [
        pytest.param(
            lambda servers: servers.proftpd("AllowOverwrite on", "AllowRetrieveRestart off"),
            id="proftpd",
        ),
        pytest.param(lambda servers: servers.proftpd(), id="proftpd-without-overwriting"),
        pytest.param(lambda servers: servers.vsftpd("cmds_denied=REST"), id="vsftpd"),
    ],
)
def test_an_interrupted_transfer_restarts_if_it_cannot_resume(servers, big, start, direction):
    place = servers.folder() / "copy"
    with start(servers) as server:
        ends = (url_of(server, big), place) if direction == "in" else (big, url_of(server, place))
        assert copy_with_interruption(servers, server, *ends) == ""
    assert (os.listdir(place.parent), place.read_bytes() == big.read_bytes()) == (["copy"], True)


def test_proftpd_resumes_an_upload_if_its_settings_allow_it(servers, big):
    place, log = servers.folder() / "copy", servers.top / "proftpd-commands"
    lines = ["AllowOverwrite on", "AllowStoreRestart on", f"ExtendedLog {log} WRITE"]
    with servers.proftpd(*lines) as server:
        assert copy_with_interruption(servers, server, big, url_of(server, place)) == ""
    assert (place.read_bytes() == big.read_bytes(), "DELE" in log.read_text()) == (True, False)


# Drop boxes


def vsftpd_drop_box(servers):
    return servers.vsftpd("anon_other_write_enable=NO")


def proftpd_drop_box(servers):
    limits = ["<Limit ALL>", "DenyAll", "</Limit>", "<Limit CWD STOR>", "AllowAll", "</Limit>"]
    return servers.proftpd(f"<Directory {servers.top}>", *limits, "</Directory>")


def sftp_drop_box(servers):
    return servers.sftp_server("-P", "rename,posix-rename,remove")


@pytest.mark.parametrize("start", [vsftpd_drop_box, proftpd_drop_box, sftp_drop_box])
def test_a_drop_box_accepts_new_files_and_keeps_its_old_ones(servers, start):
    far = servers.folder()
    write_files(".", {"a/one": "1", "a/empty": "", "other": "2"})
    with start(servers) as server:
        assert copy(servers, "a/", f"{url_of(server, far)}/") == ""
        assert "denied" in copy(servers, "other", url_of(server, far / "one"))
    assert tree(far) == tree("a")


@pytest.mark.parametrize("start", [vsftpd_drop_box, proftpd_drop_box, sftp_drop_box])
def test_an_interrupted_upload_to_a_drop_box_reports_the_incomplete_file(servers, big, start):
    far = servers.folder()
    with start(servers) as server:
        failure = copy_with_interruption(servers, server, big, url_of(server, far / "copy"))
    assert ("an incomplete file" in failure, os.listdir(far)) == (True, ["copy"])


@pytest.mark.parametrize(
    "start",
    [
        pytest.param(lambda servers: servers.vsftpd("cmds_denied=RNFR"), id="vsftpd"),
        pytest.param(lambda servers: servers.gridftp("-disable-command-list", "RNFR"), id="gsiftp"),
        pytest.param(lambda servers: servers.sftp_server("-P", "rename,posix-rename"), id="sftp"),
    ],
)
def test_an_interrupted_upload_restarts_if_the_server_only_forbids_renaming(servers, big, start):
    write_files(far := servers.folder(), {"old": "precious"})
    with start(servers) as server:
        assert copy_with_interruption(servers, server, big, url_of(server, far / "copy")) == ""
        assert "forbids renaming" in copy(servers, big, url_of(server, far / "old"))
    assert tree(far) == {"old": (b"precious", False), "copy": (big.read_bytes(), False)}


# Modes


def check_uploads_without_chmod(servers, server):
    write_files(far := servers.folder(), {"private": "old"})
    write_files("a", {"private": "new", "tool": "run"})
    (far / "private").chmod(0o600), Path("a/tool").chmod(0o755)
    assert copy(servers, "a/", f"{url_of(server, far)}/") == ""
    assert {path.name: path.read_text() for path in far.iterdir()} == {
        "private": "new",
        "tool": "run",
    }
    assert mode_of(far / "private") == 0o600


def test_sftp_needs_no_chmod_and_keeps_a_private_file_private(servers):
    with servers.sftp_server("-P", "setstat,fsetstat") as server:
        check_uploads_without_chmod(servers, server)


def test_a_copy_succeeds_on_a_disk_that_refuses_chmod(servers, monkeypatch):
    """The refusal is simulated. Linux gives this error on a FAT disk."""

    def chmod(target, mode, real=os.chmod, **options):
        if not isinstance(target, Path):  # the test itself passes paths
            raise PermissionError(errno.EPERM, "Operation not permitted")
        real(target, mode, **options)

    monkeypatch.setattr(os, "chmod", chmod), monkeypatch.setattr(os, "fchmod", chmod)
    check_uploads_without_chmod(servers, Server("", None))
    with serving(servers.user) as url:
        check_uploads_without_chmod(servers, Server(url, None))
