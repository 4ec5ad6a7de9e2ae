import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bcn_keras.layers import LowRankBilinear, co_decompose
from bcn_keras.ops.decomposition import psnr
from bcn_keras.ops.low_rank import classifier_norms
from tests.helpers import normal, to_numpy


@given(st.integers(1, 6), st.integers(0, 99))
def test_full_rank_gives_the_full_bilinear_scores(channels, seed):
    classifiers, maps = normal(3, channels, channels, seed=seed), normal(2, 5, channels)
    projection, factors = co_decompose(classifiers, 2 * channels, channels)
    layer = LowRankBilinear(3, 2 * channels, channels)
    layer.build(maps.shape)
    layer.set_weights([projection, factors, np.zeros(3)])
    expected = np.einsum("bnc,kcd,bnd->bk", maps, classifiers, maps)
    np.testing.assert_allclose(to_numpy(layer(maps)), expected, atol=1e-4)
    symmetric = (classifiers + classifiers.transpose(0, 2, 1)) / 2
    norms = np.linalg.norm(symmetric, axis=(1, 2))
    np.testing.assert_allclose(classifier_norms(projection, factors), norms, rtol=1e-4)


def test_it_keeps_the_extreme_eigenpairs_and_reports_their_psnr():
    classifiers = np.diag([1.0, 4, -9, -2])[None]
    projection, factors = co_decompose(classifiers, rank=2, reduced_dim=2)
    np.testing.assert_allclose(
        abs(projection @ factors[0]).T, [[0, 2, 0, 0], [0, 0, 3, 0]], atol=1e-9
    )
    assert psnr(classifiers, projection, factors) == pytest.approx(10 * np.log10(81 / (5 / 16)))


def test_fidelity_rises_with_rank_and_dimension():
    classifiers = normal(5, 12, 12)
    sizes = [(2, 4), (2, 12), (6, 12), (12, 12)]
    fidelity = [psnr(classifiers, *co_decompose(classifiers, *size)) for size in sizes]
    assert np.all(np.diff(fidelity) > 0)


@pytest.mark.parametrize(("rank", "dim"), [(3, 2), (0, 2), (2, 5)])
def test_bad_sizes_are_refused(rank, dim):
    with pytest.raises(ValueError, match="rank"):
        co_decompose(normal(2, 4, 4), rank, dim)
