"""Servers that misbehave, a site's rules, and what an owner can do when staging has failed."""

import hashlib
import json
import os
import pty
import re
import threading
import zlib
from pathlib import Path

import pytest

import gramway
from clients.jobs.file_grants import FileAccess, FileGrants
from gass import dav
from gass.batch import Batch
from gass.errors import TransferError
from gass.meter import ProgressMeter
from gass.rules import StagingRules
from gass.storage import Entry
from gsi.credential import key_pem, new_key
from rsl.parser import parse
from support.gram import refusal
from support.harness import Harness
from support.manual import examples
from support.processes import Pipe, eventually
from support.rsl import here, q, sh
from support.servers import tree, web, write_files
from support.transfers import copier_for, serving, transfer

DATA = bytes(range(256)) * 40
MD5 = f"md5:{hashlib.md5(DATA).hexdigest()}"


@pytest.fixture
def user(site):
    return site.user()


def reply_with_range(handler, data, max_bytes, tag='"1"'):
    """Reply with the requested range, but send at most `max_bytes` of it."""
    start = int((handler.headers["Range"] or "=0-").split("=")[1][:-1])
    more = {"Content_Range": f"bytes {start}-{len(data) - 1}/{len(data)}"} if start else {}
    body = data[start : start + max_bytes]
    handler.reply(206 if start else 200, body, Content_Length=len(data) - start, ETag=tag, **more)


def test_an_interrupted_download_is_retried_while_it_makes_progress(user):
    with web(lambda handler: reply_with_range(handler, DATA, 1000)) as server:
        copier = copier_for(user, seconds=5)
        copier.retry_policy.retries = 1
        copier.copy(transfer(f"{server.url}/f", "f", f"adler32:{zlib.adler32(DATA):x}"))
    assert (Path("f").read_bytes(), server.count("GET"), os.listdir()) == (DATA, 11, ["f"])


def test_a_download_starts_again_if_the_file_has_changed(user):
    def respond(handler):
        is_first = server.count("GET") == 1
        reply_with_range(
            handler, *((DATA, 5000, '"1"') if is_first else (DATA[::-1], 99999, '"2"'))
        )

    with web(respond) as server:
        copier_for(user, seconds=5).copy(transfer(f"{server.url}/f", "f"))
    assert Path("f").read_bytes() == DATA[::-1]


@pytest.mark.parametrize(
    ("respond", "expected", "is_tried_again"),
    [
        (lambda h: h.reply(200, b"half", Content_Length=10), "cut short", True),
        (
            lambda h: h.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nx"),
            "stalled",
            True,
        ),
        (lambda h: h.reply(503), "replied 503", True),
        (lambda h: h.reply(403), "replied 403", False),
        (lambda h: h.reply(200, b"other"), "correct the checksum", False),
    ],
)
def test_a_server_error_gives_a_clear_message_and_no_partial_file(
    user, respond, expected, is_tried_again
):
    Path("f").write_text("old")
    copier = copier_for(user, StagingRules(stall_seconds=0.2), seconds=0.5)
    with web(respond) as server, pytest.raises(OSError, match=expected):
        copier.copy(transfer(f"{server.url}/f", "f", MD5))
    assert (os.listdir(), Path("f").read_text()) == (["f"], "old")
    assert (server.count("GET") > 1) == is_tried_again


def test_an_unresponsive_server_is_waited_for_once_and_not_for_each_file(user):
    write_files("a", dict.fromkeys(map(str, range(90)), "x"))
    with web(lambda handler: setattr(handler, "close_connection", True)) as server:
        pairs = [transfer(f"a/{name}", f"{server.url}/{name}") for name in os.listdir("a")]
        failures = Batch(copier_for(user, seconds=0.3), keeps_going=True).run(pairs)
    assert (len(failures), server.count("PUT") < 70) == (90, True)


def test_checksums_in_a_request_are_verified(site):
    write_files(".", {"data": DATA, "tool": "#!/bin/sh\n"})
    wrong = f"md5:{'0' * 32}"
    for relation, code in [
        (f"(file_stage_in=({here('data')} in {MD5.upper()}))", 0),
        (f"(file_stage_out=(in {here('a')} {MD5}))", 0),
        (f"(file_stage_in=({here('data')} b {wrong}))", 135),
        (f"(file_stage_out=(data {here('c')} {wrong}))", 155),
        (f"(stdin={here('data')})(stdin_checksum={wrong})", 44),
        (f"(executable={here('tool')})(executable_checksum={wrong})", 43),
    ]:
        assert site.run(sh("true", relation)).status.failure_code == code
    assert sorted(os.listdir()) == ["a", "data", "in", "tool"]


def test_reading_a_served_pipe_a_second_time_is_an_error(user):
    source = Pipe("pipe")
    with serving(user) as url:
        writer = threading.Thread(target=source.send)
        writer.start()
        copier_for(user).copy(transfer(f"{url}{source.path}", "first"))
        with pytest.raises(OSError, match="was a pipe"):
            copier_for(user).copy(transfer(f"{url}{source.path}", "second"))


# Redirects and rules


def test_redirects_are_followed_and_carry_no_password(user):
    def store(handler):
        if handler.command == "PUT":
            Path("stored").write_bytes(handler.rfile.read(int(handler.headers["Content-Length"])))
        handler.reply(200, DATA if handler.command == "GET" else b"")

    def redirect(handler):
        handler.reply(307, Location="/b" if handler.path == "/a" else f"{far.url}/c?token=1")

    with web(store) as far, web(redirect) as near:
        near.RequestHandlerClass.handle_expect_100 = lambda _: True  # Send no "100 Continue".
        url = near.url.replace("//", "//ada:secret@") + "/a"
        copier_for(user).copy(transfer(url, "got"))
        copier_for(user).copy(transfer("got", url))
    assert Path("stored").read_bytes() == DATA
    assert [bool(headers["Authorization"]) for *_, headers in near.requests] == [True] * 4
    assert [(path, headers["Authorization"]) for _, path, headers in far.requests] == [
        ("/c?token=1", None)
    ] * 2


def test_the_user_s_proxy_is_not_sent_to_the_target_of_a_redirect(user):
    with (
        serving(user) as own_url,
        web(lambda h: h.reply(302, Location=f"{own_url}/etc/shells")) as near,
    ):
        copier_for(user).copy(transfer(f"{own_url}/etc/shells", "directly"))
        # The server closes the connection of an unauthenticated caller.
        with pytest.raises(OSError, match=r"closed the connection|reset|Broken pipe"):
            copier_for(user).copy(transfer(f"{near.url}/a", "led"))


@pytest.mark.parametrize(
    ("location", "expected"),
    [
        ("/again", "more than 10 times"),
        ("file:///etc/passwd", "not a web URL"),
        ("sftp://127.0.0.1/etc/passwd", "not a web URL"),
        (f"https://{'0' * 32}.relay.invalid/x", "not a web URL"),
        ("http://[bad/", "not a web URL"),
        ("http://127.0.0.2:1/", "redirects, but the site does not stage to or from 127.0.0.2"),
        ("https://127.0.0.1:1", 'redirects, but "https" URLs are not allowed'),
    ],
)
def test_redirect_loops_and_redirects_to_disallowed_urls_are_refused(user, location, expected):
    rules = StagingRules(schemes=["http"], denied_hosts=["127.0.0.2"])
    with (
        web(lambda h: h.reply(302, Location=location)) as server,
        pytest.raises(OSError, match=expected),
    ):
        copier_for(user, rules).copy(transfer(f"{server.url}/a", "a"))
    assert server.count("GET") <= 11


def test_a_site_enforces_its_staging_rules_and_uses_its_plugins(sites_folder):
    broken = "import gramway\nclass Bad(gramway.Storage):\n    def read(self, url, offset): 1 / 0"
    own = {
        "archive.py": examples("staging.md", "python")[0],
        "bad.py": broken,
        "sets/maps/a/b": "c",
    }
    write_files(sites_folder / "code", own)
    sections = f"""[Staging]
        schemes = ["HTTP", "archive", "bad"]
        denied-hosts = "127.0.0.1/8"
        plugins = {{ archive = "../../code/archive.py", bad = "{sites_folder}/code/bad.py" }}
    """
    with Harness(sites_folder / "it", sections=sections) as site, web(print) as server:
        for relation, code, expected in [
            (
                "(stdin=gopher://h/x)",
                64,
                '"gopher" URLs are not allowed at this site; use http, archive',
            ),
            ("(file_stage_out=(a file:/b))", 143, '"file" URLs'),
            (f"(stdout={server.url}/x)", 65, "does not stage to or from 127.0.0.1"),
        ]:
            assert expected in (refused := refusal(site.submit, sh("true", relation)))[1]
            assert refused[0] == code
        by_name = f"(stdin=http://127.1:{server.server_port}/x)"
        assert "127.1 (127.0.0.1)" in site.finish(sh("true", by_name)).reason
        assert not server.requests
        with site.connect() as client:
            held = client.submit(sh("true", "(hold_state=start)"))
            assert "not allowed" in refusal(held.add_output, "a", "ftp://127.0.0.1/a")[1]
        staging = f"(file_stage_in=(archive://maps/ m/)({here('/etc/hostname')} h))"
        assert site.run(sh("cat m/a/b", staging)).out == "c"
        assert '".."' in site.finish(sh("cat", "(stdin=archive://maps/../../bad.py)")).reason
        assert "ZeroDivisionError" in site.finish(sh("true", "(stdin=bad://h/x)")).reason
        assert "cannot be written" in site.finish(sh("echo", "(stdout=archive://maps/x)")).reason
    site.check_log()


def test_messages_show_no_password_or_token(site):
    with web(lambda handler: handler.reply(403)) as server:
        url = q(server.url.replace("//", "//ada:secret@") + "/f?secret")
        job = site.submit(sh("true", f"(stdin={url})"))
        shown = site.gramway("wait", "--json", job.contact)
    assert "ada@127.0.0.1" in shown.stderr
    assert "secret" not in shown.stdout + shown.stderr + site.log.read_text()


# Listings


@pytest.mark.parametrize(
    "href", ["/d/..", "/d/../x", "/d/%2e%2e%2fx", "/etc/x", "/d/a%00", "http://h/x", "..", "/d/."]
)
def test_a_listing_cannot_name_a_file_outside_the_folder(user, href):
    listing = f'<multistatus xmlns="DAV:"><response><href>{href}</href></response></multistatus>'
    with web(lambda handler: handler.reply(207, listing.encode(), Connection="close")) as server:
        (failure,) = Batch(copier_for(user)).run([transfer(f"{server.url}/d/", "top/in/")])
    assert re.search("invalid file name|outside the folder", str(failure))
    assert (os.listdir(), server.count("GET")) == ([], 0)


@pytest.mark.parametrize("name", ["link", "link/file"])
def test_a_transfer_does_not_follow_a_link_out_of_the_destination_folder(user, name):
    write_files(".", {f"source/{name}": "new", "outside/file": "precious", "target/other": ""})
    Path("target/link").symlink_to("../outside" if "/" in name else "../outside/file")
    (failure,) = Batch(copier_for(user)).run([transfer("source/", "target/")])
    assert "leads out of the folder" in str(failure)
    assert tree("outside") == {"file": (b"precious", False)}


def test_an_endlessly_nested_listing_or_one_with_xml_entities_is_refused(user):
    def respond(handler):
        entries = {"deeper": Entry(is_folder=True)}
        body = b"".join(dav.write_listing(handler.path, entries))
        handler.reply(207, body, Connection="close")

    with web(respond) as server:
        (failure,) = Batch(copier_for(user)).run([transfer(f"{server.url}/", "in/")])
    assert "folders deep" in str(failure)
    with pytest.raises(TransferError, match="entities"):
        dav.read_listing("/", [b"<!DOCTYPE a [<!ENT", b'ITY a "b">]><a>&a;</a>'])


def test_links_in_a_source_folder_are_followed_and_a_pair_can_use_an_earlier_pair_s_file(user):
    write_files(".", {"a/file": "1", "other/file": "2", "over": "3"})
    for name, target in {
        "loop": ".",
        "broken": "nowhere",
        "sub": "../other",
        "same": "file",
    }.items():
        Path("a", name).symlink_to(target)
    os.mkfifo("a/pipe")
    pairs = [("a", "b/"), ("over", "b/a/same"), ("b/a/same", "last"), ("other/", "other/copy/")]
    assert not Batch(copier_for(user)).run(transfer(*pair) for pair in pairs)
    assert {name: entry and entry[0] for name, entry in tree("b/a").items()} == {
        "file": b"1",
        "same": b"3",
        "sub": False,
        "sub/file": b"2",
    }
    assert (Path("last").read_text(), os.listdir("other/copy")) == ("3", ["file"])


# What the owner sees and does


def test_run_sends_and_fetches_folders_and_patterns(site):
    write_files(
        ".", {"data/x/tool": "#!/bin/sh\necho ran", "1.txt": "1", "2.txt": "2", "old/keep": ""}
    )
    Path("data/x/tool").chmod(0o755)
    script = "data/x/tool; mkdir new old; cp -r data new; cat *.txt | tee old/a b.png >c.png"
    flags = ["--in", "data", "--in", "*.txt", "--out", "new", "--out", "old", "--out", "*.png"]
    done = site.gramway("run", "--json", *flags, "/bin/sh", "-c", script)
    assert (done.stdout, done.returncode) == ("ran\n", 0)
    assert (tree("new/data"), sorted(os.listdir("old"))) == (tree("data"), ["a", "keep"])
    assert Path("b.png").read_text() == Path("c.png").read_text() == "12"
    status = json.loads(done.stderr)
    assert status["staged_in"] == {"bytes": 20, "total_bytes": 20, "files": 3, "total_files": 3}
    assert "staged out: 24 B in 4 files" in site.gramway("status", status["id"]).stdout
    assert "matches nothing" in site.gramway("run", "--in", "*.no", "/bin/true").stderr


def test_a_folder_or_pattern_grants_access_to_no_other_file_of_the_client(site):
    write_files(".", {"in/a": "", "in/key": key_pem(new_key()).decode(), "1.txt": "", "secret": ""})
    Path("out").mkdir(), Path("out/link").symlink_to("..")
    pairs = f"(file_stage_in=({here('in/')} .)({here('*.txt')} .))"
    pairs += f'(file_stage_out=(o/ {here("out/")})("*.png" {here("")})(one {here("new/")}))'
    (grants := FileGrants()).add(parse(f"&{pairs}"), FileAccess.NAMED, stays=True)
    server, top = grants._server, Path.cwd()
    names = ["in/a", "1.txt", "in/key", "secret", "in/../secret", "out/a"]
    assert [name for name in names if server.may_read(top / name)] == names[:2]
    names = [
        "out/a/b",
        "a.png",
        "new/one",
        "new/two",
        "out/link/secret",
        "secret",
        ".a.png",
        "in/a",
    ]
    assert [name for name in names if server.may_write(top / name)] == names[:3]


def test_results_that_could_not_be_sent_can_be_fetched_or_sent_again(site, client):
    Path("far").mkdir(), Path("pool").mkdir(), Path("far/sub").touch()
    scratch = f"(scratch_dir={q(Path.cwd() / 'pool')})(directory=$(SCRATCH_DIRECTORY))"
    script = f"echo >>{Path.cwd()}/runs; mkdir -p r/sub; echo 1 >r/a; echo 2 >r/sub/b; echo said"
    job = client.submit(sh(script, f"{scratch}(file_stage_out=(r/ file:{Path.cwd()}/far/))"))
    assert ("/r/sub" in job.wait().reason, job.last_status.error_code) == (True, 155)
    site.gramway("get", job.id, "r/", "fetched", check=True)
    assert (job.retry().state, job.wait().error_code) == (gramway.State.STAGE_OUT, 155)
    sent = Path("far/a").stat().st_ino
    Path("far/sub").unlink()
    site.gramway("retry", job.id, check=True)
    job.status()
    assert (job.wait().state, job.output()) == (gramway.State.DONE, b"said\n")
    assert (tree("far"), Path("far/a").stat().st_ino) == (tree("fetched"), sent)
    assert Path("runs").read_text() == "\n"
    eventually(lambda: not os.listdir("pool"))
    assert "the job is DONE" in refusal(job.retry)[1]
    never_ran = client.submit(sh("true", "(stdout=/absent/out)"))
    assert (never_ran.wait().error_code, "failed earlier" in refusal(never_ran.retry)[1]) == (
        73,
        True,
    )


def test_a_terminal_shows_a_progress_bar_and_why_a_transfer_waits(new_site):
    site, seen = new_site(), threading.Event()
    terminal, child_end = pty.openpty()

    def respond(handler):
        is_first = server.count("GET") == 1
        reply_with_range(handler, DATA, 99999 if seen.is_set() else 5120 if is_first else 0)

    with web(respond) as server:
        arguments = ["gramway", "run", "--in", f"{server.url}/f", "/bin/cat", "f"]
        with site.spawn(*arguments, stderr=child_end, text=False) as command:
            shown = b""
            while not re.search(
                rb"STAGE_IN \[#{12} {12}\]  50% retrying a file transfer: the", shown
            ):
                shown += os.read(terminal, 999)
            seen.set()
            assert command.stdout.read() == DATA
    os.close(terminal), os.close(child_end)


def test_clean_up_deletes_a_folder_only_if_its_name_ends_with_a_slash(site):
    write_files(".", {"job/tree/a/b": "", "job/plain/a": "", "job/1.txt": "", "outside/a/b": ""})
    Path("job/link").symlink_to("../outside"), Path("job/tree/out").symlink_to("../../outside")
    names = 'tree/ plain "*.txt" link/ link/a/'
    job = site.run(sh("true", f"(directory={q(Path.cwd() / 'job')})(file_clean_up={names})")).job
    eventually(lambda: not site.job_folder(job).exists())
    assert (sorted(os.listdir("job")), Path("outside/a/b").exists()) == (
        ["1.txt", "link", "plain"],
        True,
    )


def test_pairs_are_copied_in_order_and_no_listed_file_replaces_another(user):
    write_files(".", {"x": "1", "out/y": "", "d/log": "old", "new": "new", "p/o": "P", "q/o": "Q"})
    pairs = [("x", "out/x"), ("out/", "dst/"), ("d/", "bak/"), ("new", "d/log")]
    pairs += [("p/*", "both/"), ("q/*", "both/"), ("http://localhost:1/d/..", "o/"), ("x", "o/")]
    failures = Batch(copier_for(user), keeps_going=True).run(transfer(*pair) for pair in pairs)
    assert [Path(name).read_text() for name in ("dst/x", "bak/log", "both/o", "o/x")] == [
        *("1", "old", "P", "1")
    ]
    assert sorted("has the same destination" in str(failure) for failure in failures) == [
        False,
        True,
    ]


def test_a_checksum_is_verified_even_if_the_file_was_already_copied_with_its_folder(user):
    write_files("src", {"x": "1"})
    pairs = [transfer("src/", "in/"), transfer("src/x", "in/x", MD5)]
    assert "correct the checksum" in str(Batch(copier_for(user)).run(pairs)[0])


def test_the_size_from_a_listing_is_checked_if_the_response_has_no_length(user):
    def respond(handler):
        listing = b"".join(dav.write_listing("/", {"f": Entry(size=1000)}))
        status, body = (207, listing) if handler.command == "PROPFIND" else (200, b"half")
        handler.wfile.write(b"HTTP/1.0 %d OK\r\n\r\n%s" % (status, body))
        handler.close_connection = True
        handler.rfile.read(int(handler.headers["Content-Length"] or 0))

    with web(respond) as server:
        (failure,) = Batch(copier_for(user)).run([transfer(f"{server.url}/", "in/")])
    assert ("4 of 1000 bytes" in str(failure), os.listdir("in")) == (True, [])


@pytest.mark.parametrize("is_served", [False, True])
def test_a_source_that_is_rewritten_during_the_transfer_is_read_again(user, is_served):
    size = 24 << 20
    Path("f").write_bytes(b"o" * size)

    class Rewriter(ProgressMeter):
        def update(self, *_, **__):
            with open("f", "r+b") as file:
                if file.read(1) == b"o":
                    os.pwrite(file.fileno(), b"n" * size, 0)

    with serving(user) as url:
        source = f"{url if is_served else ''}{Path.cwd()}/f"
        copier_for(user, seconds=9, meter=Rewriter()).copy(transfer(source, "copy"))
    assert Path("copy").read_bytes().count(b"n") == size


def test_a_server_error_on_one_file_does_not_fail_the_other_files(user):
    def respond(handler):
        handler.close_connection = True
        handler.path == "/bad" or handler.reply(200, b"x")

    copier = copier_for(user, StagingRules(transfers_at_once=1), seconds=0.2)
    with web(respond) as server:
        pairs = [transfer(f"{server.url}/{name}", name) for name in ("bad", "ok")]
        assert (len(Batch(copier, keeps_going=True).run(pairs)), os.listdir()) == (1, ["ok"])


def test_get_follows_links_and_keeps_the_executable_bit_and_the_folder_s_name(site):
    Path("job").mkdir()
    script = "mkdir -p r/s; echo 1 >r/s/a; chmod +x r/s/a; ln -s s/a r/l; ln -s .. r/s/up"
    job = site.run(sh(script, f"(directory={q(Path.cwd() / 'job')})")).job
    site.gramway("get", job.contact, "r/", check=True)
    site.gramway("get", job.contact, "r/l", "new/", check=True)
    assert tree("r") == {"s": False, "s/a": (b"1\n", True), "l": (b"1\n", True)}
    assert os.listdir("new") == ["l"]


def test_retry_suggests_fetch_if_the_files_were_for_a_command_that_has_ended(site):
    failed = site.gramway(
        "run", "--json", "-x", f"(file_stage_out=(absent {here('a')}))", "/bin/true"
    )
    job = json.loads(failed.stderr.splitlines()[0])["job"]
    assert "gramway retry" not in failed.stderr
    assert "has ended; use `gramway fetch`" in site.gramway("retry", job).stderr
