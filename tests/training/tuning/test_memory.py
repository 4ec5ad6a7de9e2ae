"""A device that is too small for the batch, and a job that is too long for the machine."""

import re

import keras
import pytest
import tensorflow as tf

import bcn_keras
from bcn_keras.jobs import dry_run
from bcn_keras.layers.transformer_block import TransformerBlock
from bcn_keras.training.tuning import loop, memory
from tests.helpers import assert_same_state, draw_classes

FLAGS = {"recipe": "none", "epochs": 1, "batch_size": 12, "freeze_batch_norm": True}


def fail_above(monkeypatch, most_pictures, good_steps):
    """As a GPU does, once another program has taken some of it."""
    make_step, steps = loop.make_step, []

    def limited(stage):
        step = make_step(stage)

        def checked(batches, vote):
            steps.append(stage.spec.batch_size // stage.spec.accumulation_steps)
            if steps[-1] > most_pictures and len(steps) > good_steps:
                raise tf.errors.UnknownError(None, None, "RESOURCE_EXHAUSTED: Out of memory")
            return step(batches, vote)

        return checked

    monkeypatch.setattr(loop, "make_step", limited)
    return steps


def test_a_full_device_raises_the_accumulation_and_the_update_stays(
    train, tmp_path, monkeypatch, caplog
):
    whole = train(tmp_path / "whole", **FLAGS)
    steps = fail_above(monkeypatch, most_pictures=3, good_steps=1)
    assert_same_state(whole, train(tmp_path / "parts", **FLAGS), atol=1e-5)
    assert steps[:4] == [12, 12, 6, 3]
    assert re.findall(r"goes on with --accumulation_steps=(\d+)", caplog.text) == ["2", "4"]


def test_one_that_holds_no_pair_says_what_to_lower(train, tmp_path, monkeypatch):
    steps = fail_above(monkeypatch, most_pictures=1, good_steps=0)
    with pytest.raises(bcn_keras.UserError, match=r"too small for the fewest.*--image_size"):
        train(tmp_path, regularizer="pc", **FLAGS)
    assert steps == [12, 6, 3, 2]


def test_a_cpu_does_not_wait_to_be_killed(train, tmp_path, monkeypatch):
    # The first block alone gives several maps of 16 × 16 × 64 floats for each picture.
    monkeypatch.setattr(memory, "memory_bytes", lambda: 2e6)
    steps = fail_above(monkeypatch, most_pictures=0, good_steps=0)
    with pytest.raises(bcn_keras.UserError):
        train(tmp_path, **FLAGS)
    assert steps[0] < 12


@pytest.mark.parametrize(("size", "measured_megabytes"), [(224, 148), (448, 840)])
def test_the_forecast_for_a_transformer_covers_what_it_was_measured_to_take(
    size, measured_megabytes
):
    tokens = keras.Input(((size // 14) ** 2 + 1, 384))
    block = keras.Model(tokens, TransformerBlock(num_heads=6, hidden_dim=1536)(tokens))
    of_dinov2_small = 12 * memory.BYTES_PER_ACTIVATION * memory._count_activations(block)
    assert 1 < of_dinov2_small / 1e6 / measured_megabytes < 1.3


def test_a_dry_run_times_every_stage_without_the_data(tiny_resnet, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(dry_run, "SECONDS_TIMED", 0)
    flags = {"recipe": "none", "backbone": tiny_resnet, "image_size": 32, "cache_features": True}
    flags |= {"head_epochs": 1, "epochs": 10**7, "rebalance": "lws", "batch_size": 512}
    with caplog.at_level("INFO", "bcn_keras"):
        bcn_keras.fit("data/dtd", dry_run=True, **flags)
    assert re.findall(r"The (\w+) stage takes", caplog.text) == ["head", "full", "rebalance"]
    step, days = re.search(
        r"full stage takes (\S+) s a step, and about (\S+)", caplog.text
    ).groups()
    steps = 10**7 * 1880 / 512
    assert int(days.replace(",", "")) == pytest.approx(float(step) * steps / 86400, rel=0.06)
    assert "days needs a GPU" in caplog.text
    assert not list(tmp_path.iterdir())


def test_a_dry_run_counts_the_unlabelled_pictures(train, photos, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(dry_run, "_seconds_per_trained_picture", lambda *_: 86400)
    season = draw_classes(tmp_path / "season", {"red": 60})
    labelled = len([*photos.glob("train/*/*.jpg")])
    with caplog.at_level("INFO", "bcn_keras"):
        train(tmp_path / "run", epochs=1, unlabelled=season, max_unlabelled=50, dry_run=True)
    assert f"about {labelled + 50} days in all" in caplog.text


def test_a_long_job_is_timed_before_its_pictures_are_checked(train, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(dry_run, "SECONDS_TIMED", 0)
    monkeypatch.setattr("bcn_keras.jobs.train.check_pictures", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, recipe="none", epochs=10**8)
    assert "days needs a GPU" in caplog.text
