"""Whole runs with gradient stages."""

import itertools
import json
import shutil

import filelock
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import bcn_keras
from bcn_keras.cli.flags import parse
from bcn_keras.common.errors import UserError
from bcn_keras.models.classifier import Classifier
from bcn_keras.training.recipe.options import TrainOptions
from bcn_keras.training.tuning.checkpoints import Checkpointer
from tests.helpers import TRAIN_COUNTS, draw_classes, read_csv, read_json, touch

FROZEN = {
    "recipe": "none",
    "epochs": 0,
    "head_epochs": 20,
    "optimizer": "adamw",
    "cache_features": True,
}
SMALL = {"reduced_dim": 8, "sketch_dim": 64, "covariance_dim": 8, "gaspp_filters": 8}


def classifier_of(run):
    return Classifier.from_model(bcn_keras.load_model(run))


@pytest.mark.parametrize(
    "flags",
    [
        {"head": "average", "loss": "ldam", "reweight_after": 0.5},
        {"head": "lrbp", "loss": "hinge", "sampler": "class_balanced"},
        {"head": "lrbp", "gaspp": True, "regularizer": "bcn", "bcn_norm": "nuclear"},
        {"head": "fused", "loss": "logit_adjusted", "rebalance": "crt"},
        {"head": "bilinear", "loss": "cb_focal", "regularizer": "bcn", "learning_rate": 1.0},
        {
            "head": "maclaurin",
            "regularizer": "pc",
            "pc_strength": 0.3,
            "sampler": "distinct",
            "batch_size": 2,
            "learning_rate": 0.1,
        },
        {"head": "tensor_sketch", "sampler": "sqrt", "rebalance": "lws", "learning_rate": 0.1},
        {
            "head": "isqrt_cov",
            "loss": "logit_adjusted",
            "cache_features": False,
            "learning_rate": 0.05,
        },
        {"head": "fisher", "prior_correction": 1.0},
        {"head": "fc", "loss": "logit_adjusted", "learning_rate": 1e-3},
    ],
    ids=lambda flags: "-".join(map(str, flags.values())),
)
def test_every_head_loss_and_sampler_learns(train, narrow_fc, tmp_path, flags):
    run = train(tmp_path, **FROZEN | SMALL | flags)
    assert read_json(run / "metrics.json")["balanced_accuracy"] > 0.85


@pytest.mark.parametrize("head", ["bilinear", "maclaurin", "tensor_sketch", "fisher"])
def test_a_head_of_unit_length_learns_at_its_defaults(train, tmp_path, head):
    run = train(tmp_path, recipe="none", head=head, epochs=0, cache_features=True, sketch_dim=64)
    assert read_json(run / "metrics.json")["balanced_accuracy"] > 0.85


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ({"head": "lrbp", "loss": "ldam"}, "cosines"),
        ({"loss": "ldam", "rebalance": "tau_norm"}, "equal norms"),
        ({"loss": "cb_focal", "reweight_after": 0.5}, "twice"),
        ({"sampler": "distinct"}, "from 3 classes"),
        ({"regularizer": "pc", "batch_size": 1}, "two pictures"),
        ({"regularizer": "bcn", "bcn_tau": 3.0}, "--bcn_tau"),
        ({"recipe": "none", "epochs": 0}, "nothing to train"),
        ({"start": "ridge", "head": "fisher"}, "--start=data"),
        ({"start": "ridge", "regularizer": "bcn"}, "--regularizer"),
        ({"backbone": "resnet19"}, "Did you mean resnet1"),
        ({"head": "token"}, "class token"),
    ],
)
def test_what_cannot_work_is_refused_before_training(train, tmp_path, empty_cache, flags, reason):
    with pytest.raises(UserError, match=reason):
        train(tmp_path / "run", **flags)
    assert not (tmp_path / "run").exists()
    assert not list(empty_cache.glob("features/*/*"))


def test_the_run_folder(train, tmp_path, photos, tiny_resnet):
    flags = {"head_epochs": 2, "epochs": 2, "val_fraction": 0.2, "frozen_fraction": 0.5}
    run = train(tmp_path, recipe="none", reference_batch_size=16, regularizer="bcn", **flags)
    record, metrics = read_json(run / "run.json"), read_json(run / "metrics.json")
    assert (record["format_version"], record["calibrated_on"]) == (4, "val")
    assert [(e["stage"], e["epoch"]) for e in record["history"]] == [
        (s, e) for s in ("head", "full") for e in (1, 2)
    ]
    # Half of --learning_rate for the smaller batch, and half again in the middle of the cosine.
    assert record["history"][0]["learning_rate"] == pytest.approx(0.01 / 2 / 2)
    assert {"full/loss", "head/val_balanced_accuracy"} <= set(
        EventAccumulator(str(run / "tensorboard")).Reload().Tags()["tensors"]
    )
    assert (metrics["split"], metrics["num_images"], metrics["frequent"]) == ("test", 35, None)
    rows = read_csv(run / "predictions.csv")
    assert sorted(row["path"] for row in rows) == sorted(map(str, photos.glob("test/*/*")))
    assert metrics["top1"] == pytest.approx(np.mean([r["label"] == r["true_label"] for r in rows]))

    before = bcn_keras.load_backbone(tiny_resnet, 32).get_weights()
    after = classifier_of(run).backbone.get_weights()
    changed = [not np.array_equal(*pair) for pair in zip(before, after, strict=True)]
    assert changed == sorted(changed)  # The first layers stay, and the last ones train.
    assert 0 < sum(changed) < len(changed)


@pytest.mark.parametrize("backbone", ["tiny_resnet", "tiny_dinov2"])
def test_a_full_stage_on_the_earlier_map_trains_the_layers_below_it(
    train, tmp_path, request, backbone
):
    backbone = request.getfixturevalue(backbone)
    flags = {"head": "lrbp", "map_stage": "earlier", "reduced_dim": 8, "frozen_fraction": 0.5}
    run = train(tmp_path, recipe="none", backbone=backbone, head_epochs=0, epochs=1, **flags)
    before = bcn_keras.load_backbone(backbone, 32).get_weights()
    after = classifier_of(run).backbone.get_weights()
    changed = [not np.array_equal(*pair) for pair in zip(before, after, strict=True)]
    assert [state for state, _ in itertools.groupby(changed)] == [False, True, False]


def test_rebalancing_changes_only_what_it_should(train, tmp_path):
    def run(rebalance):
        return classifier_of(train(tmp_path / rebalance, **FROZEN, rebalance=rebalance))

    plain, scaled, normed = run("none"), run("lws"), run("tau_norm")
    np.testing.assert_array_equal(scaled.layer("linear").kernel, plain.layer("linear").kernel)
    assert not np.allclose(scaled.layer("affine").scale, 1)
    assert np.ptp(plain.class_norms()) > 0.01
    np.testing.assert_allclose(normed.class_norms(), plain.class_norms().mean(), rtol=1e-5)


def test_a_loss_that_turns_nan_ends_the_run_and_frees_the_folder(train, tmp_path):
    with pytest.raises(UserError, match=r"NaN.*--learning_rate"):
        train(tmp_path, **FROZEN | {"optimizer": "sgd"}, head="lrbp", learning_rate=1e12)
    with pytest.raises(UserError, match="not finished"):
        bcn_keras.load_model(tmp_path)
    assert (train(tmp_path, **FROZEN) / "model.keras").exists()


def test_one_class_is_refused(train, tmp_path):
    draw_classes(tmp_path / "data", {"red": 3})
    with pytest.raises(UserError, match="only one class, red"):
        train(tmp_path / "run", data=str(tmp_path / "data"))


def test_it_never_overwrites_another_run(train, finished_run, tmp_path, caplog):
    run = shutil.copytree(finished_run, tmp_path / "run")

    def contents():
        return {path: path.read_bytes() for path in run.rglob("[!.]*") if path.is_file()}

    before = contents()
    with pytest.raises(UserError, match="--seed was 0 and is now 1"):
        train(run, seed=1)
    with pytest.raises(UserError, match="had 38 training pictures in 3 classes and now has 4"):
        train(run, data=str(draw_classes(tmp_path / "other", {"red": 2, "blue": 2})))
    with filelock.FileLock(run / ".lock"), pytest.raises(UserError, match="Another job"):
        train(run)
    with caplog.at_level("INFO", "bcn_keras"):
        train(run)
    assert "already finished" in caplog.text
    assert contents() == before

    touch(tmp_path, "mine/notes.txt")
    with pytest.raises(UserError, match="holds other files"):
        train(tmp_path / "mine")


def test_an_interrupted_run_ends_with_the_same_weights(train, tmp_path, monkeypatch, caplog):
    flags = {"recipe": "none", "head": "lrbp", "regularizer": "bcn", "head_epochs": 1, "epochs": 1}
    flags |= {"rebalance": "crt", "rebalance_epochs": 1, "checkpoint_minutes": 0}
    whole = bcn_keras.load_model(train(tmp_path / "whole", **flags))
    save, stops = Checkpointer.save, [(0, 2), (1, 3), (2, 1)]

    def save_and_stop(checkpointer, stage, step, state):
        save(checkpointer, stage, step, state)
        if (stage, step) in stops:
            stops.remove((stage, step))
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpointer, "save", save_and_stop)
    while stops:
        with pytest.raises(KeyboardInterrupt):
            train(tmp_path / "cut", **flags)
    newest = max((tmp_path / "cut/checkpoints").iterdir())
    newest.write_bytes(newest.read_bytes()[:-100])
    resumed = bcn_keras.load_model(train(tmp_path / "cut", **flags))
    assert f"{newest} is damaged" in caplog.text
    history = [read_json(tmp_path / name / "run.json")["history"] for name in ("whole", "cut")]
    assert history[1] == [pytest.approx(epoch) for epoch in history[0]]
    for actual, expected in zip(resumed.get_weights(), whole.get_weights(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_without_a_test_split_a_hold_out_is_reported(train, tmp_path):
    data = draw_classes(tmp_path / "data", TRAIN_COUNTS)
    run = train(tmp_path / "run", data=str(data), **FROZEN)
    held, counts = read_json(run / "metrics.json"), read_json(run / "run.json")["class_counts"]
    assert held["split"] == "val"
    assert 2 <= held["num_images"] <= 6
    assert counts == list(TRAIN_COUNTS.values())


def test_a_newer_or_damaged_run_is_refused(finished_run, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    (run / "model.keras").write_bytes(b"junk")
    with pytest.raises(UserError, match="cannot be loaded"):
        bcn_keras.load_model(run)
    (run / "run.json").write_text(json.dumps({"format_version": 5}))
    with pytest.raises(UserError, match="Upgrade"):
        bcn_keras.load_model(run)


def test_a_stopped_job_keeps_what_was_chosen_but_not_a_flag_that_is_dropped(
    train, tmp_path, monkeypatch
):
    def stop(*_):
        raise KeyboardInterrupt

    flags = {"head_epochs": 1, "loss": "hinge", "head": "average"}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr("bcn_keras.jobs.train.finalize", stop)
        train(tmp_path, **flags)
    with pytest.raises(UserError, match="--loss was hinge and is now logit_adjusted"):
        train(tmp_path, **flags | {"loss": None})
    monkeypatch.setattr(
        "bcn_keras.training.recipe.defaults.VAL_FRACTION", 0.5
    )  # As a later release may.
    assert read_json(train(tmp_path, **flags) / "run.json")["flags"]["val_fraction"] == 0.1


def test_run_flags_names_its_own_folders_job_and_no_idle_flag(train, tmp_path, caplog):
    run = train(tmp_path, epochs=1, head="average", l2=0.1, imbalance_seed=3)
    caplog.clear()
    caplog.set_level("INFO", "bcn_keras")
    bcn_keras.fit(**parse(TrainOptions, [f"--flagfile={run}/run.flags"]), workdir=run)
    assert "already finished" in caplog.text
    assert "No effect" not in caplog.text
