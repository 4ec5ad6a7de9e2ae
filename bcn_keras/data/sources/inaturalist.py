"""iNaturalist 2018. Its test labels are secret, so its validation set is the test split."""

import json
from pathlib import Path
from typing import Any

from bcn_keras.console import caveat
from bcn_keras.data.dataset import Record
from bcn_keras.data.settings import DataSettings
from bcn_keras.data.sources import ranks
from bcn_keras.data.sources.archive import Archive, read_pairs, told_apart
from bcn_keras.data.sources.text import read_text


def _read_json(path: Path) -> Any:
    return json.loads(read_text(path))


def _category_ids(root: Path, part: str) -> dict[str, int]:
    """Each picture's category, from the official JSON or the long-tail papers' list file."""
    listed = root / f"iNaturalist18_{part}.txt"
    if listed.exists():
        return {path: int(category) for path, category in read_pairs(listed).items()}
    if not (root / f"{part}2018.json").exists():
        caveat(f"{root} has no {part}2018.json, so that split is empty.")
        return {}
    contents = _read_json(root / f"{part}2018.json")
    paths = {image["id"]: image["file_name"] for image in contents["images"]}
    return {paths[row["image_id"]]: row["category_id"] for row in contents["annotations"]}


def _records(root: Path, _: DataSettings) -> list[Record]:
    """The split files hide the names and ranks of `categories.json` behind numbers."""
    categories = _read_json(file) if (file := root / "categories.json").exists() else []
    names = told_apart({row["id"]: row["name"] for row in categories})
    lineages = {row["id"]: ranks.of_category(row) for row in categories}
    return [
        Record(
            f"{root}/{path}",
            names[category] if names else f"{category:04d}",
            split,
            lineage=lineages.get(category, ()),
        )
        for part, split in (("train", "train"), ("val", "test"))
        for path, category in _category_ids(root, part).items()
    ]


ARCHIVE = Archive(
    name="iNaturalist 2018",
    folder="inat2018",
    num_classes=8142,
    download="train_val2018.tar.gz (120 GB), train2018.json.tar.gz, val2018.json.tar.gz and "
    "categories.json.tar.gz from https://github.com/visipedia/inat_comp/tree/master/2018",
    markers=("train2018.json", "val2018.json", "iNaturalist18_*.txt"),
    records=_records,
)
