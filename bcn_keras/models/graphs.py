"""Other graphs for the same model: faster ones, and portable ones. None is stored in a run."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from bcn_keras.common.runtime import has_gpu
from bcn_keras.layers.low_rank_bilinear import LowRankBilinear
from bcn_keras.layers.tensor_sketch import TensorSketch
from bcn_keras.layers.transformer_block import TransformerBlock
from bcn_keras.ops import Shape, Tensor
from bcn_keras.ops.normalization import root_l2_normalize
from bcn_keras.ops.pooling import flatten_locations

MOST_EXPANDED = 2**24  # Weights.
CPU_INFO = Path("/proc/cpuinfo")

# Of a transformer. Rounding these would triple SigLIP 2's error, so they stay in float32.
SENSITIVE = ("embedding", "block_0")


def has_bfloat16() -> bool:
    """Whether the work runs on a CPU that Linux says can multiply in it. Others emulate it."""
    if has_gpu() or os.getenv("TF_ENABLE_ONEDNN_OPTS") != "1":
        return False
    return CPU_INFO.exists() and "avx512_bf16" in CPU_INFO.read_text()


def for_inference(model: keras.Model, precision: str = "float32") -> keras.Model:
    """With the weights as they are now, and each BatchNorm folded into the convolution before it.

    A transformer's blocks compute in `precision` if that is bfloat16. Only ONNX has int8.
    """
    convolutions: dict[int, tuple[Tensor, keras.Layer, Tensor]] = {}

    def call(layer: keras.Layer, x: Any, **kwargs: Any) -> Any:
        if isinstance(layer, TransformerBlock) and precision == "bfloat16":
            return _copied(layer, x.shape, dtype=precision)(x)
        if _is_channel_norm(layer) and id(x) in convolutions:
            _, convolution, source = convolutions[id(x)]
            return _FoldedConvolution(convolution, layer)(source)
        if type(layer) is not keras.layers.Conv2D:
            return layer(x, **kwargs)
        output = _FoldedConvolution(layer)(x) if layer.groups > 1 else layer(x, **kwargs)
        if layer.activation is keras.activations.linear:
            convolutions[id(output)] = (output, layer, x)  # Holding `output` keeps its id taken.
        return output

    return rewritten(model, call)


def for_training(model: keras.Model) -> keras.Model:
    """Runs each trainable BatchNorm as TensorFlow's one fused op, on the same weights."""

    def call(layer: keras.Layer, x: Any, **kwargs: Any) -> Any:
        if _is_channel_norm(layer) and layer.trainable and len(x.shape) == 4:
            return _FusedBatchNorm(layer)(x)
        return layer(x, **kwargs)

    return rewritten(model, call)


def for_converters(model: keras.Model) -> keras.Model:
    """From operators that ONNX and LiteRT have."""

    def call(layer: keras.Layer, x: Tensor, **kwargs: object) -> Tensor:
        return _GatheredSketch(layer)(x) if isinstance(layer, TensorSketch) else layer(x, **kwargs)

    return rewritten(for_inference(model), call)


def expanded(head: keras.Model) -> keras.Model:
    """Its low-rank classifiers are multiplied out, which ONNX Runtime does once, as it loads.

    That takes more memory, and is worth it where no backbone runs beside the head.
    """

    def call(layer: keras.Layer, x: Tensor, **kwargs: object) -> Tensor:
        is_low_rank = isinstance(layer, LowRankBilinear)
        if not is_low_rank or layer.num_classes * layer.reduced_dim**2 > MOST_EXPANDED:
            return layer(x, **kwargs)
        return _copied(layer, x.shape, order="III")(x)

    return rewritten(head, call)


def sensitive_kernels(model: keras.Model) -> list[keras.Variable]:
    nested = (sensitive_kernels(x) for x in model.layers if isinstance(x, keras.Function))
    own = (x.weights for x in model.layers if x.name in SENSITIVE)
    return [weight for each in (*own, *nested) for weight in each if weight.name == "kernel"]


def accompanied(batch: np.ndarray) -> np.ndarray:
    """Two pictures or more. Without AVX-512, oneDNN convolves a lone one 100 times as slowly."""
    return np.concatenate([batch, batch]) if len(batch) == 1 else batch


def for_lone_pictures(model: keras.Model) -> keras.Model:
    """Does what `accompanied` does, around each convolution, for a graph traced on one picture."""

    def call(layer: keras.Layer, x: Any, **kwargs: Any) -> Any:
        is_convolution = isinstance(layer, keras.layers.Conv2D | _FoldedConvolution)
        return _Accompanied(layer)(x) if is_convolution else layer(x, **kwargs)

    return rewritten(model, call)


def rewritten(model: keras.Model, call: Callable[..., Any]) -> keras.Model:
    """`model` with `call(layer, x)` in place of each `layer(x)`, in nested models too."""
    # Cached, so that a model that is called twice keeps one set of weights.
    descend = functools.cache(lambda inner: rewritten(inner, call))

    def call_or_descend(layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        if isinstance(layer, keras.Function):
            return descend(layer)(*args, **kwargs)
        return call(layer, *args, **kwargs) if len(args) == 1 else layer(*args, **kwargs)

    return keras.models.clone_model(
        model, clone_function=lambda layer: layer, call_function=call_or_descend
    )


def _copied(layer: keras.Layer, input_shape: Shape, **changes: str) -> keras.Layer:
    """With the same weights, and `changes` to its config."""
    copy = type(layer).from_config(layer.get_config() | changes)
    copy.build(input_shape)
    copy.set_weights(layer.get_weights())
    return copy


def _is_channel_norm(layer: keras.Layer) -> bool:
    is_norm = type(layer) is keras.layers.BatchNormalization
    return is_norm and layer.axis in (-1, 3) and layer.scale and layer.center


class _FoldedConvolution(keras.Layer):
    def __init__(self, convolution: keras.Layer, norm: keras.Layer | None = None) -> None:
        super().__init__(trainable=False, name=f"folded_{convolution.name}")
        kernel = convolution.kernel.numpy()
        bias = convolution.bias.numpy() if convolution.use_bias else np.zeros(kernel.shape[-1], "f")
        if norm:
            gamma, beta, mean, variance = norm.get_weights()
            gain = gamma / np.sqrt(variance + norm.epsilon)
            kernel, bias = kernel * gain, (bias - mean) * gain + beta
        self.kernel, self.bias = self._fixed("kernel", kernel), self._fixed("bias", bias)
        self.geometry = {
            "strides": list(convolution.strides),
            "padding": convolution.padding.upper(),
            "dilations": list(convolution.dilation_rate),
        }
        self.is_grouped, self.activation = convolution.groups > 1, convolution.activation
        # The bound method, not the layer, whose weights would be tracked as this one's.
        self.compute_output_shape = convolution.compute_output_shape

    def _fixed(self, name: str, value: np.ndarray) -> keras.Variable:
        return self.add_weight(value.shape, lambda *_, **__: value, trainable=False, name=name)

    def call(self, x: Tensor) -> Tensor:
        # Not Keras's convolution: for groups that needs XLA, which TF Serving lacks.
        convolved = tf.nn.conv2d(x, self.kernel, **self.geometry)
        if self.is_grouped:  # Without oneDNN, `bias_add` is fused into an op that has no groups.
            return self.activation(convolved + self.bias)
        return self.activation(tf.nn.bias_add(convolved, self.bias))


class _Accompanied(keras.Layer):
    def __init__(self, convolution: keras.Layer) -> None:
        super().__init__()
        self.convolution = convolution
        self.compute_output_shape = convolution.compute_output_shape
        self.built = True

    def call(self, x: Tensor) -> Tensor:
        if x.shape[0] == 1:
            return self.convolution(tf.concat([x, x], 0))[:1]
        return self.convolution(x)


class _FusedBatchNorm(keras.Layer):
    def __init__(self, norm: keras.Layer) -> None:
        super().__init__(dtype=norm.dtype_policy)
        self.norm = norm
        self.built = True

    def call(self, x: Tensor, training: bool | None = None) -> Tensor:
        norm = self.norm
        if not training:
            return norm(x, training=False)
        normalized, *statistics = tf.compat.v1.nn.fused_batch_norm(
            x, norm.gamma, norm.beta, epsilon=norm.epsilon
        )
        for moving, seen in zip((norm.moving_mean, norm.moving_variance), statistics, strict=True):
            moving.assign(norm.momentum * moving + (1 - norm.momentum) * seen)
        return normalized

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape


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
