"""What to evaluate, and what to explain."""

from dataclasses import dataclass, field
from typing import Literal

from bcn_keras.data.settings import DataSettings, ImagesSettings
from bcn_keras.options import Options, option


@dataclass(frozen=True)
class EvaluateSettings(Options):
    """Evaluation. Without --data it reads the run's own"""

    workdir: str = option("", "The run folder.")
    split: Literal["auto", "test", "val", "train", "all"] = option(
        "auto", "auto is test where there is one, then val, then every picture."
    )
    output: str | None = option(None, "The folder to write. Default: evaluation/ in the run.")

    source: DataSettings = field(default_factory=DataSettings)


@dataclass(frozen=True)
class ExplainSettings(Options):
    """Explanation"""

    workdir: str = option("", "The run folder.")
    method: Literal["gradcam", "gradient", "activation", "superpixel", "all"] = option(
        "gradcam",
        "Grad-CAM, the score's gradient on the pixels, the mean of the feature map, or the "
        "superpixels that the answer needs (the slowest by far).",
    )
    label: str | None = option(None, "The class to explain. Default: each picture's predicted one.")
    output: str = option("explanations", "The folder for the PNG files.")

    source: ImagesSettings = field(default_factory=ImagesSettings)
