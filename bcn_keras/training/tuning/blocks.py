"""Transformer blocks as they train: with low-rank adapters, or skipped at random.

Both are wrappers in a rewritten graph, so the stored model has neither.
"""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from bcn_keras.layers.transformer_block import TransformerBlock, plain_product
from bcn_keras.models.graphs import rewritten
from bcn_keras.ops import Shape, Tensor


class _Wrapper(keras.Layer):
    def __init__(self, block: TransformerBlock) -> None:
        super().__init__(dtype=block.dtype_policy, name=f"training_{block.name}")
        self.block = block

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape


class Adapted(_Wrapper):
    """Each product xW becomes xW + xAB, where B starts at zero (LoRA, Hu et al. 2022)."""

    def __init__(self, block: TransformerBlock, rank: int, seed: int) -> None:
        super().__init__(block)
        self.factors = {}
        for number, dense in enumerate(self._products()):
            inputs, outputs = dense.kernel.shape
            start = keras.initializers.RandomUniform(-(inputs**-0.5), inputs**-0.5, seed + number)
            down = self.add_weight((inputs, rank), start, name=f"{dense.name}_down")
            up = self.add_weight((rank, outputs), "zeros", name=f"{dense.name}_up")
            self.factors[dense.name] = [down, up]
        self.built = True

    def call(self, tokens: Tensor) -> Tensor:
        return self.block.update(tokens, self.block.normalize(tokens), self._product)

    def merge(self) -> None:
        """Adds AB to the block's own weights."""
        for dense in self._products():
            down, up = (factor.numpy() for factor in self.factors[dense.name])
            dense.kernel.assign(dense.kernel.numpy() + down @ up)

    def _products(self) -> list[keras.Layer]:
        return [x for x in self.block.norms_and_products() if isinstance(x, keras.layers.Dense)]

    def _product(self, x: Tensor, dense: keras.layers.Dense, scale: Tensor = 1.0) -> Tensor:
        # Not x(W + AB), which would need the gradient of all of W.
        down, up = self.factors[dense.name]
        return plain_product(x, dense, scale) + ops.matmul(ops.matmul(x, down), up * scale)


class Skipped(_Wrapper):
    """Stochastic depth: a picture skips the block at random (Huang et al. 2016)."""

    def __init__(self, block: TransformerBlock, rate: float, seed: int) -> None:
        super().__init__(block)
        self.drop = keras.layers.Dropout(rate, (None, 1, 1), seed, dtype=block.dtype_policy)
        self.built = True

    def call(self, tokens: Tensor, training: bool | None = None) -> Tensor:
        return tokens + self.drop(self.block(tokens) - tokens, training=training)


def blocks_of(backbone: keras.Model) -> list[TransformerBlock]:
    return [x for x in backbone.get_layer("trunk").layers if isinstance(x, TransformerBlock)]


def wrapped(model: keras.Model, wrappers: list[Any]) -> keras.Model:
    """`model` with each wrapper in the place of its block."""
    by_block: dict[int, Callable[..., Tensor]] = {id(each.block): each for each in wrappers}
    return rewritten(model, lambda layer, x, **kwargs: by_block.get(id(layer), layer)(x, **kwargs))
