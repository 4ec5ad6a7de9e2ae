"""Milliseconds of the papers' layers, on the back end that `KERAS_BACKEND` names.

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
from experiments.benchmarks.timing import seconds_per_call, serve

# Batch, locations, channels, classes: the poster's size and iNaturalist's.
SHAPES = ((16, 784, 512, 200), (1, 784, 512, 200), (16, 49, 2048, 8142), (1, 49, 2048, 8142))
ORDERS = ("auto", "I", "II", "III")
BCN_SHAPE = (512, 8142)


def _time(
    function: Callable[[Tensor], Tensor], shape: tuple[int, ...], gradient: bool = False
) -> float:
    compiled: Any
    if keras.backend.backend() == "jax":
        import jax

        compiled = jax.jit(jax.grad(function) if gradient else function)
    else:
        import tensorflow as tf

        traced = (lambda x: tf.gradients(function(x), x)[0]) if gradient else function
        compiled = tf.function(traced, autograph=False)
    x = keras.random.normal(shape, seed=0)
    # Reading one number waits for the device to finish.
    return 1000 * seconds_per_call(lambda: float(compiled(x)[0, 0]), budget=0.5)


def _low_rank(shape: tuple[int, ...]) -> dict[str, float]:
    *inputs, classes = shape
    layers = {order: LowRankBilinear(classes, order=order) for order in ORDERS}
    if classes * inputs[-1] ** 2 < 2**28:
        layers["full"] = keras.Sequential([BilinearPooling(), keras.layers.Dense(classes)])
    for layer in layers.values():
        layer.build(tuple(inputs))
    return {f"{shape} {name}": _time(layer, tuple(inputs)) for name, layer in layers.items()}


def milliseconds() -> dict[str, float]:
    weights = ops.convert_to_tensor(np.linspace(0.5, 2, BCN_SHAPE[1]), "float32")

    def trace(logits: Tensor) -> Tensor:
        return batch_confusion(ops.softmax(logits), weights)

    def literal(logits: Tensor) -> Tensor:
        weighted = ops.softmax(logits) * weights
        product = ops.matmul(weighted, ops.transpose(weighted))
        return ops.sum(ops.linalg.svd(product, full_matrices=False, compute_uv=False))

    figures = {f"BCN {f.__name__}": _time(f, BCN_SHAPE, gradient=True) for f in (trace, literal)}
    for shape in SHAPES:
        figures |= _low_rank(shape)
    return figures


if __name__ == "__main__":
    serve(milliseconds)
