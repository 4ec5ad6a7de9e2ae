"""Times the papers' layers, on the back end that `KERAS_BACKEND` names.

KERAS_BACKEND=jax python -m experiments.benchmarks.layers milliseconds
"""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from bcn_keras.layers import BilinearPooling, LowRankBilinear
from bcn_keras.ops import Tensor
from bcn_keras.ops.confusion import batch_confusion
from experiments.benchmarks.timing import run_workload, seconds_per_call

# Batch, locations, channels, classes: the poster's size and iNaturalist's.
SHAPES = ((16, 784, 512, 200), (1, 784, 512, 200), (16, 49, 2048, 8142), (1, 49, 2048, 8142))
ORDERS = ("auto", "I", "II", "III")
BCN_SHAPE = (512, 8142)  # Batch, classes.
MAX_FULL_BILINEAR_WEIGHTS = 2**28


def milliseconds() -> dict[str, float]:
    """Returns the milliseconds of BCN with its gradient, and of the bilinear layers' scoring."""
    figures = _time_bcn()
    for shape in SHAPES:
        figures |= _time_bilinear_layers(shape)
    return figures


def _time_bcn() -> dict[str, float]:
    """Times BCN as a trace, and as the SVD that the paper's formula literally asks for."""
    weights = ops.convert_to_tensor(np.linspace(0.5, 2, BCN_SHAPE[1]), "float32")

    def trace(logits: Tensor) -> Tensor:
        return batch_confusion(ops.softmax(logits), weights)

    def literal(logits: Tensor) -> Tensor:
        weighted = ops.softmax(logits) * weights
        product = ops.matmul(weighted, ops.transpose(weighted))
        return ops.sum(ops.linalg.svd(product, full_matrices=False, compute_uv=False))

    return {
        "BCN trace": _milliseconds_per_call(trace, BCN_SHAPE, gradient=True),
        "BCN literal": _milliseconds_per_call(literal, BCN_SHAPE, gradient=True),
    }


def _time_bilinear_layers(shape: tuple[int, ...]) -> dict[str, float]:
    """Times `LowRankBilinear` in each order, and full bilinear pooling where its weights fit."""
    batch, locations, channels, classes = shape
    input_shape = (batch, locations, channels)
    layers = {order: LowRankBilinear(classes, order=order) for order in ORDERS}
    if classes * channels**2 < MAX_FULL_BILINEAR_WEIGHTS:
        layers["full"] = keras.Sequential([BilinearPooling(), keras.layers.Dense(classes)])
    for layer in layers.values():
        layer.build(input_shape)
    return {
        f"{shape} {name}": _milliseconds_per_call(layer, input_shape)
        for name, layer in layers.items()
    }


def _milliseconds_per_call(
    function: Callable[[Tensor], Tensor], shape: tuple[int, ...], gradient: bool = False
) -> float:
    """Times a compiled function, or its `gradient`, on a random input of this shape."""
    compiled = _compile(function, gradient)
    inputs = keras.random.normal(shape, seed=0)
    # Reading one number waits for the device to finish.
    return 1000 * seconds_per_call(lambda: float(compiled(inputs)[0, 0]), min_seconds=0.5)


def _compile(function: Callable[[Tensor], Tensor], gradient: bool) -> Any:
    """Returns the function, or its `gradient`, compiled by Keras's back end."""
    if keras.backend.backend() == "jax":
        import jax

        return jax.jit(jax.grad(function) if gradient else function)

    import tensorflow as tf

    def differentiate(inputs: Tensor) -> Tensor:
        return tf.gradients(function(inputs), inputs)[0]

    return tf.function(differentiate if gradient else function, autograph=False)


if __name__ == "__main__":
    run_workload(milliseconds)
