"""The parts of the CIFAR-LT recipes, and their whole way on a miniature."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import bcn_keras
from bcn_keras.cli import flags
from bcn_keras.training.recipe.options import TrainOptions
from experiments import cifar
from tests.helpers import ROOT, normal, read_csv


def test_resnet32_is_the_published_network():
    backbone = bcn_keras.load_backbone("resnet32")
    assert sum(np.prod(weight.shape) for weight in backbone.trainable_weights) == 463_504
    assert backbone.output["map"].shape == (None, 8, 8, 64)

    # With its blocks silenced, only the shortcuts are left.
    trunk, pixels = backbone.get_layer("trunk"), normal(2, 32, 32, 3)
    for layer in trunk.layers:
        if layer.name.endswith(".bn2"):
            layer.gamma.assign(np.zeros(layer.gamma.shape))
    stem = np.maximum(trunk.get_layer("bn1")(trunk.get_layer("conv1")(pixels)), 0)
    expected = np.pad(stem[:, ::4, ::4], [(0, 0), (0, 0), (0, 0), (24, 24)])
    np.testing.assert_allclose(trunk(pixels)[0], expected, atol=1e-6)


def run_recipe(name, photos, *more):
    given = [f"--flagfile={ROOT}/experiments/variants/cifar10_lt_{name}.flags", f"--data={photos}"]
    return bcn_keras.fit(**flags.parse(TrainOptions, [*given, "--imbalance_ratio=6", *more]))


def test_the_corrections_start_from_the_finished_run_and_train_no_backbone(
    photos, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    plain = run_recipe("ce", photos, "--epochs=2", "--batch_size=8")
    prior = run_recipe("prior", photos)
    retrained = run_recipe("crt", photos, "--rebalance_epochs=1", "--batch_size=8")
    counts = plain.record.class_counts
    assert counts == [24, 9, 4]

    pixels = 128 + 50 * normal(2, 32, 32, 3)
    shift = prior.model(pixels) - plain.model(pixels)
    np.testing.assert_allclose(shift - shift[:, :1], [np.log(24 / np.array(counts))] * 2, atol=1e-3)
    before, after = (run.model.get_layer("backbone").weights for run in (plain, retrained))
    pairs = zip(before, after, strict=True)
    changed = {old.name for old, new in pairs if not np.array_equal(old, new)}
    assert changed == {"moving_mean", "moving_variance"}
    assert not np.allclose(retrained.model(pixels), plain.model(pixels))
    assert len(read_csv(retrained.folder / "predictions.csv")) == plain.metrics["num_images"]
    assert plain.export(format="onnx").exists()


def test_with_nothing_to_correct_there_is_nothing_to_train(finished_run, photos, tmp_path):
    with pytest.raises(bcn_keras.UserError, match="nothing to train"):
        bcn_keras.fit(photos, tmp_path, init_from=finished_run, recipe="none", epochs=0)


def test_the_table_scores_the_whole_test_split_and_goes_on_where_it_was(photos, tmp_path, capsys):
    data = shutil.copytree(photos, tmp_path / "data")
    shutil.copy(data / "train/blue/0.jpg", data / "test/blue/seen.jpg")
    short = [f"--data={data}", "--imbalance_ratio=1", "--epochs=3", "--score_every=2"]
    run = run_recipe("ce", data, *short, f"--workdir={tmp_path}/cifar10_lt_ce")
    assert ["test_top1" in epoch for epoch in run.record.history] == [False, True, True]
    assert run.metrics["left_out"]["seen_in_training"] == 1

    answers = run.predict(data / "test")
    top1 = np.mean([answer.label == Path(answer.path).parent.name for answer in answers])
    assert run.metrics["top1_with_seen"] == pytest.approx(top1)
    cifar.main(str(tmp_path), "ce", "--data=nowhere")
    assert f" {100 * top1:.1f} " in capsys.readouterr().out
