"""Lineages, which say what each class is a kind of, as columns, fields or folders give them."""

import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from bcn_keras.dataset.lineages import Lineage
from bcn_keras.dataset.names import is_storage, split_of
from bcn_keras.dataset.table import Record, class_name
from bcn_keras.readers.lists.paths import shared_start
from bcn_keras.readers.lists.tabular import Table, header_key

RANKS = (
    *("kingdom", "phylum", "class", "order", "superfamily", "family", "subfamily", "tribe"),
    *("genus", "supercategory", "superclass", "parent"),
)
# Without other ranks, these are a label's number and a sequence.
AMBIGUOUS_RANKS = {"class", "order"}
MISSING_VALUES = ("", "na", "n/a", "nan", "none", "null", "unknown", "-")
MAX_EXTRA_PARENTS_PER_CLASS = 0.2  # With more, they are the pictures' places or days.
INATURALIST_2021 = re.compile(r"\d{5}_((?:[A-Z][^_]*_){6})[^_]+")


def lineage_of(names: Sequence[object]) -> Lineage:
    """Returns the names of a class's ancestors as a lineage, without missing values such as NA."""
    spelt = (class_name(str(name)) for name in names)
    return tuple(name for name in spelt if name.lower() not in MISSING_VALUES)


def lineage_of_category(category: Mapping[str, Any]) -> Lineage:
    """Returns the lineage of a COCO or iNaturalist category.

    Its supercategory may be of any rank, so that counts only if it has no other ranks.
    """
    ranks = [category.get(rank) for rank in RANKS if rank != "supercategory"]
    return lineage_of(ranks) or lineage_of([category.get("supercategory")])


def lineage_of_folders(folders: Sequence[str]) -> Lineage:
    """Returns the lineage that a class's path gives. The last of `folders` is the class's own."""
    if match := INATURALIST_2021.fullmatch(folders[-1]):
        return lineage_of(match[1].split("_"))
    return lineage_of([name for name in folders[:-1] if not (is_storage(name) or split_of(name))])


def with_folder_lineages(records: list[Record]) -> list[Record]:
    """Gives a table's records the lineages of their folders, if those are nested class folders."""
    pairs = {(os.path.dirname(record.path), record.label) for record in records if record.label}
    class_folders = {
        (folder, label) for folder, label in pairs if class_name(os.path.basename(folder)) == label
    }
    if 2 * len(class_folders) <= len(pairs):
        return records
    num_shared = len(shared_start(Path(folder).parts[:-1] for folder, _ in class_folders))
    lineages = {
        (folder, label): lineage_of_folders(Path(folder).parts[num_shared:])
        for folder, label in class_folders
    }
    if not _has_one_parent_per_class(
        {(label, lineage) for (_, label), lineage in lineages.items()}
    ):
        return records
    return [
        record._replace(lineage=lineages.get((os.path.dirname(record.path), record.label), ()))
        for record in records
    ]


def _has_one_parent_per_class(pairs: Collection[tuple[str, object]]) -> bool:
    """Returns whether distinct (label, parent) pairs give a class one parent, but for slips."""
    num_classes = len({label for label, _ in pairs})
    return len(pairs) <= (1 + MAX_EXTRA_PARENTS_PER_CLASS) * num_classes + 1


def rank_headings(headings: Iterable[str], label: str = "") -> list[str]:
    """Returns the ranks among an export's headings, unless all could mean something else."""
    keys = set(map(header_key, headings)) - {header_key(label)}
    found = [rank for rank in RANKS if rank in keys]
    return [] if set(found) <= AMBIGUOUS_RANKS else found


def find_rank_columns(
    table: Table, given: list[int], free: list[int], label_columns: Sequence[int]
) -> list[int]:
    """Returns the columns of a class's ancestors, broadest first.

    Args:
        table: The table.
        given: The columns of `--parent_columns`. Without any, the usual ranks are looked for.
        free: The columns that have no other role.
        label_columns: The columns of the labels.
    """
    if given:
        return sorted(given, key=lambda i: len(set(table.column(i))))
    keys = (re.sub("^taxon|name$", "", key) for key in table.keys)
    by_rank = {key: i for i, key in enumerate(keys) if key in RANKS and i in free}
    if by_rank.keys() <= AMBIGUOUS_RANKS or len(label_columns) > 1:
        return []
    labels = table.column(label_columns[0])

    def goes_with_class(column: int) -> bool:
        pairs = set(zip(labels, table.column(column), strict=True))
        filled = [(label, parent) for label, parent in pairs if lineage_of([parent])]
        return _has_one_parent_per_class(filled)

    return [by_rank[rank] for rank in RANKS if rank in by_rank and goes_with_class(by_rank[rank])]
