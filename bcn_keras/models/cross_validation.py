"""Cross-validation of ridge regression, for the search and for every smaller test on features."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from bcn_keras.common.hardware import cores
from bcn_keras.common.parallel import Result, in_parallel
from bcn_keras.dataset.splits import NO_FOLD
from bcn_keras.dataset.table import picture_weights
from bcn_keras.models import solvers
from bcn_keras.models.solvers import Linear

MAX_VALUES_AT_ONCE = 2**24


class Fold(NamedTuple):
    """One round of cross-validation: the rows to train on, and the rows to test."""

    train: np.ndarray
    test: np.ndarray


def split_into_folds(
    labels: np.ndarray, fold_numbers: np.ndarray, test_unseen_classes: bool = False
) -> list[Fold]:
    """Returns a round for each fold that has rows to train on and rows to test.

    Args:
        labels: Each row's class.
        fold_numbers: Each row's fold. Rows with `NO_FOLD` are always trained on.
        test_unseen_classes: Whether to test a class that lies wholly in the tested fold. Only a
            head that knows the classes' names can answer such a class.
    """
    folds = []
    for number in np.unique(fold_numbers[fold_numbers != NO_FOLD]):
        is_tested = fold_numbers == number
        train = np.flatnonzero(~is_tested)
        if not test_unseen_classes:
            is_tested &= np.isin(labels, labels[train])
        if is_tested.any() and len(train):
            folds.append(Fold(train, np.flatnonzero(is_tested)))
    return folds


def cross_validate_ridge(
    design: np.ndarray,
    labels: np.ndarray,
    folds: Sequence[Fold],
    num_classes: int,
    penalties: Sequence[float],
    is_kernel: bool = False,
) -> list[list[Linear]]:
    """Fits class-balanced ridge regression on each fold's training rows.

    Args:
        design: A row of features for each picture, or with `is_kernel` the inner products of all
            those rows, which is faster where there are more features than pictures.
        labels: Each row's class.
        folds: The rounds of cross-validation.
        num_classes: The number of scores that each classifier gives.
        penalties: The L2 penalties to try.
        is_kernel: Whether `design` holds inner products. A classifier then takes a picture's
            products with its fold's training rows.

    Returns:
        For each fold, a classifier for each penalty.
    """

    def fit_on_features(fold: Fold) -> list[Linear]:
        blocks = (design[rows] for rows in row_blocks(fold.train, design.shape[1]))
        return solvers.ridge(blocks, labels[fold.train], num_classes, penalties)

    def fit_on_kernel(fold: Fold) -> list[Linear]:
        kernel = design[np.ix_(fold.train, fold.train)]
        targets = labels[fold.train, None] == np.arange(num_classes)
        weights = picture_weights(labels[fold.train], balanced=True)
        return [solvers.kernel_ridge(kernel, targets, weights, penalty) for penalty in penalties]

    return for_each_fold(fit_on_kernel if is_kernel else fit_on_features, folds)


def held_out_accuracy(
    classifiers: Sequence[list[Linear]],
    design: np.ndarray,
    labels: np.ndarray,
    folds: Sequence[Fold],
    weights: np.ndarray,
) -> float:
    """Returns the total weight of the tested rows that their own fold's classifier gets right.

    `classifiers` is what `cross_validate_ridge` has returned for one penalty.
    """
    is_right = np.zeros(len(labels), bool)
    for fold, [classifier] in zip(folds, classifiers, strict=True):
        is_right[fold.test] = classifier(design[fold.test]).argmax(axis=1) == labels[fold.test]
    return float(weights @ is_right)


def for_each_fold(work: Callable[[Fold], Result], folds: Sequence[Fold]) -> list[Result]:
    """Does the folds' work side by side. Within one small fit, BLAS's threads would mostly spin."""
    with threadpool_limits(max(cores() // max(len(folds), 1), 1), "blas"):
        return list(in_parallel(work, folds))


def row_blocks(rows: np.ndarray, width: int) -> list[np.ndarray]:
    """Cuts `rows` into blocks that take little memory when each row has `width` values."""
    size = max(MAX_VALUES_AT_ONCE // width, 1)
    return np.split(rows, range(size, len(rows), size))
