"""Arrays on fork and on a site's own adapter, through the commands, the library and the API."""

import json
import os
from pathlib import Path

import pytest

import gramway
from jobmanager.script.task_code import MAX_COPIED_BYTES
from support.clusters import ETC, section
from support.fakes import executable
from support.processes import Pipe, eventually, is_gone
from support.servers import write_files


def submit(site, *arguments):
    return site.gramway("submit", *arguments, check=True).stdout.strip()


def task_of(contact, index):
    return f"{contact.split('/')[-2][:10]}_{index}"


def status(site, job):
    return json.loads(site.gramway("status", "--json", job, check=True).stdout)


def files_here():
    return {str(path): path.read_text() for path in Path().rglob("*") if path.is_file()}


def test_each_task_has_its_own_files_and_only_failed_tasks_run_again(site, tmp_path_factory):
    mended = tmp_path_factory.mktemp("flag") / "mended"
    write_files("data", {f"{n}.csv": f"data {n}\n" for n in range(4)})
    Path("shared").write_text("shared\n")
    code = f'echo $1 >>shared; [ $1 != 2 ] || [ -e "{mended}" ] || {{ echo bad >&2; exit 7; }}'
    executable(Path("fit"), f"{code}\ncat $1.csv shared >fit-$1.json; echo $GRAMWAY_TASK >same")
    before = files_here()
    flags = "--array 0-3%2 --in data/{}.csv --in shared --out fit-{}.json --out same"
    job = submit(site, *flags.split(), "./fit", "{}")
    done = site.gramway("wait", job)
    assert (done.returncode, "3 of 4 tasks done, 1 failed" in done.stderr) == (7, True)
    expected = {f"fit-{n}.json": f"data {n}\nshared\n{n}\n" for n in range(4)}
    expected |= {f"task-{n}/same": f"{n}\n" for n in range(4)}
    assert files_here() == before | {name: expected[name] for name in expected if "2" not in name}
    assert status(site, job)["tasks"].items() >= {"total": 4, "done": 3, "failed": 1}.items()
    assert "_2  2  exit code 7" in site.gramway("status", job).stdout
    assert "3 of 4 tasks done, 1 failed" in site.gramway("jobs").stdout
    assert site.gramway("logs", task_of(job, 2)).stderr == "bad\n"
    assert site.gramway("get", task_of(job, 2), "shared", "-").stdout == "shared\n2\n"

    mended.touch()
    again = site.gramway("rerun", "--failed", job, check=True).stdout.strip()
    assert (site.gramway("wait", again).returncode, status(site, again)["tasks"]["total"]) == (0, 1)
    assert files_here() == before | expected
    assert "nothing in the job has failed" in site.gramway("rerun", "--failed", again).stderr


def test_a_line_stays_text_however_its_file_was_saved(site):
    lines = ["a  b", "$(touch x) `y` '\"\\n *", "-n", "āé {} %s", "reads/a.fq"]
    Path("lines").write_text("\ufeff" + "\r\n\r\n".join(f" {line}\t" for line in lines))
    done = site.gramway("run", "--each", "lines", "--array", "%1", "printf", "[%s]", "{}", "{{}}")
    assert (done.returncode, done.stdout) == (0, "".join(f"[{line}][{{}}]" for line in lines))


def test_a_line_may_be_the_path_of_an_input_and_of_a_result(site):
    write_files("reads", {"a b.fq": "one", "[x].fq": "two"})
    Path("lines").write_text(f"reads/a b.fq\n{Path.cwd()}/reads/[x].fq\n")
    flags = "--each", "lines", "--in", "{}", "--out", "{}.bam"
    site.gramway("run", *flags, "cp", "{}", "{}.bam", check=True)
    assert [Path(f"reads/{name}.fq.bam").read_text() for name in ("a b", "[x]")] == ["one", "two"]


def test_results_arrive_as_tasks_end_and_finished_tasks_leave_no_folder(site):
    gate = Pipe("gate")
    Path("shared").write_text("x")
    code = f'case $0 in 1) echo >r1;; 3) read _ <"{gate.path}";; esac'
    job = submit(site, "--array", "0-3%1", "--in", "shared", "sh", "-c", code, "{}")
    directory = Path(status(site, job)["results"]["directory"])
    with site.spawn("gramway", "wait", job) as waiting:
        eventually(lambda: Path("r1").exists() and {*os.listdir(directory)} == {"shared", "task-3"})
        gate.send()
    assert waiting.returncode == 0
    eventually(lambda: not directory.exists())


def test_a_result_never_replaces_an_input_that_had_another_path(site):
    write_files("reads", {"a.fq": "raw"})
    Path("lines").write_text("reads/a.fq")
    code = 'mkdir -p cut/reads; echo cut >"cut/$0"'
    flags = "--each", "lines", "--in", "{}", "--out", "cut/{}"
    site.gramway("run", *flags, "sh", "-c", code, "{}", check=True)
    assert (Path("reads/a.fq").read_text(), Path("cut/reads/a.fq").read_text()) == ("raw", "cut\n")
    done = site.gramway("run", "--in", "lines", "--out", "cut/l*", "true")
    assert 'would replace your input "lines"; use --out "cut/"' in done.stderr


def test_files_that_only_seem_to_be_named_after_a_task_are_kept_apart(site):
    code = "mkdir res; for n in 0 1 2; do echo $0 >res/epoch$n; done; echo $0 >res/run$0.dat"
    site.gramway("run", "--array", "0-2%1", "--out", "res/", "sh", "-c", code, "{}", check=True)
    epochs = {f"task-{task}/res/epoch{n}": f"{task}\n" for task in range(3) for n in range(3)}
    assert files_here() == epochs | {f"res/run{task}.dat": f"{task}\n" for task in range(3)}


def test_a_rerun_does_not_take_a_path_that_another_task_has(site):
    Path("lines").write_text("ctrl\ntreat\n")
    Path("skip").write_text("treat")
    code = '[ $0 != "$(cat skip)" ] || exit 1; echo $0 >ctrl_vs_treat.csv'
    job = submit(site, "--each", "lines", "--in", "skip", "--out", "*.csv", "sh", "-c", code, "{}")
    assert site.gramway("wait", job).returncode == 1
    Path("skip").write_text("")
    site.gramway("wait", site.gramway("rerun", "--failed", job).stdout.strip(), check=True)
    results = {name: text for name, text in files_here().items() if name.endswith(".csv")}
    assert results == {"ctrl_vs_treat.csv": "ctrl\n", "task-1/ctrl_vs_treat.csv": "treat\n"}


def test_a_shared_folder_leaves_no_empty_ones_and_a_signal_makes_results_incomplete(site):
    code = "mkdir -p d/e; echo >d/f$0; [ $0 != 2 ] || kill -KILL $$"
    site.gramway("run", "--array", "0-2", "--out", "d", "sh", "-c", code, "{}")
    assert sorted(files_here()) == ["d/f0", "d/f1", "task-2.incomplete/d/f2"]
    assert sorted(os.listdir()) == ["d", "task-2.incomplete"]


def test_a_failed_task_s_file_never_takes_the_place_of_a_good_one(site, tmp_path_factory):
    mended = tmp_path_factory.mktemp("flag") / "mended"
    Path("fit-1").write_text("old\n")
    code = (
        f'[ -e "{mended}" ] && echo good >fit-$0 && exit; echo half >fit-$0; sleep $0$0$0; exit 1'
    )
    job = submit(site, "--array", "0-1", "-t", "1s", "--out", "fit-{}", "sh", "-c", code, "{}")
    eventually(lambda: status(site, job)["state"] == "DONE")
    mended.touch()
    again = site.gramway("rerun", task_of(job, 0), check=True).stdout.strip()
    site.gramway("wait", job, again)
    assert files_here() == {
        "fit-0": "good\n",
        "fit-1": "old\n",
        "task-1.incomplete/fit-1": "half\n",
    }


def test_named_inputs_empty_folders_and_links_are_results_as_for_any_job(site):
    Path("in").write_text("x")
    flags = "--array 1 --in in --out in --out empty --out link -e SEED=s{}"
    done = site.gramway("run", *flags.split(), "sh", "-c", "mkdir empty; ln -s in link; echo $SEED")
    assert (done.returncode, done.stdout, os.listdir("task-1/empty")) == (0, "s1\n", [])
    assert files_here() == {"in": "x", "task-1/in": "x", "task-1/link": "x"}


def test_a_task_that_kills_its_process_group_harms_no_other(client):
    job = client.submit(
        executable="/bin/sh", arguments=["-c", "[ $0 != 2 ] || kill 0", "{}"], array="1-6"
    )
    assert (job.wait().tasks.done, job.task(2).last_status.exit_code) == (5, 143)


def test_a_large_shared_input_is_linked_and_read_only(site):
    with Path("large").open("wb") as file:
        file.truncate(MAX_COPIED_BYTES + 1)
    code = "stat -c %F large; stat -Lc %A large | tr -cd w"
    done = site.gramway("run", "--array", "1-2", "--in", "large", "sh", "-c", code, check=True)
    assert done.stdout == "symbolic link\n" * 2


def test_a_missing_result_is_named_and_the_task_s_other_files_are_kept(site):
    job = submit(site, "--array", "1-2", "--out", "typo-{}", "sh", "-c", "echo $0 >out-$0", "{}")
    done = site.gramway("wait", job)
    assert (done.returncode, 'task 2: "typo-2": the file was not found' in done.stderr) == (
        155,
        True,
    )
    assert status(site, job)["results"]["waiting"] == ["files"]
    assert site.gramway("get", task_of(job, 2), "out-2", "-").stdout == "2\n"


def test_as_many_tasks_run_at_once_as_there_are_cores_or_as_the_limit_says(client):
    for array, expected in [("1-2000", len(os.sched_getaffinity(0))), ("1-2000%5", 5)]:
        job = client.submit(executable="/bin/sleep", arguments=600, array=array)
        eventually(lambda job=job, expected=expected: job.status().tasks.running == expected)
        tasks = job.cancel().tasks
        assert (tasks.failed, tasks.never_started) == (expected, 2000 - expected)


def test_one_task_is_followed_or_cancelled_while_the_others_go_on(client):
    code = 'echo $$; echo again >/dev/stdout; [ $0 != 0 ] || exec sleep 600; echo $0 >>"$1"'
    arguments = ["-c", code, "{}", Path("ran").absolute()]
    job = client.submit(executable="/bin/sh", arguments=arguments, array="0-2%1")
    first = job.task(0)
    pid = next(chunk for chunk in first.follow() if chunk).split()[0]
    assert (first.status().state, job.task(2).status().state) == ("ACTIVE", "PENDING")
    assert [job.task(n).cancel().error_code for n in (2, 0)] == [8, 8]
    assert (job.wait().exit_code, is_gone(pid), Path("ran").read_text()) == (1, True, "1\n")
    assert [task.state for task in job.tasks()] == ["failed", "done", "failed"]
    assert first.output() == pid + b"\nagain\n"
    assert [task.id for task in gramway.as_finished([job.task(1)])] == [f"{job.id}_1"]
    with pytest.raises(gramway.Error, match="only on a whole array"):
        first.clean()
    with pytest.raises(gramway.Error, match="has no task 3"):
        job.task(3)


def test_the_time_limit_is_for_each_task(client):
    job = client.submit(
        executable="/bin/sleep", arguments="{}", each=[600, 0], array="%1", max_wall_time=0.01
    )
    job.wait()
    assert [(task.exit_code, "limit of wall time" in task.reason) for task in job.tasks()] == [
        (None, True),
        (0, False),
    ]


def test_late_output_belongs_to_its_task_and_a_daemon_does_not_block_the_next(client):
    code = "exec > >(sleep 0.2; cat); echo $0; [ $0 = 1 ] || (exec >/dev/null; sleep 20 &)"
    job = client.submit(executable="/bin/bash", arguments=["-c", code, "{}"], array="1-2%1")
    assert job.wait(15).exit_code == 0
    assert [job.task(n).output() for n in (1, 2)] == [b"1\n", b"2\n"]


def test_an_array_whose_set_up_fails_says_so(site):
    done = site.gramway("run", "--array", "1-3", "--setup", "echo oops >&2; false", "true")
    assert done.returncode != 0
    assert all(text in done.stderr for text in ("oops", "no task has started", "setup commands"))


def test_a_million_tasks_are_one_job_for_the_site(new_site):
    site = new_site("max_jobs = 1")
    job = submit(site, "--array", "1-1000000", "sleep", "600")
    assert status(site, task_of(job, 1000000))["state"] == "PENDING"
    assert sum(path.stat().st_size for path in site.settings.jobs_folder.rglob("*")) < 20e6
    site.gramway("cancel", job, check=True)
    assert "-1000000 (the job's owner cancelled it)" in site.gramway("status", job).stdout


def test_tasks_stage_their_files_out(client):
    place = Path("sent").absolute()
    place.mkdir()
    job = client.submit(
        executable="/bin/sh",
        arguments=["-c", "[ $0 != 2 ] && echo $0 >out", "{}"],
        array=[1, 2, 3],
        file_stage_out=[("out", f"file:{place}/{{}}")],
    )
    assert (job.wait().state, files_here()) == ("DONE", {"sent/1": "1\n", "sent/3": "3\n"})


def test_a_job_can_wait_for_an_array(client):
    arrays = [
        client.submit(executable="test", arguments=["{}", "!=", n], array="1-3") for n in (9, 2)
    ]
    children = [client.submit(executable="/bin/true", depends_on=array) for array in arrays]
    assert [child.wait().state for child in children] == ["DONE", "FAILED"]


def test_the_api_lists_tasks_in_pages(site, client):
    job = client.submit(
        executable="/bin/sh", arguments=["-c", "exit $(($0 % 2))", "{}"], array="1-6"
    )
    job.wait()
    with site.https() as api:
        page = api.get(f"/jobs/{job.id}/tasks", params={"state": "failed", "limit": 2}).json()
        assert ([task["index"] for task in page["tasks"]], page["next"]) == ([1, 3], 5)
        assert api.get(f"/jobs/{job.id}/tasks?state=done&limit=0").json()["indices"] == "2,4,6"
        assert api.get(f"/jobs/{job.id}_3").json()["task"]["exit_code"] == 1


def test_an_adapter_without_arrays_gets_a_job_for_each_pack_within_the_limit(new_site):
    adapter = str(ETC / "adapters/background.sh")
    site = new_site(sections=section("it", adapter=adapter, poll_seconds=0.2))
    code = f'mkdir "{Path.cwd()}/lock" && rmdir "{Path.cwd()}/lock" && echo $0 $PPID'
    flags = "-r", f"{site.address}/it", "--array", "1-5%1", "--pack", "2"
    done = site.gramway("run", *flags, "sh", "-c", code, "{}", check=True)
    indices, workers = zip(*map(str.split, done.stdout.splitlines()), strict=True)
    assert (indices, [workers.index(pid) for pid in workers]) == (tuple("12345"), [0, 0, 2, 2, 4])


def test_an_array_on_fork_stays_within_the_ceiling_on_cpus(new_site):
    site = new_site(sections=section("it", adapter="fork", ceilings={"count": 3}))
    with site.connect(service="it") as client:
        job = client.submit(executable="/bin/sleep", arguments=600, array="1-9%9")
        eventually(lambda: job.status().tasks.running >= 3)
        assert job.cancel().tasks.never_started == 6


def test_a_pack_cannot_get_around_the_site_s_ceiling(new_site):
    site = new_site(sections=section("it", adapter="fork", ceilings={"max_wall_time": 60}))
    flags = "-r", f"{site.address}/it", "--array", "1-9", "--pack", "4", "-t", "30"
    assert "above the site's ceiling" in site.gramway("run", *flags, "true").stderr


def test_a_submit_file_s_jobs_are_one_array_if_only_their_process_differs(site):
    write_files(".", {f"in.{n}": str(n) for n in range(11)})
    text = """executable = /bin/sh\ntransfer_executable = false\nrequest_cpus = 1\nlog = log
        arguments = "-c 'cat in.$(Process); echo $TMPDIR | grep -c task-$(Process) >made$(Process)'"
        transfer_input_files = in.$(Process)\noutput = out.$(Process)\n"""
    Path("array.sub").write_text(text + "queue 11")
    contacts = submit(site, "-f", "array.sub").split()
    assert [contact.rstrip("/").rpartition("_")[2] for contact in contacts] == [
        *map(str, range(11))
    ]
    assert site.gramway("wait", *contacts).stderr == ""
    assert [Path(f"out.{n}").read_text() + Path(f"made{n}").read_text() for n in (0, 10)] == [
        "01\n",
        "101\n",
    ]
    assert Path("log").read_text().count("Normal termination") == 11
    array = status(site, contacts[0].replace("_0/", "/"))
    assert (array["tasks"]["done"], "files" in array["results"]["waiting"]) == (11, False)
    Path("jobs.sub").write_text(text + "batch_name = job$(Process)\nqueue 2")
    assert "_" not in submit(site, "-f", "jobs.sub")


def test_the_folders_of_a_submit_file_s_tasks_wait_for_fetch(site):
    arguments = "-c 'mkdir sub$(Process); echo deep >sub$(Process)/f; echo top >top$(Process)'"
    Path("a.sub").write_text(
        f'executable = /bin/sh\ntransfer_executable = false\narguments = "{arguments}"\nqueue 2'
    )
    array = submit(site, "-f", "a.sub").split()[0].replace("_0/", "/")
    site.gramway("wait", array, check=True)
    assert files_here().keys() == {"a.sub", "top0", "top1"}
    site.gramway("fetch", array, check=True)
    assert files_here().keys() == {"a.sub", "top0", "top1", "sub0/f", "sub1/f"}
