"""Labels that are no classes beside the others: a lone -1, and the parent of another class.

A photo of a `Mammal` may show any of the mammals, so a model that had to tell the two apart would
learn only how sharp the photo is.
"""

import itertools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from bcn_keras.common.console import caveat, some
from bcn_keras.dataset.lineages import Lineage
from bcn_keras.dataset.table import Record

NO_LABEL = re.compile(r"-1(\.0)?")
NEGATIVE = re.compile(r"-\d+(\.\d+)?")
OPEN_NAME = re.compile(r"(?P<taxon>\S+)[ _](species|spp?\.?|family|order)", re.IGNORECASE)
MAX_PARENT_RATIO = 3  # Of a parent's pictures to those of all its descendants.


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


def _parents(records: Sequence[Record], sizes: Counter[str]) -> set[str]:
    """Returns the labels that name an ancestor of other classes.

    One that far outnumbers those stays. It then holds other kinds, as `detritus` does beside
    `fibre`, and without it the model would give all of them the narrow label.
    """
    # Whoever keeps dog/puppy/ among the pictures of dog/ has made two classes on purpose.
    lineages = {
        record.label: record.lineage
        for record in records
        if record.lineage and os.path.join(record.lineage[-1], record.label, "") not in record.path
    }
    descendants = defaultdict(set)
    for parent, child in itertools.chain(
        _by_name(sizes, lineages), _by_missing_species(records, lineages)
    ):
        descendants[parent].add(child)
    return {
        parent
        for parent, children in descendants.items()
        if sizes[parent] <= MAX_PARENT_RATIO * sum(sizes[child] for child in children)
    }


def _by_name(labels: Collection[str], lineages: Mapping[str, Lineage]) -> Iterator[tuple[str, str]]:
    """Yields each label such as `Canidae` or `Vulpes sp.`, with each class of that taxon."""
    by_ancestor = defaultdict(list)
    by_first_word = defaultdict(list)
    for label in labels:
        for ancestor in lineages.get(label, ()):
            by_ancestor[ancestor].append(label)
        if not OPEN_NAME.fullmatch(label):
            by_first_word[re.split("[ _]", label)[0]].append(label)
    for label in labels:
        open_name = OPEN_NAME.fullmatch(label)
        taxon = open_name["taxon"] if open_name else label
        # A namesake in another part of the tree is no parent.
        ancestors = set(lineages.get(label, ()))
        members = [member for member in by_ancestor[taxon] if ancestors <= {*lineages[member]}]
        if open_name:
            members += by_first_word[taxon]
        yield from ((label, member) for member in members if member not in (label, taxon))


def _by_missing_species(
    records: Sequence[Record], lineages: Mapping[str, Lineage]
) -> Iterator[tuple[str, str]]:
    """Yields each label whose column of species is empty, with each species of its taxon."""
    species = {
        record.label
        for record in (records if lineages else ())
        for heading, _ in record.columns
        if heading.lower() == "species"
    }
    by_lineage = defaultdict(list)
    for label in species & lineages.keys():
        for depth in range(len(lineages[label])):
            by_lineage[lineages[label][: depth + 1]].append(label)
    for label in lineages.keys() - species:
        yield from ((label, member) for member in by_lineage[lineages[label]])
