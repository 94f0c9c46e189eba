"""When a wait polls. The clock is made up."""

from types import SimpleNamespace

import pytest

from tensorkiln.serve.python import spin_wait
from tensorkiln.serve.python.spin_wait import MAX_SPIN_SECONDS, REST_FACTOR, SpinWait

STEP = MAX_SPIN_SECONDS / 20


@pytest.fixture
def polling(monkeypatch):
    """For a series of waits, how long each polls."""
    clock = SimpleNamespace(now=1.0)
    monkeypatch.setattr(spin_wait, "monotonic", lambda: clock.now)
    monkeypatch.setattr(SpinWait, "_rested", 0.0)

    def wait(spin, duration):
        start, is_polling = clock.now, spin.begin()
        while is_polling and clock.now < start + duration:
            clock.now += STEP
            is_polling = spin.go_on()
        polled, clock.now = clock.now - start, start + duration
        spin.end()
        return polled

    def series(durations):
        spin = SpinWait()
        return [wait(spin, duration) for duration in durations]

    return series


def test_short_waits_poll_and_long_ones_never_do(polling):
    assert all(polling([MAX_SPIN_SECONDS / 2] * 10)[1:])
    assert not any(polling([MAX_SPIN_SECONDS * 2] * 10))


def test_polling_stops_when_requests_do(polling):
    assert polling([STEP, STEP, 3600])[-1] == pytest.approx(MAX_SPIN_SECONDS, abs=2 * STEP)


def test_polling_in_vain_takes_a_small_share_of_the_time(polling):
    durations = [STEP, MAX_SPIN_SECONDS * 2] * 200
    assert 0 < sum(polling(durations)[1::2]) < 1.1 * sum(durations) / REST_FACTOR
