"""The retry loop and its back-off, on a fake clock."""

from types import SimpleNamespace

import pytest
from twisted.internet.task import Clock

import common.retry
from common.retry import Backoff, retry

BACKOFF = Backoff(first=1, longest=4)


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    time = SimpleNamespace(monotonic=clock.seconds, sleep=clock.advance)
    monkeypatch.setattr(common.retry, "time", time)
    return clock


class Action:
    """An action that raises each of the errors and then succeeds. It records when it was tried."""

    def __init__(self, clock, errors, takes_seconds=0):
        self._clock, self._errors, self._takes_seconds = clock, iter(errors), takes_seconds
        self.times = []

    def __call__(self):
        self.times.append(self._clock.seconds())
        self._clock.advance(self._takes_seconds)
        if error := next(self._errors, None):
            raise error
        return "result"


def is_temporary(error):
    return isinstance(error, TimeoutError)


def test_pauses_grow_up_to_the_longest():
    assert [BACKOFF.pause(failures) for failures in (0, 1, 2, 3, 10**6)] == [1, 2, 4, 4, 4]
    assert Backoff(first=2, longest=60, factor=1.5).pause(2) == 4.5


def test_an_action_is_repeated_until_it_succeeds(clock):
    action = Action(clock, [TimeoutError()] * 4)
    assert retry(action, is_temporary, 60, BACKOFF) == "result"
    assert action.times == [0, 1, 3, 7, 11]


@pytest.mark.parametrize("error", [ValueError(), KeyboardInterrupt()])
def test_a_permanent_error_or_an_interrupt_is_raised_at_once(clock, error):
    action = Action(clock, [TimeoutError(), error])
    with pytest.raises(type(error)):
        retry(action, is_temporary, 60, BACKOFF)
    assert (action.times, clock.seconds()) == ([0, 1], 1)


@pytest.mark.parametrize(("seconds", "times"), [(0, [0]), (0.5, [0, 0.5]), (5, [0, 1, 3, 5])])
def test_the_last_try_is_at_the_deadline_and_its_error_is_raised(clock, seconds, times):
    action = Action(clock, [TimeoutError(number) for number in range(10)])
    with pytest.raises(TimeoutError, match=str(len(times) - 1)):
        retry(action, is_temporary, seconds, BACKOFF)
    assert action.times == times


def test_the_time_that_the_action_takes_counts(clock):
    action = Action(clock, [TimeoutError()] * 10, takes_seconds=3)
    with pytest.raises(TimeoutError):
        retry(action, is_temporary, 5, BACKOFF)
    assert action.times == [0, 4]
