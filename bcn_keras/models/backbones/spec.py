"""What is known of a backbone before it is built."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import keras
import numpy as np

from bcn_keras.common.console import log
from bcn_keras.models.backbones.weights import Weights

Config = dict[str, Any]

# What a vision transformer has in place of a CNN's defaults.
TRANSFORMER: dict[str, Any] = {
    "outputs": ("map", "earlier_map", "mean", "token"),
    "learning_rate": 1e-5,
    "gains_from_mirroring": False,
}


class Rescaling(NamedTuple):
    """The weights expect `pixels * scale + offset`, of RGB pixels from 0 to 255."""

    scale: float | list[float]
    offset: float | list[float] = 0.0

    @classmethod
    def standardizing(cls, mean: Sequence[float], std: Sequence[float]) -> Self:
        return cls([1 / (255 * s) for s in std], [-m / s for m, s in zip(mean, std, strict=True)])


IMAGENET_STATISTICS = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
IMAGENET = Rescaling.standardizing(*IMAGENET_STATISTICS.values())
# The families of transformers' models that take pixels from -1 to 1. Others take ImageNet's.
HALVES = {"image_mean": (0.5, 0.5, 0.5), "image_std": (0.5, 0.5, 0.5)}
TAKE_HALVES = ("siglip", "siglip_vision_model", "vit")


@dataclasses.dataclass(frozen=True)
class BackboneSpec:
    """A backbone as its own `config.json` describes it. Each family's `describe` makes one.

    Attributes:
        weights: Where its files are.
        config: Its `config.json`, or the same facts for a built-in name.
        build_trunk: Takes this spec and an input's side. It gives a model from rescaled pictures
            to the last map or tokens, then any earlier ones, then any pooled token.
        rescaling: `None` for what the checkpoint publishes.
        outputs: The names of its features.
        blocks: The width and number of its `TransformerBlock`s, where adapters attach.
        patch_size: An input's side must be a multiple of this.
        sizes: The input's sides that it is worth running at, the usual one first.
        learning_rate: AdamW's peak rate for fine-tuning all of it.
        gains_from_mirroring: Whether a mirror image is a new example to it. It gains a ResNet a
            point or two, and a transformer sees almost the same picture.
        embed_texts: Takes this spec and texts. It gives a vector for each, near the `token` of
            the pictures that the text describes.
    """

    weights: Weights
    config: Config
    build_trunk: Callable[["BackboneSpec", int], keras.Model]
    rescaling: Rescaling | None = None
    outputs: tuple[str, ...] = ("map", "earlier_map", "mean")
    blocks: tuple[int, int] | None = None
    patch_size: int = 1
    sizes: tuple[int, ...] = (224,)
    learning_rate: float = 1e-4
    gains_from_mirroring: bool = True
    embed_texts: Callable[["BackboneSpec", Sequence[str]], np.ndarray] | None = None

    def operations(self, side: int) -> float | None:
        """The multiplications and additions for one picture, where they are known."""
        if not self.blocks:
            return None
        (width, depth), tokens = self.blocks, (side // self.patch_size) ** 2
        return depth * tokens * width * (24.0 * width + 4 * tokens)

    def read_rescaling(self) -> Rescaling:
        """As timm, transformers or KerasHub publish it."""
        if self.rescaling:
            return self.rescaling
        if "mean" in (timm := self.config.get("pretrained_cfg", {})):
            return Rescaling.standardizing(timm["mean"], timm["std"])
        if "model_type" in self.config:
            usual = HALVES if self.config["model_type"] in TAKE_HALVES else IMAGENET_STATISTICS
            return _rescaling_by(usual | self._image_processor())
        if converter := self.weights.read_json("image_converter.json").get("config"):
            return Rescaling(converter.get("scale") or 1.0, converter.get("offset") or 0.0)
        self._warn_of_guess("ImageNet's mean and deviation", "image_converter.json")
        return IMAGENET

    def _image_processor(self) -> Config:
        """Reads its settings, which transformers 5 saves inside those of the whole processor."""
        settings = self.weights.read_json("preprocessor_config.json")
        if not settings:
            settings = self.weights.read_json("processor_config.json").get("image_processor", {})
        if not settings:
            self._warn_of_guess("its family's usual values", "preprocessor_config.json")
        return {name: value for name, value in settings.items() if value is not None}

    def _warn_of_guess(self, values: str, file: str) -> None:
        log.warning(
            "%s does not say how to normalise a picture, so %s are used. If the weights expect "
            "others, put the checkpoint's %s beside its config.json.",
            *(self.weights.source, values, file),
        )


def _rescaling_by(processor: Config) -> Rescaling:
    """Gives what an image processor of transformers does to the pixels."""
    factor = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1.0
    if not processor.get("do_normalize", True):
        return Rescaling(factor)
    white = 255 * factor
    mean, std = (
        np.broadcast_to(processor[name], 3) / white for name in ("image_mean", "image_std")
    )
    return Rescaling.standardizing(mean.tolist(), std.tolist())
