"""What the vision transformers share: an embedding, a kind of block, and a way to fill them."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from bcn_keras.layers.mean_tokens import MeanTokens
from bcn_keras.layers.patch_embedding import PatchEmbedding
from bcn_keras.layers.transformer_block import TransformerBlock
from bcn_keras.models.backbones.spec import TRANSFORMER, Config
from bcn_keras.ops import Tensor

Tensors = dict[str, np.ndarray]

ACTIVATIONS = {"gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh"}


def block_options(config: Config) -> dict[str, Any]:
    """A `TransformerBlock`'s arguments, from a config of transformers."""
    return {
        "num_heads": config["num_attention_heads"],
        "hidden_dim": config["intermediate_size"],
        "activation": ACTIVATIONS[config["hidden_act"]],
        "epsilon": config["layer_norm_eps"],
    }


def traits(config: Config, *sizes: int) -> Config:
    """A `BackboneSpec`'s fields, from a config of transformers."""
    blocks = config["hidden_size"], config["num_hidden_layers"]
    sizes = sizes or (config["image_size"],)
    own = {"blocks": blocks, "patch_size": config["patch_size"], "sizes": sizes}
    return TRANSFORMER | own | {"outputs": (*TRANSFORMER["outputs"], "blocks")}


def encode(tokens: Tensor, depth: int, **options: Any) -> list[Tensor]:
    """The tokens after all the blocks, and after a quarter of them, each brought to one size."""
    for number in range(depth):
        tokens = TransformerBlock(**options, name=f"block_{number}")(tokens)
        if number == (depth - 1) // 4:
            plain = {"center": False, "scale": False, "epsilon": 1e-6}
            earlier = keras.layers.LayerNormalization(**plain, name="earlier_norm")(tokens)
    norm = keras.layers.LayerNormalization(epsilon=options.get("epsilon", 1e-6), name="norm")
    return [norm(tokens), earlier]


def mean_tokens(trunk: keras.Model) -> Tensor:
    """After each quarter of its blocks, side by side. The lower ones see colour and texture."""
    blocks = [layer for layer in trunk.layers if isinstance(layer, TransformerBlock)]
    places = sorted({(quarters * len(blocks) - 1) // 4 for quarters in (1, 2, 3, 4)})
    return keras.layers.Concatenate()([MeanTokens()(blocks[place].output) for place in places])


def embed(pictures: Tensor, config: Config, prefix_length: int) -> Tensor:
    sizes = (config["hidden_size"], config["patch_size"], prefix_length)
    return PatchEmbedding(*sizes, name="embedding")(pictures)


def weights_of(tensors: Tensors, name: str) -> list[np.ndarray]:
    """A PyTorch Linear's or LayerNorm's weights, as Keras holds them."""
    weight = tensors[f"{name}.weight"]
    return [weight.T, tensors.get(f"{name}.bias", np.zeros(len(weight)))]


def fill_blocks(model: keras.Model, tensors: Tensors, prefix: str, names: Sequence[str]) -> None:
    """`names` are the checkpoint's for a block's sublayers, in their order, without the scales."""
    blocks = [layer for layer in model.layers if isinstance(layer, TransformerBlock)]
    for number, block in enumerate(blocks):
        for layer, name in zip(block.norms_and_products(), names, strict=True):
            layer.set_weights(weights_of(tensors, f"{prefix}{number}.{name}"))


def start_at_random(model: keras.Model) -> keras.Model:
    """The blocks are built with zeros, which is quick where a checkpoint follows."""
    for weight in model.weights:
        if len(weight.shape) > 1:
            weight.assign(keras.random.truncated_normal(weight.shape, stddev=0.02))
    return model


def resampled(positions: np.ndarray, count: int, antialias: bool = False) -> np.ndarray:
    """The position embedding of a square of patches, (n, width), for a square of `count`.

    It is PyTorch's bicubic interpolation, which the weights were made for. TensorFlow's has another
    kernel, and is the same only with `antialias`.
    """
    old, new = math.isqrt(len(positions)), math.isqrt(count)
    grid = positions.astype(np.float32).reshape(old, old, -1)
    if antialias:
        return np.reshape(keras.ops.image.resize(grid, (new, new), "bicubic", True), (count, -1))
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    x, a = np.abs(taps - centres), -0.75
    kernel = np.where(x <= 1, (a + 2) * x**3 - (a + 3) * x**2 + 1, a * (x - 1) * (x - 2) ** 2)
    weights = np.einsum("nt,nto->no", kernel, np.eye(old)[taps.clip(0, old - 1)])
    resized = np.einsum("yi,xj,ijc->yxc", weights, weights, grid, optimize=True)
    return resized.reshape(count, -1).astype(np.float32)
