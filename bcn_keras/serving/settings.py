"""What to export."""

from dataclasses import dataclass

from bcn_keras.options import Options, option


@dataclass(frozen=True)
class ExportSettings(Options):
    """Export"""

    workdir: str = option("", "The run folder.")
    export_dir: str | None = option(
        None, "Each export becomes the next numbered folder here. Default: export/ in the run."
    )
    top_k: int = option(5, "How many labels and scores each picture gets.", 1)
