"""The options of augmentation, which shows a model each training picture in ever new ways."""

from typing import Literal

from bcn_keras.common.options import Options, option

Augmentation = Literal["none", "flip", "crop", "resized_crop", "turn", "pad_crop"]

MAX_RAND_AUGMENT = 30
# The share of a side that a random crop keeps, where evaluation keeps the whole shorter side.
RANDOM_CROP_FRACTION = 0.875
PADDING_FRACTION = 1 / 8  # The border of `pad_crop`, which is 4 pixels around 32.
# A resized crop draws its share of the area and its aspect ratio from these.
CROP_AREA_RANGE = (0.08, 1.0)
CROP_ASPECT_RANGE = (3 / 4, 4 / 3)


class AugmentationSpec(Options):
    """How training pictures are read, and changed at random. `training/input/` does it."""

    augmentation: Augmentation = option(
        "crop",
        "In training: nothing, a random flip, a flip and a random crop, a flip and a crop of "
        "random area and shape, a flip and quarter turns, or a flip and a random shift over a "
        "black border, as is usual on CIFAR.",
    )
    rand_augment: int = option(
        0,
        "If set, RandAugment makes two random changes of colour or shape, of this strength. 9 is "
        "usual.",
        0,
        MAX_RAND_AUGMENT,
    )
    random_erasing: float = option(
        0.0, "The chance that a random part of a picture is covered with noise.", 0, 1
    )
    shrink_to: int | None = option(
        None,
        "Train on copies whose shorter side has this many pixels, such as 384. They are made once "
        "and read faster, but small crops lose detail.",
        16,
    )

    @property
    def crops(self) -> bool:
        """Whether the model sees a random part of each picture, and not the usual one."""
        return self.augmentation in ("crop", "resized_crop")
