"""The flags of `predict`, and those that it shares with `count`."""

from typing import Literal

from bcn_keras.dataset.options import ImagesOptions
from bcn_keras.inference.options import RunOptions
from bcn_keras.options import Options, option, part

AUDITED_HELP = "The labels of a random sample of these pictures, such as `review --audit` draws."
CORRECTIONS_HELP = "Files of your own labels, with commas between. They go before the model's."


class SubjectOptions(Options):
    TITLE = "Several pictures of one subject"

    per_group: bool = option(
        False, "One answer for the pictures of each group in a list, or else of each folder."
    )
    group_column: str | None = option(None, "The list's column of groups, if it has another name.")
    burst_seconds: float | None = option(
        None, "One answer for the photos of a folder that follow each other within this time.", 0
    )
    date_order: Literal["dmy", "mdy"] | None = option(
        None, "Whether a list's dates such as 02/05/2024 begin with the day or with the month."
    )

    @property
    def are_grouped(self) -> bool:
        return self.per_group or self.burst_seconds is not None


class PredictOptions(RunOptions):
    TITLE = "Prediction"

    output: str = option("predictions.csv", "The CSV file to write.")
    top_k: int = option(5, "How many labels and scores each picture gets.", 1)
    target_precision: float | None = option(
        None, "The precision wanted of sure answers and of parents. Default: the run's.", 0, 1
    )
    audited: str | None = option(None, f"{AUDITED_HELP} They decide which scores are sure.")
    corrections: str | None = option(None, CORRECTIONS_HELP)
    sort_into: str | None = option(
        None, "A new folder, to get a folder of links for each class, with the unsure apart."
    )
    copy: bool = option(False, "Put copies there, and not links.")
    xmp: bool = option(False, "Add each label as a keyword to an XMP sidecar beside its photo.")

    pictures: ImagesOptions = part(ImagesOptions)
    subjects: SubjectOptions = part(SubjectOptions)
