"""What a job shows before it has finished: each epoch's figures, and `evaluate`."""

import re
import shutil

import numpy as np
import pytest

import bcn_keras
from bcn_keras.training.tuning import checkpoints
from tests.helpers import python, read_csv, read_json

FLAGS = {"recipe": "none", "epochs": 2, "val_fraction": 0.0, "group_thresholds": "5,20"}


def test_each_epoch_is_scored_on_the_test_split_which_changes_nothing(
    train, photos, tmp_path, caplog
):
    with caplog.at_level("INFO", "bcn_keras"):
        run = bcn_keras.open_run(train(tmp_path / "watched", **FLAGS))
    line = r"Epoch (\d) of 2: top-1 \S+% on the test split. Recall: frequent \S+ common \S+ rare"
    assert re.findall(line, caplog.text) == ["1", "2"]
    for name in ("top1", "balanced_accuracy", "frequent", "common", "rare"):
        assert run.record.history[-1][f"test_{name}"] == pytest.approx(run.metrics[name])

    alone = bcn_keras.load_model(train(tmp_path / "alone", data=photos / "train", **FLAGS))
    for ours, theirs in zip(run.model.get_weights(), alone.get_weights(), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_a_val_split_keeps_the_test_split_unseen(train, tmp_path):
    history = read_json(train(tmp_path, **FLAGS | {"val_fraction": 0.3}) / "run.json")["history"]
    assert "val_top1" in history[0]
    assert not [name for name in history[0] if name.startswith("test")]


@pytest.mark.parametrize("tuned", ["everything", "adapters"])
def test_the_last_checkpoint_scores_as_the_finished_run(
    train, tiny_siglip, tmp_path, monkeypatch, tuned
):
    flags = FLAGS | {"head": "lrbp", "regularizer": "bcn"}
    if tuned == "adapters":
        flags |= {"backbone": tiny_siglip, "epochs": 0, "adapter_rank": 2, "adapter_epochs": 2}
    with monkeypatch.context() as patch:
        patch.setattr("bcn_keras.jobs.train.finalize", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train(tmp_path, **flags)
    metrics = bcn_keras.evaluate_run(tmp_path)
    assert "has not finished" in metrics["caveats"][0]
    assert (metrics["split"], metrics["sure_coverage"]) == ("test", 0)

    finished = train(tmp_path, **flags)
    assert not (finished / "in_training").exists()
    scores = [
        [float(row["score"]) for row in read_csv(folder / "predictions.csv")]
        for folder in (finished / "evaluation", finished)
    ]
    np.testing.assert_allclose(*scores, atol=1e-4)


def test_the_command_scores_the_hold_out_of_a_stopped_job(train, photos, tmp_path, monkeypatch):
    save = checkpoints.Checkpointer.save

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(checkpoints.Checkpointer, "save", save_and_stop)
    flags = FLAGS | {"data": photos / "train", "val_fraction": 0.3, "checkpoint_minutes": 0}
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, **flags)
    assert "at step 1 of" in python("-m", "bcn_keras.evaluate", f"--workdir={tmp_path}").stderr
    metrics = read_json(tmp_path / "evaluation/metrics.json")
    assert (metrics["split"], 5 < metrics["num_images"] < 15) == ("val", True)

    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(bcn_keras.UserError, match="no checkpoint to score yet"):
        bcn_keras.evaluate_run(tmp_path)
