"""The same model from operators that ONNX and LiteRT have."""

import keras
import numpy as np
from keras import ops

from bcn_keras.layers import TensorSketch
from bcn_keras.models.acceleration import for_inference, rewritten
from bcn_keras.ops import Shape, Tensor
from bcn_keras.ops.normalization import root_l2_normalize
from bcn_keras.ops.pooling import flatten_locations

# Of a transformer. Rounding these would triple SigLIP 2's error, so they stay in float32.
SENSITIVE = ("embedding", "block_0")


def sensitive_kernels(model: keras.Model) -> list[keras.Variable]:
    nested = (sensitive_kernels(x) for x in model.layers if isinstance(x, keras.Function))
    own = (x.weights for x in model.layers if x.name in SENSITIVE)
    return [weight for each in (*own, *nested) for weight in each if weight.name == "kernel"]


def for_converters(model: keras.Model) -> keras.Model:
    def call(layer: keras.Layer, x: Tensor, **kwargs: object) -> Tensor:
        return _GatheredSketch(layer)(x) if isinstance(layer, TensorSketch) else layer(x, **kwargs)

    return rewritten(for_inference(model), call)


class _GatheredSketch(keras.Layer):
    """Needs no Fourier transform: each bucket adds up the products of two channels that it gets."""

    def __init__(self, sketch: TensorSketch) -> None:
        super().__init__(name=f"gathered_{sketch.name}")
        self.normalize, self.signs = sketch.normalize, sketch.signs.numpy()
        buckets = np.add.outer(*sketch.hashes.numpy().astype(int)).ravel() % sketch.output_dim
        sizes = np.bincount(buckets, minlength=sketch.output_dim)
        # A shorter row is filled up with the place of a zero that follows the products.
        self.members = np.full((len(sizes), sizes.max()), len(buckets), np.int32)
        self.members[np.arange(sizes.max()) < sizes[:, None]] = np.argsort(buckets)
        self.built = True

    def call(self, maps: Tensor) -> Tensor:
        local = flatten_locations(maps)
        products = ops.matmul(ops.swapaxes(local * self.signs[0], 1, 2), local * self.signs[1])
        padded = ops.pad(ops.reshape(products, (-1, local.shape[-1] ** 2)), [(0, 0), (0, 1)])
        sketch = ops.sum(ops.take(padded, self.members, axis=1), axis=-1)
        return root_l2_normalize(sketch) if self.normalize else sketch

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], len(self.members))
