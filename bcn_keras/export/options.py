"""The flags of `export`."""

from typing import Literal

from bcn_keras.common.errors import UserError
from bcn_keras.common.options import option
from bcn_keras.runs.options import AnsweringOptions


class ExportOptions(AnsweringOptions):
    """The options of the `export` command."""

    TITLE = "Export"

    format: Literal["saved_model", "onnx", "litert", "run"] = option(
        "saved_model",
        "For TF Serving, for ONNX Runtime, for phones and small boards, or one .zip that every "
        "command opens.",
    )
    export_dir: str | None = option(
        None,
        "The folder to write. Each SavedModel becomes the next numbered folder in it. For run "
        "it may name the .zip. Default: export/, or export_FORMAT/, in the run.",
    )
    int8: bool = option(False, "Round the weights of onnx or litert to a third of the size.")
    data: str | None = option(None, "Labelled pictures to try it on. Default: the run's held-out.")
    force: bool = option(False, "Keep an export that fails its check.")
    top_k: int = option(5, "How many labels and scores a SavedModel gives each picture.", 1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.int8 and self.format not in ("onnx", "litert"):
            raise UserError("--int8 needs --format=onnx or --format=litert.")
