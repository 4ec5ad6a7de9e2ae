"""Which class each output of a user's own model stands for, and whether its answers agree."""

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

PER_CLASS, IN_ALL = (3, 16), 4000  # The training pictures that an order is tested on.
LEAST_ODDS = 1000  # How much likelier the answers must be under another order.


def orders_to_try(table: Dataset, data: str, names: Sequence[str] | None) -> list[list[str]]:
    """Gives the user's order of the classes, or else the usual ones, with the likeliest first."""
    spelt = speller(table.class_names)
    if names is None:
        if data.startswith(tfds.PREFIX):  # `tfds.load` keeps its order, and `load_dataset` sorts.
            own = tfds.class_order(data.removeprefix(tfds.PREFIX))
            return [list(map(spelt, own)), list(table.class_names)]
        return [list(table.class_names)]
    order = list(map(spelt, names))
    if twice := [name for name, count in Counter(order).items() if count > 1 or not name]:
        raise UserError(f"--class_names must name each output once, and repeats {some(twice)}.")
    if missing := sorted({*table.class_names} - {*order}):
        raise UserError(f"--class_names lacks these classes of --data={data}: {some(missing)}.")
    return [order]


def tested_order(
    orders: Sequence[list[str]], store: FeatureStore, train: Dataset, is_given: bool
) -> list[str]:
    """Picks the order that fits the model's answers best, on some pictures of every class.

    Raises:
        UserError: If the answers contradict it, unless the user has given it.
    """
    count = int(np.clip(IN_ALL // len(train.class_names), *PER_CLASS))
    parts = (rows[random_rows(len(rows), count, 0)] for rows in rows_by_class(train.labels))
    sample = train.take(np.concatenate(list(parts)))
    answers = store.vectors(sample, "logits").argmax(axis=1)
    order = max(orders, key=lambda order: np.sum(sample.relabelled(order).labels == answers))
    if len(orders) > 1:
        log.info("The model's outputs are taken for %s.", some(order))

    found = misplaced(sample.relabelled(order).labels, answers, len(order))
    if found:
        places = [f"output {output} for {order[label]}" for label, output in found.items()]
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


def misplaced(labels: np.ndarray, answers: np.ndarray, num_classes: int) -> dict[int, int]:
    """Maps each class that is clearly answered by another class's output to that output.

    Classes must have traded places. A rare one that is merely taken for a frequent one has not.
    """
    sizes = np.maximum(np.bincount(labels, minlength=num_classes), 1)

    def recalls(outputs: np.ndarray) -> np.ndarray:
        return np.bincount(labels, outputs[labels] == answers, num_classes) / sizes

    as_given = np.arange(num_classes)
    doubted = np.flatnonzero(recalls(as_given) <= 0.5)
    is_among = np.isin(labels, doubted) & np.isin(answers, doubted)
    shares = 1e-6 * np.eye(len(doubted))  # A tie leaves a class where it is.
    cells = tuple(np.searchsorted(doubted, x[is_among]) for x in (labels, answers))
    np.add.at(shares, cells, 1 / sizes[labels[is_among]])
    best = as_given.copy()
    best[doubted] = doubted[linear_sum_assignment(shares, maximize=True)[1]]

    before, after = recalls(as_given), recalls(best)
    # The log odds of a right answer against any one wrong answer, for a model this accurate.
    accuracy = (after @ sizes + 1) / (len(labels) + 2)
    evidence = math.log(accuracy * (num_classes - 1) / (1 - accuracy))
    found: dict[int, int] = {}
    for cycle in _cycles(best):
        is_clear = after[cycle].mean() > max(0.5, 3 * before[cycle].mean())
        mended = (after - before)[cycle] @ sizes[cycle]
        if is_clear and mended * evidence > math.log(LEAST_ODDS):
            found |= {label: int(best[label]) for label in cycle}
    return dict(sorted(found.items()))


def _cycles(permutation: np.ndarray) -> list[list[int]]:
    """Gives each set of two or more places that trade among themselves."""
    left, cycles = {i for i, target in enumerate(permutation) if i != target}, []
    while left:
        cycle = [left.pop()]
        while permutation[cycle[-1]] != cycle[0]:
            cycle.append(int(permutation[cycle[-1]]))
        left -= {*cycle}
        cycles.append(cycle)
    return cycles
