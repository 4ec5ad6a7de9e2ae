"""Where a source says what each class is a kind of: in columns, fields or folders."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from bcn_keras.dataset.lineages import Lineage
from bcn_keras.dataset.names import is_storage, split_of
from bcn_keras.dataset.table import Record, class_name
from bcn_keras.readers.lists.paths import shared_start
from bcn_keras.readers.lists.tabular import Table

RANKS = (
    *("kingdom", "phylum", "class", "order", "superfamily", "family", "subfamily", "tribe"),
    *("genus", "supercategory", "superclass", "parent"),
)
AMBIGUOUS = {"class", "order"}  # Without other ranks, they are a label's number and a sequence.
NO_NAME = ("", "na", "n/a", "nan", "none", "null", "unknown", "-")
MAX_EXTRA_PARENTS = 0.2  # For each class. With more, they are the pictures' places or days.
INATURALIST_2021 = re.compile(r"\d{5}_((?:[A-Z][^_]*_){6})[^_]+")


def lineage_of(names: Sequence[object]) -> Lineage:
    spelt = (class_name(str(name)) for name in names)
    return tuple(name for name in spelt if name.lower() not in NO_NAME)


def of_category(category: Mapping[str, Any]) -> Lineage:
    """The lineage of a COCO or iNaturalist category, whose supercategory may be any rank."""
    ranks = [category.get(rank) for rank in RANKS if rank != "supercategory"]
    return lineage_of(ranks) or lineage_of([category.get("supercategory")])


def of_folders(folders: Sequence[str]) -> Lineage:
    """The lineage that the folders above a class's own give. Its own comes last."""
    if named := INATURALIST_2021.fullmatch(folders[-1]):
        return lineage_of(named[1].split("_"))
    return lineage_of([name for name in folders[:-1] if not (is_storage(name) or split_of(name))])


def with_folders(records: list[Record]) -> list[Record]:
    """Where a table's pictures lie in nested class folders, those give the lineages."""
    places = {(os.path.dirname(record.path), record.label) for record in records}
    named = {place for place in places if class_name(os.path.basename(place[0])) == place[1]}
    if 2 * len(named) <= len(places):
        return records
    above = len(shared_start(Path(folder).parts[:-1] for folder, _ in named))
    lineages = {place: of_folders(Path(place[0]).parts[above:]) for place in named}
    if not _go_with_classes({(label, lineage) for (_, label), lineage in lineages.items()}):
        return records
    return [
        r._replace(lineage=lineages.get((os.path.dirname(r.path), r.label), ())) for r in records
    ]


def _go_with_classes(claims: Collection[tuple[str, object]]) -> bool:
    """Whether the (label, parent) pairs give a class one parent, but for a few slips."""
    return len(claims) <= (1 + MAX_EXTRA_PARENTS) * len(dict(claims)) + 1


def find_rank_columns(
    table: Table, given: list[int], free: list[int], label: Sequence[int]
) -> list[int]:
    """The columns of a class's ancestors, broadest first: those `given`, or the usual ranks."""
    if given:
        return sorted(given, key=lambda i: len({*table.column(i)}))
    keys = (re.sub("^taxon|name$", "", key) for key in table.keys)
    found = {key: i for i, key in enumerate(keys) if key in RANKS and i in free}
    if found.keys() <= AMBIGUOUS or len(label) > 1:
        return []
    labels = table.column(label[0])

    def goes_with_class(column: int) -> bool:
        every = set(zip(labels, table.column(column), strict=True))
        return _go_with_classes([pair for pair in every if lineage_of(pair[1:])])

    return [found[rank] for rank in RANKS if rank in found and goes_with_class(found[rank])]
