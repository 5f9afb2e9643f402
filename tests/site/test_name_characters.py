"""Which characters count as ordinary text in names and labels, and which stay refused."""

import json

from support.gram import refusal
from support.rsl import sh
from support.texts import ALL_ORDINARY


def test_a_job_s_name_is_kept_listed_and_found_as_it_was_typed(site):
    job = site.gramway("submit", "--name", ALL_ORDINARY, "/bin/true")
    assert job.returncode == 0, job.stderr
    for command in (["jobs"], ["admin", "jobs", site.folder]):
        listing = site.gramway(*command, "--name", ALL_ORDINARY, "--json").stdout
        assert [listed["name"] for listed in json.loads(listing)] == [ALL_ORDINARY]
    assert ALL_ORDINARY in site.gramway("admin", "job", site.folder, job.stdout.strip()).stdout
    assert "control character" in refusal(site.submit, sh("true", '(name="a\u202eb")'))[1]
