"""Invalid requests get the error codes that a stock site gives them."""

import os
from pathlib import Path

import pytest

from gram.states import State
from support.gram import refusal
from support.processes import eventually
from support.rsl import q, sh

DRY_RUN = "(dry_run=yes)"


@pytest.mark.parametrize(
    ("name", "not_one_value", "wrong_value"),
    [
        ("count", 14, 14),
        ("job_type", 57, 19),
        ("gram_my_job", 59, 20),
        ("save_state", 112, 150),
        ("two_phase", 114, 114),
        ("gass_cache", 137, None),
    ],
)
def test_a_wrong_shape_and_a_wrong_value_each_have_their_own_error_code(
    site, name, not_one_value, wrong_value
):
    for values, code in {"(1)": not_one_value, "1 2": not_one_value, "odd": wrong_value}.items():
        if code:
            number, message = refusal(site.submit, sh("true", f"({name}={values})"))
            assert number == code
            assert name in message


@pytest.mark.parametrize("definition", ["A", "(A)", "(A 1 2)", "((A) 1)", "(A (1))"])
def test_a_malformed_definition_is_an_error_of_evaluation(site, definition):
    code, message = refusal(site.submit, sh("true", f"(rsl_substitution={definition})"))
    assert code == 39
    assert "takes pairs" in message


@pytest.mark.parametrize(
    ("relations", "code"),
    [
        ("(stdout=missing/out)(executable=missing/program)", 73),
        ("(stderr=missing/err)(stdin=missing/in)", 74),
        ("(executable=missing/program)(stdin=missing/in)", 5),
    ],
)
def test_a_request_with_two_errors_reports_the_same_one_as_stock_globus(site, relations, code):
    assert refusal(site.submit, sh("true", relations + DRY_RUN))[0] == code
    assert site.finish(sh("true", relations)).failure_code == code


@pytest.mark.parametrize("cache", ["file", "file/below", "dangling"])
@pytest.mark.parametrize("stages_in", [False, True])
def test_an_unusable_gass_cache_fails_the_job_before_it_runs(site, cache, stages_in):
    Path("file").touch(0o700)
    Path("dangling").symlink_to("missing/target")
    relations = f"(gass_cache={q(Path.cwd() / cache)})"
    relations += "(file_stage_in_shared=(file:/bin/sh link))" if stages_in else ""
    status = site.finish(sh("touch ran", relations))
    outcomes = [
        (status.failure_code, status.reason),
        refusal(site.submit, sh("touch ran", relations + DRY_RUN)),
    ]
    for code, message in outcomes:
        assert code == 149
        assert f"cannot use the cache {Path.cwd() / cache}" in message
        assert "name another gass_cache" in message
    assert sorted(os.listdir()) == ["dangling", "file"]


def test_a_missing_gass_cache_is_made_but_not_by_a_dry_run(site):
    cache = Path.cwd() / "new" / "cache"
    rsl = sh('test -d "$GLOBUS_GASS_CACHE_DEFAULT"', f"(gass_cache={q(cache)})")
    assert refusal(site.submit, rsl + DRY_RUN)[0] == 41
    assert not os.listdir()
    status = site.finish(rsl)
    assert (status.state, status.exit_code) == (State.DONE, 0)
    eventually(lambda: not os.listdir(cache / "v1" / "jobs"))


def test_a_console_that_is_named_twice_shows_each_line_once(site):
    console = "($(GLOBUSRUN_GASS_URL)/dev/stdout)"
    assert site.run(sh("echo one; echo two", f"(stdout={console}{console})")).out == "one\ntwo\n"
