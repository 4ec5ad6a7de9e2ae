"""The gradient stages: the head on a frozen backbone, then everything, then any rebalancing."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator

import keras
import numpy as np

from bcn_keras.analysis.calibration import picture_weights
from bcn_keras.data.feeds import picture_feed
from bcn_keras.data.index import Index
from bcn_keras.data.sampling import Sampler
from bcn_keras.models.acceleration import for_training
from bcn_keras.models.classifier import SCORERS, Classifier, chain
from bcn_keras.training.journal import Journal
from bcn_keras.training.loop import run_stage
from bcn_keras.training.objective import Objective
from bcn_keras.training.optimizers import build_optimizer, warmup_cosine
from bcn_keras.training.precision import LossScale, computing_in
from bcn_keras.training.settings import ObjectiveSettings, TrainSettings
from bcn_keras.training.sources import FrozenBackbone, Source
from bcn_keras.training.step import Stage
from bcn_keras.training.strategy import uses_gpu

STAGES = ("head", "full", "rebalance")


@dataclasses.dataclass
class Stages:
    """Trains `classifier` in place. Afterwards `frozen` is that of the trained backbone."""

    classifier: Classifier
    frozen: FrozenBackbone
    index: Index
    settings: TrainSettings
    journal: Journal

    def run(self) -> None:
        schedule = self.settings.schedule
        with self.frozen.strategy.scope():
            objective = Objective(self.settings.objective, self.index.counts())
        self.journal.track(self.classifier.as_model().variables + objective.variables)
        if schedule.head_epochs and not self.journal.is_past(STAGES.index("head")):
            self._train_head(objective)
        if schedule.epochs:
            if not self.journal.is_past(STAGES.index("full")):
                self._train_everything(objective)
            self.frozen = dataclasses.replace(self.frozen, use_cache=False)
        if self.settings.correction.rebalance in ("crt", "lws"):
            self._rebalance()

    def _train_head(self, objective: Objective) -> None:
        pooling, scorer = self.classifier.pooling, self.classifier.scorer
        # A pooling that learns nothing, and has no dropout, need not run at every step.
        frozen, trained = (
            ([], [pooling, scorer]) if pooling.trainable_weights else ([pooling], [scorer])
        )
        source = functools.partial(self._features, *frozen)
        self._run("head", self.settings.schedule.head_epochs, source, chain(*trained), objective)

    def _train_everything(self, objective: Objective) -> None:
        def pictures(part: Index) -> Source:
            return Source(picture_feed(part.files, self.settings.pictures), self.frozen.strategy)

        halved = [self.classifier.backbone.get_layer("trunk"), self.classifier.layer("gate")]
        precision = computing_in(self.settings.hardware.precision, list(filter(None, halved)))
        with _not_training(self._kept_layers()), precision:
            model = for_training(self.classifier.as_model())
            self._run("full", self.settings.schedule.epochs, pictures, model, objective)

    def _rebalance(self) -> None:
        """cRT trains a fresh classifier, and LWS a scale per class (Kang et al. 2020)."""
        scorer, correction = self.classifier.scorer, self.settings.correction
        classifiers = [x for x in scorer.layers if x.name in SCORERS.values()]
        affine = scorer.get_layer("affine")
        if correction.rebalance == "crt":
            _reset(classifiers, self.settings.seed)
        affine.trainable = correction.rebalance == "lws"
        objective = Objective(ObjectiveSettings(), self.index.counts())
        source = functools.partial(self._features, self.classifier.pooling)
        with _not_training(classifiers if affine.trainable else []):
            self._run("rebalance", correction.rebalance_epochs, source, scorer, objective)
        affine.trainable = False

    def _features(self, *after: keras.Model, part: Index) -> Source:
        features = self.frozen.features(part, self.classifier.pooling.input)
        is_cached = not features.frozen
        return (
            features.then(*after).computed_once() if after and is_cached else features.then(*after)
        )

    def _run(
        self,
        name: str,
        epochs: int,
        source_of: Callable[..., Source],
        model: keras.Model,
        objective: Objective,
    ) -> None:
        schedule, train = self.settings.schedule, self.index.split("train")
        kind = "class_balanced" if name == "rebalance" else schedule.sampler
        # Each stage has a seed of its own, or it would repeat the batches of the one before.
        seed = len(STAGES) * self.settings.seed + STAGES.index(name)
        sampler = Sampler(train.labels, schedule.batch_size, kind, seed)
        steps = epochs * sampler.steps_per_epoch
        is_last = name == ("full" if schedule.epochs else "head")
        reweight_from = round(steps * self.settings.objective.reweight_after) if is_last else steps
        warmup = round(schedule.warmup_epochs * sampler.steps_per_epoch)
        source = source_of(part=train)
        with self.frozen.strategy.scope():
            optimizer = build_optimizer(schedule, warmup_cosine(self._rate(name), steps, warmup))
            stage = Stage(name, source, sampler, model, objective, optimizer, steps, reweight_from)
            stage = self._on_hardware(stage)
            optimizer.build(stage.trained)

        val = self.index.split("val")
        validate = _validator(source_of(part=val).then(model), val.labels) if len(val) else dict
        minutes = self.settings.hardware.checkpoint_minutes
        run_stage(stage, STAGES.index(name), self.journal, minutes, validate)
        self.journal.team.share(model.non_trainable_weights)  # Each has its own BatchNorm averages.

    def _on_hardware(self, stage: Stage) -> Stage:
        hardware = self.settings.hardware
        stage = dataclasses.replace(stage, passes=hardware.accumulation_steps)
        if stage.name != "full":
            return stage
        # XLA slows a step on a CPU.
        helps = uses_gpu(hardware) and self.frozen.strategy.num_replicas_in_sync == 1
        return dataclasses.replace(
            stage,
            xla=helps if hardware.xla is None else hardware.xla,
            loss_scale=LossScale() if hardware.precision == "mixed_float16" else None,
        )

    def _rate(self, stage: str) -> float:
        schedule = self.settings.schedule
        rate = schedule.learning_rate
        if stage != "full" and schedule.head_learning_rate is not None:
            rate = schedule.head_learning_rate
        return rate * schedule.batch_size / (schedule.reference_batch_size or schedule.batch_size)

    def _kept_layers(self) -> list[keras.Layer]:
        schedule, trunk = self.settings.schedule, self.classifier.backbone.get_layer("trunk")
        layers = [x for x in self.classifier.layers_below_head() if x.weights]
        kept = layers[: round(schedule.frozen_fraction * len(layers))]
        kept += [x for x in trunk.layers if x.weights and x not in layers]  # They get no gradient.
        if schedule.freeze_batch_norm:
            kept += [x for x in layers if isinstance(x, keras.layers.BatchNormalization)]
        return kept


def _validator(source: Source, labels: np.ndarray) -> Callable[[], dict[str, float]]:
    weights = picture_weights(labels, balanced=True)

    def validate() -> dict[str, float]:
        predicted = np.concatenate([logits.argmax(axis=1) for logits in source.batches(None)])
        return {"val_balanced_accuracy": float(weights @ (predicted == labels))}

    return validate


def _reset(classifiers: list[keras.Layer], seed: int) -> None:
    """Draws each class's weights afresh. A shared projection stays."""
    rng = np.random.default_rng(seed)
    for weight in (w for layer in classifiers for w in layer.weights if w.name != "projection"):
        weight.assign(rng.normal(0, 0 if weight.name == "bias" else 0.01, weight.shape))


@contextlib.contextmanager
def _not_training(layers: list[keras.Layer]) -> Iterator[None]:
    for layer in layers:
        layer.trainable = False
    try:
        yield
    finally:
        for layer in layers:
            layer.trainable = True
