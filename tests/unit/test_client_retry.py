"""A client's retries while a site is down, on a fake clock."""

from types import SimpleNamespace

import pytest

from clients.transport import retry
from gram.errors import Code, GramError


@pytest.mark.parametrize("seconds", [0, 0.05, 4, 12, 600])
def test_the_last_try_is_at_the_deadline_and_gives_the_reason(monkeypatch, seconds):
    pauses, tries = [], []
    clock = SimpleNamespace(monotonic=lambda: sum(pauses), sleep=pauses.append)
    monkeypatch.setattr("common.retry.time", clock)

    def refused():
        tries.append(clock.monotonic())
        raise GramError(Code.CANNOT_CONNECT, "refused")

    with pytest.raises(GramError, match="refused"):
        retry.with_retries(refused, seconds)
    assert tries[-1] == pytest.approx(seconds)
