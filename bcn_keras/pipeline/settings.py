"""The flags of the commands other than `train`."""

from dataclasses import dataclass, field
from typing import Literal

from bcn_keras.data.picture_settings import PictureSettings
from bcn_keras.data.settings import DataSettings, ImagesSettings
from bcn_keras.errors import UserError
from bcn_keras.options import Options, option, whole_numbers


@dataclass(frozen=True)
class EvaluateSettings(Options):
    """Evaluation. Without --data it reads the run's own"""

    workdir: str = option("", "The run folder.")
    split: Literal["auto", "test", "val", "train", "all"] = option(
        "auto", "auto is test where there is one, then val, then every picture."
    )
    output: str | None = option(None, "The folder to write. Default: evaluation/ in the run.")

    dataset: DataSettings = field(default_factory=DataSettings)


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

    pictures: ImagesSettings = field(default_factory=ImagesSettings)


@dataclass(frozen=True)
class AuditSettings(Options):
    """Checks"""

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

    dataset: DataSettings = field(default_factory=DataSettings)


@dataclass(frozen=True)
class ExportSettings(Options):
    """Export"""

    workdir: str = option("", "The run folder.")
    format: Literal["saved_model", "onnx", "litert"] = option(
        "saved_model", "For TF Serving, for ONNX Runtime, or for phones and small boards."
    )
    export_dir: str | None = option(
        None,
        "The folder to write. Each SavedModel becomes the next numbered folder in it. Default: "
        "export/, export_onnx/ or export_litert/ in the run.",
    )
    int8: bool = option(False, "Round the weights of onnx or litert to a third of the size.")
    data: str | None = option(None, "Labelled pictures to try it on. Default: the run's held-out.")
    force: bool = option(False, "Keep an export that loses over half a point of accuracy.")
    top_k: int = option(5, "How many labels and scores a SavedModel gives each picture.", 1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.int8 and self.format == "saved_model":
            raise UserError("--int8 needs --format=onnx or --format=litert.")


@dataclass(frozen=True)
class ServeSettings(Options):
    """Serving"""

    workdir: str = option("", "The run folder. Its name is the model's in the URL.")
    host: str = option("127.0.0.1", "The address to listen on. 0.0.0.0 lets other machines in.")
    port: int = option(8501, "The port. 0 takes any that is free.", 0, 65535)
    top_k: int = option(5, "How many labels and scores each picture gets.", 1)


@dataclass(frozen=True)
class PredictSettings(Options):
    """Prediction"""

    workdir: str = option("", "The run folder.")
    output: str = option("predictions.csv", "The CSV file to write.")
    top_k: int = option(5, "How many labels and scores each picture gets.", 1)
    target_precision: float | None = option(
        None, "The precision wanted of sure answers and of parents. Default: the run's.", 0, 1
    )
    per_group: bool = option(
        False, "One answer for the pictures of each group in a list, or else of each folder."
    )
    group_column: str | None = option(None, "The list's column of groups, if it has another name.")

    pictures: ImagesSettings = field(default_factory=ImagesSettings)


@dataclass(frozen=True)
class ReviewSettings(Options):
    """Review"""

    workdir: str = option("", "The run folder.")
    output: str = option("review.html", "The page to write, or a folder for review.html.")
    limit: int = option(2000, "The most pictures to show. Each adds about 30 kB.", 1, 10_000)

    pictures: ImagesSettings = field(default_factory=ImagesSettings)


@dataclass(frozen=True)
class CompressSettings(Options):
    """Compression"""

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
        return whole_numbers("rank", self.rank)

    @property
    def reduced_dims(self) -> list[int]:
        return whole_numbers("reduced_dim", self.reduced_dim)


@dataclass(frozen=True)
class DatasetSettings(Options):
    """The keywords of `load_dataset`"""

    split: Literal["train", "val", "test"] = option("train", "The part to read.")
    batch_size: int = option(32, "Pictures in a batch.", 1)
    seed: int = option(0, "Decides the order and the augmentation.", 0)

    dataset: DataSettings = field(default_factory=DataSettings)
    pictures: PictureSettings = field(default_factory=PictureSettings)


@dataclass(frozen=True)
class CacheSettings(Options):
    """Cache"""

    clear: bool = option(False, "Delete all of it. Do that only while no job runs.")
