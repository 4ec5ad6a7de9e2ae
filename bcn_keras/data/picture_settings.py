"""How a picture becomes a model's input."""

from dataclasses import dataclass
from typing import Literal

from bcn_keras.options import Options, option


@dataclass(frozen=True)
class PictureSettings(Options):
    """Pictures"""

    image_size: int = option(224, "The side of the model's square input, in pixels.", 16, 2048)
    framing: Literal["crop", "stretch", "pad"] = option(
        "crop",
        "How a picture becomes square: keep its centre, stretch it, or pad it with the colour of "
        "its edge.",
    )
    crop_fraction: float = option(
        1.0, "The share of each side that is kept, around the centre.", 0.1, 1
    )
    augmentation: Literal["none", "flip", "crop", "resized_crop", "turn"] = option(
        "crop",
        "In training: nothing, a random flip, a flip and a random crop, a flip and a crop of "
        "random area and shape, or a flip and quarter turns.",
    )
