import itertools

import bcn_keras
from bcn_keras.dataset.table import Record
from bcn_keras.season import forecast


def told(run, picture, count, pace, monkeypatch, caplog):
    """On a clock that only the answers move."""
    clock = [0.0]
    monkeypatch.setattr(forecast.time, "perf_counter", lambda: clock[0])

    def outputs():
        clock[0] += 60  # The model loads.
        for _ in range(count):
            clock[0] += pace
            yield {}

    caplog.clear()
    with caplog.at_level("INFO", "bcn_keras"):
        passed = forecast.with_forecast(outputs(), run, [Record(str(picture))] * count)
        assert len(list(itertools.islice(passed, 48))) == 48
    return caplog.text


def test_a_long_job_is_announced_at_its_start(finished_run, photos, monkeypatch, caplog):
    run, picture = bcn_keras.open_run(finished_run), photos / "test/red/0.jpg"
    text = told(run, picture, 100_048, 0.288, monkeypatch, caplog)
    assert "should take about 8 hours" in text
    assert "bcn_keras.distill" in text
    assert not told(run, picture, 200, 0.288, monkeypatch, caplog)
