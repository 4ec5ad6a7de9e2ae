"""The figures by place: the accuracy at each, and whether the model has trained there."""

import os
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from bcn_keras.common.console import some
from bcn_keras.dataset.places import FOLDER, places_of
from bcn_keras.dataset.table import Dataset
from bcn_keras.runs.record import RunRecord

MAX_PLACES_LISTED = 100
MIN_ACCURACY_DROP = 0.03  # A smaller drop at new places is not worth advice.


class ScoredPlaces(NamedTuple):
    """The places of scored pictures.

    Attributes:
        names: Each picture's place, or "" if it has none.
        is_familiar: Whether the model that answered it has trained there.
    """

    names: np.ndarray
    is_familiar: np.ndarray

    def figures(
        self, record: RunRecord, is_known: np.ndarray, is_right: np.ndarray
    ) -> dict[str, Any]:
        """Returns what `metrics.json` has under `places`, for the pictures of known classes."""
        is_counted = is_known & (self.names != "")
        sizes = Counter(self.names[is_counted])
        hits = Counter(self.names[is_counted & is_right])
        return {
            "column": record.place_column,
            "new": record.place_accuracies.get("new"),
            "familiar": record.place_accuracies.get("familiar"),
            "shared_with_training": float(self.is_familiar[is_known].mean()),
            "one_place_classes": record.one_place_classes,
            "per_place": {
                name: {"num_images": size, "top1": hits[name] / size}
                for name, size in sizes.most_common(MAX_PLACES_LISTED)
            },
        }


def scored_places(
    record: RunRecord, pictures: Dataset, table: Dataset | None
) -> ScoredPlaces | None:
    """Finds the places of scored pictures, or returns `None` if the run has no column of places.

    Args:
        record: The run's record.
        pictures: The scored pictures.
        table: The run's own pictures, or `None` if it is scored on its folds.
    """
    column = record.place_column
    if not column:
        return None
    names = places_of(pictures, column)
    if table is not None:
        trained_at = set(places_of(table.take(table.seen_by != ""), column)) - {""}
        is_familiar = np.array([name in trained_at for name in names], bool)
    elif record.holds_out_places:
        is_familiar = np.zeros(len(names), bool)
    else:
        is_familiar = names != ""
    if column == FOLDER and len(set(names)) > 1:
        root = os.path.commonpath([os.path.abspath(name) for name in set(names)])
        names = np.array([os.path.relpath(name, root) for name in names], object)
    return ScoredPlaces(names, is_familiar)


def describe_places(metrics: dict[str, Any]) -> str:
    """Says whether the headline is that of new places, and gives the other figure beside it."""
    places = metrics["places"]
    if not places:
        return ""
    column = places["column"]
    share_familiar = places["shared_with_training"]
    accuracy_at_new = places["new"]
    if share_familiar:
        text = (
            f"{share_familiar:.0%} of the scored pictures share their {column!r} with training "
            "pictures, so at a new one the model may do worse."
        )
        if accuracy_at_new is not None:
            text += f" On the folds it gets {accuracy_at_new:.1%} at a new one."
        return text
    if not places["per_place"]:
        return ""
    text = f"Each scored picture has a {column!r} that is new to the model."
    if accuracy_at_new is not None:
        text += (
            f" At familiar ones the folds give {places['familiar']:.1%}. --find_groups=false "
            "measures it on those."
        )
    return text


def more_places_advice(metrics: dict[str, Any]) -> str:
    """Asks for pictures from more places, where those would help more than more pictures."""
    places = metrics["places"]
    if not places:
        return ""
    column = places["column"]
    one_place_classes = places["one_place_classes"]
    familiar, new = places["familiar"], places["new"]
    is_worse_at_new = new is not None and familiar - new >= MIN_ACCURACY_DROP
    if not (is_worse_at_new or one_place_classes):
        return ""
    text = f"Add pictures that each have another {column!r}. More of the same would help little."
    if is_worse_at_new:
        text += f" It gets {familiar:.0%} at familiar ones, and {new:.0%} at new ones."
    if one_place_classes:
        text += f" Begin with the classes that come from only one: {some(one_place_classes, 10)}."
    return text
