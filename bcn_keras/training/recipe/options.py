"""The flags of `train` and `load_dataset`."""

from typing import Literal

from bcn_keras.common.errors import UserError
from bcn_keras.common.hardware import DeviceOptions
from bcn_keras.common.options import Flags, Options, option, part
from bcn_keras.dataset.pool import NO_PICTURES
from bcn_keras.dataset.table import Dataset
from bcn_keras.images.augmentation import AugmentationSpec
from bcn_keras.images.framing import PictureSpec
from bcn_keras.readers.options import DataOptions, ImagesOptions
from bcn_keras.readers.unlabelled import list_unlabelled_pool
from bcn_keras.training.recipe.recipe import Recipe


class PoolOptions(Options):
    """The pool: unlabelled pictures that a job may learn from."""

    TITLE = "Unlabelled pictures"

    unlabelled: str | None = option(
        None, "More pictures of your classes to learn from, given as for `predict --images`."
    )
    max_unlabelled: int = option(4000, "If there are more of them, so many are drawn.", 1)

    def listed(self, flags: Flags, table: Dataset) -> Dataset:
        """Lists the pool's pictures that are not in `table`, without opening them.

        The job's `flags` say how a list is read, and give the seed that draws from a long one.
        """
        if not self.unlabelled:
            return NO_PICTURES
        images = ImagesOptions.of(flags | {"images": self.unlabelled})
        seed = flags.get("seed") or 0
        return list_unlabelled_pool(
            images, flags.get("group_column"), table, self.max_unlabelled, seed
        )

    def unread(self) -> dict[str, str]:
        """Lists the limit on the pool's size where there is no pool."""
        return {} if self.unlabelled else {"max_unlabelled": "--unlabelled"}


class TrainOptions(Options):
    """The flags of `train`.

    Attributes:
        asked: The recipe as the flags alone give it, before anything is chosen.
    """

    TITLE = "Job"
    MOST_USED = (
        *("data", "workdir", "unlabelled", "recipe", "backbone", "image_size"),
        *("epochs", "target_precision", "min_recall", "add_to", "corrections", "seed", "dry_run"),
    )

    workdir: str = option("", "The run folder to write.")
    init_from: str | None = option(
        None, "A finished run whose weights to start from. Only the classes of --data are kept."
    )
    add_to: str | None = option(
        None, "A finished run whose pictures, classes and choices to keep, and add --data to."
    )
    corrections: str | None = option(
        None, "The CSV file that review.html saves, or several with commas between."
    )
    classes: str | None = option(
        None, "A file with a class's name on each line. Classes with no pictures go by their names."
    )
    rename: str | None = option(
        None, "A CSV file with the columns old and new. Classes that get one name are merged."
    )
    model: str | None = option(
        None, "A .keras file of your own model from pixels to logits, to adopt without training."
    )
    class_names: str | None = option(
        None, "For --model: a file with a class's name on each line, in the order of its outputs."
    )
    dry_run: bool = option(
        False,
        "Check the flags, print the plan, time a few steps to say how long it takes, and stop.",
    )
    keep_checkpoints: bool = option(
        False, "Do not delete the checkpoints when the job has finished."
    )
    dataset: DataOptions = part(DataOptions)
    pool: PoolOptions = part(PoolOptions)
    asked: Recipe = part(Recipe)
    devices: DeviceOptions = part(DeviceOptions)

    @property
    def has_names_alone(self) -> bool:
        """Whether the job has class names, and no labelled picture."""
        return bool(self.classes and not (self.dataset.data or self.add_to or self.model))

    def require_workdir(self) -> None:
        """Raises `UserError` if the job would write a run, and has no folder for it."""
        if not (self.workdir or self.dry_run):
            raise UserError("--workdir is missing. Give a new folder for the run.")

    def __post_init__(self) -> None:
        if self.pool.unlabelled and not (self.classes or self.dataset.data or self.add_to):
            raise UserError(
                "--unlabelled needs labelled pictures as --data, or --classes: a file with a "
                "class's name on each line."
            )
        if self.init_from and self.add_to:
            raise UserError("--init_from and --add_to both name the run to start from. Give one.")


class BatchOptions(Options):
    """The keywords of `load_dataset`."""

    split: Literal["train", "val", "test"] = option("train", "The part to read.")
    batch_size: int = option(32, "Pictures in a batch.", 1)
    drop_remainder: bool = option(False, "Leave out the last batch if it is smaller.")
    seed: int = option(0, "Decides the order and the augmentation.", 0)

    dataset: DataOptions = part(DataOptions)
    pictures: PictureSpec = part(PictureSpec)
    augmenting: AugmentationSpec = part(AugmentationSpec)
