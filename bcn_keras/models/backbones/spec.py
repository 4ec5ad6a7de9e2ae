"""The description of a backbone before it is built, and of the pixels that it expects."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import keras
import numpy as np

from bcn_keras.common.console import log
from bcn_keras.models.backbones.weights import Weights

if TYPE_CHECKING:  # The backbones need none of the libraries that decode pictures.
    from bcn_keras.images.framing import Resampling

Config = dict[str, Any]

# The fields of `BackboneSpec` in which a vision transformer differs from a CNN's defaults.
TRANSFORMER_FIELDS: dict[str, Any] = {
    "outputs": ("map", "earlier_map", "mean", "token"),
    "learning_rate": 1e-5,
    "gains_from_mirroring": False,
}


class Rescaling(NamedTuple):
    """The input that the weights expect: `pixels * scale + offset`, of RGB from 0 to 255."""

    scale: float | list[float]
    offset: float | list[float] = 0.0

    @classmethod
    def standardizing(cls, mean: Sequence[float], std: Sequence[float]) -> Self:
        """Returns the rescaling to `(pixels / 255 - mean) / std`, channel by channel."""
        scale = [1 / (255 * deviation) for deviation in std]
        offset = [-centre / deviation for centre, deviation in zip(mean, std, strict=True)]
        return cls(scale, offset)


IMAGENET_STATISTICS = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
IMAGENET = Rescaling.standardizing(
    IMAGENET_STATISTICS["image_mean"], IMAGENET_STATISTICS["image_std"]
)
# The families of transformers' models that take pixels from -1 to 1. Others take ImageNet's.
HALF_STATISTICS = {"image_mean": (0.5, 0.5, 0.5), "image_std": (0.5, 0.5, 0.5)}
FAMILIES_WITH_HALF_STATISTICS = ("siglip", "siglip_vision_model", "vit")
# transformers names a filter by Pillow's number, and timm and KerasHub in words.
RESAMPLINGS: dict[object, "Resampling"] = {
    **dict.fromkeys((1, "lanczos", "lanczos3"), "lanczos"),
    **dict.fromkeys((2, "bilinear"), "bilinear"),
    **dict.fromkeys((3, "bicubic"), "bicubic"),
}


@dataclasses.dataclass(frozen=True)
class BackboneSpec:
    """A backbone as its own `config.json` describes it. Each family's `describe` makes one.

    Attributes:
        weights: Where its files are.
        config: Its `config.json`, or the same facts for a built-in name.
        build_trunk: Takes this spec and an input's side. It gives a model from rescaled pictures
            to the last map or tokens, then any earlier ones, then any pooled token.
        rescaling: `None` for what the checkpoint publishes.
        resampling: The filter that resized its training pictures, or `None` for the same.
        outputs: The names of its features.
        blocks: The width and number of its `TransformerBlock`s, where adapters attach.
        patch_size: An input's side must be a multiple of this.
        sizes: The input's sides that it is worth running at, the usual one first.
        learning_rate: AdamW's peak rate for fine-tuning all of it.
        gains_from_mirroring: Whether a mirror image is a new example to it. It gains a ResNet a
            point or two, and a transformer sees almost the same picture.
        starts_as_identity: Whether, from random weights, its residual blocks start at zero.
        embed_texts: Takes this spec and texts. It gives a vector for each, near the `token` of
            the pictures that the text describes.
    """

    weights: Weights
    config: Config
    build_trunk: Callable[["BackboneSpec", int], keras.Model]
    rescaling: Rescaling | None = None
    resampling: "Resampling | None" = None
    outputs: tuple[str, ...] = ("map", "earlier_map", "mean")
    blocks: tuple[int, int] | None = None
    patch_size: int = 1
    sizes: tuple[int, ...] = (224,)
    learning_rate: float = 1e-4
    gains_from_mirroring: bool = True
    starts_as_identity: bool = True
    embed_texts: Callable[["BackboneSpec", Sequence[str]], np.ndarray] | None = None

    def with_random_weights(self) -> Self:
        """Returns the spec of the same architecture, with no weights to load."""
        return dataclasses.replace(self, weights=dataclasses.replace(self.weights, is_random=True))

    def operations(self, side: int) -> float | None:
        """Returns the multiplications and additions for one picture, or `None` if not known."""
        if not self.blocks:
            return None
        width, depth = self.blocks
        tokens = (side // self.patch_size) ** 2
        return depth * tokens * width * (24.0 * width + 4 * tokens)

    def read_rescaling(self) -> Rescaling:
        """Returns `rescaling`, or else the one that timm, transformers or KerasHub publish.

        If the checkpoint publishes none, it warns and returns the usual one.
        """
        if self.rescaling:
            return self.rescaling
        timm_config = self.config.get("pretrained_cfg", {})
        if "mean" in timm_config:
            return Rescaling.standardizing(timm_config["mean"], timm_config["std"])
        if "model_type" in self.config:
            takes_halves = self.config["model_type"] in FAMILIES_WITH_HALF_STATISTICS
            usual = HALF_STATISTICS if takes_halves else IMAGENET_STATISTICS
            processor = self._read_image_processor()
            if not processor:
                self._warn_of_guess("its family's usual values", "preprocessor_config.json")
            return _rescaling_of_processor(usual | processor)
        converter = self.weights.read_json("image_converter.json").get("config")
        if converter:
            return Rescaling(converter.get("scale") or 1.0, converter.get("offset") or 0.0)
        self._warn_of_guess("ImageNet's mean and deviation", "image_converter.json")
        return IMAGENET

    def read_resampling(self) -> "Resampling":
        """Returns `resampling`, or else the filter that timm, transformers or KerasHub publish.

        Random weights expect none, and get the fastest, as does a filter that is not known here.
        """
        if self.weights.is_random:
            return "bilinear"
        if self.resampling:
            return self.resampling
        if "pretrained_cfg" in self.config:
            published = self.config["pretrained_cfg"].get("interpolation")
        elif "model_type" in self.config:
            # Each family's processor has a default, which a checkpoint need not repeat.
            usual = "bilinear" if self.config["model_type"] == "vit" else "bicubic"
            published = self._read_image_processor().get("resample", usual)
        else:
            converter = self.weights.read_json("image_converter.json").get("config", {})
            published = converter.get("interpolation")
        return RESAMPLINGS.get(published, "bilinear")

    def _read_image_processor(self) -> Config:
        """Reads the image processor's settings, which transformers 5 nests in the processor's."""
        settings = self.weights.read_json("preprocessor_config.json")
        if not settings:
            settings = self.weights.read_json("processor_config.json").get("image_processor", {})
        return {name: value for name, value in settings.items() if value is not None}

    def _warn_of_guess(self, values: str, file: str) -> None:
        log.warning(
            "%s does not say how to normalise a picture, so %s are used. If the weights expect "
            "others, put the checkpoint's %s beside its config.json.",
            self.weights.source,
            values,
            file,
        )


def _rescaling_of_processor(processor: Config) -> Rescaling:
    """Returns what an image processor of transformers does to the pixels."""
    factor = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1.0
    if not processor.get("do_normalize", True):
        return Rescaling(factor)
    white = 255 * factor
    mean = np.broadcast_to(processor["image_mean"], 3) / white
    std = np.broadcast_to(processor["image_std"], 3) / white
    return Rescaling.standardizing(mean.tolist(), std.tolist())
