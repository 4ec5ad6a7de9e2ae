"""The flags of `distill` and `compress`, and the refusal of flags that a job cannot use."""

from collections.abc import Collection

from bcn_keras.common.errors import UserError
from bcn_keras.common.options import Flags, Options, option, part, whole_numbers
from bcn_keras.readers.options import BOXES_HELP, IMAGE_ROOT_HELP
from bcn_keras.training.recipe.options import PoolOptions


def refuse_other_flags(given: Flags, accepted: Collection[str], reason: str) -> None:
    """Raises `UserError` if any `given` flag is not `accepted`. The message opens with `reason`."""
    refused = sorted(given.keys() - {*accepted})
    if refused:
        names = ", ".join(f"--{name}" for name in refused)
        raise UserError(f"{reason}, so leave out {names}.")


class DistillOptions(Options):
    """The flags of `distill`."""

    TITLE = "Distillation"

    workdir: str = option("", "The finished run to learn from: the teacher.")
    output: str = option("", "The new run folder: the student.")
    backbone: str = option("mobilenet_v3", "The student's network, named as for `train`.")
    weights: str | None = option(None, "Its starting weights, as for `train`.")
    image_size: int | None = option(
        None, "Its input's side. Default: 96 or 128 pixels, by the size of the pictures.", 16, 2048
    )
    epochs: int | None = option(None, "Default: 5 to 60, and fewer for more pictures.", 1)
    seed: int | None = option(None, "As for `train`. Default: the teacher's.", 0, 2**31 - 1)
    checkpoint_minutes: float = option(2.0, "The time between two checkpoints.", 0)
    data: str | None = option(None, "Where the teacher's pictures lie now, if they have moved.")
    path_column: str | None = option(None, "The column of paths in a CSV file of --unlabelled.")
    image_root: str | None = option(None, IMAGE_ROOT_HELP)
    boxes: bool = option(True, BOXES_HELP)
    pool: PoolOptions = part(PoolOptions)

    def __post_init__(self) -> None:
        if not (self.workdir and self.output):
            raise UserError("Give --workdir, a finished run, and --output, a new folder.")


class CompressOptions(Options):
    """The flags of `compress`."""

    TITLE = "Compression"

    workdir: str = option("", "A run trained with --head=bilinear --bilinear_root=before.")
    output: str = option("", "The new run folder.")
    data: str | None = option(None, "The pictures to score before and after. Default: the run's.")
    rank: str = option("8", "r, an even number. A list draws the plots, and its first is stored.")
    reduced_dim: str = option("100", "m. A list draws the plots, and its first is stored.")

    def __post_init__(self) -> None:
        if not (self.workdir and self.output):
            raise UserError("Give --workdir, a full bilinear run, and --output, a new folder.")
        if min(*self.ranks, *self.reduced_dims) < 1 or any(rank % 2 for rank in self.ranks):
            raise UserError("--rank must be even and positive, and --reduced_dim positive.")

    @property
    def ranks(self) -> list[int]:
        """The ranks to try."""
        return whole_numbers("rank", self.rank)

    @property
    def reduced_dims(self) -> list[int]:
        """The dimensions to try."""
        return whole_numbers("reduced_dim", self.reduced_dim)
