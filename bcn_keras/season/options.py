"""The flags of `predict`, `review` and `count`."""

from typing import Literal

from bcn_keras.common.errors import UserError
from bcn_keras.common.hardware import DeviceOptions
from bcn_keras.common.options import Options, option, part
from bcn_keras.readers.options import ImagesOptions
from bcn_keras.runs.options import AnsweringOptions, RunOptions

AUDITED_HELP = "The labels of a random sample of these pictures, such as `review --audit` draws."
CORRECTIONS_HELP = "Files of your own labels, with commas between. They go before the model's."


class SubjectOptions(Options):
    """The flags that give several pictures of one subject a single answer."""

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
        """True if the pictures of a group or a burst get one answer."""
        return self.per_group or self.burst_seconds is not None


class PredictOptions(AnsweringOptions):
    """The flags of `predict`."""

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
    devices: DeviceOptions = part(DeviceOptions)


class ReviewOptions(RunOptions):
    """The flags of `review`."""

    TITLE = "Review"

    output: str = option(
        "review.html", "The page to write, a folder for review.html, or a CSV file to fill in."
    )
    audit: int = option(
        0,
        "Draw this many pictures at random, for `count` and `predict`, and not to train on.",
        0,
        10_000,
    )
    audited: str | None = option(
        None, "An earlier audit's labels, which the new one starts with, to top that up."
    )
    limit: int = option(2000, "The most pictures to show. Each adds about 30 kB.", 1, 10_000)

    pictures: ImagesOptions = part(ImagesOptions)

    def __post_init__(self) -> None:
        if self.audited and not self.audit:
            raise UserError("--audited tops up an audit. Give its size too, as in --audit=100.")


class CountOptions(RunOptions):
    """The flags of `count`."""

    TITLE = "Counting"

    output: str = option("counts.csv", "The CSV file to write. A plot of its name goes beside it.")
    audited: str | None = option(None, f"{AUDITED_HELP} They correct the counts.")
    corrections: str | None = option(None, CORRECTIONS_HELP)
    by: str | None = option(
        None,
        "What to count by, with commas between: a column of the list, folder, a level of folders "
        "such as folder1, or the photos' year, month, week, day or hour.",
    )

    pictures: ImagesOptions = part(ImagesOptions)
    subjects: SubjectOptions = part(SubjectOptions)
    devices: DeviceOptions = part(DeviceOptions)

    @property
    def divisions(self) -> list[str]:
        """The names in `--by`, in order and without repeats."""
        names = [name.strip() for name in (self.by or "").split(",")]
        return list(dict.fromkeys(name for name in names if name))
