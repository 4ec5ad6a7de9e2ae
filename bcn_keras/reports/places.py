"""The figures by place: the accuracy at each, and whether the model has trained there."""

import os
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from bcn_keras.common.console import some
from bcn_keras.dataset.places import FOLDER, places_of
from bcn_keras.dataset.table import Dataset
from bcn_keras.runs.record import RunRecord

MOST_LISTED = 100
WORTH_TELLING = 0.03  # A drop in accuracy.


class ScoredPlaces(NamedTuple):
    """Each scored picture's place, and whether the model that answered it has trained there."""

    names: np.ndarray
    is_familiar: np.ndarray

    def figures(self, record: RunRecord, known: np.ndarray, right: np.ndarray) -> dict[str, Any]:
        """Gives what `metrics.json` has under `places`, for the pictures of `known` classes."""
        placed = known & (self.names != "")
        sizes, hits = Counter(self.names[placed]), Counter(self.names[placed & right])
        return {
            "column": record.place_column,
            "new": record.place_accuracies.get("new"),
            "familiar": record.place_accuracies.get("familiar"),
            "shared_with_training": float(self.is_familiar[known].mean()),
            "one_place_classes": record.one_place_classes,
            "per_place": {
                name: {"num_images": size, "top1": hits[name] / size}
                for name, size in sizes.most_common(MOST_LISTED)
            },
        }


def scored_places(
    record: RunRecord, pictures: Dataset, table: Dataset | None
) -> ScoredPlaces | None:
    """Finds the places of scored pictures. `table` is the run's, or `None` for its own folds."""
    if not (column := record.place_column):
        return None
    names = places_of(pictures, column)
    if table is None:
        is_familiar = (names != "") & (not record.holds_out_places)
    else:
        trained_at = {*places_of(table.take(table.seen_by != ""), column)} - {""}
        is_familiar = np.array([name in trained_at for name in names], bool)
    if column == FOLDER and len({*names}) > 1:
        root = os.path.commonpath(list(map(os.path.abspath, {*names})))
        names = np.array([os.path.relpath(name, root) for name in names], object)
    return ScoredPlaces(names, is_familiar)


def in_words(metrics: dict[str, Any]) -> str:
    """Says whether the headline is that of new places, and gives the other figure beside it."""
    if not (places := metrics["places"]):
        return ""
    column, shared, new = places["column"], places["shared_with_training"], places["new"]
    if shared:
        text = (
            f"{shared:.0%} of the scored pictures share their {column!r} with training pictures, "
            "so at a new one the model may do worse."
        )
        return text if new is None else f"{text} On the folds it gets {new:.1%} at a new one."
    if not places["per_place"]:
        return ""
    text = f"Each scored picture has a {column!r} that is new to the model."
    if new is None:
        return text
    return (
        f"{text} At familiar ones the folds give {places['familiar']:.1%}. --find_groups=false "
        "measures it on those."
    )


def advice(metrics: dict[str, Any]) -> str:
    """Asks for pictures from more places, where those would help more than more pictures."""
    if not (places := metrics["places"]):
        return ""
    column, confined = places["column"], places["one_place_classes"]
    is_worse = places["new"] is not None and places["familiar"] - places["new"] >= WORTH_TELLING
    if not (is_worse or confined):
        return ""
    text = f"Add pictures that each have another {column!r}. More of the same would help little."
    if is_worse:
        familiar, new = places["familiar"], places["new"]
        text += f" It gets {familiar:.0%} at familiar ones, and {new:.0%} at new ones."
    if confined:
        text += f" Begin with the classes that come from only one: {some(confined, 10)}."
    return text
