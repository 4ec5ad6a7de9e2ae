"""The flags of `check_data`, `review` and `count`."""

from typing import Literal

from bcn_keras.dataset.options import DataOptions, ImagesOptions
from bcn_keras.errors import UserError
from bcn_keras.inference.options import RunOptions
from bcn_keras.options import Options, option, part
from bcn_keras.season.options import AUDITED_HELP, CORRECTIONS_HELP, SubjectOptions


class CheckOptions(Options):
    TITLE = "Checks"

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

    dataset: DataOptions = part(DataOptions)


class ReviewOptions(RunOptions):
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

    @property
    def divisions(self) -> list[str]:
        return [*dict.fromkeys(filter(None, map(str.strip, (self.by or "").split(","))))]
