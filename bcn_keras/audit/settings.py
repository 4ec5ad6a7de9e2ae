"""What to check."""

from dataclasses import dataclass, field

from bcn_keras.data.settings import DataSettings
from bcn_keras.options import Options, option


@dataclass(frozen=True)
class AuditSettings(Options):
    """Checks"""

    output: str = option(
        "data_check", "The folder for findings.csv, counts.csv and counts.png, or a CSV's own name."
    )
    compare_pictures: bool = option(
        True, "Look for near-duplicates and wrong labels, with one pass of a backbone."
    )
    backbone: str | None = option(None, "The backbone for that. Default: the automatic recipe's.")
    weights: str | None = option(None, "Its weights, where they cannot be downloaded.")
    image_size: int | None = option(None, "Its input. Default: the automatic recipe's.", 16, 2048)

    source: DataSettings = field(default_factory=DataSettings)
