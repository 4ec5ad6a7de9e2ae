"""The order of an adopted model's classes: choosing it, and testing it on the model's answers."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment

from bcn_keras.common.console import caveat, log, some
from bcn_keras.common.errors import UserError
from bcn_keras.dataset.names import speller
from bcn_keras.dataset.table import Dataset, random_rows, rows_by_class
from bcn_keras.features.store import FeatureStore
from bcn_keras.readers.layouts import tfds

# An order is tested on about this many training pictures, within these bounds for each class.
PICTURES_TESTED = 4000
MIN_TESTED_PER_CLASS = 3
MAX_TESTED_PER_CLASS = 16
MIN_ODDS = 1000  # How much likelier the answers must be under another order to contradict one.


def orders_to_try(table: Dataset, data: str, names: Sequence[str] | None) -> list[list[str]]:
    """Returns the user's order of the classes, or else the usual ones, with the likeliest first.

    Args:
        table: The pictures of `--data`, whose spelling of the class names the orders take.
        data: The value of `--data`.
        names: The classes of the model's outputs, if the user has named them.

    Raises:
        UserError: If `names` has a blank or a repeat, or lacks a class of the data.
    """
    spelt = speller(table.class_names)
    if names is None:
        sorted_order = list(table.class_names)
        if data.startswith(tfds.PREFIX):  # `tfds.load` keeps its order, and `load_dataset` sorts.
            tfds_order = tfds.class_order(data.removeprefix(tfds.PREFIX))
            return [list(map(spelt, tfds_order)), sorted_order]
        return [sorted_order]

    order = list(map(spelt, names))
    repeated = [name for name, count in Counter(order).items() if count > 1 or not name]
    if repeated:
        raise UserError(f"--class_names must name each output once, and repeats {some(repeated)}.")
    missing = sorted(set(table.class_names) - set(order))
    if missing:
        raise UserError(f"--class_names lacks these classes of --data={data}: {some(missing)}.")
    return [order]


def choose_class_order(
    orders: Sequence[list[str]], store: FeatureStore, train: Dataset, is_given: bool
) -> list[str]:
    """Picks the order that fits the model's answers best, on some pictures of every class.

    Args:
        orders: The candidates. The first wins a tie.
        store: Gives the model's `logits`.
        train: The training pictures.
        is_given: Whether the user has given the order. A contradiction is then only a warning.

    Raises:
        UserError: If the answers contradict the best order, unless the user has given it.
    """
    sample = _sample_of_every_class(train)
    predictions = store.vectors(sample, "logits").argmax(axis=1)

    def count_right(candidate: list[str]) -> int:
        return int(np.sum(sample.relabelled(candidate).labels == predictions))

    order = max(orders, key=count_right)
    if len(orders) > 1:
        log.info("The model's outputs are taken for %s.", some(order))

    misplaced = find_misplaced_classes(sample.relabelled(order).labels, predictions, len(order))
    if misplaced:
        places = [f"output {output} for {order[label]}" for label, output in misplaced.items()]
        problem = (
            f"The model's answers contradict this order of its classes: {some(order, 12)}. "
            f"Counting from 0, it gives {some(places, 12)}."
        )
        if not is_given:
            raise UserError(
                f"{problem} Give the names in the model's order: as class_names in Python, or in a "
                "file as --class_names."
            )
        caveat(problem)
    return order


def _sample_of_every_class(train: Dataset) -> Dataset:
    """Draws as many pictures from each class as from the others, as far as it has them."""
    even_share = PICTURES_TESTED // len(train.class_names)
    per_class = int(np.clip(even_share, MIN_TESTED_PER_CLASS, MAX_TESTED_PER_CLASS))
    drawn = [rows[random_rows(len(rows), per_class, 0)] for rows in rows_by_class(train.labels)]
    return train.take(np.concatenate(drawn))


def find_misplaced_classes(
    labels: np.ndarray, predictions: np.ndarray, num_classes: int
) -> dict[int, int]:
    """Maps each class that is clearly answered by another class's output to that output.

    Classes must have traded places. A rare one that is merely taken for a frequent one has not.

    Args:
        labels: Each picture's class, as a position in the order that is tested.
        predictions: The model's highest output for each picture.
        num_classes: The number of the model's outputs.
    """
    sizes = np.maximum(np.bincount(labels, minlength=num_classes), 1)

    def recalls(output_of_class: np.ndarray) -> np.ndarray:
        is_right = output_of_class[labels] == predictions
        return np.bincount(labels, weights=is_right, minlength=num_classes) / sizes

    given_recalls = recalls(np.arange(num_classes))
    doubted = np.flatnonzero(given_recalls <= 0.5)
    best_outputs = _best_outputs(doubted, labels, predictions, sizes)
    best_recalls = recalls(best_outputs)

    # The log odds of a right answer against any one wrong answer, for a model this accurate.
    accuracy = (best_recalls @ sizes + 1) / (len(labels) + 2)
    log_odds_per_answer = math.log(accuracy * (num_classes - 1) / (1 - accuracy))
    misplaced: dict[int, int] = {}
    for cycle in _cycles(best_outputs):
        is_clear = best_recalls[cycle].mean() > max(0.5, 3 * given_recalls[cycle].mean())
        answers_mended = (best_recalls - given_recalls)[cycle] @ sizes[cycle]
        if is_clear and answers_mended * log_odds_per_answer > math.log(MIN_ODDS):
            misplaced |= {label: int(best_outputs[label]) for label in cycle}
    return dict(sorted(misplaced.items()))


def _best_outputs(
    doubted: np.ndarray, labels: np.ndarray, predictions: np.ndarray, sizes: np.ndarray
) -> np.ndarray:
    """Returns each class's output once the `doubted` have traded theirs for the best mean recall.

    `doubted` is sorted, and `sizes` holds the number of pictures of every class.
    """
    is_among_doubted = np.isin(labels, doubted) & np.isin(predictions, doubted)
    labels = labels[is_among_doubted]
    predictions = predictions[is_among_doubted]

    # The share of each doubted class's pictures that each doubted output gets.
    confusion = 1e-6 * np.eye(len(doubted))  # A tie leaves a class where it is.
    cells = (np.searchsorted(doubted, labels), np.searchsorted(doubted, predictions))
    np.add.at(confusion, cells, 1 / sizes[labels])

    _, assigned = linear_sum_assignment(confusion, maximize=True)
    outputs = np.arange(len(sizes))
    outputs[doubted] = doubted[assigned]
    return outputs


def _cycles(permutation: np.ndarray) -> list[list[int]]:
    """Returns each set of two or more places that trade among themselves."""
    unvisited = {place for place, target in enumerate(permutation) if place != target}
    cycles = []
    while unvisited:
        cycle = [unvisited.pop()]
        while permutation[cycle[-1]] != cycle[0]:
            cycle.append(int(permutation[cycle[-1]]))
        unvisited -= set(cycle)
        cycles.append(cycle)
    return cycles
