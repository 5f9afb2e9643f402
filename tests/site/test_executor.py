"""The executor, which runs Python functions at a site."""

import asyncio
import os
import sys
import time
from concurrent import futures
from pathlib import Path

import dask
import pytest

import gramway
from support.fakes import executable
from support.processes import Pipe, eventually


@pytest.fixture
def new_pool(site, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    login = {"proxy": site.environment()["X509_USER_PROXY"], "trust": site.settings.trust_folder}
    return lambda **options: gramway.Executor(site.address, **login, **options)


def test_map_is_one_array_and_returns_results_in_order(new_pool, client):
    offset = 3
    with new_pool(name="squares", environment={"UNIT": "m"}) as pool:
        results = pool.map(
            lambda a, b: (a * b + offset, os.environ["UNIT"]), range(95), range(95), chunksize=10
        )
        assert list(results) == [(n * n + 3, "m") for n in range(95)]
        assert list(pool.map(abs, [])) == []
    assert [
        job.last_status.tasks.done for job in client.jobs(name="squares") if job.last_status.tasks
    ] == [10]
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(abs, 1)


def test_by_default_map_on_fork_has_eight_tasks_for_each_worker(new_pool):
    with new_pool(max_workers=3) as pool:
        tasks = list(pool.map(lambda _: int(os.environ["GRAMWAY_TASK"]), range(240)))
    assert tasks == [number // 10 for number in range(240)]


def test_by_default_the_time_limit_is_for_each_call(new_pool):
    with new_pool(max_workers=1, maxWallTime=1 / 60) as pool:
        assert len(list(pool.map(time.sleep, [0.4] * 3 + [0] * 797))) == 800
        with pytest.raises(gramway.Error, match="a call reached its time limit"):
            list(pool.map(time.sleep, [30] + [0] * 799))


def test_by_default_a_task_asks_for_no_more_time_than_the_site_allows(
    new_site, monkeypatch, tmp_path
):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    site = new_site(sections="[services.short]\nadapter = 'fork'\nceilings.max_wall_time = 100")
    login = {"proxy": site.environment()["X509_USER_PROXY"], "trust": site.settings.trust_folder}
    options = {"service": "short", "max_workers": 1, "max_wall_time": 30}
    with gramway.Executor(site.address, **login, **options) as pool:
        tasks = list(pool.map(lambda _: int(os.environ["GRAMWAY_TASK"]), range(40)))
    assert tasks == [number // 3 for number in range(40)]


def test_an_exception_comes_back_as_itself_with_its_traceback(new_pool):
    class OwnError(Exception):
        pass

    class NeedsTwo(Exception):
        def __init__(self, first, second):
            super().__init__(first)

    def fail(error):
        print("trying")
        raise error()

    with new_pool() as pool:
        own, unloadable = pool.submit(fail, OwnError), pool.submit(fail, lambda: NeedsTwo("x", 2))
        unsent = pool.submit(abs, (n for n in ()))
    assert (type(own.exception()), "in fail" in str(own.exception().__cause__)) == (OwnError, True)
    assert own.job.output() == b"trying\n"
    assert "NeedsTwo: x" in str(unloadable.exception())
    assert (type(unsent.exception()), unsent.job) == (TypeError, None)


def test_a_killed_task_keeps_its_finished_calls_and_tells_why_the_others_have_failed(new_pool):
    def crash_at_1(number):
        if number == 1:
            print("last words", file=sys.stderr, flush=True)
            os.abort()
        return number

    with new_pool() as pool:
        results = pool.map(crash_at_1, range(3), chunksize=3)
        assert next(results) == 0
        with pytest.raises(gramway.Error, match=r"(?s)killed by SIGABRT.*last words"):
            next(results)


def test_a_waiting_call_can_be_cancelled_and_a_running_one_through_its_job(new_pool):
    started = Pipe("started")

    def block(path):
        path.write_text("up")
        time.sleep(600)

    with new_pool(max_workers=1) as pool:
        running, waiting = (
            pool.submit(block, started.path),
            pool.submit(Path("ran").absolute().touch),
        )
        started.receive()
        eventually(running.running)
        assert (running.cancel(), waiting.cancel()) == (False, True)
        assert waiting.job.wait().state == "FAILED"
        running.job.cancel()
        assert futures.wait([running, waiting], 30).not_done == set()
    assert ("was cancelled" in str(running.exception()), Path("ran").exists()) == (True, False)


def test_a_map_that_times_out_cancels_its_array(new_pool):
    with new_pool() as pool, pytest.raises(TimeoutError):
        list(pool.map(time.sleep, [600] * 5, timeout=1.5))


def test_asyncio_dask_and_a_sent_module_work(new_pool):
    Path("model.py").write_text("ANSWER = 42\n")

    async def ask(pool):
        return await asyncio.get_running_loop().run_in_executor(
            pool, lambda: __import__("model").ANSWER
        )

    with new_pool(file_stage_in=[(gramway.local("model.py"), "model.py")]) as pool:
        total = dask.delayed(sum)([dask.delayed(abs)(-n) for n in range(5)])
        assert (asyncio.run(ask(pool)), total.compute(scheduler=pool)) == (42, 10)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("echo CPython 2.7", "is CPython 2.7, which cannot load"),
        ("echo no >&2; exit 3", "with:\nno"),
    ],
)
def test_a_python_that_cannot_load_the_calls_gives_one_error_before_any_array(
    new_pool, client, code, message
):
    pool = new_pool(python=executable(Path("python").absolute(), code), name="wrong")
    with pool, pytest.raises(gramway.Error, match=message):
        list(pool.map(abs, range(1000)))
    assert not any(job.last_status.tasks for job in client.jobs(name="wrong"))


def test_a_program_that_exits_waits_for_its_calls(site):
    code = "import gramway; future = gramway.Executor().submit(abs, -3)\n"
    code += "future.add_done_callback(lambda done: print(done.result()))"
    assert site.command(sys.executable, "-c", code).stdout == "3\n"
