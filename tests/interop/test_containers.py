"""Jobs in containers, under the real Apptainer."""

import json
import os
import subprocess
import time
from pathlib import Path

import pytest

import gramway
from lab import containers
from support.clusters import section
from support.fakes import executable
from support.harness import Harness
from support.laptops import HPC
from support.processes import eventually
from support.submit_files import run_file

pytestmark = pytest.mark.timeout(600)


class ContainerSite(Harness):
    def environment(self, *arguments, **options):
        return super().environment(*arguments, **options) | {"GRAMWAY_SITE": f"{self.address}/any"}


@pytest.fixture(scope="module")
def runtime():
    if missing := containers.missing():
        pytest.skip(missing)
    return containers.apptainer()


@pytest.fixture(scope="module")
def image(runtime, tmp_path_factory):
    return containers.make_image(tmp_path_factory.mktemp("image") / "root")


@pytest.fixture(scope="module")
def site(runtime, image, tmp_path_factory):
    """A site whose folder has characters that `--bind` cannot take."""
    top = tmp_path_factory.mktemp("site")
    (top / "data").mkdir()
    (top / "data/file").write_text("bound\n")
    container = {"runtime": str(runtime), "options": ["--userns"], "binds": [f"{top}/data:/data"]}
    sections = section("any", adapter="fork", container=container)
    sections += section("few", adapter="fork", container=container | {"images": [f"{image}*"]})
    sections += f'[environment]\nAPPTAINER_NOHTTPS = "1"\nAPPTAINER_CACHEDIR = "{top}/pulled"\n'
    with ContainerSite(top / "a,b 'c", sections=sections) as started:
        yield started
    started.check_log()


def test_a_job_has_its_directory_streams_variables_and_exit_code(site, image):
    executable(Path("job"), 'cat /inside /data/file in - >out; echo "$TEXT $1"; echo e >&2; exit 7')
    Path("in").write_text("input\n")
    flags = "--container", image, "--in", "in", "--out", "out", "-e", 'TEXT=$(id) "a'
    done = site.gramway("run", *flags, "./job", "$(id)", input="stdin\n")
    assert (done.returncode, done.stdout, done.stderr) == (7, '$(id) "a $(id)\n', "e\n")
    assert Path("out").read_text() == "inside\nbound\ninput\nstdin\n"


def test_a_local_folder_or_sif_file_is_sent_once_until_it_changes(site, runtime):
    containers.make_image(Path("root"))
    subprocess.run(
        [runtime, "--silent", "build", "small.sif", "root"],
        check=True,
        env={"PATH": f"{runtime.parent}:/usr/bin:/bin"},
    )

    def run(name):
        job = site.gramway(
            "submit", "--container", name, "cat", "/inside", check=True
        ).stdout.strip()
        site.gramway("wait", job, check=True)
        moved = json.loads(site.gramway("status", "--json", job).stdout)["staged_in"]
        return site.gramway("logs", job).stdout, bool(moved and moved["bytes"])

    assert [run(name) for name in ("root", "small.sif")] == [("inside\n", True)] * 2
    assert [run(name) for name in ("root", "small.sif")] == [("inside\n", False)] * 2
    Path("root/inside").write_text("changed\n")
    assert run("root") == ("changed\n", True)

    images = site.settings.jobs_folder / "images"
    eventually(lambda: not list(site.settings.jobs_folder.glob("*/image")))
    (images / "photos").mkdir()
    for mark in [*images.glob("*/ready"), images / "photos"]:
        os.utime(mark, (long_ago := time.time() - 8 * 86400, long_ago))
    assert run("small.sif") == ("inside\n", False)
    assert [path.is_file() for path in images.glob("*/image")] == [True]
    assert (images / "photos").exists()


def test_an_image_is_pulled_from_a_registry(site, image):
    command = ["/bin/sh", "-c", "cat /inside; echo $FROM_IMAGE"]
    with containers.registry(Path("registry").absolute(), image, command) as name:
        assert site.gramway("run", "--container", name, check=True).stdout == "inside\nyes\n"
        text = f"universe = docker\ndocker_image = {name.removeprefix('docker://')}\n"
        text += "executable = /bin/sh\narguments = \"-c 'cat /inside; echo $FROM_IMAGE'\"\n"
        run_file(site, text + "environment = FROM_IMAGE=no\noutput = out\nqueue\n", check=True)
        assert Path("out").read_text() == "inside\nno\n"
        done = site.gramway("run", "--container", name.replace("small", "other"), "true")
        assert "true could not be started in its container" in done.stderr


def test_a_missing_program_fails_the_job_but_the_exit_code_255_does_not(site, image):
    done = site.gramway("run", "--container", image, "python3")
    assert "python3 could not be started in its container" in done.stderr
    Path("script").write_text("#!/bin/bash\n")
    done = site.gramway("run", "--container", image, "--retries", "2", "./script")
    assert done.stderr.count("FATAL") == 1
    assert done.stderr.endswith("which may lack it or its interpreter; its stderr says why\n")
    done = site.gramway("run", "--container", image, "sh", "-c", "exit 255")
    assert (done.returncode, done.stderr) == (255, "")


def test_the_program_gets_its_warning_and_goes_on_from_its_checkpoint(site, image):
    code = (
        "[ ! -e saved ] || exec cat saved; trap 'cp /inside saved; exit 85' USR1; sleep 99 & wait"
    )
    flags = "--container", image, "-t", "60s", "--signal", "USR1@57", "--checkpoint-code", "85"
    assert site.gramway("run", *flags, "sh", "-c", code).stdout == "inside\n"


def test_the_library_sends_a_folder_as_it_is_at_each_submission(site):
    containers.make_image(Path("root"))
    with site.connect(service="any") as client:
        for text in ("first", "second"):
            Path("root/inside").write_text(text)
            attributes = {"container_image": gramway.local("root"), "executable": "grep"}
            assert client.submit(arguments=[text, "/inside"], **attributes).wait().exit_code == 0


def test_each_task_of_an_array_runs_in_the_container(site, image):
    flags = "--container", image, "--array", "1-2", "--out", "out.{}", "-e", "N={}"
    site.gramway("run", *flags, "sh", "-c", "echo $N $(cat /inside) >out.{}", check=True)
    assert [Path(f"out.{n}").read_text() for n in (1, 2)] == ["1 inside\n", "2 inside\n"]


def test_a_service_runs_only_its_own_images_and_the_broker_knows_them(site, image):
    few = f"{site.address}/few"
    assert site.gramway("run", "-r", few, "--container", image, "true").returncode == 0
    for other in (f"{image}/../other", "docker://debian", os.path.relpath(image)):
        assert (
            "not allowed by few"
            in site.gramway("run", "-r", few, "--container", other, "true").stderr
        )
    assert f"few: container images: {image}*" in site.gramway("info", few).stdout
    Path("index").write_text(f"few {few}\n")
    done = site.gramway(
        "run", "--index", "index", "--container", "docker://a", "true", env={"GRAMWAY_SITE": ""}
    )
    assert "it runs only the images" in done.stderr


def test_a_service_with_no_runtime_refuses_the_job_at_once(lab):
    with lab.site("fork") as shared:
        done = shared.gramway(
            "submit", "-r", f"{shared.address}/it", "--container", "/x", "true", user="ada"
        )
        assert "needs a container runtime, and it has none" in done.stderr
        assert shared.gramway("jobs", user="ada").stdout == "No jobs.\n"


def test_a_cluster_runs_a_sent_image_as_the_user_on_each_host(runtime, new_user):
    user = new_user()
    user.wrap("apptainer", f'echo "$@" >>~/calls; exec {runtime} "$@"')
    containers.make_image(Path("root"))
    flags = "-r", HPC, "--container", "root", "-n", "2", "-N", "2"
    code = "echo $GRAMWAY_RANK $(id -u) $(cat /inside)"
    lines = user.output("run", *flags, "sh", "-c", code).splitlines()
    uid = user.remote_home.stat().st_uid
    assert sorted(lines) == [f"0 {uid} inside", f"1 {uid} inside"]
    user.output("run", *flags, "true")
    assert len(list(user.remote_home.glob(".gramway/remote/images/*"))) == 1
    assert "--nv" not in user.remote_text("calls")


def test_a_job_with_gpus_asks_the_runtime_for_them(new_site):
    site = new_site(sections=section("it", adapter="slurm", container={"runtime": "apptainer"}))
    rsl = "&(executable=nvidia-smi)(container_image=https://example.org/cuda.sif)(gpus=1)"
    shown = site.gramway("adapter", "show", site.folder, "it", rsl, check=True).stdout
    assert " exec --nv " in shown
