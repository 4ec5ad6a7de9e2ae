import keras
import numpy as np
import pytest
import scipy.special

from bcn_keras.layers import GatedASPP
from tests.helpers import normal, to_numpy


def conv_norm(x, weights, rate=1):
    kernel, gamma, beta, mean, variance = (next(weights) for _ in range(5))
    reach, (height, width) = rate * (len(kernel) // 2), x.shape[1:3]
    padded = np.pad(x, [(0, 0), (reach, reach), (reach, reach), (0, 0)])
    total = sum(
        padded[:, i * rate : i * rate + height, j * rate : j * rate + width] @ kernel[i, j]
        for i, j in np.ndindex(kernel.shape[:2])
    )
    return gamma * (total - mean) / np.sqrt(variance + 1e-5) + beta


def aspp(x, weights):
    branches = [conv_norm(x, weights, rate) for rate in (1, 2, 4, 6)]
    image = conv_norm(x.mean(axis=(1, 2), keepdims=True), weights)
    joined = np.concatenate([*branches, np.broadcast_to(image, branches[0].shape)], axis=-1)
    return conv_norm(np.maximum(joined, 0), weights)


@pytest.mark.parametrize("size", [(7, 7), (3, 9), (1, 1)])
@pytest.mark.parametrize("size_is_known", [True, False])
def test_it_equals_the_definition(size, size_is_known):
    layer, maps = GatedASPP(filters=4), normal(2, *size, 3)
    layer.build((None, None, None, 3))
    for seed, weight in enumerate(layer.weights):
        value = 0.5 * normal(*weight.shape, seed=seed)
        weight.assign(1 + abs(value) if "variance" in weight.name else value)
    if size_is_known:
        actual = to_numpy(layer(maps))
    else:
        tf = pytest.importorskip("tensorflow")
        actual = tf.function(layer, [tf.TensorSpec((None, None, None, 3))], autograph=False)(maps)
    weights = iter(layer.get_weights())
    expected = np.maximum(aspp(maps, weights), 0) * scipy.special.expit(aspp(maps, weights))
    assert next(weights, None) is None  # Two whole streams, which share nothing.
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_its_size_on_resnet_50():
    layer = GatedASPP()
    layer(keras.Input((14, 14, 2048)))
    assert round(layer.count_params() / 1e6) == 36
