"""From checked pictures to a trained and corrected classifier. It reads no test picture."""

import dataclasses

import numpy as np

from bcn_keras.common.console import in_silence, log
from bcn_keras.dataset.places import NO_PLACES, Places, site_column
from bcn_keras.dataset.pool import NO_PICTURES
from bcn_keras.dataset.splits import Splits
from bcn_keras.dataset.table import Dataset, picture_weights, random_rows
from bcn_keras.features.store import FeatureStore
from bcn_keras.inference.calibration import HeldOut, require_finite
from bcn_keras.ops.class_weights import log_prior
from bcn_keras.runs.migrate import has_begun_in_older_format, hold_out_of_format_3
from bcn_keras.runs.stored_run import StoredRun
from bcn_keras.training.messages import tell_race, tell_work
from bcn_keras.training.probe.place_test import find_place_column
from bcn_keras.training.probe.race import ROUNDS, Race, entrants
from bcn_keras.training.probe.search import is_clearly_better
from bcn_keras.training.probe.solving import Fitted, solve_head
from bcn_keras.training.probe.symmetry import strongest_augmentation
from bcn_keras.training.recipe.automatic import Request
from bcn_keras.training.recipe.building import Backbones
from bcn_keras.training.recipe.recipe import Recipe
from bcn_keras.training.recipe.stages import TauNorm
from bcn_keras.training.tuning.checkpoints import Checkpointer
from bcn_keras.training.tuning.fine_tuning import run_stages
from bcn_keras.training.tuning.head_start import start_head

MAX_CALIBRATION_LOGITS = 2**25

ADAPTERS_LEAD = 2.0  # In standard errors, since the hold-out is small.
# In the Brier score. A model with adapters never learns from the hold-out, and has no folds.
ADAPTERS_HANDICAP = 0.01
ROUNDING_TESTED_ON = 16  # Pictures.
# Of a calibrated logit. A score then moves by a quarter of that at most, and either way alike.
MAX_DEVIATION = 0.25


def fit_classifier(
    request: Request,
    dataset: Dataset,
    checkpointer: Checkpointer,
    backbones: Backbones | None = None,
    pool: Dataset = NO_PICTURES,
) -> Fitted:
    """The race, the head's start, the gradient stages and the corrections.

    Jobs that leave their backbone as it is can share their `backbones`. `pool` is unlabelled.
    """
    backbones = backbones or Backbones(checkpointer.workers, request.origin)
    # Adapters narrow the search, so they must not have a say in the model that they are to beat.
    is_on_trial = (asked := request.recipe()).probe and asked.adapters
    plain = request.without_adapters() if is_on_trial else request
    race = Race(plain, backbones, dataset.split("train"))
    if not request.origin:
        rivals = [x.recipe for name in ROUNDS for x in entrants(plain, race.recipe, name, {})]
        tell_race(race.recipe, rivals, len(race.samples[-1]))
    store = backbones.open(winner := race.run(checkpointer.fits))
    backbones.keep_only(store)
    tell_work(recipe := request.recipe(race.won), dataset, pool, store, bool(race.results))

    places = find_places(request, dataset.split("train"), recipe, store)

    def start(recipe: Recipe) -> Fitted:
        held = with_hold_out(dataset, recipe, store, checkpointer, places)
        return _start(recipe, store, held, pool, checkpointer, request.origin, places)

    adapted = is_on_trial and _with_adapters(start(recipe), winner, pool, checkpointer)
    fitted = adapted or _finished(start(winner), checkpointer)
    checkpointer.workers.share(fitted.classifier.pooling.weights + fitted.classifier.scorer.weights)
    return fitted._replace(findings={**fitted.findings, "race": race.results})


def find_places(request: Request, train: Dataset, recipe: Recipe, store: FeatureStore) -> Places:
    """Finds the column that matters for new pictures, by its name or else by the evidence."""
    if not request.given.get("find_groups", True):
        return NO_PLACES
    if recipe.features.is_pretrained and (column := find_place_column(train, store, recipe.seed)):
        return Places(column, is_blamed=True)
    return Places(site_column(train))


def val_sample(fitted: Fitted) -> Dataset:
    val = fitted.dataset.split("val")
    limit = MAX_CALIBRATION_LOGITS // len(val.class_names)
    return val.take(random_rows(len(val), limit, fitted.recipe.seed))


def _start(
    recipe: Recipe,
    store: FeatureStore,
    dataset: Dataset,
    pool: Dataset,
    checkpointer: Checkpointer,
    origin: StoredRun | None,
    places: Places,
) -> Fitted:
    """The classifier before any gradient step."""
    if recipe.probe:
        fitted = solve_head(recipe, store, dataset, pool, checkpointer, places)
    else:
        classifier = start_head(recipe, store, dataset.split("train"), origin)
        fitted = Fitted(classifier, recipe, store, dataset, places=places)
    if store.precision != "float32" and not _rounding_is_harmless(fitted):
        features = dataclasses.replace(recipe.features, feature_precision="float32")
        recipe = dataclasses.replace(recipe, features=features)
        return _start(recipe, _exact(store), dataset, pool, checkpointer, origin, places)
    return fitted._replace(store=dataclasses.replace(store, also=()))


def with_hold_out(
    dataset: Dataset,
    recipe: Recipe,
    store: FeatureStore,
    checkpointer: Checkpointer,
    places: Places,
) -> Dataset:
    """Moves the recipe's `val_fraction` of the training pictures to the val split."""
    if not recipe.val_fraction:
        return dataset
    rows = np.flatnonzero(dataset.splits == "train")
    train, splits = dataset.take(rows), dataset.splits.copy()
    vectors = store.vectors(train) if recipe.features.is_pretrained else None
    if checkpointer.workers.on_chief(lambda: has_begun_in_older_format(checkpointer.folder)):
        held = hold_out_of_format_3(train, vectors, recipe.val_fraction, recipe.seed)
    else:
        units = Splits.for_hold_out(places.grouped(train), vectors)
        held = units.hold_out(recipe.val_fraction, recipe.seed, vectors)
        if not held.any() and places.column:  # Each place is more than that share of its classes.
            held = units.smallest_unit()
    splits[rows[held]] = "val"
    log.info("Holding out %d of the %d training pictures.", held.sum(), len(rows))
    return dataclasses.replace(dataset, splits=splits)


def _rounding_is_harmless(fitted: Fitted) -> bool:
    """Whether a head that was fitted on features in bfloat16 or int8 can be served in float32.

    It compares logits, since the scores of training pictures are near 1 whatever happens.
    """
    train, store = fitted.dataset.split("train"), fitted.store
    sample = train.take(random_rows(len(train), ROUNDING_TESTED_ON, 0))
    rounded = _tested(fitted, sample).logits
    exact = _tested(fitted._replace(store=_exact(store)), sample).logits
    if np.std(rounded - exact, axis=1).mean() / fitted.temperature() <= MAX_DEVIATION:
        return True
    log.warning("%s changes the answers here, so the work is redone in float32.", store.precision)
    return False


def _exact(store: FeatureStore) -> FeatureStore:
    return dataclasses.replace(store, precision="float32")


def _finished(fitted: Fitted, checkpointer: Checkpointer) -> Fitted:
    """After any gradient stages, and corrected."""
    classifier, recipe, store, dataset, *_ = fitted
    if not recipe.ends_with_probe:
        store = run_stages(recipe, classifier, store, dataset, checkpointer, fitted.guesses)
        fitted = fitted._replace(store=store, folds=None)
    return _corrected(fitted)


def _with_adapters(
    fitted: Fitted, plain: Recipe, pool: Dataset, checkpointer: Checkpointer
) -> Fitted | None:
    """`None`, with the backbone as it was, unless they clearly beat `plain` on the val split."""
    if not len(val := val_sample(fitted)):
        return _finished(fitted, checkpointer)
    recipe, backbone = fitted.recipe, fitted.classifier.backbone
    if recipe.adapters and "augmentation" in recipe.auto:
        strongest = strongest_augmentation(fitted.store, fitted.dataset.split("train"), recipe.seed)
        adapters = dataclasses.replace(recipe.adapters, augmentation=strongest)
        fitted = fitted._replace(recipe=dataclasses.replace(recipe, adapters=adapters))
    with in_silence():
        rival = solve_head(plain, fitted.store, fitted.dataset, pool, checkpointer)
    weights, before = backbone.get_weights(), _tested(_corrected(rival), val)
    after = _tested(tuned := _finished(fitted, checkpointer), val)
    errors = after.squared_errors() + ADAPTERS_HANDICAP, before.squared_errors()
    is_kept = checkpointer.workers.on_chief(
        lambda: is_clearly_better(*errors, after.weights, ADAPTERS_LEAD)
    )
    log.info(
        "On %d held-out pictures the model scores %.1f%% with the adapters, and %.1f%% without. "
        "They are %s.",
        *(len(val), 100 * after.accuracy(), 100 * before.accuracy()),
        "kept" if is_kept else "not clearly better, and are dropped",
    )
    if not is_kept:
        backbone.set_weights(weights)
    return tuned if is_kept else None


def _tested(fitted: Fitted, pictures: Dataset) -> HeldOut:
    logits = require_finite(fitted.logits(pictures, "Testing"))
    weights = picture_weights(pictures.labels, fitted.recipe.is_balanced)
    return HeldOut(logits, pictures.labels, weights)


def _corrected(fitted: Fitted) -> Fitted:
    """For the long tail. Its classifier changes in place."""
    classifier, recipe = fitted.classifier, fitted.recipe
    affine = classifier.scorer.get_layer("affine")
    if isinstance(recipe.rebalance, TauNorm):
        norms = classifier.class_norms()
        # Relative to the mean norm, which keeps the logits at the size that they had.
        affine.scale.assign((norms.mean() / np.maximum(norms, 1e-12)) ** recipe.rebalance.norm_tau)
        for bias in (w for w in classifier.scorer.weights if w.name == "bias"):
            bias.assign(np.zeros(bias.shape))
    affine.shift.assign(-recipe.prior_correction * log_prior(fitted.dataset.counts()))
    return fitted
