"""What the race compares on a sample of the pictures, before any pass over all of them.

Each round gives its entrants' flags, and starts from the winner of the round before.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bcn_keras.recipe.automatic import LARGER_SIZES
from bcn_keras.recipe.choices import Choices, Flags, Situation

NAMING_BACKBONE = "siglip2_base"
SQUARE_ENOUGH = 0.1  # Where a centre crop cuts off less than this, framings hardly differ.


class Entrant(NamedTuple):
    """A costlier one must be clearly better to win."""

    flags: Flags
    cost: float = 0.0


Round = Callable[[Choices, Situation, tuple[int, ...]], list[Entrant]]


def _framings(choices: Choices, situation: Situation, sizes: tuple[int, ...]) -> list[Entrant]:
    cut_off = np.mean([1 - min(size) / max(size) for size in situation.sizes] or [0])
    if cut_off < SQUARE_ENOUGH or choices.given.keys() & {"framing", "crop_fraction"}:
        return []
    return [Entrant({"framing": framing}) for framing in ("crop", "stretch", "pad")]


def _backbones(choices: Choices, situation: Situation, sizes: tuple[int, ...]) -> list[Entrant]:
    named = choices.given.keys() & {"backbone", "weights", "second_backbone"}
    if named or choices.settings.schedule.epochs:
        return []
    own = {"backbone": choices.settings.model.backbone}
    joined = own | {"second_backbone": NAMING_BACKBONE}
    return [Entrant(own, 0), Entrant({"backbone": NAMING_BACKBONE}, 1), Entrant(joined, 2)]


def _sizes(choices: Choices, situation: Situation, sizes: tuple[int, ...]) -> list[Entrant]:
    """A larger input pays only as far as the photos have the pixels for it."""
    larger = LARGER_SIZES if choices.settings.recipe == "thorough" else ()
    fitting = {size for size in (*sizes, *larger) if sizes[0] < size <= situation.typical_side}
    if "image_size" in choices.given:
        return []
    return [Entrant({"image_size": size}, size) for size in (sizes[0], *sorted(fitting))]


def _mirrors(choices: Choices, situation: Situation, sizes: tuple[int, ...]) -> list[Entrant]:
    if choices.settings.recipe != "thorough" or "mirror" in choices.given:
        return []
    return [Entrant({"mirror": mirror}, mirror) for mirror in (False, True)]


ROUNDS: dict[str, Round] = {
    "framing": _framings,
    "backbone": _backbones,
    "size": _sizes,
    "mirror image": _mirrors,
}
