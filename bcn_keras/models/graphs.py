"""Rewrites of a model's graph that run faster or convert better. None is stored in a run."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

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

MAX_EXPANDED_WEIGHTS = 2**24
CPU_INFO = Path("/proc/cpuinfo")

# A transformer's layers that are never rounded to int8, which would triple SigLIP 2's error.
SENSITIVE_LAYERS = ("embedding", "block_0")


def has_bfloat16() -> bool:
    """Returns whether the work runs on a CPU that, by Linux's word, multiplies in bfloat16.

    Other CPUs only emulate it.
    """
    if has_gpu() or os.getenv("TF_ENABLE_ONEDNN_OPTS") != "1":
        return False
    return CPU_INFO.exists() and "avx512_bf16" in CPU_INFO.read_text()


class _ConvolutionCall(NamedTuple):
    """A call of a convolution that a later BatchNorm may be folded into.

    It holds the `output` so that no other tensor can take its `id`.
    """

    layer: keras.Layer
    source: Tensor
    output: Tensor


def for_inference(model: keras.Model, dtype: str = "float32") -> keras.Model:
    """Returns the model with each BatchNorm folded into the convolution before it.

    The rewritten layers copy their weights, so they do not follow any later training.

    Args:
        model: A Functional model.
        dtype: The dtype asked for. A transformer's blocks compute in it if it is bfloat16.
            Any other changes nothing here, since only ONNX has int8.
    """
    convolutions: dict[int, _ConvolutionCall] = {}  # By the id of the output.

    def call(layer: keras.Layer, x: Any, **kwargs: Any) -> Any:
        if isinstance(layer, TransformerBlock) and dtype == "bfloat16":
            return _copy_layer(layer, x.shape, dtype=dtype)(x)
        if _is_channel_norm(layer) and id(x) in convolutions:
            convolution = convolutions[id(x)]
            return _FoldedConvolution(convolution.layer, norm=layer)(convolution.source)
        if type(layer) is not keras.layers.Conv2D:
            return layer(x, **kwargs)
        output = _FoldedConvolution(layer)(x) if layer.groups > 1 else layer(x, **kwargs)
        if layer.activation is keras.activations.linear:
            convolutions[id(output)] = _ConvolutionCall(layer, source=x, output=output)
        return output

    return rewrite_layer_calls(model, call)


def for_training(model: keras.Model) -> keras.Model:
    """Returns the model with each trainable BatchNorm as one fused op, on the same weights."""

    def call(layer: keras.Layer, x: Any, **kwargs: Any) -> Any:
        if _is_channel_norm(layer) and layer.trainable and len(x.shape) == 4:
            return _FusedBatchNorm(layer)(x)
        return layer(x, **kwargs)

    return rewrite_layer_calls(model, call)


def for_converters(model: keras.Model) -> keras.Model:
    """Returns the model for inference, made of operators that ONNX and LiteRT have."""

    def call(layer: keras.Layer, x: Tensor, **kwargs: object) -> Tensor:
        return _GatheredSketch(layer)(x) if isinstance(layer, TensorSketch) else layer(x, **kwargs)

    return rewrite_layer_calls(for_inference(model), call)


def expand_low_rank_layers(head: keras.Model) -> keras.Model:
    """Returns the head with its low-rank classifiers multiplied out to full matrices.

    ONNX Runtime computes those once, as it loads. That takes more memory, and is worth it where no
    backbone runs beside the head.
    """

    def call(layer: keras.Layer, x: Tensor, **kwargs: object) -> Tensor:
        is_low_rank = isinstance(layer, LowRankBilinear)
        if not is_low_rank or layer.num_classes * layer.reduced_dim**2 > MAX_EXPANDED_WEIGHTS:
            return layer(x, **kwargs)
        return _copy_layer(layer, x.shape, order="III")(x)

    return rewrite_layer_calls(head, call)


def sensitive_kernels(model: keras.Model) -> list[keras.Variable]:
    """Returns the kernels of the `SENSITIVE_LAYERS`, those of nested models included."""
    kernels = []
    for layer in model.layers:
        if layer.name in SENSITIVE_LAYERS:
            kernels += [weight for weight in layer.weights if weight.name == "kernel"]
    for layer in model.layers:
        if isinstance(layer, keras.Function):
            kernels += sensitive_kernels(layer)
    return kernels


def repeat_lone_picture(batch: np.ndarray) -> np.ndarray:
    """Returns the batch, with its picture repeated if it has only one.

    Without AVX-512, oneDNN convolves a lone picture 100 times as slowly.
    """
    return np.concatenate([batch, batch]) if len(batch) == 1 else batch


def for_lone_pictures(model: keras.Model) -> keras.Model:
    """Returns the model with what `repeat_lone_picture` does built in around each convolution.

    It takes effect in a graph that is traced on a batch of one picture.
    """

    def call(layer: keras.Layer, x: Any, **kwargs: Any) -> Any:
        is_convolution = isinstance(layer, keras.layers.Conv2D | _FoldedConvolution)
        return _Accompanied(layer)(x) if is_convolution else layer(x, **kwargs)

    return rewrite_layer_calls(model, call)


def rewrite_layer_calls(model: keras.Model, call: Callable[..., Any]) -> keras.Model:
    """Returns `model` with `call(layer, x)` in place of each `layer(x)`, in nested models too."""
    # Cached, so that a model that is called twice keeps one set of weights.
    descend = functools.cache(lambda inner: rewrite_layer_calls(inner, call))

    def call_or_descend(layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        if isinstance(layer, keras.Function):
            return descend(layer)(*args, **kwargs)
        return call(layer, *args, **kwargs) if len(args) == 1 else layer(*args, **kwargs)

    return keras.models.clone_model(
        model, clone_function=lambda layer: layer, call_function=call_or_descend
    )


def _copy_layer(layer: keras.Layer, input_shape: Shape, **changes: str) -> keras.Layer:
    """Returns a copy of a layer with the same weights, and with `changes` to its config."""
    copy = type(layer).from_config(layer.get_config() | changes)
    copy.build(input_shape)
    copy.set_weights(layer.get_weights())
    return copy


def _is_channel_norm(layer: keras.Layer) -> bool:
    """Returns whether a layer is a stock BatchNorm over the channels, with a scale and a shift."""
    is_norm = type(layer) is keras.layers.BatchNormalization
    return is_norm and layer.axis in (-1, 3) and layer.scale and layer.center


class _FoldedConvolution(keras.Layer):
    """A frozen copy of a convolution, with any BatchNorm after it folded into its weights."""

    def __init__(self, convolution: keras.Layer, norm: keras.Layer | None = None) -> None:
        super().__init__(trainable=False, name=f"folded_{convolution.name}")
        kernel = convolution.kernel.numpy()
        bias = convolution.bias.numpy() if convolution.use_bias else np.zeros(kernel.shape[-1], "f")
        if norm:
            gamma, beta, mean, variance = norm.get_weights()
            gain = gamma / np.sqrt(variance + norm.epsilon)
            kernel = kernel * gain
            bias = (bias - mean) * gain + beta
        self.kernel = self._add_frozen_weight("kernel", kernel)
        self.bias = self._add_frozen_weight("bias", bias)
        self.geometry = {
            "strides": list(convolution.strides),
            "padding": convolution.padding.upper(),
            "dilations": list(convolution.dilation_rate),
        }
        self.is_grouped = convolution.groups > 1
        self.activation = convolution.activation
        # The bound method, not the layer, whose weights would be tracked as this one's.
        self.compute_output_shape = convolution.compute_output_shape

    def _add_frozen_weight(self, name: str, value: np.ndarray) -> keras.Variable:
        return self.add_weight(value.shape, lambda *_, **__: value, trainable=False, name=name)

    def call(self, x: Tensor) -> Tensor:
        # Not Keras's convolution: for groups that needs XLA, which TF Serving lacks.
        convolved = tf.nn.conv2d(x, self.kernel, **self.geometry)
        if self.is_grouped:  # Without oneDNN, `bias_add` is fused into an op that has no groups.
            return self.activation(convolved + self.bias)
        return self.activation(tf.nn.bias_add(convolved, self.bias))


class _Accompanied(keras.Layer):
    """A convolution that runs a lone picture as a batch of two: see `repeat_lone_picture`."""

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
    """A BatchNorm that trains through TensorFlow's one fused op, on the weights of `norm`."""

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
        averages = (norm.moving_mean, norm.moving_variance)
        for average, of_batch in zip(averages, statistics, strict=True):
            average.assign(norm.momentum * average + (1 - norm.momentum) * of_batch)
        return normalized

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape


class _GatheredSketch(keras.Layer):
    """A `TensorSketch` that needs no Fourier transform.

    Each bucket gathers the products of the pairs of channels that hash to it, and adds them up.

    Attributes:
        members: A row for each bucket, with the indices of its pairs among the flattened products.
    """

    def __init__(self, sketch: TensorSketch) -> None:
        super().__init__(name=f"gathered_{sketch.name}")
        self.normalize = sketch.normalize
        self.signs = sketch.signs.numpy()
        first_hashes, second_hashes = sketch.hashes.numpy().astype(int)
        buckets = np.add.outer(first_hashes, second_hashes).ravel() % sketch.output_dim
        sizes = np.bincount(buckets, minlength=sketch.output_dim)
        # A shorter row is padded with the index of a zero that follows the products.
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
