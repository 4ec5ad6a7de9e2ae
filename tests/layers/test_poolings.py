"""Each pooling against its definition, written out in NumPy."""

import numpy as np
import pytest
import scipy.linalg
import scipy.special
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from bcn_keras import layers
from tests.helpers import normal, to_numpy

MAPS = normal(2, 4, 3, 6)
LOCAL = MAPS.reshape(2, 12, 6).astype(float)


def root_l2(x):
    root = np.sign(x) * np.sqrt(abs(x))
    return root / np.linalg.norm(root)


def check(layer, definition, atol=1e-4):
    """`definition` takes one picture's local features and the layer's weights."""
    actual = to_numpy(layer(MAPS))
    expected = [definition(x, *layer.get_weights()) for x in LOCAL]
    np.testing.assert_allclose(actual.reshape(np.shape(expected)), expected, atol=atol)


def test_root_normalization():
    check(layers.RootNormalization(), lambda x: 10 * root_l2(x))
    check(layers.RootNormalization(2.0, root=False), lambda x: 2 * x / np.linalg.norm(x))


@given(st.floats(1e-4, 1e4))
def test_root_normalization_ignores_scale(scale):
    layer = layers.RootNormalization()
    np.testing.assert_allclose(to_numpy(layer(scale * MAPS)), to_numpy(layer(MAPS)), atol=1e-4)


def test_bilinear():
    check(layers.BilinearPooling(False), lambda x: sum(np.outer(v, v) for v in x).ravel())
    check(layers.BilinearPooling(), lambda x: root_l2(sum(np.outer(v, v) for v in x).ravel()))


def test_random_maclaurin():
    def definition(x, signs):
        assert set(np.unique(signs)) == {-1, 1}
        return root_l2(sum((v @ signs[0]) * (v @ signs[1]) for v in x))

    check(layers.RandomMaclaurin(32), definition)


@pytest.mark.parametrize("dim", [8, 7])
def test_tensor_sketch_is_a_count_sketch_of_the_outer_product(dim):
    def definition(x, signs, hashes):
        buckets = np.add.outer(*hashes).astype(int) % dim
        return np.bincount(buckets.ravel(), (np.outer(*signs) * (x.T @ x)).ravel(), dim)

    check(layers.TensorSketch(dim, normalize=False), definition)


@pytest.mark.parametrize("sketch", [layers.RandomMaclaurin, layers.TensorSketch])
def test_sketches_approach_the_polynomial_kernel_as_d_grows(sketch):
    local = abs(normal(8, 5, 128))
    kernel = np.square(np.einsum("anc,bmc->abnm", local, local)).sum(axis=(2, 3))

    def error(dim):
        vectors = to_numpy(sketch(dim, normalize=False)(local))
        return np.mean(abs(vectors @ vectors.T - kernel) / kernel)

    errors = [np.mean([error(dim) for _ in range(8)]) for dim in (32, 512, 8192)]
    assert errors[0] > 1.5 * errors[1] > 2.25 * errors[2]
    assert errors[2] < 0.08


def test_isqrt_covariance_takes_five_newton_schulz_steps():
    def definition(x, projection):
        covariance = np.cov(x @ projection, rowvar=False, bias=True)
        y, z = covariance / covariance.trace(), np.eye(4)
        for _ in range(5):
            t = (3 * np.eye(4) - z @ y) / 2
            y, z = y @ t, t @ z
        return (y * covariance.trace() ** 0.5)[np.triu_indices(4)]

    check(layers.ISqrtCovariance(4), definition)


def test_isqrt_covariance_converges_to_the_root():
    def definition(x, projection):
        return scipy.linalg.sqrtm(np.cov(x @ projection, rowvar=False, bias=True))[
            np.triu_indices(4)
        ]

    check(layers.ISqrtCovariance(4, steps=12), definition)


def test_fisher_vector():
    def definition(x, priors, means, variances):
        deviations = (x[:, None] - means) / np.sqrt(variances)
        densities = scipy.stats.norm.logpdf(x[:, None], means, np.sqrt(variances)).sum(axis=2)
        shares = scipy.special.softmax(np.log(priors) + densities, axis=1)[..., None]
        first = (shares * deviations).mean(axis=0) / np.sqrt(priors)[:, None]
        second = (shares * (deviations**2 - 1)).mean(axis=0) / np.sqrt(2 * priors)[:, None]
        return root_l2(np.concatenate([first, second]).ravel())

    layer = layers.FisherVector(3)
    layer.adapt(normal(50, 4, 3, 6, seed=1))
    check(layer, definition, atol=1e-3)


def test_fisher_adapt_finds_the_clusters_and_floors_the_variance():
    maps = np.concatenate([normal(30, 10, 2) * [0.1, 0] + 5, normal(10, 10, 2) * [0.1, 0] - 5])
    layer = layers.FisherVector(2)
    layer.adapt(maps)
    priors, means, variances = layer.get_weights()
    np.testing.assert_allclose(sorted(priors), [0.25, 0.75], atol=0.01)
    np.testing.assert_allclose(sorted(means[:, 0]), [-5, 5], atol=0.05)
    np.testing.assert_allclose(variances[:, 1], 1e-4)


def test_fisher_adapt_fits_no_more_gaussians_than_the_features_can_settle():
    layer = layers.FisherVector(5)
    layer.adapt(np.concatenate([normal(30, 10, 2) + 5, normal(10, 10, 2) - 5]))
    priors, means, _ = layer.get_weights()
    assert len(np.unique(means, axis=0)) == 2
    assert (priors[means[:, 0] > 0].sum(), priors.sum()) == pytest.approx((0.75, 1), abs=0.01)

    wide = layers.FisherVector(5)
    wide.adapt(normal(90, 10, 150))
    assert len(np.unique(wide.get_weights()[1], axis=0)) == 3


def test_fisher_adapt_on_few_features_leaves_the_gaussians_wide_enough_for_new_ones():
    layer = layers.FisherVector(8)
    layer.adapt(np.maximum(normal(4, 6, 32), 0))
    _, means, variances = layer.get_weights()
    new = np.maximum(normal(100, 1, 32, seed=1), 0)
    assert np.mean((new - means) ** 2 / variances) < 3


@pytest.mark.parametrize("side", [4, 16])
def test_fully_connected(side):
    maps, layer = normal(2, side, side, 3), layers.FullyConnectedPooling(5)
    actual = to_numpy(layer(maps))
    k6, b6, k7, b7 = layer.get_weights()
    pooled = maps.reshape(2, side // 2, 2, side // 2, 2, 3).max(axis=(2, 4))
    windows = np.lib.stride_tricks.sliding_window_view(pooled, k6.shape[:2], axis=(1, 2))
    hidden = np.maximum(np.einsum("byxchw,hwcu->byxu", windows, k6) + b6, 0)
    np.testing.assert_allclose(
        actual, np.maximum(hidden @ k7[0, 0] + b7, 0).mean((1, 2)), atol=1e-4
    )


def test_cosine_classifier():
    vectors, layer = normal(4, 6), layers.CosineClassifier(3)
    actual = to_numpy(layer(vectors))
    cosines = 1 - scipy.spatial.distance.cdist(vectors, layer.get_weights()[0].T, "cosine")
    np.testing.assert_allclose(actual, 30 * cosines, atol=1e-4)
