"""The headline's interval, and which pictures it rests on."""

import numpy as np
import pytest
import scipy.stats

import bcn_keras
from bcn_keras.dataset.splits import Splits
from bcn_keras.dataset.table import Dataset, Record
from bcn_keras.reports.scores import balanced_accuracy_interval
from bcn_keras.reports.summary import chance_warning
from tests.helpers import COLOURS, draw, draw_classes


def test_separate_pictures_get_wilsons_interval():
    right = np.arange(100) % 5 > 0
    expected = scipy.stats.binomtest(80, 100).proportion_ci(method="wilson")
    assert balanced_accuracy_interval(np.arange(100) % 2, right, np.arange(100)) == pytest.approx(
        expected
    )


def test_the_interval_holds_for_new_places():
    rng, places, held = np.random.default_rng(0), np.arange(500) // 100, 0
    for _ in range(200):
        right = rng.random(500) < rng.uniform(0.56, 1, 5)[places]
        low, high = balanced_accuracy_interval(np.arange(500) % 2, right, places)
        held += low <= 0.78 <= high
    assert 180 <= held < 200


def test_a_figure_under_chance_is_named_as_such():
    two = {"per_class": dict.fromkeys("ab")}
    assert "no better than guessing" in chance_warning(two | {"balanced_accuracy": 0.416})
    assert not chance_warning(two | {"balanced_accuracy": 0.6})


@pytest.mark.parametrize("seed", range(5))
def test_a_hold_out_has_each_kind_of_a_class_in_its_share(seed):
    rng, labels = np.random.default_rng(seed), np.repeat([0, 1], 400)
    kinds = rng.choice(3, 800, p=[0.37, 0.33, 0.3])
    vectors = 3 * rng.normal(size=(3, 32))[kinds] + rng.normal(size=(800, 32))
    pictures = Dataset.from_records(Record(f"{i:03d}", str(x)) for i, x in enumerate(labels))
    units = Splits.for_hold_out(pictures, vectors)
    held = units.hold_out(0.2, seed, vectors)
    for label in (0, 1):
        part = kinds[held & (labels == label)]
        assert np.bincount(part) / len(part) == pytest.approx([0.37, 0.33, 0.3], abs=0.15)


def test_rounds_are_compared_on_the_same_pictures_and_picks_are_in_no_headline(train, tmp_path):
    data = draw_classes(tmp_path / "data", dict.fromkeys(COLOURS, 10))
    first = bcn_keras.open_run(train(tmp_path / "1", data=data))
    hard = [draw(tmp_path / f"hard/{i}.jpg", (120, 120, 120), i) for i in range(12)]
    rows = (f"{photo},{[*COLOURS][i % 3]}" for i, photo in enumerate(hard))
    (picks := tmp_path / "picks.csv").write_text("\n".join(["path,label", *rows]))
    second = bcn_keras.fit(workdir=tmp_path / "2", add_to=first.folder, corrections=picks).metrics
    assert (second["split"], second["num_images"], second["left_out"]["picked"]) == (
        "folds",
        30,
        12,
    )
    against = second["against"]
    assert against["num_images"] == 30
    assert against["before"] == pytest.approx(first.metrics["balanced_accuracy"])
    assert against["now"] == pytest.approx(second["balanced_accuracy"])
