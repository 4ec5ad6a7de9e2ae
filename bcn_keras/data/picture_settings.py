"""How a picture becomes a model's input."""

from dataclasses import dataclass
from typing import Literal

from bcn_keras.options import Options, option


@dataclass(frozen=True)
class PictureSettings(Options):
    """Pictures"""

    image_size: int = option(224, "The side of the model's square input, in pixels.", 16, 2048)
    crop_fraction: float = option(
        1.0, "The share of the shorter side that the centre crop keeps.", 0.1, 1
    )
    augmentation: Literal["none", "flip", "crop", "resized_crop"] = option(
        "crop",
        "In training: nothing, a random flip, a flip and a random crop, or a flip and a crop of "
        "random area and shape.",
    )
