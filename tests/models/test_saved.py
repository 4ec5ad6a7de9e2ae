"""Weights that go between a user's script and the commands."""

import keras
import numpy as np
import pytest

import bcn_keras
from tests.helpers import normal

PIXELS = 128 + 50 * normal(2, 32, 32, 3)


def tuned(name):
    backbone = bcn_keras.load_backbone(name, 32, "none")
    for seed, weight in enumerate(backbone.trainable_weights):
        weight.assign(weight + 0.02 * normal(*weight.shape, seed=seed))
    return backbone


@pytest.mark.parametrize("name", ["tiny_resnet", "tiny_dinov2", "tiny_siglip", "keras_cv:resnet18"])
def test_a_saved_backbone_loads_alone_or_from_inside_a_model(name, request, tmp_path):
    name = name if ":" in name else request.getfixturevalue(name)
    backbone, pixels = tuned(name), keras.Input((32, 32, 3))
    backbone.save_weights(tmp_path / "alone.weights.h5")
    keras.Model(pixels, keras.layers.Dense(2)(backbone(pixels)["mean"])).save(tmp_path / "in.keras")
    for file in tmp_path.iterdir():
        loaded = bcn_keras.load_backbone(name, 32, file)
        np.testing.assert_array_equal(loaded(PIXELS)["map"], backbone(PIXELS)["map"])


def test_they_go_into_a_run_and_out_again(train, tiny_dinov2, tiny_resnet, tmp_path):
    (backbone := tuned(tiny_dinov2)).save(file := tmp_path / "backbone.keras")
    run = train(tmp_path / "run", backbone=tiny_dinov2, weights=file, head="token")
    again = bcn_keras.load_backbone(tiny_dinov2, 32, run / "model.keras")
    np.testing.assert_array_equal(again(PIXELS)["token"], backbone(PIXELS)["token"])
    larger = bcn_keras.load_backbone(tiny_dinov2, 48, file).get_weights()
    assert [x.shape for x in larger[:2]] == [(8, 8, 3, 16), (36, 16)]
    np.testing.assert_array_equal(larger[-1], backbone.get_weights()[-1])
    with pytest.raises(bcn_keras.UserError, match="holds another backbone"):
        bcn_keras.load_backbone(tiny_resnet, 32, file)
