"""The flags that say which pictures to read, and how."""

from typing import Literal

from bcn_keras.common.options import Options, option

IMAGE_ROOT_HELP = "The folder with the pictures that a file lists, if not that file's own folder."
BOXES_HELP = "Where the data gives boxes, the model sees only what is in them."
DETECTIONS_HELP = "A detector's JSON for these pictures, or several. The model sees its animals."
MIN_CONFIDENCE_HELP = "A detector's boxes below this are left out. Default: its file's, or 0.2."


class DataOptions(Options):
    """The flags that say where the labelled pictures are, and how to read them."""

    TITLE = "Data"

    data: str = option(
        "",
        "A folder of pictures, a file of labels (CSV, list, .xlsx or JSON), a .zip or .tar of "
        "either, or tfds:NAME.",
    )
    path_column: str | None = option(
        None, "The table's column of paths, by name or number, or its columns of folder,file."
    )
    label_column: str | None = option(
        None, "The table's or export's column of labels, or a column of 0 and 1 for each class."
    )
    split_column: str | None = option(None, "The table's column of train, val and test.")
    group_column: str | None = option(None, "The table's column of subjects, sites or bursts.")
    find_groups: bool = option(
        True,
        "Measure the model on sites, subjects, days or cameras that it has not seen, where a "
        "column names those or the pictures show that they matter.",
    )
    fold: int = option(1, "Which of DTD's ten folds to read.", 1, 10)
    imbalance_ratio: float = option(
        1.0, "Cuts the training split to a long tail with this ratio of largest to smallest.", 1
    )
    imbalance_order: Literal["size", "published"] = option(
        "size",
        "Which classes that cut thins most: the smallest, or as in CIFAR-LT the last in the "
        "labels' order.",
    )
    imbalance_seed: int = option(0, "Decides which classes and pictures that cut keeps.", 0)
    strict_pictures: bool = option(False, "Stop at a bad picture or row; do not skip it.")
    image_root: str | None = option(None, IMAGE_ROOT_HELP)
    class_depth: int | None = option(
        None,
        "Which folder names a picture's class: 1 is the first below --data, or below train/. "
        "Without it, the innermost that is not named like images/ or day1/. -1 is that too, and "
        "makes groups of the folders above it.",
        -1,
    )
    parent_columns: str | None = option(
        None,
        "The table's columns that say what each class is a kind of, with commas between. Default: "
        "genus, family and the other ranks.",
    )
    boxes: bool = option(True, BOXES_HELP)
    detections: str | None = option(None, DETECTIONS_HELP)
    min_confidence: float | None = option(None, MIN_CONFIDENCE_HELP, 0, 1)
    keywords: str | None = option(
        None, "The XMP keywords that are labels, or their branches, with commas between."
    )

    def unread(self) -> dict[str, str]:
        """Returns the flags that play no part here, each with the flag that it needs."""
        if self.imbalance_ratio > 1:
            return {}
        return dict.fromkeys(("imbalance_order", "imbalance_seed"), "--imbalance_ratio")


class ImagesOptions(Options):
    """The flags that say where the unlabelled pictures are."""

    TITLE = "Pictures to answer for"

    images: str = option(
        "",
        "Pictures, folders, patterns such as *.jpg, text or CSV files that list pictures, or "
        "an export such as MegaDetector's JSON, with commas between.",
    )
    path_column: str | None = option(None, "A table's column of paths, or its folder,file.")
    image_root: str | None = option(None, IMAGE_ROOT_HELP)
    boxes: bool = option(True, BOXES_HELP)
    detections: str | None = option(None, DETECTIONS_HELP)
    min_confidence: float | None = option(None, MIN_CONFIDENCE_HELP, 0, 1)
