"""Running the gradient stages of a recipe, one after the other."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from bcn_keras.dataset.pool import PseudoLabels
from bcn_keras.dataset.table import Dataset, picture_weights
from bcn_keras.features.pipeline import InputPipeline
from bcn_keras.features.store import FeatureStore
from bcn_keras.models.backbones import SECOND, SECOND_TOKEN
from bcn_keras.models.classifier import SCORERS, Classifier, chain
from bcn_keras.models.graphs import for_training
from bcn_keras.training.recipe.objective import Objective
from bcn_keras.training.recipe.recipe import Recipe
from bcn_keras.training.recipe.stages import (
    AdapterStage,
    BackboneStage,
    FullStage,
    HeadStage,
    RetrainingStage,
    ScalingStage,
    StageSpec,
)
from bcn_keras.training.tuning.blocks import Adapted, Skipped, blocks_of, wrapped
from bcn_keras.training.tuning.checkpoints import Checkpointer
from bcn_keras.training.tuning.loop import run_stage
from bcn_keras.training.tuning.mixed_precision import LossScale, computing_in
from bcn_keras.training.tuning.optimizers import build_optimizer
from bcn_keras.training.tuning.sampling import Sampler
from bcn_keras.training.tuning.step import BatchLoss, Stage

CNN_STEPS = 12  # For layer-wise decay, a CNN counts as this many blocks.
# The model to train, and its inputs for any pictures. It holds while the stage runs.
Setup = Iterator[tuple[keras.Model, Callable[[Dataset], InputPipeline]]]


def run_stages(
    recipe: Recipe,
    classifier: Classifier,
    store: FeatureStore,
    dataset: Dataset,
    checkpointer: Checkpointer,
    guesses: PseudoLabels | None = None,
) -> FeatureStore:
    """Trains `classifier` in place, and gives the store of its backbone as that then is."""
    scope = store.workers.strategy.scope
    train = dataset.split("train")
    val = dataset.split("val")
    counts = train.counts()
    if guesses:
        train, counts = guesses.after(train), counts + guesses.probabilities.sum(axis=0)
    with scope():  # The main stages share one loss, and so its learned Â.
        losses = {x: BatchLoss(x, counts) for x in (recipe.objective, Objective())}
    checkpointer.track(classifier.as_model().variables, losses[recipe.objective].variables)

    def run(
        spec: StageSpec, model: keras.Model, inputs: Callable[[Dataset], InputPipeline]
    ) -> None:
        # Each stage has a seed of its own, or it would repeat the batches of the one before.
        seed = 3 * recipe.seed + spec.NUMBER
        sampler = Sampler(train.labels, spec.batch_size, spec.sampler, seed)
        stream = inputs(train)
        per_epoch = sampler.steps_per_epoch
        tracked = set(map(id, checkpointer.weights))
        with scope():
            rates = _layer_rates(classifier, spec.layer_decay)
            optimizer = build_optimizer(spec, spec.num_epochs * per_epoch, per_epoch, rates)
            is_last = isinstance(spec, BackboneStage) or not recipe.tunes_backbone
            scale = LossScale() if spec.precision == "mixed_float16" else None
            own = tuple(v for v in model.variables if id(v) not in tracked)
            loss = losses[spec.objective]
            stage = Stage(
                spec, stream, sampler, model, loss, optimizer, is_last, scale, own, guesses
            )
            optimizer.build(stage.trained)
        validate = _validator(inputs(val).then(model), val.labels) if len(val) else dict
        run_stage(stage, checkpointer, validate)
        optimizer.take_averages()
        checkpointer.workers.share(
            model.non_trainable_weights
        )  # Each has its own BatchNorm averages.

    for spec in recipe.stages:
        if not checkpointer.is_past(spec.NUMBER):
            setup = SETUPS[type(spec)](spec, classifier, store, recipe.seed)
            with contextlib.ExitStack() as held:
                with scope():  # A setup may make weights of its own.
                    model, inputs = held.enter_context(setup)
                run(spec, model, inputs)
        if isinstance(spec, BackboneStage):
            # A frozen second backbone need not run again, unless a later stage augments.
            has_second = SECOND_TOKEN in classifier.backbone.output
            is_cached = store.use_cache and has_second and spec == recipe.stages[-1]
            store = dataclasses.replace(store, use_cache=is_cached, precision="float32")
    return store


@contextlib.contextmanager
def _head(spec: StageSpec, classifier: Classifier, store: FeatureStore, seed: int) -> Setup:
    # A pooling that learns nothing, and has no dropout, need not run at every step.
    if classifier.pooling.trainable_weights:
        names = classifier.pooling.input
        head = chain(classifier.pooling, classifier.scorer)
        yield head, lambda part: store.read(part, names, spec.augmentation)
    else:
        yield classifier.scorer, functools.partial(_pooled, spec, classifier, store)


@contextlib.contextmanager
def _everything(spec: FullStage, classifier: Classifier, store: FeatureStore, seed: int) -> Setup:
    trunk = classifier.backbone.get_layer("trunk")
    layers = [x for x in classifier.layers_below_head() if x.weights]
    kept = layers[: round(spec.frozen_fraction * len(layers))]
    kept += [x for x in trunk.layers if x.weights and x not in layers]  # They get no gradient.
    kept += [x for x in classifier.backbone.layers if x.name == SECOND]
    if spec.freeze_batch_norm:
        kept += [x for x in layers if isinstance(x, keras.layers.BatchNormalization)]
    halved = list(filter(None, [trunk, classifier.layer("gate")]))
    with _not_training(kept), computing_in(spec.precision, halved):
        blocks = blocks_of(classifier.backbone)
        model = for_training(classifier.as_model())
        if spec.stochastic_depth:
            rates = np.linspace(0, spec.stochastic_depth, len(blocks))
            seeded = enumerate(zip(blocks, rates, strict=True), seed)
            model = wrapped(model, [Skipped(*pair, own) for own, pair in seeded])
        yield model, lambda part: store.pixels(part, spec.augmentation)


@contextlib.contextmanager
def _adapters(spec: AdapterStage, classifier: Classifier, store: FeatureStore, seed: int) -> Setup:
    """LIFT (Shi et al. 2024): adapters and a linear head train, and all else stays."""
    trunk = classifier.backbone.get_layer("trunk")
    used = classifier.layers_below_head()
    kept = [classifier.backbone, *classifier.low_rank_layers().values()]
    with _not_training(kept), computing_in(spec.precision, [trunk]):
        blocks = [block for block in blocks_of(classifier.backbone) if block in used]
        adapted = [Adapted(x, spec.adapter_rank, seed + 8 * i) for i, x in enumerate(blocks)]
        model = wrapped(classifier.as_model(), adapted)
        yield model, lambda part: store.pixels(part, spec.augmentation)
    for block in adapted:
        block.merge()


@contextlib.contextmanager
def _rebalancing(spec: StageSpec, classifier: Classifier, store: FeatureStore, seed: int) -> Setup:
    """cRT trains fresh classifiers, and LWS a scale per class (Kang et al. 2020)."""
    scorer, affine = classifier.scorer, classifier.scorer.get_layer("affine")
    classifiers = [x for x in scorer.layers if x.name in SCORERS.values()]
    affine.trainable = isinstance(spec, ScalingStage)
    if not affine.trainable:
        _reset(classifiers, seed)
    with _not_training(classifiers if affine.trainable else []):
        yield scorer, functools.partial(_pooled, spec, classifier, store)
    affine.trainable = False


SETUPS: dict[type[StageSpec], Callable[..., Any]] = {
    HeadStage: _head,
    AdapterStage: _adapters,
    FullStage: _everything,
    RetrainingStage: _rebalancing,
    ScalingStage: _rebalancing,
}


def _pooled(
    spec: StageSpec, classifier: Classifier, store: FeatureStore, part: Dataset
) -> InputPipeline:
    stream = store.read(part, classifier.pooling.input, spec.augmentation).then(classifier.pooling)
    return stream if stream.decodes else stream.computed_once()


def _layer_rates(classifier: Classifier, decay: float) -> dict[int, float]:
    """The share of the rate for each of the trunk's weights, by its `id`."""
    layers = [x for x in classifier.backbone.get_layer("trunk").layers if x.weights]
    blocks = blocks_of(classifier.backbone)
    if blocks:  # The embedding counts as one more.
        depths = np.cumsum([x in blocks or x is layers[0] for x in reversed(layers)])[::-1]
    else:
        depths = np.ceil(np.linspace(CNN_STEPS, 0, len(layers), endpoint=False))
    return {id(w): decay ** int(n) for x, n in zip(layers, depths, strict=True) for w in x.weights}


def _validator(stream: InputPipeline, labels: np.ndarray) -> Callable[[], dict[str, float]]:
    weights = picture_weights(labels, balanced=True)

    def validate() -> dict[str, float]:
        predicted = np.array([logits.argmax() for logits in stream.outputs()])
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
