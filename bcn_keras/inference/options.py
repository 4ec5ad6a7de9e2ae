"""The flags of `predict` and `serve`."""

from bcn_keras.dataset.options import ImagesOptions
from bcn_keras.options import Options, option, part


class RunOptions(Options):
    """What every command on a finished run has."""

    workdir: str = option("", "The run folder.")


class PredictOptions(RunOptions):
    TITLE = "Prediction"

    output: str = option("predictions.csv", "The CSV file to write.")
    top_k: int = option(5, "How many labels and scores each picture gets.", 1)
    target_precision: float | None = option(
        None, "The precision wanted of sure answers and of parents. Default: the run's.", 0, 1
    )
    per_group: bool = option(
        False, "One answer for the pictures of each group in a list, or else of each folder."
    )
    group_column: str | None = option(None, "The list's column of groups, if it has another name.")

    pictures: ImagesOptions = part(ImagesOptions)


class ServeOptions(RunOptions):
    TITLE = "Serving"

    workdir: str = option("", "The run folder. Its name is the model's in the URL.")
    host: str = option("127.0.0.1", "The address to listen on. 0.0.0.0 lets other machines in.")
    port: int = option(8501, "The port. 0 takes any that is free.", 0, 65535)
    top_k: int = option(5, "How many labels and scores each picture gets.", 1)
