"""From a plan and checked pictures to a trained and corrected classifier."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from bcn_keras.console import log
from bcn_keras.data.dataset import Dataset
from bcn_keras.data.splits import Splits
from bcn_keras.features.engines import Outputs
from bcn_keras.features.inference import each_row
from bcn_keras.features.store import FeatureStore
from bcn_keras.finetune.journal import Journal
from bcn_keras.finetune.stages import run_stages
from bcn_keras.finetune.starts import carry_over, silence_residual_branches, start_from_data
from bcn_keras.metrics.selection import is_clearly_better
from bcn_keras.models.classifier import Classifier
from bcn_keras.ops.class_weights import log_prior
from bcn_keras.pipeline import precision, views
from bcn_keras.pipeline.building import build_classifier
from bcn_keras.pipeline.probing import Probed, probe
from bcn_keras.recipe.plan import Plan
from bcn_keras.recipe.settings import CorrectionSettings
from bcn_keras.runs.answering import head_with_vector
from bcn_keras.runs.folder import SAVEPOINTS

HOLD_OUT_CLUSTERS = 10
MAX_CALIBRATION_LOGITS = 2**25


@dataclasses.dataclass(frozen=True)
class Fitted:
    """A trained and corrected classifier.

    Attributes:
        dataset: Any hold-out stands in it as the val split.
        start: The probe, without its folds if later steps have outdated them.
    """

    start: Probed
    store: FeatureStore
    dataset: Dataset

    @property
    def classifier(self) -> Classifier:
        return self.start.classifier

    @property
    def plan(self) -> Plan:
        return self.start.plan

    def outputs(self, part: Dataset) -> Iterator[Outputs]:
        """Each picture's `logits` and `vector`."""
        head = head_with_vector(self.classifier)
        return each_row(self.store.read(part, head.input).then(head).batches())

    def val_sample(self) -> Dataset:
        val = self.dataset.split("val")
        limit = MAX_CALIBRATION_LOGITS // len(val.class_names)
        return val.take(
            np.sort(np.random.default_rng(self.plan.seed).permutation(len(val))[:limit])
        )


def fit(plan: Plan, dataset: Dataset, store: FeatureStore, journal: Journal) -> Fitted:
    """Reads no test picture."""
    held = _with_hold_out(dataset, plan, store)
    train = held.split("train")
    # Among several workers, the chief would only wait for the others to redo their fits.
    savepoints = journal.folder / SAVEPOINTS if journal.workers.is_alone else None
    start = probe(plan, store, train, savepoints) if plan.search else _unsolved(plan, store, train)
    if not precision.is_harmless(start, store, train):
        exact = dataclasses.replace(store, precision="float32")
        return fit(plan.insisting(feature_precision="float32"), dataset, exact, journal)
    fitted = Fitted(start, dataclasses.replace(store, also=()), held)
    is_on_trial = plan.search and "val" in held.splits and plan.has_adapters
    if tuned := (_with_adapters if is_on_trial else _with_stages)(fitted, journal):
        _correct(tuned.classifier, tuned.plan.correction, held.counts())
        journal.workers.share(tuned.classifier.pooling.weights + tuned.classifier.scorer.weights)
        return tuned
    return fit(plan.insisting(adapter_rank=0), dataset, store, journal)


def _with_stages(fitted: Fitted, journal: Journal) -> Fitted:
    plan, store = fitted.plan, fitted.store
    if plan.stages:
        store = run_stages(
            plan.stages, plan.objective, fitted.classifier, store, fitted.dataset, journal
        )
    elif plan.correction.rebalance == "none":
        return fitted
    return Fitted(fitted.start._replace(held_out=None, estimate=None), store, fitted.dataset)


def _with_adapters(fitted: Fitted, journal: Journal) -> Fitted | None:
    """`None`, with the backbone as it was, unless they clearly beat the probe on the val split."""
    classifier, store, plan, val = fitted.classifier, fitted.store, fitted.plan, fitted.val_sample()
    if plan.picks_augmentation:
        plan = plan.settled({"augmentation": views.augmentation_for(classifier, store, val)})
        store = dataclasses.replace(store, pictures=plan.pictures)
    weights = classifier.backbone.get_weights()
    before = views.held_out(classifier, store, val, plan.is_balanced)
    tuned = _with_stages(Fitted(fitted.start._replace(plan=plan), store, fitted.dataset), journal)
    after = views.held_out(classifier, tuned.store, val, plan.is_balanced)
    errors = views.errors(after), views.errors(before)
    is_kept = journal.workers.on_chief(lambda: is_clearly_better(*errors, after.weights))
    log.info(
        "On %d held-out pictures the adapters score %.1f%%, and the probe %.1f%%. They are %s.",
        *(len(val), 100 * after.accuracy(), 100 * before.accuracy()),
        "kept" if is_kept else "not clearly better, and are dropped",
    )
    if not is_kept:
        classifier.backbone.set_weights(weights)
    return tuned if is_kept else None


def _unsolved(plan: Plan, store: FeatureStore, train: Dataset) -> Probed:
    classifier, origin = build_classifier(plan, store), plan.situation.origin
    if not plan.is_pretrained and any(stage.trains == "everything" for stage in plan.stages):
        silence_residual_branches(classifier)
    if not (origin and carry_over(origin, classifier, train.class_names)):
        start_from_data(classifier, plan.backbone, store, train, plan.objective.loss, plan.seed)
    return Probed(classifier, plan)


def _with_hold_out(dataset: Dataset, plan: Plan, store: FeatureStore) -> Dataset:
    if not plan.val_fraction:
        return dataset
    rows = np.flatnonzero(dataset.splits == "train")
    train = dataset.take(rows)
    vectors = store.vectors(train) if plan.is_pretrained else None
    units = Splits.of(train, vectors, HOLD_OUT_CLUSTERS, bool(plan.situation.format_1))
    splits = dataset.splits.copy()
    splits[rows[units.hold_out(plan.val_fraction, plan.seed)]] = "val"
    log.info("Holding out %d of the %d training pictures.", np.sum(splits == "val"), len(rows))
    return dataclasses.replace(dataset, splits=splits)


def _correct(classifier: Classifier, settings: CorrectionSettings, counts: np.ndarray) -> None:
    affine = classifier.scorer.get_layer("affine")
    if settings.rebalance == "tau_norm":
        norms = classifier.class_norms()
        # Relative to the mean norm, which keeps the logits at the size that they had.
        affine.scale.assign((norms.mean() / np.maximum(norms, 1e-12)) ** settings.norm_tau)
        for bias in (w for w in classifier.scorer.weights if w.name == "bias"):
            bias.assign(np.zeros(bias.shape))
    affine.shift.assign(-settings.prior_correction * log_prior(counts))
