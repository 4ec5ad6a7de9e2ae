"""What holds for each public layer."""

import keras
import numpy as np
import pytest

from bcn_keras import layers
from tests.helpers import gradient, normal, python, to_numpy

MAP, VECTOR = (5, 4, 6), (3,)
# A constructor, the input's shape and the output's.
CASES = {
    "BCNRegularizer": (lambda: layers.BCNRegularizer([30, 5, 1], 2.0, eta=0.5), VECTOR, VECTOR),
    "BilinearPooling": (layers.BilinearPooling, MAP, (36,)),
    "CosineClassifier": (lambda: layers.CosineClassifier(7), VECTOR, (7,)),
    "FisherVector": (lambda: layers.FisherVector(2), MAP, (24,)),
    "FullyConnectedPooling": (lambda: layers.FullyConnectedPooling(8), MAP, (8,)),
    "GatedASPP": (lambda: layers.GatedASPP(4, rates=(2, 6)), MAP, MAP),
    "ISqrtCovariance": (lambda: layers.ISqrtCovariance(4), MAP, (10,)),
    "LowRankBilinear": (lambda: layers.LowRankBilinear(7, 4, 5, penalty=0.1), MAP, (7,)),
    "RandomMaclaurin": (lambda: layers.RandomMaclaurin(16), MAP, (16,)),
    "RootNormalization": (layers.RootNormalization, MAP, MAP),
    "TensorSketch": (lambda: layers.TensorSketch(16), MAP, (16,)),
}
every_layer = pytest.mark.parametrize(("make", "shape", "out"), CASES.values(), ids=CASES)


@pytest.fixture(params=["mixed_float16", "mixed_bfloat16"])
def _mixed_precision(request):
    keras.config.set_dtype_policy(request.param)
    yield
    keras.config.set_dtype_policy("float32")


def test_the_cases_cover_the_public_layers():
    assert set(CASES) == {name for name in layers.__all__ if name[0].isupper()}


@every_layer
def test_shapes_and_a_training_step(make, shape, out):
    model = keras.Sequential([keras.Input(shape), keras.layers.Dense(shape[-1]), make()])
    assert model.output_shape == (None, *out)
    before = model.layers[0].get_weights()[0]
    model.compile(keras.optimizers.SGD(0.1), "mse")
    loss = model.train_on_batch(normal(4, *shape), normal(4, *out, seed=1))
    assert np.isfinite(loss)
    assert not np.allclose(model.layers[0].get_weights()[0], before)


@every_layer
@pytest.mark.parametrize("edge", ["zeros", "one dominates", "one picture"])
def test_finite_gradients_at_the_edges(make, shape, out, edge):
    x = {"zeros": np.zeros((2, *shape), "f"), "one picture": normal(1, *shape)}.get(edge)
    if x is None:
        x = normal(2, *shape)
        x[..., 0] = 1e4
    layer = make()
    layer(x)

    def total(x):
        return keras.ops.sum(layer(x, training=True)) + sum(layer.losses)

    assert np.isfinite(to_numpy(total(keras.ops.convert_to_tensor(x))))
    assert np.isfinite(gradient(total, x)).all()


@every_layer
@pytest.mark.usefixtures("_mixed_precision")
def test_mixed_precision(make, shape, out):
    layer = make()
    x = keras.ops.cast(300 * abs(normal(4, *shape)), keras.config.dtype_policy().compute_dtype)
    output = layer(x, training=True)
    assert all(
        np.isfinite(to_numpy(keras.ops.cast(t, "float32"))).all() for t in [output, *layer.losses]
    )
    assert all(keras.backend.standardize_dtype(loss.dtype) == "float32" for loss in layer.losses)

    keras.config.set_dtype_policy("float32")
    exact = make()
    exact.build(x.shape)
    exact.set_weights(layer.get_weights())
    tolerance = 1e-5
    if isinstance(layer, layers.GatedASPP):  # No head, so it computes in half precision.
        x, tolerance = x / 300, 0.05  # Large inputs shut the gate, and leave nothing to compare.
    actual, expected = (to_numpy(keras.ops.cast(each(x), "float32")) for each in (layer, exact))
    np.testing.assert_allclose(actual, expected, atol=tolerance * abs(expected).max())


def test_all_reload_in_a_fresh_process(tmp_path):
    inputs = {shape: keras.Input(shape) for shape in (MAP, VECTOR)}
    model = keras.Model(list(inputs.values()), [make()(inputs[s]) for make, s, _ in CASES.values()])
    model.save(tmp_path / "model.keras")
    x = [normal(2, *shape) for shape in inputs]
    np.savez(tmp_path / "x.npz", *x)
    script = """
import keras, numpy as np, bcn_keras.layers
model = keras.saving.load_model("model.keras")
np.savez("y.npz", *model(list(np.load("x.npz").values())))
model.save("again.keras")
"""
    python("-c", script, cwd=tmp_path)
    for actual, expected in zip(np.load(tmp_path / "y.npz").values(), model(x), strict=True):
        np.testing.assert_allclose(actual, to_numpy(expected), atol=1e-5)
    again = keras.saving.load_model(tmp_path / "again.keras")
    assert [x.get_config() for x in again.layers[2:]] == [x.get_config() for x in model.layers[2:]]


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: layers.LowRankBilinear(3, rank=3), "rank"),
        (lambda: layers.LowRankBilinear(3, order="IV"), "order"),
        (lambda: layers.LowRankBilinear(0), "num_classes"),
        (lambda: layers.BCNRegularizer(strength=-1), "strength"),
        (lambda: layers.BCNRegularizer(norm="spectral"), "norm"),
        (lambda: layers.BCNRegularizer([1, 2])(keras.Input((3,))), "class_counts"),
        (lambda: layers.GatedASPP(rates=(0,)), "rates"),
        (lambda: layers.TensorSketch(0), "output_dim"),
    ],
)
def test_errors_name_the_argument(make, named):
    with pytest.raises(ValueError, match=named):
        make()
