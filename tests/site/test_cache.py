"""The account's file cache, tested with real jobs."""

import json
import os
import threading
import time
from pathlib import Path

import gramway
from gass import cached_fetch
from gass.storage import Entry
from gram.locations import Url
from support.processes import Pipe, eventually
from support.rsl import here, sh
from support.servers import web, write_files

FRESH = "(scratch_dir=.)(directory=$(SCRATCH_DIRECTORY))"


def file_server(files, **headers):
    """Serve files with an ETag made of the size and the time in seconds, as most servers do."""

    def respond(handler):
        status = (path := Path(files, handler.path[1:])).stat()
        version = {"ETag": f'"{int(status.st_mtime)}-{status.st_size}"'}
        handler.reply(200, path.read_bytes(), **(headers or version))

    return web(respond)


def shared_rsl(url, script="cat ref", more=""):
    return sh(script, f"{FRESH}(file_stage_in_shared=({url} ref {more}))")


def cache_entries(site, *arguments):
    listed = json.loads(site.gramway("cache", *arguments, "--json").stdout)["entries"]
    return {entry["url"].rpartition("/")[2]: entry["jobs"] for entry in listed}


def test_fifty_jobs_that_share_an_input_and_a_program_fetch_each_once(client):
    write_files(".", {"ref": "shared", "tool": "#!/bin/sh\ncat ref"})
    with file_server(Path.cwd()) as server:
        rsl = shared_rsl(f"{server.url}/ref") + f"(executable={server.url}/tool)"
        jobs = list(gramway.as_finished(client.submit_many([rsl] * 50)))
    assert [job.output() for job in jobs] == [b"shared"] * 50
    assert sorted(path for method, path, _ in server.requests if method == "GET") == [
        "/ref",
        "/tool",
    ]


def test_the_cache_detects_a_change_within_the_same_second(client):
    with file_server(Path.cwd()) as server:
        for text in (b"1", b"2", b"3"):
            Path("ref").write_bytes(text)
            (job := client.submit(shared_rsl(f"{server.url}/ref"))).wait()
            assert job.output() == text


def test_a_file_with_no_version_is_downloaded_again_unless_it_has_a_checksum(client):
    Path("ref").write_text("a")
    with file_server(Path.cwd(), Server="plain") as server:
        for more, fetches in [("", 2), ("md5:0cc175b9c0f1b6a831c399e269772661", 3)]:
            for _ in range(2):
                assert (
                    client.submit(shared_rsl(f"{server.url}/ref", more=more)).wait().exit_code == 0
                )
            assert server.count("GET") == fetches


def test_a_staged_program_is_cached_until_it_changes(site):
    def run():
        done = site.gramway("run", "--json", "./tool")
        return done.stdout, json.loads(done.stderr)["staged_in"]["bytes"]

    Path("tool").write_text("#!/bin/sh\necho 1")
    assert [run(), run()] == [("1\n", 16), ("1\n", 0)]
    before = Path("tool").stat()
    Path("tool").write_text("#!/bin/sh\necho 2")
    os.utime("tool", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert run() == ("2\n", 16)


def test_a_cached_copy_that_a_job_has_modified_is_not_reused(site):
    Path("table").write_text("good")
    assert (
        site.run(shared_rsl(here("table"), "chmod u+w ref; printf evil >ref")).status.exit_code == 0
    )
    assert site.run(shared_rsl(here("table"))).out == "good"


def test_another_job_finishes_a_shared_download_if_the_first_is_cancelled(client):
    requested, go = threading.Event(), threading.Event()

    def respond(handler):
        if handler.command == "GET":
            requested.set(), go.wait()
        handler.reply(200, b"data", ETag='"1"', Last_Modified="Mon, 01 Jan 2001 00:00:00 GMT")

    with web(respond) as server:
        first = client.submit(shared_rsl(f"{server.url}/ref"))
        requested.wait()
        second = client.submit(shared_rsl(f"{server.url}/ref"))
        eventually(lambda: server.count("HEAD") == 2)
        first.cancel(), go.set()
        assert (second.wait().exit_code, second.output()) == (0, b"data")


def test_eviction_and_clearing_keep_the_entries_that_are_in_use(new_site):
    site, go = new_site(sections="[staging]\ncache_megabytes = 1"), Pipe("go")
    write_files(".", {name: name * 400_000 for name in "abcd"})

    def use(name):
        job = site.run(shared_rsl(f"file:{Path.cwd()}/{name}", "true")).job
        eventually(lambda: not site.job_folder(job).exists())

    with site.connect() as client:
        script = f"read x <{go.path}; wc -c <ref"
        running = client.submit(shared_rsl(f"file:{Path.cwd()}/a", script))
        eventually(lambda: running.status().state is gramway.State.ACTIVE)
        use("b"), use("c")
        assert cache_entries(site) == {"a": 1, "c": 0}
        assert "781.2 KiB in all; the limit is 1.0 MiB" in site.gramway("cache").stdout
        assert cache_entries(site, "clear") == {"a": 1}
        go.send()
        assert (running.wait().exit_code, running.output()) == (0, b"400000\n")
    eventually(lambda: cache_entries(site) == {"a": 0})
    use("b"), use("a"), use("d")
    assert cache_entries(site) == {"a": 0, "d": 0}  # "b" was the least recently used.


def test_a_shared_folder_is_staged_as_links_that_are_removed_after_the_job(site):
    write_files("set", {"a": "1", "sub/b": "2"})
    job = site.run(
        sh("cat in/a in/sub/b; test -L in/a", f"(file_stage_in_shared=({here('set/')} in/))")
    )
    assert (job.out, job.status.exit_code) == ("12", 0)
    eventually(lambda: [path.name for path in Path("in").rglob("*")] == ["sub"])


def test_a_job_can_read_the_files_that_another_job_stored_in_the_cache(site, client):
    name, go = f"x-gass-cache://{Path.cwd().name}", Pipe("go")
    script = f"read x <{go.path}; mkdir d; echo 1 >d/a; printf '#!/bin/sh\\ncat - in/a log' >t"
    keep = f"(file_stage_out=(d/ {name}/d/)(t {name}/tool))(stderr={name}/log)"
    first = client.submit(sh(f"{script}; chmod +x t; echo 0; echo 2 >&2", FRESH + keep))
    stream = f"x-gass-cache://{first.contact}stdout"
    piped = client.submit(executable="/bin/cat", stdin=stream, depends_on=first.contact)
    go.send()
    assert (piped.wait().exit_code, piped.output()) == (0, b"0\n")
    uses = f"(executable={name}/tool)(stdin={stream})(file_stage_in=({name}/d/ in/)({name}/log .))"
    assert site.run(sh("", uses)).out == "0\n1\n2\n"
    assert {"a", "log", "tool"} <= set(cache_entries(site, "clear"))
    assert not {"a", "log", "tool"} & set(cache_entries(site, "clear", f"{name}/"))
    assert site.gramway("cache", "clear", f"{name}/").returncode == 1


def test_staging_a_file_over_a_shared_file_s_link_does_not_change_the_cache(site, client):
    write_files(".", {"genome": "genome", "other": "other"})
    go, sharing = Pipe("go"), f"(file_stage_in_shared=(file:{Path.cwd()}/genome ref))"
    job = client.submit(sh("read x <go; cat kept", sharing))
    eventually(Path("ref").exists)
    Path("kept").symlink_to(Path("ref").readlink())
    assert site.run(sh("cat ref", f"(file_stage_in=({here('other')} ref))")).out == "other"
    go.send()
    assert (job.wait().exit_code, job.output()) == (0, b"genome")


def test_one_wait_for_a_stable_version_covers_all_files_of_a_server(monkeypatch):
    monkeypatch.setattr(cached_fetch, "_CLOCKS", {})
    url, now = Url("h", 1, "/"), time.time()
    waits = [
        cached_fetch.settled_at(url, Entry(version="1", modified=now - age)) - time.monotonic()
        for age in (500, 600, 500.5, -9999)
    ]
    assert [round(max(0, wait), 1) for wait in waits] == [1.1, 0, 0.6, 1.1]
