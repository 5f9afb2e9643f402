"""HTCondor's submit files, on real sites."""

import json
import os
import re
from pathlib import Path

import pytest

from clients.broker.matcher import RuledOut
from clients.broker.site_query import QueueOffer
from gram.contacts import ServiceContact
from gram.queues import Queue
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
    lines = "ouput = o\nstream_input = true\nstream_error = false\n+Flavour = 1\nlog_xml = 2\n"
    done = run_file(site, f"{START}{lines}notification = error\nbatch_name = b\nqueue 2")
    assert done.returncode == 0
    assert done.stderr.splitlines() == [
        "job.sub:3: stream_input is ignored",
        "job.sub:7: notification has no effect; add notify_user",
        "job.sub:2: ouput is ignored: it is not a supported command, and no macro uses it; "
        'did you mean "output"?',
        "job.sub:5: +Flavour is ignored: it is not a supported command, and no macro uses it",
        "job.sub:6: log_xml is ignored: it has no effect on this job here",
    ]
    done = run_file(site, f"{START}notification = error\nnotify_user = a@example.org\nqueue 2")
    assert f"{site.address}/jobmanager does not support email_address\n" in done.stderr


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("max_retries = 999", ":2: max_retries is 999; give at most 499"),
        ("universe = vm", ':2: universe cannot be "vm"'),
        ("universe = docker", ":2: universe is docker; add docker_image"),
        ("container_image = none.sif", "add transfer_container = false"),
        ("universe = grid\ngrid_resource = condor a b", 'cannot be of the kind "condor"'),
        ("universe = grid\ngrid_resource = arc x", ':3: grid_resource cannot be of the kind "arc"'),
        ("universe = mpi", "machine_count is needed"),
        ("queue matching files *.dat *.txt\nqueue 0", ':2: no file matches "*.dat *.txt"'),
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
        ("checkpoint_exit_code = 85\nshould_transfer_files = no", "with transfer_checkpoint_files"),
        ('+PreCmd = "setup.sh"', ":2: +PreCmd is not supported; run that command"),
        ('MY.PostCmd = "tidy.sh"', ":2: +PostCmd is not supported"),
        ("periodic_hold = MemoryUsage > 2", ':2: periodic_hold names "memoryusage"'),
        ("+Big = DiskSize > 2\n+PeriodicRemove = Big", ':2: +big names "disksize"'),
        ("gpus_minimum_capability = high", "must be a number"),
        (f"cuda_version = {'9' * 400}", ":2: cuda_version must be a number of at most 9 digits"),
        (f"require_gpus = {'(' * 32}1{')' * 32}\nrequest_gpus = 1", ":2: require_gpus nests"),
        (f"initialdir = {'a' * 400}", "is not a folder; create it"),
        (f"output = {'a' * 400}", "cannot be written here"),
        ("log = /etc/passwd/log", "cannot be written here"),
        ("input = a\x1bb", r"a\x1bb, which cannot be read here"),
        (f"queue matching {'*/' * 5000}", "has too many levels; shorten it"),
        (
            "transfer_output_files = o$(Node)\nuniverse = parallel\nmachine_count = 1e12",
            ":2: transfer_output_files gives more than 10,000 files with $(Node); lower",
        ),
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
    queue = "" if lines.endswith("queue 0") else "queue\n"
    assert expected in refusal(orders, f"{START}{lines}\n{queue}")[1]


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("docker_image = debian:12", "(container_image=docker://debian:12)"),
        ("container_image = /cvmfs/a", "(container_image=/cvmfs/a)"),
        (
            "container_image = osdf:///a/b.sif",
            "(container_image=https://osdf-director.osg-htc.org/a/b.sif)",
        ),
        ('+SingularityImage = "./a.sif"', "(container_image=./a.sif)"),
        ("docker_image = debian", "(executable=/bin/echo)"),
        ("shell = echo $HOME", "(executable=/bin/sh)(arguments=-c echo $HOME)"),
        ('transfer_output_remaps = "a = file:///data/a"', "(file_stage_out=(a file:///data/a))"),
        (
            "+Most = 2 * Half\n+Half = 4\nperiodic_hold = NumHolds < Most",
            "(job_ad=(most 2 * Half)(half 4))",
        ),
    ],
)
def test_a_command_becomes_its_attribute(lines, expected):
    (order,) = orders(f"{START}{lines}\nqueue\n")
    assert expected in unparse(order.broker_request.request).replace('"', "").replace(") (", ")(")


def test_rules_that_state_the_defaults_leave_a_job_as_it_was():
    lines = "max_retries = 0\non_exit_hold = False\nperiodic_remove = (false)\n"
    (plain,), (stated,) = orders(f"{START}queue\n"), orders(f"{START}{lines}queue\n")
    assert stated.broker_request.request == plain.broker_request.request


def test_a_pattern_with_no_match_is_a_warning_if_other_jobs_are_queued():
    notices = []
    assert len(orders(f"{START}queue matching *.dat\nqueue\n", notices)) == 1
    assert notices[0].startswith('job.sub:2: nothing matches "*.dat"')


@pytest.mark.parametrize(
    ("resource", "site"),
    [
        ("batch sge ada@hpc", "ssh://ada@hpc/gridengine"),
        ("Batch Condor hpc --rgahp-nologin", "ssh://hpc/condor"),
        ("PBS hpc", "ssh://hpc/pbs"),
        ("batch slurm --rgahp-nologin", ""),
    ],
)
def test_a_batch_grid_resource_is_an_ssh_site(resource, site):
    (order,) = orders(f"{START}universe = grid\ngrid_resource = {resource}\nqueue\n")
    assert order.site == site


def test_a_service_must_have_the_gpus_that_a_job_requires():
    lines = "request_gpus = 1\nrequire_gpus = Capability < 9\ngpus_minimum_memory = 16G\n"
    (order,) = orders(f"{START}{lines}gpus_minimum_runtime = 11.2\nqueue\n")
    facts = {"gpus_capability": 8.0, "gpus_max_supported_version": 12000}

    def offer(**added):
        empty = dict.fromkeys(["site", "scheduler", "service_error", "closed"], "")
        more = {"limits": {}, "attributes": None, "applications": (), "is_general_purpose": True}
        contact = ServiceContact.parse("host")
        return QueueOffer(contact=contact, queue=Queue(), added_facts=added, **empty, **more)

    assert order.broker_request.rank(offer(**facts, gpus_global_memory_mb=16384)) == 0
    with pytest.raises(RuledOut, match="globalmemorymb is 16383"):
        order.broker_request.rank(offer(**facts, gpus_global_memory_mb=16383))
    with pytest.raises(RuledOut, match="no facts about its GPUs"):
        order.broker_request.rank(offer())


def test_a_local_job_runs_here_and_outlives_its_command(new_site):
    site, state = new_site(), {"XDG_STATE_HOME": os.path.abspath("state")}
    executable(Path("job"), "until [ -e go ]; do sleep 0.05; done; pwd")
    done = run_file(
        site,
        "universe = local\nexecutable = job\noutput = out\nbatch_name = mine\nqueue\n",
        "submit",
        env=state,
    )
    try:
        assert (done.stdout.startswith("ssh://gramway.localhost/"), done.stderr) == (True, "")
        Path("go").touch()
        site.gramway("wait", "mine", env=state, check=True)
        assert Path("out").read_text() == f"{Path.cwd()}\n"
    finally:
        site.gramway("logout", env=state)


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


@pytest.mark.parametrize("count", ["-1", "1e12"])
def test_a_file_without_a_node_number_is_sent_once_for_any_machine_count(count):
    Path("in").touch()
    (order,) = orders(f"{START}machine_count = {count}\ntransfer_input_files = in\nqueue")
    assert fields_of_order(order)["inputs"] == [Path("in").absolute()]
