"""FGVC-Aircraft, by variant. It trains on trainval, as the papers do."""

from pathlib import Path

from bcn_keras.data.dataset import Record
from bcn_keras.data.settings import DataSettings
from bcn_keras.data.sources.archive import Archive, read_pairs


def _records(root: Path, _: DataSettings) -> list[Record]:
    data = root / "data" if (root / "data").is_dir() else root
    return [
        Record(str(data / "images" / f"{key}.jpg"), variant, split)
        for split, part in (("train", "trainval"), ("test", "test"))
        for key, variant in read_pairs(data / f"images_variant_{part}.txt").items()
    ]


ARCHIVE = Archive(
    name="FGVC-Aircraft",
    folder="aircraft",
    num_classes=100,
    download="the files of fgvc-aircraft-2013b.tar.gz from "
    "https://www.robots.ox.ac.uk/~vgg/data/fgvc-aircraft",
    markers=("data/images_variant_*.txt", "images_variant_*.txt"),
    records=_records,
)
