"""Puts the genus before a species' epithet, which alone would merge the species that share it."""

import re
from collections.abc import Collection, Sequence

from bcn_keras.dataset.names import words_in
from bcn_keras.readers.lists.rows import cell_at

EPITHET_HEADINGS = ("specificepithet", "epithet", "speciesepithet")
# The cells of these start with the genus.
GENUS_HEADINGS = ("genus", "genusname", "genericname", "sciname", "scientificname", "latinname")
LATIN_WORD = re.compile("[a-z-]+(us|a|um|is|i|ae|or|ns|es|[aeiy]x|o|ps|ense|ale|are|er)")
MISSING = ("", "NA", "nan")
MIN_LATIN_SHARE = 0.6  # With fewer, a column of species holds common names.


def put_genus_before_epithets(
    headings: Sequence[str], rows: Sequence[list[str]], classes: Collection[str]
) -> None:
    """Turns a table's epithets into whole names, in place, if it has those beside their genera.

    Epithets that are a run's `classes` stay as they are.
    """
    positions = {"".join(words_in(heading)): i for i, heading in enumerate(headings)}
    genus_key = next((key for key in GENUS_HEADINGS if key in positions), None)
    species_key = next((key for key in ("species", *EPITHET_HEADINGS) if key in positions), None)
    if not (genus_key and species_key):
        return
    genus_column, species_column = positions[genus_key], positions[species_key]
    distinct = {cell_at(cells, species_column) for cells in rows} - set(MISSING)
    num_latin = sum(1 for cell in distinct if LATIN_WORD.fullmatch(cell))
    are_common_names = species_key == "species" and num_latin <= MIN_LATIN_SHARE * len(distinct)
    if are_common_names or not distinct.isdisjoint(classes):
        return
    for cells in rows:
        genus = cell_at(cells, genus_column).partition(" ")[0]
        epithet = cell_at(cells, species_column)
        if epithet.islower() and " " not in epithet and {genus, epithet}.isdisjoint(MISSING):
            cells[species_column] = f"{genus} {epithet}"
