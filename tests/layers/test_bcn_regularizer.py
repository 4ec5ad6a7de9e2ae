from collections import Counter

import keras
import numpy as np
import pytest
import scipy.special
from hypothesis import given
from hypothesis import strategies as st

from bcn_keras.layers import BCNRegularizer
from tests.helpers import gradient, normal, to_numpy

COUNTS = np.array([200, 40, 9, 3, 1])
A = (np.log(COUNTS + 1) / np.log(COUNTS.mean() + 1)) ** (COUNTS.std() ** 0.1)


def literal(logits, diagonal, norm="trace"):
    """The paper's own matrices: P has a column for each picture."""
    weighted = np.diag(diagonal) @ scipy.special.softmax(logits.astype(float), axis=1).T
    matrix = weighted.T @ weighted if norm == "trace" else weighted
    return np.linalg.svd(matrix, compute_uv=False).sum() / len(logits)


def added_loss(layer, logits):
    layer(logits, training=True)
    [loss] = layer.losses
    return float(loss)


@given(st.integers(1, 9), st.floats(0.1, 20), st.sampled_from(["trace", "nuclear"]))
def test_it_equals_the_literal_svd(batch, sharpness, norm):
    logits = sharpness * normal(batch, 5)
    loss = added_loss(BCNRegularizer(COUNTS, strength=3.0, norm=norm), logits)
    assert loss == pytest.approx(3 * literal(logits, A, norm), rel=1e-4)


@pytest.mark.parametrize(
    ("options", "diagonal"),
    [({}, np.ones(5)), ({"class_counts": COUNTS, "weighting": "power"}, (COUNTS / 50.6) ** 0.5)],
)
def test_other_weightings(options, diagonal):
    logits = normal(4, 5)
    loss = added_loss(BCNRegularizer(**options), logits)
    assert loss == pytest.approx(literal(logits, diagonal), rel=1e-5)


@pytest.mark.parametrize(("squared", "distance"), [(False, 0.5), (True, 0.25)])
def test_both_forms_of_the_eta_term(squared, distance):
    layer, logits = BCNRegularizer(COUNTS, 2.0, eta=3.0, squared_anchor=squared), normal(4, 5)
    layer.build(logits.shape)
    moved = A + np.array([0.3, 0, -0.4, 0, 0])
    layer.adaptive_weights.assign(moved)
    expected = 2 * (literal(logits, moved) + 3 * distance)
    assert added_loss(layer, logits) == pytest.approx(expected, rel=1e-5)


def test_the_anchor_has_no_gradient_at_the_start():
    layer, logits = BCNRegularizer(COUNTS), normal(4, 5)
    layer.build(logits.shape)

    def loss(weights):
        return layer.stateless_call([weights], [], logits, training=True, return_losses=True)[2][0]

    expected = 2 * A * np.mean(scipy.special.softmax(logits, axis=1) ** 2, axis=0)
    np.testing.assert_allclose(gradient(loss, A.astype("f")), expected, rtol=1e-4)


@pytest.mark.parametrize("logits", [np.zeros((4, 5)), np.eye(5)[[0, 0, 0]] * 200, normal(1, 5)])
def test_the_nuclear_norm_has_finite_gradients_at_low_rank(logits):
    layer = BCNRegularizer(COUNTS, norm="nuclear")

    def loss(x):
        layer(x, training=True)
        return layer.losses[0]

    layer.build(logits.shape)
    assert np.isfinite(gradient(loss, logits.astype("f"))).all()


def test_it_changes_no_logit_and_adds_nothing_outside_training():
    layer, logits = BCNRegularizer(COUNTS, learnable=False), normal(4, 5)
    np.testing.assert_array_equal(to_numpy(layer(logits, training=True)), logits)
    layer(logits)
    assert layer.losses == []
    assert layer.trainable_weights == []


def test_fit_counts_it_and_evaluate_does_not():
    logits, labels = normal(8, 5), np.arange(8) % 5
    model = keras.Sequential([keras.Input((5,)), BCNRegularizer(COUNTS)])
    model.compile(keras.optimizers.SGD(0.0), keras.losses.SparseCategoricalCrossentropy(True))
    trained = model.fit(logits, labels, verbose=0).history["loss"][0]
    assert trained - model.evaluate(logits, labels, verbose=0) == pytest.approx(
        literal(logits, A), rel=1e-4
    )


def test_counts_can_be_a_dict_or_a_counter():
    assert BCNRegularizer({1: 9, 0: 5}).class_counts == [5, 9]
    assert BCNRegularizer(Counter(np.array([2, 0, 2]))).class_counts == [1, 0, 2]
    with pytest.raises(ValueError, match=r"classes' numbers.*'wren'"):
        BCNRegularizer(Counter(["wren"]))


@pytest.mark.parametrize(
    "squash",
    [
        lambda x: keras.layers.Dense(3, activation="softmax")(x),
        lambda x: keras.layers.Softmax()(x),
        lambda x: keras.layers.Dropout(0.1)(keras.layers.Activation("softmax")(x)),
        lambda x: keras.ops.softmax(x),
        lambda x: keras.Sequential([keras.Input((3,)), keras.layers.Softmax()])(x),
    ],
)
def test_after_a_softmax_it_is_refused_when_the_model_is_built(squash):
    probabilities = squash(keras.Input((3,)))
    with pytest.raises(ValueError, match="follows a softmax"):
        BCNRegularizer()(probabilities)
    BCNRegularizer()(keras.layers.Dense(3)(probabilities))
    BCNRegularizer.from_config(BCNRegularizer().get_config())(probabilities)  # A stored one opens.


def test_so_it_is_in_a_sequential_model():
    with pytest.raises(ValueError, match="follows a softmax"):
        keras.Sequential([keras.Input((3,)), keras.layers.Softmax(), BCNRegularizer()])


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="Only there is it marked.")
def test_without_a_graph_it_is_refused_at_the_first_step():
    with pytest.raises(ValueError, match="follows a softmax"):
        BCNRegularizer()(keras.activations.softmax(normal(2, 3)), training=True)
