"""What users stored opens in every later release. Never make `format_1/` again: add to it.

It holds drawn photos, a tiny random transformer, a finished run, a run that was stopped in its
full stage, a model of every public layer, and the answers that each gave when it was written.
"""

import shutil
from pathlib import Path

import keras
import numpy as np
import pytest

import bcn_keras
from bcn_keras.analysis.evaluation import evaluate
from bcn_keras.analysis.settings import EvaluateSettings
from bcn_keras.cli import flags
from bcn_keras.training import job
from bcn_keras.training.settings import TrainSettings
from tests.helpers import normal, read_json

STORED = Path(__file__).absolute().with_name("format_1")


@pytest.fixture
def answers(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "moved"))
    return read_json(STORED / "answers.json")


def assert_answers(run, expected):
    for answer in bcn_keras.predict_files(run, expected):
        labels, scores = expected[answer.path]
        assert answer.labels == tuple(labels)
        assert answer.scores == pytest.approx(scores, abs=1e-3)


def test_a_finished_run_predicts_and_evaluates_as_it_did(answers):
    assert_answers("finished", answers["finished"])
    evaluate(EvaluateSettings.from_values({"workdir": "finished", "data": "photos"}))
    before, now = (
        read_json(Path(at, "metrics.json")) for at in ("finished", "finished/evaluation")
    )
    assert now["per_class"] == before["per_class"]


def test_a_stopped_run_resumes_to_the_same_answers(answers, caplog):
    with caplog.at_level("INFO", "bcn_keras"):
        job.train(flags.parse(TrainSettings, ["--flagfile=stopped.flags", "--workdir=stopped"]))
    assert "Going on from the checkpoint at step 3" in caplog.text
    assert_answers("stopped", answers["stopped"])


def test_a_users_model_of_every_layer_opens(answers):
    import bcn_keras.layers
    import bcn_keras.losses  # noqa: F401

    model = keras.saving.load_model("layers.keras")
    np.testing.assert_allclose(model(normal(1, 4, 4, 4)), answers["layers"], atol=1e-4)
