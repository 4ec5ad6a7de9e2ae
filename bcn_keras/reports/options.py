"""The flags of `evaluate` and `explain`."""

from typing import Literal

from bcn_keras.common.options import option, part
from bcn_keras.readers.options import DataOptions, ImagesOptions
from bcn_keras.runs.options import AnsweringOptions, RunOptions


class EvaluateOptions(AnsweringOptions):
    """The options of the `evaluate` command."""

    TITLE = "Evaluation. Without --data it reads the run's own"

    split: Literal["auto", "test", "val", "train", "all"] = option(
        "auto", "auto is test where there is one, then val, then every picture."
    )
    output: str | None = option(None, "The folder to write. Default: evaluation/ in the run.")
    against: str | None = option(None, "Another run, to compare with on the same pictures.")

    dataset: DataOptions = part(DataOptions)


class ExplainOptions(RunOptions):
    """The options of the `explain` command."""

    TITLE = "Explanation"

    method: Literal["gradcam", "gradient", "activation", "superpixel", "all"] = option(
        "gradcam",
        "Grad-CAM, the score's gradient on the pixels, the mean of the feature map, or the "
        "superpixels that the answer needs (the slowest by far).",
    )
    label: str | None = option(None, "The class to explain. Default: each picture's predicted one.")
    output: str = option("explanations", "The folder for the PNG files.")

    pictures: ImagesOptions = part(ImagesOptions)
