"""HTCondor's submit files, on real sites."""

import json
import os
import re
from pathlib import Path

import pytest

from rsl.printer import unparse
from support.fakes import executable
from support.gram import refusal
from support.submit_files import START, fields_of_order, orders, run_file


def script(code):
    executable(Path("job.sh"), code)
    return "executable = job.sh\n"


def test_new_and_changed_files_are_fetched_into_initialdir(site):
    for name in ("kept", "changed", "data/one", "loose/two"):
        Path("far", name).parent.mkdir(exist_ok=True, parents=True)
        Path("far", name).write_text("old\n")
    Path("home").mkdir()
    text = script(
        "cat kept data/one two >new; echo new >changed; mkdir sub; echo out; echo err >&2; exit 3"
    )
    inputs = ",".join(f"../far/{name}" for name in ("kept", "changed", "data", "loose/"))
    text += (
        f"initialdir = home\ntransfer_input_files = {inputs}\noutput = both\nerror = both\nqueue"
    )
    assert run_file(site, text).returncode == 3
    files = {path.name: path.read_text() for path in Path("home").iterdir()}
    assert files == {"both": "out\nerr\n", "new": "old\n" * 3, "changed": "new\n"}


def test_listed_outputs_are_fetched_even_if_one_is_missing(site):
    text = script(
        "mkdir -p a/b c/c; echo 1 >a/b/f; echo 2 >c/c/g; echo 3 >h; chmod +x h; touch other"
    )
    text += "transfer_output_files = a/b/f, c, a/, none, h\n"
    text += 'transfer_output_remaps = "h = h.$(Process)"\nqueue'
    job = run_file(site, text, "submit").stdout.strip()
    done = site.gramway("wait", job)
    assert (done.returncode, '"none"' in done.stderr) == (155, True)
    files = {str(path) for path in Path().rglob("*") if path.is_file()}
    assert files == {"job.sh", "job.sub", "f", "c/c/g", "b/f", "h.0"}
    assert os.access("h.0", os.X_OK)
    assert "other" in site.gramway("ls", job).stdout
    assert site.gramway("clean", job).returncode == site.gramway("wait", job).returncode == 0


def test_wait_all_fetches_each_ended_job_once_from_any_working_directory(new_site):
    site = new_site()
    text = script("echo $1") + "arguments = $(Cluster)\noutput = out.$(Cluster)\nqueue"
    jobs = [run_file(site, text, "submit").stdout.strip() for _ in range(2)]
    with site.connect() as client:
        assert [client.job(job).wait().exit_code for job in jobs] == [0, 0]
    assert site.gramway("wait", "--all", cwd="/").returncode == 0
    assert [Path(f"out.{n}").read_text() for n in (1, 2)] == ["1\n", "2\n"]
    Path("out.1").write_text("mine")
    assert site.gramway("wait", *jobs).returncode == 0
    assert Path("out.1").read_text() == "mine"


def test_a_site_cannot_write_through_a_link(site):
    Path("precious").write_text("mine")
    Path("home").mkdir()
    Path("home/link").symlink_to("../precious")
    done = run_file(site, script("echo theirs >link") + "initialdir = home\nqueue")
    assert (Path("precious").read_text(), "is a link here" in done.stderr) == ("mine", True)


def test_typographic_quotes_inside_straight_ones_are_text():
    (order,) = orders(f"{START}arguments = \"it\u2019s '\u201cso\u201d'\"\nqueue")
    assert fields_of_order(order)["arguments"] == ["it\u2019s", "\u201cso\u201d"]


def test_each_supported_universe_is_translated(site):
    ranks = script('echo "$GRAMWAY_RANK"') + "output = out\n"
    assert run_file(site, f"{ranks}universe = parallel\nmachine_count = 3\nqueue").returncode == 0
    assert sorted(Path("out").read_text().split()) == ["0", "1", "2"]
    numbers = "executable = /usr/bin/printenv\narguments = _CONDOR_PROCNO _CONDOR_NPROCS\n"
    run_file(site, f"{numbers}output = out\nuniverse = parallel\nmachine_count = 2\nqueue")
    assert sorted(Path("out").read_text().split()) == ["0", "1", "2", "2"]
    for lines in [
        f"universe = globus\nglobusscheduler = {site.address}",
        f"universe = grid\ngrid_resource = gt2 {site.address}/jobmanager-fork",
    ]:
        done = run_file(
            site,
            f"{ranks}{lines}\nglobus_rsl = (count=2)\nqueue",
            env={"GRAMWAY_SITE": "localhost:1"},
        )
        assert (done.stderr, sorted(Path("out").read_text().split())) == ("", ["0", "1"])
    shared = script("cat in >copy") + "should_transfer_files = NO\nuniverse = standard\nqueue"
    Path("in").write_text("here")
    assert "runs as vanilla" in run_file(site, shared).stderr
    assert Path("copy").read_text() == "here"
    (mpi,) = orders(f"{START}universe = MPI\nmachine_count = 4\nqueue")
    assert "(count=4)(job_type=mpi)" in unparse(mpi.broker_request.request)


def test_requirements_and_rank_decide_which_site_the_broker_chooses(new_site):
    plain, good = new_site(), new_site(sections="[facts]\nhas_blast = true\nmips = 9\n")
    good.let_in(plain)
    Path("index").write_text(f"plain {plain.address}\ngood {good.address}\n")

    def ports(lines):
        done = run_file(
            plain,
            f"{START}{lines}\nqueue 6",
            "submit",
            env={"GRAMWAY_SITE": "", "GRAMWAY_INDEX": "index"},
        )
        return {int(contact.split("/")[3]) for contact in done.stdout.split()} or done.stderr

    assert (
        ports("rank = Mips")
        == ports("+Least = 5\nrequirements = HasBlast && Mips > MY.Least")
        == {good.settings.port}
    )
    assert ports("requirements = HasBlast =!= true") == {plain.settings.port}
    reasons = ports("requirements = !HasBlast")
    assert "plain/jobmanager: Requirements is undefined, where hasblast is undefined" in reasons
    assert "good/jobmanager: Requirements is false, where hasblast is true" in reasons
    assert (
        "Requirements is false"
        in run_file(plain, f'{START}requirements = Arch == "VAX"\nqueue').stderr
    )


def test_no_job_is_submitted_if_any_job_of_the_file_has_an_error(new_site):
    site = new_site()
    Path("in.0").touch()
    done = run_file(site, f"{START}input = in.$(Process)\nqueue 2", "submit")
    assert re.match(r"gramway: job.sub:2: input names .*/in.1, which cannot be read", done.stderr)
    assert json.loads(site.gramway("jobs", "--json").stdout) == []


def test_ignored_commands_cause_a_warning(site):
    lines = "ouput = o\nstream_output = true\nstream_error = false\n+Flavour = 1\nkill_sig = 2\n"
    done = run_file(site, f"{START}{lines}notification = error\nbatch_name = b\nqueue 2")
    assert done.returncode == 0
    assert done.stderr.splitlines() == [
        "job.sub:3: stream_output is ignored",
        "job.sub:7: notification has no effect; add notify_user",
        "job.sub:2: ouput is ignored: it is not a supported command, and no macro uses it; "
        'did you mean "output"?',
        "job.sub:5: +Flavour is ignored: it is not a supported command, and no macro uses it",
        "job.sub:6: kill_sig is ignored: it is not a supported command, and no macro uses it",
    ]
    done = run_file(site, f"{START}notification = error\nnotify_user = a@example.org\nqueue 2")
    assert f"{site.address}/jobmanager does not support email_address\n" in done.stderr


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("max_retries = 3", ":2: max_retries is not supported; use a DAG"),
        ("universe = docker", ':2: universe cannot be "docker"'),
        ("universe = grid\ngrid_resource = arc x", ':3: grid_resource cannot be of the kind "arc"'),
        ("universe = mpi", "machine_count is needed"),
        ("output = o.$(NODE)", ":2: $(Node) is not supported"),
        ("arguments = $$(Arch)", ':2: "$$(Arch)" is not supported'),
        ('arguments = a "b"', ':2: arguments has an unescaped "'),
        ('arguments = "it\'s"', "not closed"),
        ("environment = A", 'has "A"; write NAME=VALUE'),
        ("request_memory = MemoryUsage * 2", "give a constant size"),
        ("requirements = Memory >", ":2: requirements is not a ClassAd expression"),
        ("initialdir = none", "is not a folder; create it"),
        ("output = none/out", "cannot be written here"),
        ("a = $(b)\nb = $(a)\narguments = $(a)", "refers to itself"),
        (
            "a0 = xx\n"
            + "".join(f"a{n + 1} = $(a{n})$(a{n})\n" for n in range(40))
            + "arguments = $(a40)",
            "over 1 MiB",
        ),
        ("a = xx\n" + "a = $(a)$(a)\n" * 40, "over 1 MiB"),
        ("arguments = " + "$(" * 5000 + ")" * 5000, "nest deeper"),
        ("queue 100001", "at most 100,000 jobs"),
        ("queue process in a b", "process is set automatically"),
        ("+SingularityImage = 1", "is not supported; start the container"),
        ("checkpoint_exit_code = 85", ":2: checkpoint_exit_code is not supported"),
        ('+PreCmd = "setup.sh"', ":2: +PreCmd is not supported; run that command"),
        ('MY.PostCmd = "tidy.sh"', ":2: +PostCmd is not supported"),
        ("periodic_hold = JobStatus == 2", "periodic_hold is not supported"),
        ("require_gpus = Capability > 8", "require_gpus is not supported"),
        ("environment=\u201cA=1 B=2\u201d", ":2: environment has the typographic quote \u201c"),
        ('arguments = "-m \u2018a b\u2019"', ":2: arguments has the typographic quote \u2018"),
        ("transfer_input_files = /etc/passwd, /usr/bin/passwd", "arrive under one name"),
        ("cron_month = 1", "cron_month is not supported"),
        ("queue many", '"many" is not a number of jobs'),
        ("queue a from (", ":2: this block is not closed"),
        ("queue a from ls |", "cannot come from a command"),
        ("include : other", "is not supported"),
        ("if true", "has no endif"),
        ("oops", ':2: "oops" is not a command'),
    ],
    ids=lambda text: text[:24],
)
def test_an_error_in_a_submit_file_names_its_line_and_has_a_hint(lines, expected):
    assert expected in refusal(orders, f"{START}{lines}\nqueue\n")[1]


def test_gramway_rsl_prints_each_job_and_needs_none_of_its_files(site):
    done = site.gramway("rsl", "-", input="executable = sim\narguments = $(Process)\nqueue 2")
    assert re.findall(r"\(arguments=(\d)\)", done.stdout) == ["0", "1"]
    assert "gramway submit -f" in site.command("globusrun", "-f", "-", input=f"{START}queue").stderr
    assert (
        "needs a queue statement"
        in site.gramway("submit", "-f", "-", input=f"{START}log = l").stderr
    )


def test_an_older_job_never_replaces_a_newer_one_s_output(new_site):
    site = new_site()
    text = script("echo $1; echo $1 >made") + "output = out\nlog = log\n"
    old, new = (
        run_file(site, f"{text}arguments = {word}\n{more}\nqueue", "submit").stdout.strip()
        for word, more in [("old", "transfer_output_files = made, none"), ("new", "hold = true")]
    )
    with site.connect() as client:
        client.job(old).wait()
        client.job(new).release()
    assert site.gramway("wait", new).returncode == 0
    done = site.gramway("wait", "--all")
    assert (done.returncode, "is saved as out.1.0" in done.stderr) == (155, True)
    assert [Path(name).read_text() for name in ("out", "made", "made.1.0")] == [
        "new\n",
        "new\n",
        "old\n",
    ]
    assert "saved as" not in site.gramway("wait", "--all").stderr
    assert Path("log").read_text().count("Job terminated") == 2


def test_wait_fetches_a_result_that_run_could_not_write(site):
    text = (
        script("echo 1 >f")
        + 'transfer_output_files = $(unset)\ntransfer_output_remaps = "f=new/g"\nqueue'
    )
    job = re.search(r"https://\S+/", run_file(site, text).stderr)[0]
    Path("new").mkdir()
    assert (site.gramway("wait", job).returncode, Path("new/g").read_text()) == (0, "1\n")


def test_a_submit_file_can_name_its_own_site_and_supports_a_dry_run(site):
    Path("job.sub").write_text(
        f"{START}universe = grid\ngrid_resource = gt5 {site.address}\noutput = out\nqueue"
    )
    assert "dry run" in site.gramway("submit", "-x", "(dry_run=yes)", "-f", "job.sub").stderr
    assert site.gramway("run", "-f", "job.sub", env={"GRAMWAY_SITE": ""}).stderr == ""
    assert Path("out").read_text() == "\n"
