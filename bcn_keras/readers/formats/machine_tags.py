"""Reads machine tags, which are keywords such as taxonomy:genus=Parus."""

import re

from bcn_keras.readers.formats.export import Branch
from bcn_keras.readers.layouts.ranks import RANKS

MACHINE_TAG = re.compile(r'"?(?P<field>\w+:\w+)="?(?P<value>.*?)"?')
TAXONOMY = "taxonomy"
SPECIES_FIELDS = ("binomial", "species")


def with_machine_tags_as_branches(keywords: set[Branch]) -> set[Branch]:
    """Turns one photo's machine tags into keywords under their fields, and drops those of numbers.

    The ranks of its taxonomy become one branch, such as taxonomy|Aves|Parus|Parus major. That
    stands in for any other keyword that ends in the same name.
    """
    matches = {keyword: MACHINE_TAG.fullmatch("/".join(keyword)) for keyword in keywords}
    tags = {(match["field"].lower(), match["value"]) for match in matches.values() if match}
    if not tags:
        return keywords
    taxon = _taxon(dict(sorted(tags)))
    branches = {keyword for keyword, match in matches.items() if not match}
    branches |= {tag for tag in tags if re.search(r"[^\W\d_]", tag[1]) and not _is_rank(tag[0])}
    if not taxon:
        return branches
    return {branch for branch in branches if branch[-1] not in taxon} | {(TAXONOMY, *taxon)}


def _is_rank(field: str) -> bool:
    namespace, _, rank = field.partition(":")
    return namespace == TAXONOMY and rank != "common"


def _taxon(values: dict[str, str]) -> Branch:
    """Returns the names of a photo's taxon, from the kingdom down."""
    names = [values.get(f"{TAXONOMY}:{rank}", "") for rank in RANKS]
    species = next(filter(None, (values.get(f"{TAXONOMY}:{name}") for name in SPECIES_FIELDS)), "")
    if species.islower():  # It is only the epithet.
        species = f"{values.get(f'{TAXONOMY}:genus', '')} {species}".strip()
    return tuple(filter(None, [*names, species]))
