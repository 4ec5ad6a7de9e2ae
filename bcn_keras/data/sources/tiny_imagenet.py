"""Tiny ImageNet. Its test labels are secret, so its validation set is the test split."""

from pathlib import Path

from bcn_keras.data.dataset import Record
from bcn_keras.data.settings import DataSettings
from bcn_keras.data.sources.archive import Archive, read_lines, read_pairs, told_apart
from bcn_keras.data.sources.walk import find_pictures


def _records(root: Path, _: DataSettings) -> list[Record]:
    train = root / "train"
    rows = [(path, path.relative_to(train).parts[0], "train") for path in find_pictures(train)]
    for name, key, *_box in map(str.split, read_lines(root / "val/val_annotations.txt")):
        rows.append((root / "val/images" / name, key, "test"))
    words = read_pairs(root / "words.txt") if (root / "words.txt").exists() else {}
    names = told_apart({key: words.get(key, key).split(",")[0] for _path, key, _split in rows})
    return [Record(str(path), names[key], split) for path, key, split in rows]


ARCHIVE = Archive(
    name="Tiny ImageNet",
    folder="tiny-imagenet-200",
    num_classes=200,
    download="the files of tiny-imagenet-200.zip from http://cs231n.stanford.edu",
    markers=("val/val_annotations.txt",),
    records=_records,
    unless_rearranged="val/images/*.*",
)
