"""What to export, and what to predict."""

from dataclasses import dataclass, field

from bcn_keras.data.settings import ImagesSettings
from bcn_keras.options import Options, option


@dataclass(frozen=True)
class ExportSettings(Options):
    """Export"""

    workdir: str = option("", "The run folder.")
    export_dir: str | None = option(
        None, "Each export becomes the next numbered folder here. Default: export/ in the run."
    )
    top_k: int = option(5, "How many labels and scores each picture gets.", 1)


@dataclass(frozen=True)
class PredictSettings(Options):
    """Prediction"""

    workdir: str = option("", "The run folder.")
    output: str = option("predictions.csv", "The CSV file to write.")
    top_k: int = option(5, "How many labels and scores each picture gets.", 1)

    source: ImagesSettings = field(default_factory=ImagesSettings)
