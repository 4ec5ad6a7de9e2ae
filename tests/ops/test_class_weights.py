import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bcn_keras.layers import count_classes
from bcn_keras.ops.class_weights import adaptive_weights


def test_equation_5_by_hand():
    # μ = 4 and σ = 3.
    expected = [(np.log(2) / np.log(5)) ** 3**0.5, (np.log(8) / np.log(5)) ** 3**0.5]
    np.testing.assert_allclose(adaptive_weights([1, 7], tau=0.5), expected)


def test_power_weighting_by_hand():
    np.testing.assert_allclose(
        adaptive_weights([2, 6, 16], weighting="power") ** 2, [0.25, 0.75, 2]
    )


@given(st.integers(1, 10**6), st.floats(0, 2), st.sampled_from(["log", "power"]))
def test_a_balanced_set_gives_ones(count, tau, weighting):
    np.testing.assert_allclose(adaptive_weights([count] * 7, tau, weighting), 1)


@given(st.lists(st.integers(1, 1000), min_size=2, max_size=30), st.sampled_from(["log", "power"]))
def test_weights_rise_with_the_count(counts, weighting):
    assert np.all(np.diff(adaptive_weights(sorted(counts), weighting=weighting)) >= 0)


def test_a_tau_that_explodes_is_refused_by_name():
    with pytest.raises(ValueError, match="tau"):
        adaptive_weights(np.geomspace(1000, 2, 8142).round(), tau=1)


@pytest.mark.parametrize("counts", [[], [0, 0], [3, -1], [[1, 2]], [1, np.nan]])
def test_bad_counts_are_refused(counts):
    with pytest.raises(ValueError, match="class_counts"):
        adaptive_weights(counts)


@pytest.mark.parametrize(
    "labels", [[0, 2, 0], [[0], [2], [0]], [0.0, 2.0, 0.0], np.eye(4)[[0, 2, 0]]]
)
def test_counts_from_labels(labels):
    assert count_classes(labels, num_classes=4).tolist() == [2, 0, 1, 0]


@pytest.mark.parametrize("labels", [[0, -1], [0, 4], [0.5], ["cat"]])
def test_bad_labels_are_refused(labels):
    with pytest.raises(ValueError, match="whole numbers"):
        count_classes(labels, num_classes=4)


@pytest.mark.parametrize("batch_size", [None, 1, 3])
@pytest.mark.parametrize("labels", [np.array([0, 2, 0, 1]), np.eye(3, dtype="f")[[0, 2, 0, 1]]])
def test_counts_from_a_dataset(labels, batch_size):
    tf = pytest.importorskip("tensorflow")
    dataset = tf.data.Dataset.from_tensor_slices((np.zeros((4, 2)), labels))
    assert count_classes(dataset.batch(batch_size) if batch_size else dataset).tolist() == [2, 1, 1]
    dicts = dataset.map(lambda image, label: {"image": image, "label": label})
    assert count_classes(dicts.batch(batch_size) if batch_size else dicts).tolist() == [2, 1, 1]
    with pytest.raises(ValueError, match="forever"):
        count_classes(dataset.repeat())
