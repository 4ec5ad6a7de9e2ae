"""Adapters, and the parts of a modern full fine-tune."""

import shutil

import keras
import numpy as np
import pytest
from PIL import Image

import bcn_keras
from bcn_keras.inference.calibration import HeldOut
from bcn_keras.models.classifier import Classifier
from bcn_keras.models.heads import Average
from bcn_keras.training.adapters_trial import adapters_win
from bcn_keras.training.probe import solving
from bcn_keras.training.recipe.stages import FullStage
from bcn_keras.training.tuning import fine_tuning
from bcn_keras.training.tuning.blocks import (
    AdaptedBlock,
    StochasticDepthBlock,
    blocks_of,
    with_wrapped_blocks,
)
from bcn_keras.training.tuning.checkpoints import Checkpointer
from bcn_keras.training.tuning.mixing import Mixer
from bcn_keras.training.tuning.optimizers import build_optimizer
from tests.helpers import cached_features, draw_classes, draw_mosaics, normal, read_csv, read_json

PIXELS = 128 + 50 * normal(3, 32, 32, 3)


def test_merged_adapters_compute_what_they_did_apart(tiny_siglip):
    backbone = bcn_keras.load_backbone(tiny_siglip)
    adapted = [AdaptedBlock(block, rank=2, seed=0) for block in blocks_of(backbone)]
    before, model = backbone(PIXELS)["token"], with_wrapped_blocks(backbone, adapted)
    np.testing.assert_allclose(model(PIXELS)["token"], before, atol=1e-5)
    for block in adapted:
        block.block.mlp_scale.gain.assign(normal(16))
        for _, up in block.factors.values():
            up.assign(0.1 * normal(*up.shape))
    apart = model(PIXELS)["token"]
    for block in adapted:
        block.merge()
    np.testing.assert_allclose(backbone(PIXELS)["token"], apart, atol=1e-4)


def test_a_picture_skips_a_block_whole_and_only_in_training(tiny_siglip):
    [block, _], x = blocks_of(bcn_keras.load_backbone(tiny_siglip)), normal(1, 16, 16).repeat(40, 0)
    skipped, change = StochasticDepthBlock(block, 0.5, seed=0), (block(x) - x)[0]
    np.testing.assert_allclose(skipped(x), x + change, atol=1e-5)
    gains = np.sum((skipped(x, training=True) - x) * change, axis=(1, 2)) / np.sum(change**2)
    assert set(gains.round(3)) == {0, 2}


def test_each_block_has_a_share_of_the_rate_above_it(tiny_siglip):
    backbone = bcn_keras.load_backbone(tiny_siglip)
    rates = fine_tuning._layer_rate_shares(Classifier.build(backbone, Average(), 2), 0.5)
    layers = map(backbone.get_layer("trunk").get_layer, ("embedding", "block_0", "block_1", "norm"))
    assert [rates[id(layer.weights[0])] for layer in layers] == [0.125, 0.25, 0.5, 1]


def test_rates_and_the_running_average():
    slow, fast = (keras.Variable(np.zeros(1, "f")) for _ in range(2))
    spec = FullStage(learning_rate=1.0, momentum=0, weight_decay=0, average_decay=0.3)
    optimizer, average = build_optimizer(spec, 10**6, 1, {id(slow): 0.5}), 0
    for done in range(8):
        optimizer.apply([-np.ones(1, "f")] * 2, [slow, fast])
        decay = min(0.3, done / (done + 9))
        average = decay * average + (1 - decay) * (done + 1)
    optimizer.take_averages()
    np.testing.assert_allclose([slow[0], fast[0]], [average / 2, average], rtol=1e-5)


@pytest.mark.parametrize(("mixup", "cutmix"), [(1.0, 0.0), (0.0, 1.0), (0.8, 1.0)])
def test_pictures_and_labels_are_mixed_alike_in_any_pass(mixup, cutmix):
    mixer = Mixer.drawn(FullStage(mixup=mixup, cutmix=cutmix), steps=400, side=16, seed=0)
    pixels = np.broadcast_to(np.eye(5, dtype="f")[:, None, None], (5, 16, 16, 5))
    were_cut = []
    for step in range(20):
        mixed, targets = map(np.array, mixer.mix(step, pixels, np.arange(5), 5))
        np.testing.assert_allclose(mixed.mean(axis=(1, 2)), targets, atol=1e-5)
        assert (targets[0, 0] + targets[0, 1], targets[4, 4]) == pytest.approx((1, 1))
        np.testing.assert_array_equal(
            mixer.mix(step, pixels[2:4], np.arange(2, 4), 5)[0], mixed[2:4]
        )
        were_cut.append(set(mixed.ravel()) == {0, 1})
    assert set(were_cut) == {kind for kind, alpha in ((False, mixup), (True, cutmix)) if alpha}
    # The lesser of U and 1 − U has the mean 1/4.
    shares = mixer.opacities * mixer.windows[:, 2:].prod(axis=1) / 16**2
    assert shares.mean() == pytest.approx(0.25, abs=0.03)


MODERN = {"epochs": 2, "layer_decay": 0.7, "stochastic_depth": 0.3, "mixup": 0.4}
MODERN |= {"cutmix": 1.0, "random_erasing": 0.25, "label_smoothing": 0.1, "average_decay": 0.9}


@pytest.mark.parametrize(
    "flags", [MODERN, {"adapter_rank": 2, "adapter_epochs": 2}], ids=["modern", "adapters"]
)
def test_it_learns_and_resumes_to_the_same_plain_model(
    train, tiny_siglip, tmp_path, monkeypatch, flags
):
    flags = flags | {"backbone": tiny_siglip, "head": "token", "start": "ridge", "l2": 0.1}
    flags |= {"checkpoint_minutes": 0, "val_fraction": 0.2 if "epochs" in flags else 0.0}
    whole, save = bcn_keras.open_run(train(tmp_path / "whole", **flags)), Checkpointer.save

    def save_and_stop(checkpointer, stage, step, state):
        save(checkpointer, stage, step, state)
        if step == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpointer, "save", save_and_stop)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "cut", **flags)
    resumed = bcn_keras.load_model(train(tmp_path / "cut", **flags))
    np.testing.assert_allclose(resumed(PIXELS), whole.model(PIXELS), atol=1e-4)
    assert whole.metrics["top1"] > 0.9
    before, after = bcn_keras.load_backbone(tiny_siglip), resumed.get_layer("backbone")
    changed = {
        new.name
        for old, new in zip(before.weights, after.weights, strict=True)
        if np.any(old.numpy() != new.numpy())
    }
    assert changed == {"kernel"} if "adapter_rank" in flags else changed > {"kernel", "bias"}


@pytest.mark.parametrize(
    ("pictures", "mended", "wins"),
    [(200, 30, True), (200, 0, False), (20, 2, False), (20_000, 60, False)],
    ids=["clear", "no gain", "within the noise", "significant but too small"],
)
def test_adapters_need_a_lead_that_is_both_clear_and_worthwhile(pictures, mended, wins):
    labels = np.arange(pictures) % 2

    def answers(wrong):
        chosen = np.where(np.arange(pictures) < wrong, 1 - labels, labels)
        return HeldOut(np.eye(2)[chosen], labels, np.full(pictures, 1 / pictures))

    assert adapters_win(answers(pictures // 4 - mended), answers(pictures // 4)) == wins


def test_adapters_that_beat_the_probe_are_kept(train, one_patch_backbone, tmp_path, caplog):
    """Each class is a pattern or its negative, which a linear head can hardly learn."""
    data, patterns = tmp_path / "photos", normal(2, 4, 4, 3)
    draw_mosaics(data, patterns, 100, noise=1.0, seed=0)
    for file in draw_mosaics(tmp_path / "negatives", -patterns, 100, noise=1.0, seed=1).glob("*/*"):
        file.rename(data / file.parent.name / f"negative_{file.name}")
    flags = {
        "data": data,
        "backbone": one_patch_backbone,
        "head": "average",
        "augmentation": "none",
    }
    flags |= {"adapter_rank": 4, "adapter_epochs": 5, "optimizer": "adamw", "learning_rate": 0.01}
    with caplog.at_level("INFO", "bcn_keras"):
        run = bcn_keras.open_run(train(tmp_path / "run", val_fraction=0.3, **flags))
    assert "They are kept" in caplog.text
    assert (run.record.flags["adapter_rank"], run.record.calibrated_on) == (4, "val")
    assert run.metrics["top1"] > 0.9


def test_adapters_that_do_not_beat_the_probe_are_dropped(train, tiny_siglip, tmp_path):
    flags = {"backbone": tiny_siglip, "head": "token", "l2": 0.1}
    probed = bcn_keras.load_model(train(tmp_path / "probe", **flags))
    run = train(
        tmp_path / "run",
        adapter_rank=2,
        adapter_epochs=1,
        optimizer="adamw",
        learning_rate=0.3,
        **flags,
    )
    assert read_json(run / "run.json")["flags"]["adapter_rank"] == 0
    np.testing.assert_allclose(bcn_keras.load_model(run)(PIXELS), probed(PIXELS), atol=1e-4)


def test_adapters_must_beat_the_head_that_the_job_would_have_without_them(
    train, tiny_siglip, tmp_path, monkeypatch
):
    searched, search_heads = [], solving.search_heads

    def watched(recipe, examples, workers):
        searched.append((bool(recipe.adapters), len(examples.labels)))
        return search_heads(recipe, examples, workers)

    monkeypatch.setattr(solving, "search_heads", watched)
    wide = tmp_path / "photos"
    for file in draw_classes(wide, {"blue": 20, "green": 12, "red": 8}).rglob("*.jpg"):
        Image.open(file).resize((64, 32)).save(file)
    flags = {"data": wide, "backbone": tiny_siglip, "recipe": "auto", "head": "token"}
    plain = read_json(train(tmp_path / "plain", **flags) / "run.json")
    searched.clear()
    idle = {"adapter_rank": 2, "adapter_epochs": 1, "learning_rate": 0}
    dropped = read_json(train(tmp_path / "dropped", **flags, **idle) / "run.json")
    assert dropped["race"] == plain["race"] != []
    assert dropped["search"] == plain["search"]
    [start] = {size for has_adapters, size in searched if has_adapters}
    assert start < 40
    assert (False, start) in searched


def test_a_run_with_adapters_repeats_from_its_flags(train, tiny_siglip, tmp_path):
    flags = {"backbone": tiny_siglip, "head": "token", "start": "ridge", "adapter_epochs": 1}
    flags["val_fraction"] = 0.0  # With nothing to compare on, adapters are kept.
    first = train(tmp_path / "first", adapter_rank=2, **flags)
    stored = bcn_keras.open_run(first).record.flags
    assert (stored["adapter_rank"], stored["loss"]) == (2, "logit_adjusted")
    names = [line[2:].split("=")[0] for line in (first / "run.flags").read_text().splitlines()]
    again = train(tmp_path / "again", **{name: stored[name] for name in names})
    np.testing.assert_allclose(
        *(bcn_keras.load_model(x)(PIXELS) for x in (first, again)), atol=1e-3
    )


def test_after_adapters_only_the_tuned_backbone_runs_again(
    train, tiny_dinov2, tiny_siglip, tmp_path, empty_cache
):
    flags = {"backbone": tiny_dinov2, "second_backbone": tiny_siglip, "head": "token", "l2": 0.5}
    flags["val_fraction"] = 0.0  # With nothing to compare on, adapters are kept.
    run = bcn_keras.open_run(train(tmp_path / "run", adapter_rank=2, adapter_epochs=1, **flags))
    pictures = sorted(map(len, cached_features(empty_cache, "token")))
    assert pictures[-3:] == [len(run.dataset().split("train")), *[len(run.dataset())] * 2]
    rows = read_csv(run.folder / "predictions.csv")
    shutil.rmtree(empty_cache)
    afresh = [each.scores[0] for each in run.predict([row["path"] for row in rows])]
    np.testing.assert_allclose([float(row["score"]) for row in rows], afresh, atol=1e-4)
