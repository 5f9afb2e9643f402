"""The typed description of a job, made from its RSL."""

from operator import attrgetter
from pathlib import Path

import pytest

from gram.attributes import Attributes
from gram.description import describe
from gram.errors import GramError
from gram.file_attributes import StageIn, StageOut
from gram.locations import CacheUrl, Url
from gram.request_text import parse_request
from gram.resources import JobType
from gram.substitutions import substitute

HOME = Path("/home/ada")


def described(relations, head="&(executable=/bin/true)"):
    request = substitute(parse_request(head + relations), {"HOME": str(HOME)}, 7)
    return describe(Attributes(request), HOME, 7)


@pytest.mark.parametrize(
    ("relations", "field", "value"),
    [
        ("", "directory", HOME),
        ("", "stdout", ()),
        ("(directory=run)(executable=bin/sim)", "executable", HOME / "run/bin/sim"),
        ("(directory=/tmp)(stdin=~/in)", "stdin", HOME / "in"),
        ("(executable=file:///opt/a%20b)", "executable", Path("/opt/a b")),
        ('(stdin="HTTPS://h/a b#1%.txt%41")', "stdin", Url("h", 443, "/a%20b%231%25.txt%41")),
        ("(count=1)(&(&(count=004)))", "resources.count", 4),
        ("(count=4)(jobType=SINGLE)", "resources.processes", 1),
        ("(jobtype=Mpi)", "resources.job_type", JobType.MPI),
        ("(host_count=3)", "resources.count", 3),
        ("(max_wall_time=3)(max_time=2)", "resources.wall_seconds", 120),
        ("(licenses=a (b 2))", "resources.licenses", {"a": 1, "b": 2}),
        ("(email_address=a@b)(email_on_execution=yes)", "resources.email_on", {"execution"}),
        ("(dryRun=true)", "dry_run", True),
        ("(dry_run=No)", "dry_run", False),
        ("(max_wall_time=10)", "resources.wall_seconds", 600),
        ("(max_cpu_time=0.5)", "resources.cpu_seconds", 30),
        ("(max_time=0)", "resources.wall_seconds", None),
        ('(environment=(A 1)(A "")(b.c d))', "environment", {"A": "", "b.c": "d"}),
        ("(stdout=(a)(/dev/null)(a)(b))", "stdout", (HOME / "a", HOME / "b")),
        ("(stderr=x-gass-cache://j/stderr tag)", "stderr", (CacheUrl("x-gass-cache://j/stderr"),)),
        ("(directory=/run)(file_clean_up=a)", "clean_up", (Path("/run/a"),)),
        ("(file_stage_in=(file:/a b))", "stage_in", (StageIn(Path("/a"), HOME / "b"),)),
        (
            "(stdout=x-gass-cache://o)(file_stage_out=(x-gass-cache://o https://h:1/o))",
            "stage_out",
            (StageOut(CacheUrl("x-gass-cache://o"), Url("h", 1, "/o")),),
        ),
        (
            "(directory=$(SCRATCH_DIRECTORY))(rsl_substitution=(P pool))(scratch_dir=$(P))",
            "directory",
            HOME / "pool/gram_scratch_7",
        ),
        ('(loglevel="error | Info")', "log_levels", {"ERROR", "INFO"}),
    ],
)
def test_each_attribute_gives_the_expected_field_value(relations, field, value):
    assert attrgetter(field)(described(relations)) == value


@pytest.mark.parametrize(
    ("relations", "code", "message"),
    [
        ("(exectuable=a)", 1, 'unknown attribute "exectuable"; did you mean "executable"?'),
        ("(colour=red)", 1, "remove it"),
        ("(count=many)", 14, "whole number"),
        ("(count=" + "9" * 5000 + ")", 14, "whole number"),
        ("(count=0)", 51, "1 or more"),
        ("(maxtime=soon)", 13, "minutes"),
        ("(max_wall_time=1:00:00)", 101, "minutes"),
        ("(max_cpu_time=-1)", 103, "minutes"),
        ("(max_memory=2G)", 85, "whole number"),
        ("(min_memory=9)(max_memory=8)", 84, "at most 8"),
        ("(job_type=mutliple)", 19, 'did you mean "multiple"?'),
        ("(dry_run=maybe)", 53, "choose from"),
        ("(save_state=2)", 150, "choose from"),
        ("(gram_my_job=x)", 20, "choose from"),
        ("(count=2)(host_count=3)", 56, "more than count"),
        ("(start_time=2031-05-04T09:30)", 134, "with its zone"),
        ("(licenses=(matlab none))", 134, "(matlab 2)"),
        ('(name="a\tb")', 134, "control character"),
        ("(two_phase=x)", 114, "whole number"),
        ("(executable=my program)", 55, "in quotes"),
        ('(executable="")', 55, "is empty"),
        ("(arguments=(a b))", 50, "no parentheses"),
        ("(environment=A 1)", 54, "takes pairs"),
        ('(environment=("A=B" 1))', 54, "cannot hold the name"),
        ("(directory=https://h/x)", 52, "a path at the site"),
        ("(stdout=my file)", 65, "quote any spaces"),
        ("(stdin=ftp://a%0Ab@h/x)", 64, "control character"),
        ("(stdin=ftp://h/x/)", 64, "names a folder"),
        ("(stdin=ftp://ada:secret@h:0/x)", 64, '"ftp://ada@h:0/x"'),
        ("(stdin=x-gass-cache://a/../b)", 64, "no .."),
        ("(stdin_checksum=md5:0)", 64, "for a fetched stdin"),
        ("(file_stage_in=(file:/a b crc:1))", 141, "write it as sha256:HEX"),
        ("(file_stage_in=(file:/a b md5:12))", 141, "takes 32 hex digits"),
        ("(file_stage_out=(a/ file:/b/ adler32:1))", 143, "one for each file"),
        *(
            (f"(file_clean_up={q}/)", 145, "inside the job's directory")
            for q in (".", "a/../..", "")
        ),
        ("(stdin=https://h:99999/x)", 64, "malformed URL"),
        ("(stdin=file:/a%00)", 64, "malformed URL"),
        ("(file_stage_in=(in.txt in.txt))", 141, "needs a URL"),
        ("(file_stage_out=(a))", 143, "takes pairs"),
        ('(file_clean_up=a "")', 145, "empty file name"),
        ('(queue="a\nb")', 37, "control character"),
        ("(scratch_dir=$(SCRATCH_DIRECTORY))", 146, "cannot depend"),
        ("(directory=$(SCRATCH_DIRECTORY))", 39, "undefined variable"),
        ("(stdout_position=0)", 138, "no meaning in a new job"),
        ("(loglevel=LOUD)", 134, "FATAL|ERROR"),
        ("(count>=2)", 48, 'only "="'),
        ("(|(count=1)(count=2))", 48, "keep only one"),
    ],
)
def test_a_refusal_has_a_code_a_hint_and_a_position(relations, code, message):
    with pytest.raises(GramError) as raised:
        described(relations)
    assert raised.value.code == code
    assert message in str(raised.value)
    assert raised.value.offset > len("&(executable=/bin/true)")


@pytest.mark.parametrize(("text", "code"), [("&(count=1)", 81), ("count=1", 48), (" ", 42)])
def test_a_request_that_describes_no_job_is_refused(text, code):
    with pytest.raises(GramError) as raised:
        described(text, head="")
    assert raised.value.code == code


@pytest.mark.parametrize("space", [" ", "\t", "\xa0", "\x1c", "\x1f"])
def test_any_kind_of_space_around_a_number_is_ignored(space):
    job = described('(count=" 2 ")(max_wall_time=" 1.5 ")(array="0-9% 3 ")'.replace(" ", space))
    assert (job.resources.processes, job.resources.wall_seconds, job.array.limit) == (2, 90, 3)
