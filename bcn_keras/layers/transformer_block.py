"""The encoder block that the built-in transformers share."""

import functools
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from bcn_keras.layers.base import Layer
from bcn_keras.ops import Shape, Tensor
from bcn_keras.ops.arguments import register

Product = Callable[..., Tensor]

ACTIVATIONS = {
    "gelu": functools.partial(ops.gelu, approximate=False),
    "gelu_tanh": functools.partial(ops.gelu, approximate=True),
}


@register
class TransformerBlock(Layer):
    """Pre-norm attention and feed-forward, each with a layer scale, of standard sublayers.

    It works on one (batch · tokens, width) matrix, so that TensorFlow fuses each product with
    its bias, activation and residual.

    Args:
        num_heads: The attention heads.
        hidden_dim: The feed-forward width.
        gated: Whether the feed-forward is SwiGLU, as in DINOv2's giant model.
        activation: Otherwise `gelu`, or its approximation `gelu_tanh`.
        epsilon: That of the two layer norms.
    """

    def __init__(
        self,
        num_heads: int,
        hidden_dim: int,
        gated: bool = False,
        activation: str = "gelu",
        epsilon: float = 1e-6,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_heads = num_heads
        self.hidden_dim = hidden_dim
        self.gated = gated
        self.activation = activation
        self.epsilon = epsilon

    def build(self, input_shape: Shape) -> None:
        width = input_shape[-1]

        def built(kind: type, name: str, inputs: int = width, **options: Any) -> keras.Layer:
            layer = kind(name=name, dtype=self.dtype_policy, **options)
            layer.build((None, inputs))
            return layer

        norm = functools.partial(built, keras.layers.LayerNormalization, epsilon=self.epsilon)
        dense = functools.partial(
            built, keras.layers.Dense, units=width, kernel_initializer="zeros"
        )
        # Checkpoints hold the weights in this order.
        self.attention_norm = norm("attention_norm")
        self.query, self.key, self.value, self.merge = map(
            dense, ("query", "key", "value", "merge")
        )
        self.attention_scale = built(_LayerScale, "attention_scale")
        self.mlp_norm = norm("mlp_norm")
        self.expand = dense("expand", units=self.hidden_dim * (2 if self.gated else 1))
        self.contract = dense("contract", self.hidden_dim)
        self.mlp_scale = built(_LayerScale, "mlp_scale")

    def norms_and_products(self) -> list[keras.Layer]:
        """Returns the layer norms and the dense sublayers, in the order of their weights."""
        return [layer for layer in self._layers if not isinstance(layer, _LayerScale)]

    def load_own_variables(self, store: Any) -> None:
        """Loads the block's weights from a model of any run format."""
        if len(store.keys()):  # Format 1 kept every weight here, and none with the sublayers.
            self.set_weights([store[str(i)] for i in range(len(self.weights))])
            for layer in self._layers:
                layer.load_own_variables = lambda _: None

    def call(self, tokens: Tensor) -> Tensor:
        return self.update(tokens, self.normalize(tokens))

    def normalize(self, tokens: Tensor) -> Tensor:
        """Returns the attention's input. It is a separate step so that Grad-CAM can watch it."""
        return _normalized(tokens, self.attention_norm)

    def update(self, tokens: Tensor, normed: Tensor, product: Product | None = None) -> Tensor:
        """Returns the tokens after the attention and the feed-forward.

        Args:
            tokens: The block's input, (batch, length, width).
            normed: The result of `normalize(tokens)`.
            product: A stand-in for `plain_product`, such as an adapter's.
        """
        product = product or plain_product
        length, width = tokens.shape[1:]
        x = ops.reshape(tokens, (-1, width))
        attended = self._attend(ops.reshape(normed, (-1, width)), length, product)
        x = product(attended, self.merge, self.attention_scale.gain) + x

        hidden = product(_normalized(x, self.mlp_norm), self.expand)
        if self.gated:
            hidden = ops.silu(hidden[:, : self.hidden_dim]) * hidden[:, self.hidden_dim :]
        else:
            hidden = ACTIVATIONS[self.activation](hidden)
        x = product(hidden, self.contract, self.mlp_scale.gain) + x
        return ops.reshape(x, (-1, length, width))

    def _attend(self, x: Tensor, length: int, product: Product) -> Tensor:
        width = x.shape[-1]
        depth = width // self.num_heads

        def by_head(x: Tensor) -> Tensor:
            return ops.transpose(ops.reshape(x, (-1, length, self.num_heads, depth)), (0, 2, 1, 3))

        query = by_head(product(x, self.query, depth**-0.5))
        key, value = by_head(product(x, self.key)), by_head(product(x, self.value))
        attention = ops.softmax(ops.matmul(query, ops.transpose(key, (0, 1, 3, 2))))
        return ops.reshape(ops.transpose(ops.matmul(attention, value), (0, 2, 1, 3)), (-1, width))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape


class _LayerScale(keras.Layer):
    """Holds a gain for each channel, which the block folds into the product before it."""

    def build(self, input_shape: Shape) -> None:
        self.gain = self.add_weight(name="gain", shape=input_shape[-1:], initializer="ones")


def plain_product(x: Tensor, dense: keras.layers.Dense, scale: Tensor = None) -> Tensor:
    """Returns `dense` applied to `x`, times `scale` if one is given."""
    kernel, bias = dense.kernel, dense.bias
    if scale is not None:  # On the weights, where it costs less and leaves the product fusable.
        kernel, bias = kernel * scale, bias * scale
    return ops.add(ops.matmul(x, ops.cast(kernel, x.dtype)), bias)


def _normalized(x: Tensor, norm: keras.layers.LayerNormalization) -> Tensor:
    centred = ops.cast(x, "float32")
    centred = centred - ops.mean(centred, axis=-1, keepdims=True)
    variance = ops.mean(ops.square(centred), axis=-1, keepdims=True)
    return ops.cast(centred * ops.rsqrt(variance + norm.epsilon) * norm.gamma + norm.beta, x.dtype)
