"""Finds a column, such as a location or a day, at whose new values a model would do worse.

Columns can have any name, so each is tested: a simple head is cross-validated with the column's
values held out. The control deals each class's pictures to the same folds at random. It has as many
pictures of each class to learn from, so only what the column stands for can make a difference.
"""

from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.stats
from threadpoolctl import threadpool_limits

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
from bcn_keras.models import solvers
from bcn_keras.training.probe.search import SAMPLED_PER_CLASS, class_sample, fold_pairs

MOST_PICTURES, WIDTH, L2 = 2000, 192, 0.5  # Of the simple head.
CONTROLS, FIRST_CONTROLS = 20, 3
LEAST_DROP = 0.03  # In balanced accuracy.
FALSE_ALARMS = 0.02  # For all of a table's columns together.


class Drop(NamedTuple):
    """How much lower the accuracy is at a column's new values, and how often chance does that."""

    points: float
    chance: float


def find_place_column(train: Dataset, store: FeatureStore, seed: int) -> str | None:
    """Names the column whose new values cost the most, if any costs more than noise."""
    train = train.take(~train.is_picked.astype(bool))  # Picks are harder, wherever they are from.
    if not len(train):
        return None
    sample = train.take(class_sample(train.labels, MOST_PICTURES, SAMPLED_PER_CLASS, seed))
    columns = {column: places_of(sample, column) for column in columns_of(sample)}
    if len({*columns[FOLDER]}) < FEWEST_SITES:  # Two are just data that was added later.
        del columns[FOLDER]
    columns = {name: places for name, places in columns.items() if can_be_tested(places, sample)}
    if not columns:
        return None
    vectors = store.vectors(sample)
    column = store.workers.on_chief(lambda: blamed(columns, sample, vectors, seed))
    if column:
        log.info(
            "The model does worse on pictures with a new %r, so it is measured and calibrated on "
            "those. --find_groups=false turns that off.",
            column,
        )
    return column


def can_be_tested(places: np.ndarray, pictures: Dataset) -> bool:
    """Whether most pictures have a place that others share, and some class lies in several."""
    is_known = places != ""
    pairs = zip(pictures.labels[is_known].tolist(), places[is_known], strict=True)
    repeats = 2 * len({*places[is_known]}) <= is_known.sum()
    return bool(is_known.mean() >= 0.5 and repeats and not restates_class(pairs))


def blamed(
    columns: dict[str, np.ndarray], pictures: Dataset, vectors: np.ndarray, seed: int
) -> str | None:
    """Picks the one of the `columns`, each with the pictures' places, that matters most."""
    units, rows = Splits.of(pictures, vectors, BY_SIZE).units, _principal_parts(vectors)
    with threadpool_limits(1, "blas"):  # On fits this small, its threads would only spin.
        drops = {
            name: _drop(places, pictures.labels, units, rows, seed)
            for name, places in columns.items()
        }
    clear = {
        name: drop.points
        for name, drop in drops.items()
        if drop.points >= LEAST_DROP and drop.chance < FALSE_ALARMS / len(columns)
    }
    # Dates, codes and other labels often go with the sites, and say less to a reader.
    site = site_column(pictures)
    if site in clear and clear[site] >= max(clear.values()) / 2:
        return site
    return max(clear, key=clear.__getitem__, default=None)


def _principal_parts(vectors: np.ndarray) -> np.ndarray:
    directions = centred_directions(vectors).astype(np.float32)
    left, lengths, _ = scipy.linalg.svd(directions, full_matrices=False)
    return (left * lengths)[:, :WIDTH]


def _drop(
    places: np.ndarray, labels: np.ndarray, units: np.ndarray, rows: np.ndarray, seed: int
) -> Drop:
    numbers = place_numbers(places, units)
    # A unit goes by its first picture. By the commonest, large units would gather in one fold.
    firsts = np.unique(units, return_index=True)[1]
    folds = assign_folds(labels, numbers[firsts][units], FOLDS, seed)
    if not (pairs := fold_pairs(labels, folds)):
        return Drop(0.0, 1.0)
    tested = np.concatenate([test for _, test in pairs])
    weights = np.zeros(len(labels))
    weights[tested] = picture_weights(labels[tested], balanced=True)

    def accuracy(folds: np.ndarray) -> float:
        is_right = np.zeros(len(labels), bool)
        for train, test in fold_pairs(labels, folds):
            [fit] = solvers.ridge([rows[train]], labels[train], labels.max() + 1, [L2])
            is_right[test] = fit(rows[test]).argmax(axis=1) == labels[test]
        return float(weights @ is_right)

    rng, at_new_places = np.random.default_rng(seed), accuracy(folds)
    classes = commonest_in_unit(labels, units)
    controls = [accuracy(_shuffled(folds, classes, units, rng)) for _ in range(FIRST_CONTROLS)]
    if np.mean(controls) - at_new_places < LEAST_DROP / 2:
        return Drop(0.0, 1.0)
    controls += [
        accuracy(_shuffled(folds, classes, units, rng)) for _ in range(CONTROLS - FIRST_CONTROLS)
    ]
    drop = float(np.mean(controls)) - at_new_places
    # Controls that all agree prove no more than that one unit can go either way.
    noise = max(float(np.std(controls, ddof=1)), np.bincount(units, weights).max() / 2)
    return Drop(drop, scipy.stats.t.sf(drop / noise / np.sqrt(1 + 1 / CONTROLS), CONTROLS - 1))


def _shuffled(
    folds: np.ndarray, classes: np.ndarray, units: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Lets the units of each class trade their folds at random."""
    firsts = np.unique(units, return_index=True)[1]
    of_units = folds[firsts]
    for members in rows_by_class(classes[firsts]):
        of_units[members] = rng.permutation(of_units[members])
    return of_units[units]
