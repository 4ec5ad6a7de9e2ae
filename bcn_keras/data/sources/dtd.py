"""The Describable Textures Dataset. As on the poster, one part trains and two are scored."""

from pathlib import Path

from bcn_keras.data.dataset import Record
from bcn_keras.data.settings import DataSettings
from bcn_keras.data.sources.archive import Archive, read_lines


def _records(root: Path, settings: DataSettings) -> list[Record]:
    return [
        Record(str(root / "images" / path), path.split("/")[0], split)
        for part, split in (("train", "train"), ("val", "test"), ("test", "test"))
        for path in read_lines(root / "labels" / f"{part}{settings.fold}.txt")
    ]


ARCHIVE = Archive(
    name="DTD",
    folder="dtd",
    num_classes=47,
    download="the files of dtd-r1.0.1.tar.gz from https://www.robots.ox.ac.uk/~vgg/data/dtd",
    markers=("labels/train1.txt",),
    records=_records,
    flags=("fold",),
)
