"""Frozen features in bfloat16 and int8."""

import numpy as np
import pytest
import tensorflow as tf

import bcn_keras
from bcn_keras.models import graphs
from bcn_keras.training.probe import rounding
from tests.helpers import cached_features, normal, top_scores

needs_bfloat16 = pytest.mark.skipif(not graphs.has_bfloat16(), reason="This CPU has no bfloat16.")


@pytest.fixture
def fit(train, tiny_dinov2, tmp_path, empty_cache):
    usual = {"backbone": tiny_dinov2, "head": "token", "start": "ridge", "l2": 0.5}
    return lambda name, **flags: bcn_keras.open_run(train(tmp_path / name, **usual | flags))


@needs_bfloat16
def test_it_has_features_of_its_own_and_float32_serves_its_head(
    fit, photos, empty_cache, monkeypatch
):
    monkeypatch.setattr(rounding, "MAX_DEVIATION", np.inf)
    full, half = fit("full"), fit("half", feature_precision="bfloat16")
    assert len(cached_features(empty_cache, "token")) == 2
    assert (full.record.precision, half.record.precision) == ("float32", "bfloat16")
    assert top_scores(half.folder) != top_scores(full.folder)
    answers = half.predict(photos / "test")
    np.testing.assert_allclose([a.score for a in answers], top_scores(half.folder), atol=2e-3)
    exported = tf.saved_model.load(half.export()).signatures["serving_default"]
    served = exported(image_bytes=tf.stack([tf.io.read_file(a.path) for a in answers]))
    np.testing.assert_allclose(served["scores"][:, 0], top_scores(half.folder), atol=2e-3)


@needs_bfloat16
def test_where_it_changes_the_answers_the_work_is_redone(fit, monkeypatch, caplog):
    monkeypatch.setattr(rounding, "MAX_DEVIATION", 0)
    full, redone = fit("full"), fit("redone", feature_precision="bfloat16")
    assert "redone in float32" in caplog.text
    assert redone.record.precision == redone.record.flags["feature_precision"] == "float32"
    assert top_scores(redone.folder) == top_scores(full.folder)


def test_a_cpu_without_it_says_so(fit, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(graphs, "CPU_INFO", tmp_path / "missing")
    assert fit("run", feature_precision="bfloat16").record.precision == "float32"
    assert "CPU has bfloat16: --feature_precision" in caplog.text


def test_int8_has_features_of_its_own_and_the_same_check(fit, photos, empty_cache, monkeypatch):
    monkeypatch.setattr(rounding, "MAX_DEVIATION", np.inf)
    rounded = fit("rounded", feature_precision="int8")
    assert rounded.record.precision == "int8"
    scores = [answer.score for answer in rounded.predict(photos / "test")]
    np.testing.assert_allclose(scores, top_scores(rounded.folder), atol=2e-3)
    monkeypatch.setattr(rounding, "MAX_DEVIATION", 0)
    redone = fit("redone", feature_precision="int8")
    assert redone.record.precision == "float32"
    assert top_scores(redone.folder) != top_scores(rounded.folder)
    assert len(cached_features(empty_cache, "token")) == 2


@pytest.mark.parametrize(
    ("error", "temperature", "is_harmless"),
    [([0.2, -0.2], 1, True), ([0.3, -0.3], 1, False), ([0.2, -0.2], 0.5, False), ([9, 9], 1, True)],
    ids=["small", "large", "large once calibrated", "the same for every class"],
)
def test_rounding_is_judged_by_how_far_it_moves_the_scores(error, temperature, is_harmless):
    exact = normal(16, 2)
    assert rounding.rounding_is_harmless(exact + error, exact, temperature) == is_harmless
