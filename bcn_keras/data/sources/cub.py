"""CUB-200-2011."""

from pathlib import Path

from bcn_keras.data.dataset import Record
from bcn_keras.data.settings import DataSettings
from bcn_keras.data.sources.archive import Archive, read_pairs

SPLITS = {"1": "train", "0": "test"}


def _records(root: Path, _: DataSettings) -> list[Record]:
    names = read_pairs(root / "classes.txt")
    labels = read_pairs(root / "image_class_labels.txt")
    is_training = read_pairs(root / "train_test_split.txt")
    return [
        Record(str(root / "images" / path), names[labels[key]], SPLITS[is_training[key]])
        for key, path in read_pairs(root / "images.txt").items()
    ]


ARCHIVE = Archive(
    name="CUB-200-2011",
    folder="cub200",
    num_classes=200,
    download="the files of CUB_200_2011.tgz from https://www.vision.caltech.edu/datasets/cub_200_2011",
    markers=("image_class_labels.txt",),
    records=_records,
)
