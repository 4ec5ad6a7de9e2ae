"""Wrappers that change how a transformer's blocks train: low-rank adapters and stochastic depth.

They exist only in a rewritten graph, so the stored model has neither.
"""

from typing import Any

import keras
from keras import ops

from bcn_keras.layers.transformer_block import TransformerBlock, plain_product
from bcn_keras.models.classifier import Classifier
from bcn_keras.models.graphs import rewrite_layer_calls
from bcn_keras.ops import Shape, Tensor

SEEDS_PER_BLOCK = 8  # Enough for the adapter of each of a block's dense layers.


class _Wrapper(keras.Layer):
    """A layer that stands in for a transformer block during training."""

    def __init__(self, block: TransformerBlock) -> None:
        super().__init__(dtype=block.dtype_policy, name=f"training_{block.name}")
        self.block = block

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        """Returns the input's shape, which a block keeps."""
        return input_shape


class AdaptedBlock(_Wrapper):
    """A block with a low-rank adapter beside each dense layer (LoRA, Hu et al. 2022).

    Each product xW becomes xW + xAB. B starts at zero, so the block's output is unchanged at first.

    Attributes:
        factors: A and B, by the name of their dense layer.
    """

    def __init__(self, block: TransformerBlock, rank: int, seed: int) -> None:
        super().__init__(block)
        self.factors = {}
        for number, dense in enumerate(self._dense_layers()):
            input_size, output_size = dense.kernel.shape
            limit = input_size**-0.5
            initializer = keras.initializers.RandomUniform(-limit, limit, seed=seed + number)
            down = self.add_weight((input_size, rank), initializer, name=f"{dense.name}_down")
            up = self.add_weight((rank, output_size), "zeros", name=f"{dense.name}_up")
            self.factors[dense.name] = [down, up]
        self.built = True

    def call(self, tokens: Tensor) -> Tensor:
        """Runs the block with its adapters."""
        return self.block.update(tokens, self.block.normalize(tokens), self._adapted_product)

    def merge(self) -> None:
        """Adds each adapter's AB to the kernel of its dense layer."""
        for dense in self._dense_layers():
            down, up = self.factors[dense.name]
            dense.kernel.assign(dense.kernel.numpy() + down.numpy() @ up.numpy())

    def _dense_layers(self) -> list[keras.Layer]:
        layers = self.block.norms_and_products()
        return [layer for layer in layers if isinstance(layer, keras.layers.Dense)]

    def _adapted_product(self, x: Tensor, dense: keras.layers.Dense, scale: Tensor = 1.0) -> Tensor:
        """Returns the dense layer's output plus its adapter's, both times `scale`."""
        # Not x(W + AB), which would need the gradient of all of W.
        down, up = self.factors[dense.name]
        return plain_product(x, dense, scale) + ops.matmul(ops.matmul(x, down), up * scale)


class StochasticDepthBlock(_Wrapper):
    """A block that each picture skips with chance `rate` (stochastic depth, Huang et al. 2016)."""

    def __init__(self, block: TransformerBlock, rate: float, seed: int) -> None:
        super().__init__(block)
        self.drop = keras.layers.Dropout(
            rate, noise_shape=(None, 1, 1), seed=seed, dtype=block.dtype_policy
        )
        self.built = True

    def call(self, tokens: Tensor, training: bool | None = None) -> Tensor:
        """Runs the block, and in training drops the whole of its change for some pictures."""
        return tokens + self.drop(self.block(tokens) - tokens, training=training)


def blocks_of(backbone: keras.Model) -> list[TransformerBlock]:
    """Returns the transformer blocks of the backbone's trunk, from the input on. A CNN has none."""
    layers = backbone.get_layer("trunk").layers
    return [layer for layer in layers if isinstance(layer, TransformerBlock)]


def with_adapters(
    classifier: Classifier, rank: int, seed: int
) -> tuple[keras.Model, list[AdaptedBlock]]:
    """Returns the whole model with new adapters in the blocks that its head reads, and those."""
    used_layers = classifier.layers_below_head()
    blocks = [block for block in blocks_of(classifier.backbone) if block in used_layers]
    adapted = [
        AdaptedBlock(block, rank, seed + SEEDS_PER_BLOCK * number)
        for number, block in enumerate(blocks)
    ]
    return with_wrapped_blocks(classifier.as_model(), adapted), adapted


def with_wrapped_blocks(model: keras.Model, wrappers: list[Any]) -> keras.Model:
    """Returns a model on the same weights, with each wrapper in the place of its block."""
    wrapper_by_block = {id(wrapper.block): wrapper for wrapper in wrappers}

    def call(layer: keras.Layer, x: Tensor, **kwargs: Any) -> Tensor:
        replacement = wrapper_by_block.get(id(layer), layer)
        return replacement(x, **kwargs)

    return rewrite_layer_calls(model, call)
