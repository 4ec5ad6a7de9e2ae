from typing import Any

import keras
from keras import ops

from bcn_keras.layers.base import Layer
from bcn_keras.ops import Shape, Tensor
from bcn_keras.ops.arguments import register


@register
class TransformerBlock(Layer):
    """One block of DINOv2: pre-norm attention and feed-forward, each with a layer scale.

    It works on one (batch · tokens, width) matrix, so that TensorFlow fuses each product with
    its bias, activation and residual.

    Args:
        num_heads: The attention heads.
        hidden_dim: The feed-forward width.
        gated: Whether the feed-forward is SwiGLU, as in the giant model, rather than GELU.
    """

    def __init__(self, num_heads: int, hidden_dim: int, gated: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_heads = num_heads
        self.hidden_dim = hidden_dim
        self.gated = gated

    def build(self, input_shape: Shape) -> None:
        def weight(name: str, *shape: int) -> keras.Variable:
            return self.add_weight(name=name, shape=shape, initializer="zeros")

        def dense(name: str, inputs: int, outputs: int) -> list[keras.Variable]:
            return [weight(f"{name}_kernel", inputs, outputs), weight(f"{name}_bias", outputs)]

        width = input_shape[-1]
        self.attention_norm = [weight("attention_gamma", width), weight("attention_beta", width)]
        self.query, self.key, self.value, self.merge = (
            dense(name, width, width) for name in ("query", "key", "value", "merge")
        )
        self.attention_scale = weight("attention_scale", width)
        self.mlp_norm = [weight("mlp_gamma", width), weight("mlp_beta", width)]
        self.expand = dense("expand", width, self.hidden_dim * (2 if self.gated else 1))
        self.contract = dense("contract", self.hidden_dim, width)
        self.mlp_scale = weight("mlp_scale", width)

    def call(self, tokens: Tensor) -> Tensor:
        return self.update(tokens, self.normalize(tokens))

    def normalize(self, tokens: Tensor) -> Tensor:
        """What the attention reads. It stands apart so that Grad-CAM can watch it."""
        return _layer_norm(tokens, *self.attention_norm)

    def update(self, tokens: Tensor, normed: Tensor) -> Tensor:
        length, width = tokens.shape[1:]
        x = ops.reshape(tokens, (-1, width))
        attended = self._attend(ops.reshape(normed, (-1, width)), length)
        x = _dense(attended, self.merge, self.attention_scale) + x

        hidden = _dense(_layer_norm(x, *self.mlp_norm), self.expand)
        if self.gated:
            hidden = ops.silu(hidden[:, : self.hidden_dim]) * hidden[:, self.hidden_dim :]
        else:
            hidden = ops.gelu(hidden, approximate=False)
        x = _dense(hidden, self.contract, self.mlp_scale) + x
        return ops.reshape(x, (-1, length, width))

    def _attend(self, x: Tensor, length: int) -> Tensor:
        width = x.shape[-1]
        depth = width // self.num_heads

        def by_head(x: Tensor) -> Tensor:
            return ops.transpose(ops.reshape(x, (-1, length, self.num_heads, depth)), (0, 2, 1, 3))

        query = by_head(_dense(x, self.query, depth**-0.5))
        key, value = by_head(_dense(x, self.key)), by_head(_dense(x, self.value))
        attention = ops.softmax(ops.matmul(query, ops.transpose(key, (0, 1, 3, 2))))
        return ops.reshape(ops.transpose(ops.matmul(attention, value), (0, 2, 1, 3)), (-1, width))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape


def _dense(x: Tensor, weights: list[keras.Variable], scale: Tensor = None) -> Tensor:
    kernel, bias = weights
    if scale is not None:  # On the weights, where it costs less and leaves the product fusable.
        kernel, bias = kernel * scale, bias * scale
    return ops.add(ops.matmul(x, kernel), bias)


def _layer_norm(x: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
    centred = ops.cast(x, "float32")
    centred = centred - ops.mean(centred, axis=-1, keepdims=True)
    normed = centred * ops.rsqrt(ops.mean(ops.square(centred), axis=-1, keepdims=True) + 1e-6)
    return ops.cast(normed, x.dtype) * gamma + beta
