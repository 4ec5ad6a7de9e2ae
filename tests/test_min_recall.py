"""`--min_recall` holds by whichever way a picture reaches the model."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import bcn_keras
from tests.helpers import python, read_csv
from tests.server.serving import served


@pytest.fixture
def run(overlapping_run, tmp_path, caplog):
    caplog.set_level("INFO", "bcn_keras")
    return bcn_keras.open_run(shutil.copytree(overlapping_run, tmp_path / "run"))


@pytest.fixture
def season(overlapping_run):
    return overlapping_run.parent / "season"


def recall_in(answers):
    return np.mean([label == "defect" for path, label in answers if "/defect/" in path])


def labels_of(run, pictures, **keywords):
    return [(answer.path, answer.label) for answer in run.predict(pictures, **keywords)]


def test_it_finds_the_defects_that_the_best_class_misses_and_says_the_cost(run, season):
    assert recall_in(labels_of(run, season, min_recall="none")) < 0.9
    assert recall_in(labels_of(run, season)) >= 0.95
    assert recall_in(labels_of(run, season, min_recall="DEFECT:0.97")) >= 0.97
    [figures] = run.metrics["min_recall"]
    rows = read_csv(run.folder / "predictions.csv")
    alarms = [row["true_label"] for row in rows if row["label"] == "defect"]
    assert (figures["found"], figures["wrongly_found"]) == tuple(map(alarms.count, run.class_names))
    assert f"false alarm on {figures['wrongly_found']} of the 120 others" in repr(run)


def test_every_door_gives_the_same_labels(run, season, tmp_path, monkeypatch):
    monkeypatch.setattr("bcn_keras.export.trial.MAX_PICTURES_TRIED", 20)
    files = sorted(season.glob("*/?.png"))
    expected = [answer.label for answer in run.predict(files)]
    assert expected != [answer.label for answer in run.predict(files, min_recall="none")]
    assert [row["labels"][0] for row in served(run, files)] == expected
    archive = bcn_keras.open_run(run.export(tmp_path / "run.zip", format="run"))
    assert [answer.label for answer in archive.predict(files)] == expected
    for kind in ("saved_model", "onnx", "litert"):
        folder = run.export(tmp_path / kind, format=kind)
        lines = python(folder / "client.py", *files).stdout.splitlines()
        assert [line.split("\t")[1] for line in lines] == expected, kind

    run.write_predictions(season, tmp_path / "labels.csv", sort_into=tmp_path / "sorted")
    alarms = [row for row in read_csv(tmp_path / "labels.csv") if row["label"] == "defect"]
    assert len(list(tmp_path.glob("sorted/**/defect/*"))) == len(alarms)


def test_counts_are_the_same_with_and_without_it(run, season, tmp_path):
    best = [label for _, label in labels_of(run, season, min_recall="none")]
    counts = [row["count"] for row in run.count(season, tmp_path / "counts.csv")]
    assert counts == [best.count("defect"), best.count("sound")]


def test_an_audit_proves_it_on_the_season(run, season, tmp_path, caplog):
    rows = read_csv(run.review(season, tmp_path / "draw.csv", audit=100))
    lines = [f"{row['path']},{Path(row['path']).parent.name}" for row in rows]
    (audit := tmp_path / "audit.csv").write_text("\n".join(["path,label", *lines]))
    flags = {"audited": audit, "min_recall": "defect:0.9"}
    run.write_predictions(season, tmp_path / "labels.csv", **flags)
    num_defects = sum(line.endswith(",defect") for line in lines)
    assert f"Its {num_defects} unrelated pictures of the class prove that recall" in caplog.text
    assert recall_in((x["path"], x["label"]) for x in read_csv(tmp_path / "labels.csv")) >= 0.9


def test_a_class_that_there_is_not_stops_the_job_before_it_trains(train, tmp_path):
    with pytest.raises(bcn_keras.UserError, match="names pink, which is none of the classes"):
        train(tmp_path / "run", min_recall="pink:0.9")
    assert not (tmp_path / "run").exists()


def test_a_run_that_is_sure_of_little_offers_precisions_that_hold(run, season, tmp_path, caplog):
    assert run.metrics["sure_coverage"] < 0.25
    assert len(run.metrics["provable"]) == 3
    for offer in run.metrics["provable"]:
        assert f"--target_precision={offer['precision']:g}" in repr(run)
        held_out = run.decision.trade_off
        assert held_out.coverage(offer["precision"]) >= offer["coverage"]
        assert held_out.coverage(offer["precision"] + 0.01) < offer["coverage"]

    run.write_predictions(season, tmp_path / "labels.csv", sort_into=tmp_path / "sorted")
    assert "for three quarters (--target_precision=" in caplog.text
    rows = read_csv(tmp_path / "labels.csv")
    scores = {Path(row["path"]).resolve(): float(row["score"]) for row in rows}
    listed = [scores[file.resolve()] for file in sorted(tmp_path.glob("sorted/unsure/defect/*"))]
    assert len(listed) > 10
    assert np.diff(listed).min() > -0.01  # The most doubtful come first.
