import pytest

from bcn_keras.common import forecast
from bcn_keras.common.console import duration_in_words


@pytest.fixture
def clock(monkeypatch):
    now = [500.0]
    monkeypatch.setattr(forecast.time, "perf_counter", lambda: now[0])
    return now


def test_a_duration_in_words():
    words = ["under two minutes", "about 10 minutes", "about 2 hours", "about 4,630 days"]
    assert list(map(duration_in_words, (100, 600, 9000, 4e8))) == words


def test_the_warm_up_is_not_timed(clock):
    pace = forecast.Pace(warm_up=2)
    for seconds in (60, 30, 1, 3):
        clock[0] += seconds
        pace.tick()
    assert pace.seconds_per_item == 2


@pytest.mark.parametrize(
    ("seconds", "said"),
    [
        ([60] + [3] * 610, ["The rest should take about 30 minutes."]),
        ([0.001] * 20_000 + [3] * 610, ["The rest should take about 30 minutes."]),
        ([60] + [1] * 100, []),
    ],
    ids=["long", "cached at first", "short"],
)
def test_a_long_wait_is_announced_once(clock, caplog, seconds, said):
    watcher = forecast.Forecast("The rest", len(seconds))
    with caplog.at_level("INFO", "bcn_keras"):
        for step in seconds:
            clock[0] += step
            watcher.tick()
    assert caplog.messages == said
