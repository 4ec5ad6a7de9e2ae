"""Labels that are no classes beside the others: a lone -1, and the parent of another class.

A photo of a `Mammal` may show any of the mammals, so a model that had to tell the two apart would
learn only how sharp the photo is.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from bcn_keras.common.console import caveat, some
from bcn_keras.dataset.lineages import Lineage
from bcn_keras.dataset.table import Record

NO_LABEL = re.compile(r"-1(\.0)?")
NEGATIVE = re.compile(r"-\d+(\.\d+)?")
OPEN_NAME = re.compile(r"(?P<taxon>\S+)[ _](species|spp?\.?|family|order)", re.IGNORECASE)

Lineages = Collection[tuple[str, Lineage]]  # Each label with its lineage.


def without_non_classes(records: list[Record], classes: Collection[str]) -> list[Record]:
    """Leaves out the records whose labels are no classes, unless those are among `classes`."""
    sizes = Counter(record.label for record in records)
    reasons = {
        "stands for no label": _lone_minus_one(sizes),
        "is the parent of other classes, and no rival": _parents(records, sizes),
    }
    dropped = set()
    for reason, labels in reasons.items():
        labels -= set(classes)
        if labels:
            counts = [f"{label} ({sizes[label]:,})" for label in sorted(labels)]
            caveat(
                f"Left out, since the label {reason}: {some(counts, 10)}. To train on such a "
                "class, list it in --classes."
            )
        dropped |= labels
    return [record for record in records if record.label not in dropped] if dropped else records


def _lone_minus_one(labels: Collection[str]) -> set[str]:
    """Returns -1, unless it is one of several negative numbers, or the other half of 1."""
    negative = set(filter(NEGATIVE.fullmatch, labels))
    is_lone = len(negative) == 1 and NO_LABEL.fullmatch(min(negative))
    return negative if is_lone and len(labels) > 2 else set()


def _parents(records: Sequence[Record], labels: Collection[str]) -> set[str]:
    """Returns the labels that name an ancestor of another class."""
    # Whoever keeps dog/puppy/ among the pictures of dog/ has made two classes on purpose.
    lineages = {
        (record.label, record.lineage)
        for record in records
        if record.lineage and os.path.join(record.lineage[-1], record.label, "") not in record.path
    }
    return (
        _named_as_ancestors(labels, lineages)
        | _with_open_names(labels, lineages)
        | _named_above_species(records, lineages)
    )


def _named_as_ancestors(labels: Collection[str], lineages: Lineages) -> set[str]:
    """Returns the labels such as `Canidae`. A namesake in another part of the tree is none."""
    branches = defaultdict(set)
    for label, lineage in lineages:
        for depth, name in enumerate(lineage, start=1):
            if name != label:
                branches[name].add(frozenset(lineage[:depth]))
    lineage_of = dict(lineages)
    return {
        label
        for label in labels
        if any(branch.issuperset(lineage_of.get(label, ())) for branch in branches[label])
    }


def _with_open_names(labels: Collection[str], lineages: Lineages) -> set[str]:
    """Returns the labels such as `Vulpes sp.`, if their taxon has a class with a closer name."""
    open_names = {label: match for label in labels if (match := OPEN_NAME.fullmatch(label))}
    taxa = {name for label, lineage in lineages if label not in open_names for name in lineage}
    words = (re.split("[ _]", label) for label in labels if label not in open_names)
    taxa |= {genus for genus, *epithet in words if epithet}
    return {label for label, match in open_names.items() if match["taxon"] in taxa}


def _named_above_species(records: Sequence[Record], lineages: Lineages) -> set[str]:
    """Returns the labels whose column of species is empty, and whose taxon has narrower classes."""
    if not lineages:
        return set()
    of_species = {
        record.label
        for record in records
        for heading, _ in record.columns
        if heading.lower() == "species"
    }
    if not of_species:
        return set()
    broad = {(label, lineage) for label, lineage in lineages if label not in of_species}
    with_descendants = {
        lineage[:depth]
        for label, lineage in lineages
        for depth in range(1, len(lineage) + (1 if label in of_species else 0))
    }
    return {label for label, lineage in broad if lineage in with_descendants}
