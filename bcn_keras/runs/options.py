"""The flags that the commands on a finished run share."""

from bcn_keras.common.options import Options, option
from bcn_keras.inference.recall import MIN_RECALL_HELP, parse_min_recall


class RunOptions(Options):
    """The options that every command on a finished run has."""

    workdir: str = option(
        "", "The run: its folder, its .zip from `export --format=run`, or hf://owner/name."
    )


class AnsweringOptions(RunOptions):
    """The options of the commands whose answers may go by another limit than the run's."""

    min_recall: str | None = option(None, f"{MIN_RECALL_HELP} Default: the run's. none drops that.")

    def __post_init__(self) -> None:
        parse_min_recall(self.min_recall)
