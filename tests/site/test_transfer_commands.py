"""Gramway's globus-url-copy and globus-gass-server."""

import os
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest

from support.processes import eventually, run
from support.servers import tree, web, write_files
from support.transfers import copier_for, transfer


@contextmanager
def gass_server(site, *flags):
    with site.spawn("globus-gass-server", *flags, env={"GLOBUS_HOSTNAME": "localhost"}) as server:
        try:
            yield server.stdout.readline().strip(), server
        finally:
            server.terminate()


def test_globus_url_copy_copies_folders_patterns_and_pipes_and_lists_folders(site):
    write_files("a", {"x y": "1", "sub/z": "2"})

    def copy(*arguments, **options):
        return site.command("globus-url-copy", *arguments, check=True, **options).stdout

    with gass_server(site) as (url, server):
        assert copy("-vb", "-p", "4", "-fast", "a/", f"{url}/./flat/").endswith("1 B in 1 file\n")
        copy(
            "-r",
            "-cc",
            "2",
            "-verify-checksum",
            "file:" + os.path.abspath("a/") + "/",
            f"{url}/./deep/",
        )
        assert copy("-list", f"{url}/./deep") == f"{url}/./deep/\n    sub/\n    x y\n\n"
        copy("-cd", "-", f"{url}/./new/piped", input="piped")
        assert copy(f"{url}/./new/p*", "back/") + copy(f"{url}/./new/piped", "-") == "piped"
        copy("a/x y", f"{url}/dev/stdout")
        assert server.stdout.read(1) == "1"
    assert (os.listdir("flat"), tree("deep"), tree("back")) == (["x y"], tree("a"), tree("new"))


@pytest.mark.parametrize(("level", "copied"), list(enumerate(["a", "ab", "abc", "abcd"])))
def test_the_sync_level_decides_which_files_are_copied(level, copied):
    (
        write_files("new", dict.fromkeys("abcde", "1")),
        write_files("old", {"b": "22", "c": "2", "d": "2", "e": "1"}),
    )
    os.utime("old/c", (1, 1))
    done = run("globus-url-copy", "-v", "-sync", "-sync-level", level, "new/", "old/")
    assert "".join(sorted(line[-1] for line in done.stdout.splitlines())) == copied


def test_a_list_of_pairs_may_have_a_bom_comments_quotes_and_windows_line_ends():
    write_files(".", {"a b": "1", "c": "2"})
    Path("list").write_bytes(b'\xef\xbb\xbf# mine\r\n\r\n "a b"\t one \r\nabsent two\r\nc three')
    done = run("globus-url-copy", "-c", "-f", "list")
    assert (done.returncode, "absent" in done.stderr) == (1, True)
    assert (Path("one").read_text(), Path("three").read_text()) == ("1", "2")
    Path("list").write_text("c four\na b five\n")
    assert (
        'list:2: write a source and a destination, each in " "'
        in run("globus-url-copy", "-f", "list").stderr
    )
    assert not Path("four").exists()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["globus-url-copy", "a"], "give a source and a destination"),
        (["globus-url-copy", "gopher://h/a", "b"], "give a path"),
        (["globus-url-copy", "ftp://h:0/a", "b"], "malformed URL"),
        (["globus-url-copy", "gsiftp://localhost:1/a", "b"], "grid-proxy-init"),
        (["globus-url-copy", "http://localhost:1/a", "b"], "Connection refused) (tried 3 times)"),
        (["globus-gass-server", "-i"], "anyone"),
        (["globus-gass-server", "-n", "x"], "takes letters"),
    ],
)
def test_a_transfer_command_that_fails_prints_the_cause(arguments, expected):
    done = run(*arguments)
    assert (done.returncode, expected in done.stderr) == (1, True), done.stderr


def test_ctrl_c_leaves_no_partial_file(site):
    with (
        web(lambda h: h.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nx")) as server,
        site.spawn("globus-url-copy", f"{server.url}/a", "a") as command,
    ):
        eventually(os.listdir)
        command.send_signal(signal.SIGINT)
    assert (command.returncode, os.listdir()) == (130, [])


@pytest.mark.parametrize(
    ("flags", "allowed"),
    [([], "read write home"), (["-r"], "read"), (["-w", "-t"], "write"), (["-n", "wt"], "read")],
)
def test_globus_gass_server_allows_only_the_access_that_its_flags_grant(site, flags, allowed):
    Path("a").touch(), (site.home / "at-home").touch()
    with gass_server(site, *flags) as (url, _):
        tries = {
            "read": (f"{url}/./a", "b"),
            "write": ("a", f"{url}/./c"),
            "home": (f"{url}/~/at-home", "d"),
            "key": (f"{url}{site.environment()['X509_USER_PROXY']}", "e"),
        }
        for name, ends in tries.items():
            if name in allowed:
                copier_for(site.user()).copy(transfer(*ends))
            else:
                with pytest.raises(OSError, match="403"):
                    copier_for(site.user()).copy(transfer(*ends))
