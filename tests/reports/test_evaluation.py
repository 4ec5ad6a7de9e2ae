import shutil
from pathlib import Path

import numpy as np
import pytest

import bcn_keras
from bcn_keras.common.errors import UserError
from bcn_keras.dataset.table import Dataset, Record
from bcn_keras.reports.comparison import Comparison
from tests.helpers import COLOURS, draw, draw_classes, read_csv, read_json


def run_evaluate(run, output, **flags):
    metrics = bcn_keras.open_run(run).evaluate(output=output, **flags)
    assert metrics == read_json(output / "metrics.json")
    return metrics


def test_on_the_runs_own_data_it_repeats_the_runs_figures(finished_run, tmp_path, caplog):
    metrics, stored = run_evaluate(finished_run, tmp_path), read_json(finished_run / "metrics.json")
    assert metrics == stored | {"ece": pytest.approx(stored["ece"], abs=1e-4)}
    assert run_evaluate(finished_run, tmp_path, split="train")["num_images"] == 38
    assert "has trained on these pictures" in caplog.text


def test_new_data_is_matched_by_name_and_unknown_classes_are_reported(
    finished_run, tmp_path, caplog
):
    caplog.set_level("INFO", "bcn_keras")
    data = draw_classes(tmp_path / "data", {"red": 3}, seed=5)
    draw(data / "scarlet/0.jpg", COLOURS["red"], 70)
    draw(data / "red/blue.jpg", COLOURS["blue"], 70)
    draw(data / "amber/0.jpg", (250, 190, 0))
    run = bcn_keras.open_run(finished_run)
    run.decision = run.decision.at_precision(0.5)
    metrics = run.evaluate(data, output=tmp_path / "out")
    assert (metrics["split"], metrics["num_images"], metrics["top1"]) == ("all", 4, 0.75)
    assert metrics["unknown_classes"] == {"amber": 1, "scarlet": 1}
    assert "of unknown classes, it answered 1 with confidence, and marked 1 as novel" in caplog.text
    assert "does not know their classes: amber" in caplog.text
    assert [list(row.values()) for row in metrics["per_class"].values()] == [
        [24, 0, 0, None],
        [10, 0, None, None],
        [4, 4, 1, 0.75],
    ]
    rows = read_csv(tmp_path / "out/predictions.csv")
    assert [row["true_label"] for row in rows] == ["amber"] + ["red"] * 4 + ["scarlet"]
    assert "amber" in (tmp_path / "out/report.html").read_text()


def test_two_runs_are_compared_on_the_pictures_that_neither_has_trained_on(
    finished_run, train, photos, tmp_path, caplog
):
    caplog.set_level("INFO", "bcn_keras")
    for number in range(9):
        draw(
            tmp_path / f"more/{'train' if number < 5 else 'test'}/gold/{number}.jpg",
            (230, 200, 0),
            number,
        )
    more = train(tmp_path / "run", data=tmp_path / "more", add_to=finished_run)
    assert "On the same 39 pictures: 75.0% before" in caplog.text
    pair = run_evaluate(more, tmp_path / "out", against=finished_run)["against"]
    assert pair == read_json(more / "metrics.json")["against"]
    assert (pair["difference"], pair["mended"], pair["broken"]) == (pytest.approx(0.25), 4, 0)
    rows = read_csv(tmp_path / "out/changes.csv")
    assert [(row["now"], row["change"]) for row in rows] == [("gold", "mended")] * 4
    new = shutil.copytree(photos / "test", tmp_path / "new")
    shutil.copy(tmp_path / "more/train/gold/0.jpg", new / "red/seen.jpg")
    metrics = run_evaluate(finished_run, tmp_path / "back", data=new, against=more)
    assert (metrics["num_images"], metrics["against"]["num_images"]) == (36, 35)


def test_the_interval_of_a_difference_holds_as_often_as_it_says():
    rng, held = np.random.default_rng(0), []
    pictures = Dataset.from_records(Record(f"{i:03d}", "abc"[min(i // 20, 2)]) for i in range(120))
    truths = np.array([each.label for each in pictures.records()], object)
    for _ in range(400):
        luck = rng.random(120)
        before, now = (np.where(x, truths, "") for x in (luck < 0.7, (luck > 0.05) & (luck < 0.85)))
        low, high = Comparison(Path(), pictures, before, now).figures()["difference_interval"]
        held.append(low <= 0.1 <= high)
    assert 0.92 <= np.mean(held) <= 0.98


def test_refusals(finished_run, tmp_path):
    with pytest.raises(UserError, match="run folder"):
        run_evaluate(finished_run, finished_run)
    with pytest.raises(UserError, match="which has: test, train"):
        run_evaluate(finished_run, tmp_path, split="val")
    draw(tmp_path / "data/wren/0.jpg")
    with pytest.raises(UserError, match="knows none"):
        run_evaluate(finished_run, tmp_path, data=str(tmp_path / "data"))


@pytest.mark.parametrize("name", ["metrics.json", "predictions.csv", "report.html"])
def test_it_replaces_no_file_of_the_users(finished_run, tmp_path, name):
    (tmp_path / name).write_text("path,true_label\n")
    with pytest.raises(UserError, match=f"{name} holds something else"):
        run_evaluate(finished_run, tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["path,true_label\n"]
