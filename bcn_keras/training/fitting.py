"""From checked pictures to a trained and corrected classifier. It reads no test picture."""

import dataclasses

import numpy as np

from bcn_keras.console import log
from bcn_keras.dataset.pool import NO_PICTURES
from bcn_keras.dataset.splits import Splits
from bcn_keras.dataset.table import Dataset, picture_weights, random_rows
from bcn_keras.features.store import FeatureStore
from bcn_keras.inference.calibration import HeldOut, fit_temperature, require_finite
from bcn_keras.inference.run import StoredRun
from bcn_keras.models.classifier import Classifier
from bcn_keras.ops.class_weights import log_prior
from bcn_keras.training.automatic import Request
from bcn_keras.training.building import Backbones
from bcn_keras.training.journal import Journal
from bcn_keras.training.messages import tell_race, tell_work
from bcn_keras.training.probe import Fitted, solve_head
from bcn_keras.training.race import ROUNDS, Race, entrants
from bcn_keras.training.recipe import Recipe
from bcn_keras.training.search import is_clearly_better
from bcn_keras.training.stages import TauNorm
from bcn_keras.training.starts import start_head
from bcn_keras.training.symmetry import strongest_augmentation
from bcn_keras.training.tuning import run_stages

HOLD_OUT_CLUSTERS = 10
MAX_CALIBRATION_LOGITS = 2**25

# In standard errors. The hold-out is small, and a model with adapters never learns from it.
ADAPTERS_LEAD = 2.0
ROUNDING_TESTED_ON = 16  # Pictures.
# Of a calibrated logit. A score then moves by a quarter of that at most, and either way alike.
MAX_DEVIATION = 0.25


def fit_classifier(
    request: Request,
    dataset: Dataset,
    journal: Journal,
    backbones: Backbones | None = None,
    pool: Dataset = NO_PICTURES,
) -> Fitted:
    """The race, the head's start, the gradient stages and the corrections.

    Jobs that leave their backbone as it is can share their `backbones`. `pool` is unlabelled.
    """
    backbones = backbones or Backbones(journal.workers, request.origin)
    race = Race(request, backbones, dataset.split("train"))
    if not request.origin:
        rivals = [x.recipe for name in ROUNDS for x in entrants(request, race.recipe, name, {})]
        tell_race(race.recipe, rivals, len(race.samples[-1]))
    store = backbones.open(recipe := race.run(journal.fits))
    backbones.keep_only(store.backbone)
    store.close_other_passes()
    tell_work(recipe, dataset, pool, store, bool(race.results))
    while not (fitted := _fit(recipe, store, dataset, pool, journal, request.origin)):
        without = dataclasses.replace(request, given=request.given | {"adapter_rank": 0}, begun={})
        recipe = without.recipe(race.won)
    return fitted._replace(findings={**fitted.findings, "race": race.results})


def val_sample(fitted: Fitted) -> Dataset:
    val = fitted.dataset.split("val")
    limit = MAX_CALIBRATION_LOGITS // len(val.class_names)
    return val.take(random_rows(len(val), limit, fitted.recipe.seed))


def _fit(
    recipe: Recipe,
    store: FeatureStore,
    dataset: Dataset,
    pool: Dataset,
    journal: Journal,
    origin: StoredRun | None,
) -> Fitted | None:
    """`None` if its adapters are dropped."""
    held = with_hold_out(dataset, recipe, store)
    if recipe.probe:
        fitted = solve_head(recipe, store, held, pool, journal)
    else:
        fitted = Fitted(start_head(recipe, store, held.split("train"), origin), recipe, store, held)
    if store.precision != "float32" and not _rounding_is_harmless(fitted):
        features = dataclasses.replace(recipe.features, feature_precision="float32")
        recipe = dataclasses.replace(recipe, features=features)
        store = _exact(store)
        return _fit(recipe, store, dataset, pool, journal, origin)
    fitted = fitted._replace(store=dataclasses.replace(store, also=()))
    is_on_trial = recipe.probe and recipe.adapters and "val" in held.splits
    if tuned := (_with_adapters if is_on_trial else _with_stages)(fitted, journal):
        _correct(tuned.classifier, tuned.recipe, held.counts())
        journal.workers.share(tuned.classifier.pooling.weights + tuned.classifier.scorer.weights)
    return tuned


def with_hold_out(dataset: Dataset, recipe: Recipe, store: FeatureStore) -> Dataset:
    if not recipe.val_fraction:
        return dataset
    rows = np.flatnonzero(dataset.splits == "train")
    train, splits = dataset.take(rows), dataset.splits.copy()
    vectors = store.vectors(train) if recipe.features.is_pretrained else None
    held = Splits.of(train, vectors, HOLD_OUT_CLUSTERS).hold_out(recipe.val_fraction, recipe.seed)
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
    temperature = fit_temperature(fitted.folds.held_out) if fitted.folds else 1.0
    if np.std(rounded - exact, axis=1).mean() / temperature <= MAX_DEVIATION:
        return True
    log.warning("%s changes the answers here, so the work is redone in float32.", store.precision)
    return False


def _exact(store: FeatureStore) -> FeatureStore:
    return dataclasses.replace(store, precision="float32")


def _with_stages(fitted: Fitted, journal: Journal) -> Fitted:
    classifier, recipe, store, dataset, *_ = fitted
    if recipe.ends_with_probe:
        return fitted
    store = run_stages(recipe, classifier, store, dataset, journal, fitted.guesses)
    return fitted._replace(store=store, folds=None)


def _with_adapters(fitted: Fitted, journal: Journal) -> Fitted | None:
    """`None`, with the backbone as it was, unless they clearly beat the probe on the val split."""
    recipe = fitted.recipe
    val = val_sample(fitted)
    backbone = fitted.classifier.backbone
    if recipe.adapters and "augmentation" in recipe.auto:
        strongest = strongest_augmentation(fitted.store, fitted.dataset.split("train"), recipe.seed)
        adapters = dataclasses.replace(recipe.adapters, augmentation=strongest)
        fitted = fitted._replace(recipe=dataclasses.replace(recipe, adapters=adapters))
    weights, before = backbone.get_weights(), _tested(fitted, val)
    after = _tested(tuned := _with_stages(fitted, journal), val)
    errors = after.squared_errors(), before.squared_errors()
    is_kept = journal.workers.on_chief(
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
    stream = fitted.store.through(pictures, fitted.classifier.pooling, fitted.classifier.scorer)
    logits = require_finite(np.stack(list(stream.outputs("Testing"))))
    weights = picture_weights(pictures.labels, fitted.recipe.is_balanced)
    return HeldOut(logits, pictures.labels, weights)


def _correct(classifier: Classifier, recipe: Recipe, counts: np.ndarray) -> None:
    affine = classifier.scorer.get_layer("affine")
    if isinstance(recipe.rebalance, TauNorm):
        norms = classifier.class_norms()
        # Relative to the mean norm, which keeps the logits at the size that they had.
        affine.scale.assign((norms.mean() / np.maximum(norms, 1e-12)) ** recipe.rebalance.norm_tau)
        for bias in (w for w in classifier.scorer.weights if w.name == "bias"):
            bias.assign(np.zeros(bias.shape))
    affine.shift.assign(-recipe.prior_correction * log_prior(counts))
