"""Reads WebDataset's shards: .tar files in which a picture and its label share a name."""

import itertools
import re
import tarfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from bcn_keras.dataset.names import split_in_folders, splits_among
from bcn_keras.readers.formats.export import Annotation, Export, label_field_question
from bcn_keras.readers.formats.sheets import SheetRow
from bcn_keras.readers.layouts import packed
from bcn_keras.readers.layouts.layout import Location
from bcn_keras.readers.lists.columns import could_be_labels
from bcn_keras.readers.lists.tabular import COLUMN_NAMES
from bcn_keras.readers.lists.text import read_json, read_text
from bcn_keras.readers.walk import find_files, is_picture_name

LAYOUT = "WebDataset shards"
LABEL_FIELDS = ("cls", *COLUMN_NAMES["label"].split())
SHARD_SUFFIXES = (".tar", ".tar.gz", ".tgz")
MEMBERS_PROBED = 30

Sample = dict[str, Path]  # Its files, by all that follows the first dot in their names.


def find(location: Location) -> list[Export]:
    """Returns an export for each shard in a folder, or one for a shard that has been unpacked."""
    if not location.path.is_dir():
        return []
    if any(is_picture_name(file.name) for file in location.files):
        return _read_unpacked(location)
    shards = [file for file in location.files if file.name.lower().endswith(SHARD_SUFFIXES)]
    if not (shards and _starts_with_samples(shards[0])):
        return []
    series = {shard: re.sub(r"[-_]?\d*(-of-\d+)?\..*", "", shard.name) for shard in shards}
    splits = splits_among(set(series.values()))
    exports = []
    for shard in shards:
        samples = _samples(find_files(packed.unpack(shard)))
        folders = shard.relative_to(location.path).parts[:-1]
        split = splits.get(series[shard]) or split_in_folders(folders) or ""
        exports.append(_to_export(shard, samples, split)._replace(archive=shard))
    return exports


def _starts_with_samples(file: Path) -> bool:
    """Tells a shard from any other archive, which may take long to unpack."""
    try:
        with tarfile.open(file) as tar:
            names = [Path(member.name) for member in itertools.islice(tar, MEMBERS_PROBED)]
    except (*packed.ARCHIVE_ERRORS, OSError):
        return False
    return _have_notes(_samples(names), ("cls", "json"))


def _read_unpacked(location: Location) -> list[Export]:
    """Reads loose samples. JSON beside pictures is of too many kinds, unless a .tar held them."""
    if not any(file.name.endswith((".cls", ".json")) for file in location.files):
        return []
    samples = _samples(location.files)
    is_flat = len({file.parent for sample in samples for file in sample.values()}) == 1
    is_shard = is_flat and location.options.data.lower().endswith(SHARD_SUFFIXES)
    if not _have_notes(samples, ("cls", "json") if is_shard else ("cls",)):
        return []
    return [_to_export(location.path, samples, split="")]


def _samples(files: Iterable[Path]) -> list[Sample]:
    """Groups files by their names up to the first dot, and keeps the groups with a picture."""
    samples = defaultdict[Path, Sample](dict)
    for file in files:
        key, _, kind = file.name.partition(".")
        samples[file.parent / key][kind.lower()] = file
    return [sample for sample in samples.values() if _picture_of(sample)]


def _picture_of(sample: Sample) -> Path | None:
    """Returns the picture with the shortest suffix, since 1.seg.png is a mask of 1.jpg."""
    kinds = (kind for kind, file in sample.items() if is_picture_name(file.name))
    return sample.get(min(kinds, key=len, default=""))


def _have_notes(samples: Sequence[Sample], kinds: Sequence[str]) -> bool:
    return 2 * sum(1 for sample in samples if sample.keys() & kinds) > len(samples)


def _to_export(source: Path, samples: Sequence[Sample], split: str) -> Export:
    """Labels the samples by their .cls, or else by a field of their .json."""
    annotations = []
    for sample in samples:
        notes = read_json(sample["json"]) if "json" in sample else {}
        fields = notes if isinstance(notes, dict) else {}
        if "cls" in sample:
            fields["cls"] = read_text(sample["cls"])
        row = SheetRow.from_fields(fields)
        picture = _picture_of(sample) or source
        label = row.get(*LABEL_FIELDS)
        annotations.append(Annotation(picture.name, str(picture), label, [row], split=split))
    export = Export(LAYOUT, source, annotations)
    if any(annotation.label for annotation in annotations):
        return export
    cells = {
        name: [annotation.get(name) for annotation in annotations] for name in export.columns()
    }
    likely = {name: set(values) for name, values in cells.items() if could_be_labels(name, values)}
    return export._replace(label_error=label_field_question(source, likely) if likely else None)
