"""The flags of `experiments.compare`."""

from bcn_keras.common.errors import UserError
from bcn_keras.common.options import Options, option, part
from bcn_keras.training.recipe.options import TrainOptions


class CompareOptions(Options):
    """The variants to compare and how to train them, with any flags of `train` for them all."""

    TITLE = "Comparison"

    variants: str = option("", "The list of variants.")
    output: str = option("", "The folder for table.md, the plots and the results.")
    seeds: str = option("0,1,2", "The seeds of each variant.")
    tune: bool = option(
        False,
        "Give each variant the rate that does best on a validation split, and double its epochs "
        "until that gains nothing.",
    )
    per_class: int | None = option(None, "The most training pictures that a class keeps.", 1)
    job: TrainOptions = part(TrainOptions)

    def __post_init__(self) -> None:
        if not (self.variants and self.output):
            raise UserError("Give --variants, a list of variants, and --output, a folder.")
