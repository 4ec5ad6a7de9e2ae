import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bcn_keras.layers import BilinearPooling, LowRankBilinear, RootNormalization
from bcn_keras.ops.low_rank import cheapest_order
from tests.helpers import normal, to_numpy


def random_layer(shape, *arguments, **options):
    layer = LowRankBilinear(*arguments, **options)
    layer.build(shape)
    layer.set_weights([normal(*w.shape, seed=i) for i, w in enumerate(layer.weights)])
    return layer


@pytest.mark.parametrize("order", ["auto", "I", "II", "III"])
@given(st.tuples(*[st.integers(1, 5)] * 4), st.integers(1, 6), st.integers(1, 3))
def test_every_order_gives_the_papers_score(order, shape, dim, half):
    layer, maps = random_layer(shape, 3, 2 * half, dim, order), normal(*shape, seed=9)
    projection, factors, bias = (w.astype(float) for w in layer.get_weights())
    expected = [
        [
            np.linalg.norm(v[:, :half].T @ projection.T @ x) ** 2
            - np.linalg.norm(v[:, half:].T @ projection.T @ x) ** 2
            + b
            for v, b in zip(factors, bias, strict=True)
        ]
        for x in maps.reshape(len(maps), -1, shape[-1]).transpose(0, 2, 1)
    ]
    np.testing.assert_allclose(to_numpy(layer(maps)), expected, atol=1e-4 * np.abs(expected).max())


def test_it_takes_maps_of_unknown_size():
    model = keras.Sequential(
        [keras.Input((None, None, 4)), RootNormalization(), LowRankBilinear(3)]
    )
    for side in (2, 3, 5):
        maps = normal(2, side, side, 4)
        np.testing.assert_allclose(model.predict(maps, verbose=0), to_numpy(model(maps)), atol=1e-5)


def test_the_penalty_equals_the_full_matrices():
    layer = random_layer((2, 3, 4), 3, 4, 5, penalty=0.2)
    layer(normal(2, 3, 4), training=True)
    halves = [(v[:, :2], v[:, 2:]) for v in layer.get_weights()[1].astype(float)]
    norms = [np.linalg.norm(m) ** 2 for p, n in halves for m in (p @ p.T, n @ n.T, p.T @ n)]
    assert float(layer.losses[0]) == pytest.approx(0.1 * sum(norms), rel=1e-5)


@pytest.mark.parametrize("in_batches", [False, True])
def test_adapt_takes_the_top_uncentred_directions(in_batches):
    maps = normal(6, 3, 3, 5) * [5, 1, 1, 3, 1] + [0, 0, 9, 0, 0]
    layer = LowRankBilinear(2, reduced_dim=3)
    layer.adapt(iter(np.split(maps, 3)) if in_batches else maps)
    directions = np.linalg.svd(maps.reshape(-1, 5))[2][:3]
    np.testing.assert_allclose(abs(directions @ layer.get_weights()[0]), np.eye(3), atol=1e-3)


def test_auto_follows_the_shapes():
    assert cheapest_order(batch=16, locations=784, classes=200, dim=100, rank=8) == "III"
    assert cheapest_order(batch=1, locations=784, classes=200, dim=100, rank=8) == "II"
    assert cheapest_order(batch=1, locations=49, classes=8142, dim=100, rank=8) == "I"


def test_the_posters_sizes():
    layer = LowRankBilinear(200)
    layer.build((None, 28, 28, 512))
    shapes = {weight.name: tuple(weight.shape) for weight in layer.weights}
    assert shapes == {"projection": (512, 100), "factors": (200, 100, 8), "bias": (200,)}
    assert round(4 * layer.count_params() / 2**20, 1) == 0.8
    assert 4 * 200 * BilinearPooling().compute_output_shape((1, 28, 28, 512))[1] / 2**20 == 200


def test_a_whitened_projection_spreads_the_energy_evenly():
    maps = normal(40, 3, 3, 6) * np.float32([9, 5, 3, 2, 1, 1])
    layer = LowRankBilinear(2, reduced_dim=4)
    layer.adapt(maps, whiten=True)
    local = maps.reshape(-1, 6)
    reduced = local @ to_numpy(layer.projection)
    expected = np.square(local).sum() / 4 * np.eye(4)
    np.testing.assert_allclose(reduced.T @ reduced, expected, atol=1e-3 * expected.max())
