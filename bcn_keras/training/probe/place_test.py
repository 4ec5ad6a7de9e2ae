"""Finds a column, such as a location or a day, at whose new values a model would do worse.

Columns can have any name, so each is tested: a simple head is cross-validated with the column's
values, its places, held out. The control deals each class's pictures to the same folds at random.
It has as many pictures of each class to learn from, so only the places can make a difference.
"""

from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.stats

from bcn_keras.common.console import log
from bcn_keras.dataset.directions import centred_directions
from bcn_keras.dataset.grouping import FEWEST_SITES, restates_class
from bcn_keras.dataset.places import (
    FOLDER,
    columns_of,
    commonest_in_unit,
    place_numbers,
    places_of,
    site_column,
)
from bcn_keras.dataset.splits import BY_SIZE, FOLDS, Splits, assign_folds
from bcn_keras.dataset.table import Dataset, picture_weights, rows_by_class
from bcn_keras.features.store import FeatureStore
from bcn_keras.models.cross_validation import (
    cross_validate_ridge,
    held_out_accuracy,
    split_into_folds,
)
from bcn_keras.training.probe.examples import MIN_SAMPLED_PER_CLASS, class_sample

# The simple head.
MAX_PICTURES = 2000
PRINCIPAL_COMPONENTS = 192
RIDGE_PENALTY = 0.5

CONTROLS = 20
FIRST_CONTROLS = 3  # If these show no drop, the others are spared.
MIN_DROP = 0.03  # In balanced accuracy.
FALSE_ALARM_RATE = 0.02  # For all of a table's columns together.


class AccuracyDrop(NamedTuple):
    """The accuracy that the simple head loses at a column's new values.

    Attributes:
        size: The balanced accuracy that is lost, as a fraction.
        p_value: How often chance alone would lose as much.
    """

    size: float
    p_value: float


NO_DROP = AccuracyDrop(0.0, 1.0)


def find_place_column(train: Dataset, store: FeatureStore, seed: int) -> str | None:
    """Returns the column whose new values cost the most accuracy, if any costs more than noise."""
    train = train.take(~train.is_picked.astype(bool))  # Picks are harder, wherever they are from.
    if not len(train):
        return None
    sample = train.take(class_sample(train.labels, MAX_PICTURES, MIN_SAMPLED_PER_CLASS, seed))
    columns = {column: places_of(sample, column) for column in columns_of(sample)}
    if len({*columns[FOLDER]}) < FEWEST_SITES:  # Two are just data that was added later.
        del columns[FOLDER]
    columns = {name: places for name, places in columns.items() if can_be_tested(places, sample)}
    if not columns:
        return None
    vectors = store.vectors(sample)
    column = store.workers.on_chief(lambda: most_harmful_column(columns, sample, vectors, seed))
    if column:
        log.info(
            "The model does worse on pictures with a new %r, so it is measured and calibrated on "
            "those. --find_groups=false turns that off.",
            column,
        )
    return column


def can_be_tested(places: np.ndarray, pictures: Dataset) -> bool:
    """Returns whether most pictures have a place that others share, and a class lies in several."""
    is_known = places != ""
    are_shared = 2 * len({*places[is_known]}) <= is_known.sum()
    pairs = zip(pictures.labels[is_known].tolist(), places[is_known], strict=True)
    return bool(is_known.mean() >= 0.5 and are_shared and not restates_class(pairs))


def most_harmful_column(
    columns: dict[str, np.ndarray], pictures: Dataset, vectors: np.ndarray, seed: int
) -> str | None:
    """Tests each column, and returns the one with the largest significant drop, if there is one.

    Args:
        columns: Maps each column's name to the pictures' values in it.
        pictures: Labelled pictures.
        vectors: A backbone's vector of each of them.
        seed: Decides the folds and the controls.
    """
    units = Splits.of(pictures, vectors, BY_SIZE).units
    features = _principal_components(vectors)
    drops = {}
    for name, places in columns.items():
        drop = _measure_drop(places, pictures.labels, units, features, seed)
        if drop.size >= MIN_DROP and drop.p_value < FALSE_ALARM_RATE / len(columns):
            drops[name] = drop.size
    # Dates, codes and other labels often go with the sites, and say less to a reader.
    site = site_column(pictures)
    if site in drops and drops[site] >= max(drops.values()) / 2:
        return site
    return max(drops, key=drops.__getitem__, default=None)


def _principal_components(vectors: np.ndarray) -> np.ndarray:
    directions = centred_directions(vectors).astype(np.float32)
    left, singular_values, _ = scipy.linalg.svd(directions, full_matrices=False)
    return (left * singular_values)[:, :PRINCIPAL_COMPONENTS]


def _measure_drop(
    places: np.ndarray, labels: np.ndarray, units: np.ndarray, features: np.ndarray, seed: int
) -> AccuracyDrop:
    """Compares the simple head's accuracy at held-out places with that of the controls.

    Args:
        places: Each picture's value in the column.
        labels: Each picture's class.
        units: Numbers that related pictures share. A unit always lies in one fold.
        features: Each picture's inputs to the head.
        seed: Decides the folds and the controls.
    """
    # A unit goes by its first picture. By the commonest, large units would gather in one fold.
    unit_places = place_numbers(places, units)[_first_rows(units)]
    by_place = assign_folds(labels, unit_places[units], FOLDS, seed)
    folds = split_into_folds(labels, by_place)
    if not folds:
        return NO_DROP
    tested = np.concatenate([fold.test for fold in folds])
    weights = np.zeros(len(labels))
    weights[tested] = picture_weights(labels[tested], balanced=True)
    at_new_places = _accuracy(features, labels, weights, by_place)

    rng = np.random.default_rng(seed)
    classes = commonest_in_unit(labels, units)

    def run_control() -> float:
        return _accuracy(features, labels, weights, _shuffled(by_place, classes, units, rng))

    controls = [run_control() for _ in range(FIRST_CONTROLS)]
    if np.mean(controls) - at_new_places < MIN_DROP / 2:
        return NO_DROP
    controls += [run_control() for _ in range(CONTROLS - FIRST_CONTROLS)]
    drop = float(np.mean(controls)) - at_new_places
    # Controls that all agree prove no more than that one unit can go either way.
    noise = max(float(np.std(controls, ddof=1)), np.bincount(units, weights).max() / 2)
    t_statistic = drop / noise / np.sqrt(1 + 1 / CONTROLS)
    return AccuracyDrop(drop, scipy.stats.t.sf(t_statistic, CONTROLS - 1))


def _accuracy(
    features: np.ndarray, labels: np.ndarray, weights: np.ndarray, fold_numbers: np.ndarray
) -> float:
    """Returns the simple head's cross-validated accuracy, under the pictures' `weights`."""
    folds = split_into_folds(labels, fold_numbers)
    heads = cross_validate_ridge(features, labels, folds, labels.max() + 1, [RIDGE_PENALTY])
    return held_out_accuracy(heads, features, labels, folds, weights)


def _shuffled(
    fold_numbers: np.ndarray, classes: np.ndarray, units: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Lets the units of each class trade their folds at random, and returns each picture's fold."""
    firsts = _first_rows(units)
    unit_folds = fold_numbers[firsts]
    for members in rows_by_class(classes[firsts]):
        unit_folds[members] = rng.permutation(unit_folds[members])
    return unit_folds[units]


def _first_rows(units: np.ndarray) -> np.ndarray:
    """Returns the row of each unit's first picture."""
    return np.unique(units, return_index=True)[1]
