"""The flags of `serve`."""

from bcn_keras.common.options import option
from bcn_keras.runs.options import AnsweringOptions


class ServeOptions(AnsweringOptions):
    """The options of the `serve` command."""

    TITLE = "Serving"

    workdir: str = option(
        "", "The run's folder, .zip or hf:// handle. Its name is the model's in the URL."
    )
    host: str = option("127.0.0.1", "The address to listen on. 0.0.0.0 lets other machines in.")
    port: int = option(8501, "The port. 0 takes any that is free.", 0, 65535)
    top_k: int = option(5, "How many labels and scores each picture gets.", 1)
