"""The parts that the vision transformers share, and the loading of their weights."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from bcn_keras.layers.mean_tokens import MeanTokens
from bcn_keras.layers.patch_embedding import PatchEmbedding
from bcn_keras.layers.transformer_block import TransformerBlock
from bcn_keras.models.backbones.spec import TRANSFORMER_FIELDS, Config
from bcn_keras.ops import Tensor

Tensors = dict[str, np.ndarray]

ACTIVATIONS = {"gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh"}


def block_options(config: Config) -> dict[str, Any]:
    """Returns a `TransformerBlock`'s arguments, from a config of transformers."""
    return {
        "num_heads": config["num_attention_heads"],
        "hidden_dim": config["intermediate_size"],
        "activation": ACTIVATIONS[config["hidden_act"]],
        "epsilon": config["layer_norm_eps"],
    }


def spec_fields(config: Config, sizes: tuple[int, ...] = ()) -> Config:
    """Returns a `BackboneSpec`'s fields, from a config of transformers.

    `sizes` are the input's sides that are worth running at. The default is the config's.
    """
    return TRANSFORMER_FIELDS | {
        "blocks": (config["hidden_size"], config["num_hidden_layers"]),
        "sizes": sizes or (config["image_size"],),
        "patch_size": config["patch_size"],
        "outputs": (*TRANSFORMER_FIELDS["outputs"], "blocks"),
    }


def encode(tokens: Tensor, depth: int, **options: Any) -> list[Tensor]:
    """Applies `depth` new blocks, each built with `options`.

    Returns:
        The tokens after all the blocks, and after a quarter of them, each through a layer norm.
    """
    for number in range(depth):
        tokens = TransformerBlock(**options, name=f"block_{number}")(tokens)
        if number == (depth - 1) // 4:
            earlier_norm = keras.layers.LayerNormalization(
                center=False, scale=False, epsilon=1e-6, name="earlier_norm"
            )
            earlier = earlier_norm(tokens)
    norm = keras.layers.LayerNormalization(epsilon=options.get("epsilon", 1e-6), name="norm")
    return [norm(tokens), earlier]


def mean_tokens(trunk: keras.Model) -> Tensor:
    """Returns the mean token after each quarter of a trunk's blocks, side by side.

    The lower blocks see colour and texture.
    """
    blocks = [layer for layer in trunk.layers if isinstance(layer, TransformerBlock)]
    numbers = sorted({(quarters * len(blocks) - 1) // 4 for quarters in (1, 2, 3, 4)})
    return keras.layers.Concatenate()([MeanTokens()(blocks[number].output) for number in numbers])


def embed(pictures: Tensor, config: Config, prefix_length: int) -> Tensor:
    """Applies a new patch embedding, which puts `prefix_length` tokens before the patches'."""
    embedding = PatchEmbedding(
        config["hidden_size"], config["patch_size"], prefix_length, name="embedding"
    )
    return embedding(pictures)


def weights_of(tensors: Tensors, name: str) -> list[np.ndarray]:
    """Returns a PyTorch Linear's or LayerNorm's weights, as Keras holds them."""
    weight = tensors[f"{name}.weight"]
    return [weight.T, tensors.get(f"{name}.bias", np.zeros(len(weight)))]


def fill_blocks(model: keras.Model, tensors: Tensors, prefix: str, names: Sequence[str]) -> None:
    """Loads a checkpoint's weights into the model's blocks.

    Args:
        model: A model with `TransformerBlock`s among its layers.
        tensors: The checkpoint's tensors.
        prefix: What comes before a block's number in their names.
        names: The checkpoint's names for a block's sublayers, in their order, without the scales.
    """
    blocks = [layer for layer in model.layers if isinstance(layer, TransformerBlock)]
    for number, block in enumerate(blocks):
        for layer, name in zip(block.norms_and_products(), names, strict=True):
            layer.set_weights(weights_of(tensors, f"{prefix}{number}.{name}"))


def start_at_random(model: keras.Model) -> keras.Model:
    """Draws random values for every matrix of the model, and returns the model.

    The blocks are built with zeros, which is quick where a checkpoint follows.
    """
    for weight in model.weights:
        if len(weight.shape) > 1:
            weight.assign(keras.random.truncated_normal(weight.shape, stddev=0.02))
    return model


def resample_positions(positions: np.ndarray, count: int, antialias: bool = False) -> np.ndarray:
    """Resizes the position embedding of a square of patches, (n, width), to `count` patches.

    It is PyTorch's bicubic interpolation, which the weights were made for. TensorFlow's has another
    kernel, and is the same only with `antialias`.
    """
    old_side, new_side = math.isqrt(len(positions)), math.isqrt(count)
    grid = positions.astype(np.float32).reshape(old_side, old_side, -1)
    if antialias:
        resized = keras.ops.image.resize(grid, (new_side, new_side), "bicubic", antialias=True)
        return np.reshape(resized, (count, -1))
    centres = (np.arange(new_side)[:, None] + 0.5) * old_side / new_side - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    x = np.abs(taps - centres)
    a = -0.75  # PyTorch's parameter of Keys's cubic kernel.
    kernel = np.where(x <= 1, (a + 2) * x**3 - (a + 3) * x**2 + 1, a * (x - 1) * (x - 2) ** 2)
    weights = np.einsum("nt,nto->no", kernel, np.eye(old_side)[taps.clip(0, old_side - 1)])
    resized = np.einsum("yi,xj,ijc->yxc", weights, weights, grid, optimize=True)
    return resized.reshape(count, -1).astype(np.float32)
