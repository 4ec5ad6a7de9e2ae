"""`--unlabelled`: self-trains a head on the pool, and keeps it only if the folds show a gain."""

import dataclasses

import numpy as np

from bcn_keras.common.console import log
from bcn_keras.dataset.pool import without_test_neighbours
from bcn_keras.dataset.splits import BY_SIZE, Splits
from bcn_keras.inference.calibration import HeldOut, fit_temperature
from bcn_keras.inference.hierarchy import Hierarchy
from bcn_keras.inference.novelty import LabelledVectors, are_far_from_classes
from bcn_keras.inference.trade_off import TradeOff
from bcn_keras.training.fitted import FitInputs
from bcn_keras.training.probe.examples import Examples
from bcn_keras.training.probe.loading import descriptor_reader, text_tokens
from bcn_keras.training.probe.paired_test import CLEAR_LEAD, has_lead
from bcn_keras.training.probe.search import choose_winner
from bcn_keras.training.probe.self_training import SelfTrained, UnlabelledExamples, self_train
from bcn_keras.training.probe.trials import Trial
from bcn_keras.training.recipe.building import build_classifier
from bcn_keras.training.recipe.recipe import Recipe, Ridge

MIN_L2 = 0.5  # Under a lower penalty a head clings to its wrong pseudo-labels.
COVERAGE_NOISE = 0.02  # The share of the answers by which a threshold moves for a picture or two.


def try_self_training(
    best: Trial, trials: list[Trial], recipe: Recipe, examples: Examples, inputs: FitInputs
) -> SelfTrained | None:
    """Self-trains the best ridge head of the `trials`, and returns it if it beats the `best`."""
    store = inputs.store
    ridge = [trial for trial in trials if isinstance(trial.candidate.probe, Ridge)]
    if not examples.is_all_loaded:  # All its rows must fit in memory.
        ridge = [trial for trial in ridge if not trial.candidate.head.is_wide()]
    if not ridge:
        log.warning("--unlabelled is not used, since no head that was tried can learn from it.")
        return None
    well_penalised = [trial for trial in ridge if trial.candidate.probe.l2 >= MIN_L2]
    start = choose_winner(well_penalised or ridge, recipe, examples, store.workers)
    pool = _load_pool(recipe.solved_by(start.candidate), examples, inputs)
    if pool is None:
        log.warning("--unlabelled is not used, since none of its pictures is left.")
        return None

    self_trained = self_train(start, recipe, examples, pool)
    with_pool, without_pool = self_trained.trial.held_out, best.held_out
    tested = inputs.dataset.split("train").take(np.asarray(without_pool.rows))
    units = Splits.of(tested, store.vectors(tested), BY_SIZE).units
    objection = store.workers.on_chief(
        lambda: objection_to_pool(with_pool, without_pool, units, recipe.target_precision)
    )
    log.info(
        "Cross-validated accuracy: %.1f%% with %s unlabelled pictures, %.1f%% without. %s.",
        100 * with_pool.accuracy(),
        f"{len(pool.pictures):,}",
        100 * without_pool.accuracy(),
        f"They {objection}, and are not used" if objection else "They are used",
    )
    return None if objection else self_trained


def objection_to_pool(
    with_pool: HeldOut, without_pool: HeldOut, units: np.ndarray, target_precision: float
) -> str:
    """Returns why a self-trained head should not replace the other, or nothing if it should.

    Args:
        with_pool: The self-trained head's held-out predictions.
        without_pool: The other head's, for the same pictures.
        units: Numbers that related pictures share, which count as one piece of evidence.
        target_precision: The precision wanted of sure answers.
    """
    errors, rival_errors = with_pool.squared_errors(), without_pool.squared_errors()
    if not has_lead(errors, rival_errors, without_pool.weights, CLEAR_LEAD):
        return "bring no clear gain"

    def sure_share(held_out: HeldOut) -> float:
        no_parents = Hierarchy([()] * held_out.logits.shape[1])
        trade_off = TradeOff.of(held_out, units, fit_temperature(held_out), no_parents)
        return trade_off.coverage(target_precision)

    if sure_share(with_pool) < sure_share(without_pool) - COVERAGE_NOISE:
        return "would cost sure answers"
    return ""


def _load_pool(solved: Recipe, examples: Examples, inputs: FitInputs) -> UnlabelledExamples | None:
    """Loads the unlabelled pictures for one head, or returns `None` if none can be used.

    It leaves out those that are related to a val or test picture, or unlike every class. A new
    class that looks like a known one stays in, and is then less likely to be marked novel.
    """
    store = dataclasses.replace(inputs.store, extra_maps=solved.head.maps())
    train = inputs.dataset.split("train")
    scored = inputs.dataset.take(inputs.dataset.splits != "train")
    # The scored pictures are read as they will be later, so they pass through the backbone once.
    pool = without_test_neighbours(inputs.pool, scored, store.vectors, store.as_served().vectors)
    if not len(pool):
        return None

    train_vectors = store.joined_vectors(train)
    pool_vectors = store.joined_vectors(pool)
    known = LabelledVectors(train_vectors, train.labels, examples.fold_numbers[: len(train)])
    is_novel = store.workers.anywhere(are_far_from_classes(known, pool_vectors))
    if is_novel.any():
        log.info("%d unlabelled pictures are left out, as unlike every class.", is_novel.sum())
    pool = pool.take(~is_novel)
    if not len(pool):
        return None

    descriptors = build_classifier(solved, store, num_classes=2).pooling.output
    design = examples.design.reading(descriptor_reader(solved, store, pool))
    return UnlabelledExamples(
        pool,
        units=Splits.of(pool, pool_vectors[~is_novel], BY_SIZE).units,
        parts=design.load(np.arange(len(pool)), descriptors),
        tokens=text_tokens(solved, store, pool) if examples.names else None,
    )
