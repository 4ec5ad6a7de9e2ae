"""The flags of `check_data`."""

from typing import Literal

from bcn_keras.common.options import Options, option, part
from bcn_keras.readers.options import DataOptions


class CheckOptions(Options):
    """The flags of `check_data`."""

    TITLE = "Checks"

    output: str = option(
        "data_check", "The folder for findings.csv, counts.csv and counts.png, or a CSV's own name."
    )
    compare_pictures: bool = option(
        True, "Look for near-duplicates, wrong labels and outliers, with one pass of a backbone."
    )
    recipe: Literal["auto", "quick", "thorough"] | None = option(
        None, "That of the `train` to follow, which then finds these features in the cache."
    )
    backbone: str | None = option(None, "The backbone for that. Default: the automatic recipe's.")
    weights: str | None = option(None, "Its weights, where they cannot be downloaded.")
    image_size: int | None = option(None, "Its input. Default: the automatic recipe's.", 16, 2048)

    dataset: DataOptions = part(DataOptions)
