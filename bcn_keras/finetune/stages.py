"""Running the stages of a plan, one after the other."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import keras
import numpy as np

from bcn_keras.backbones.joining import SECOND
from bcn_keras.data.dataset import Dataset
from bcn_keras.data.feeds import picture_feed
from bcn_keras.data.sampling import Sampler
from bcn_keras.features.store import FeatureStore, Stream
from bcn_keras.finetune.blocks import Adapted, Skipped, blocks_of, wrapped
from bcn_keras.finetune.journal import Journal
from bcn_keras.finetune.loop import run_stage
from bcn_keras.finetune.objective import Objective
from bcn_keras.finetune.optimizers import build_optimizer
from bcn_keras.finetune.precision import LossScale, computing_in
from bcn_keras.finetune.settings import ObjectiveSettings, StageSpec
from bcn_keras.finetune.step import Stage
from bcn_keras.metrics.calibration import picture_weights
from bcn_keras.models.acceleration import for_training
from bcn_keras.models.classifier import SCORERS, Classifier, chain

CNN_STEPS = 12  # For layer-wise decay, a CNN counts as this many blocks.
# The model to train, and its inputs for any pictures. It holds while the stage runs.
Setup = Iterator[tuple[keras.Model, Callable[[Dataset], Stream]]]


def run_stages(
    specs: Sequence[StageSpec],
    objective: ObjectiveSettings,
    classifier: Classifier,
    store: FeatureStore,
    dataset: Dataset,
    journal: Journal,
) -> FeatureStore:
    """Trains `classifier` in place, and gives the store of its backbone as that then is.

    Stages with one objective share its learned Â, and checkpoints hold that of `objective`.
    """
    with store.strategy.scope():
        kinds = dict.fromkeys([objective, *(spec.objective for spec in specs)])
        objectives = {each: Objective(each, dataset.counts()) for each in kinds}
    journal.track(classifier.as_model().variables + objectives[objective].variables)
    for spec in specs:
        if not journal.is_past(spec.number):
            with contextlib.ExitStack() as setup:
                with store.strategy.scope():  # A setup may make weights of its own.
                    model, inputs = setup.enter_context(
                        SETUPS[spec.trains](spec, classifier, store)
                    )
                rates = _layer_rates(classifier, spec.optimizer.layer_decay)
                _run(spec, model, inputs, objectives[spec.objective], rates, dataset, journal)
        if spec.trains_backbone:
            store = dataclasses.replace(store, use_cache=False, precision="float32")
    return store


@contextlib.contextmanager
def _head(spec: StageSpec, classifier: Classifier, store: FeatureStore) -> Setup:
    # A pooling that learns nothing, and has no dropout, need not run at every step.
    if classifier.pooling.trainable_weights:
        names = classifier.pooling.input
        yield chain(classifier.pooling, classifier.scorer), lambda part: store.read(part, names)
    else:
        yield classifier.scorer, functools.partial(_pooled, classifier, store)


@contextlib.contextmanager
def _everything(spec: StageSpec, classifier: Classifier, store: FeatureStore) -> Setup:
    trunk = classifier.backbone.get_layer("trunk")
    layers = [x for x in classifier.layers_below_head() if x.weights]
    kept = layers[: round(spec.frozen_fraction * len(layers))]
    kept += [x for x in trunk.layers if x.weights and x not in layers]  # They get no gradient.
    kept += [x for x in classifier.backbone.layers if x.name == SECOND]
    if spec.freeze_batch_norm:
        kept += [x for x in layers if isinstance(x, keras.layers.BatchNormalization)]
    halved = list(filter(None, [trunk, classifier.layer("gate")]))
    with _not_training(kept), computing_in(spec.precision, halved):
        blocks, model = blocks_of(classifier.backbone), for_training(classifier.as_model())
        if spec.stochastic_depth:
            rates = np.linspace(0, spec.stochastic_depth, len(blocks))
            seeded = enumerate(zip(blocks, rates, strict=True), spec.seed)
            model = wrapped(model, [Skipped(*pair, seed) for seed, pair in seeded])
        yield model, functools.partial(_pictures, store)


@contextlib.contextmanager
def _adapters(spec: StageSpec, classifier: Classifier, store: FeatureStore) -> Setup:
    """LIFT (Shi et al. 2024): adapters and a linear head train, and all else stays."""
    trunk, used = classifier.backbone.get_layer("trunk"), classifier.layers_below_head()
    kept = [classifier.backbone, *classifier.low_rank_layers().values()]
    with _not_training(kept), computing_in(spec.precision, [trunk]):
        blocks = [block for block in blocks_of(classifier.backbone) if block in used]
        adapted = [Adapted(x, spec.adapter_rank, spec.seed + 8 * i) for i, x in enumerate(blocks)]
        yield wrapped(classifier.as_model(), adapted), functools.partial(_pictures, store)
    for block in adapted:
        block.merge()


@contextlib.contextmanager
def _rebalancing(spec: StageSpec, classifier: Classifier, store: FeatureStore) -> Setup:
    """cRT trains fresh classifiers, and LWS a scale per class (Kang et al. 2020)."""
    scorer, affine = classifier.scorer, classifier.scorer.get_layer("affine")
    classifiers = [x for x in scorer.layers if x.name in SCORERS.values()]
    if spec.trains == "classifiers":
        _reset(classifiers, spec.seed)
    affine.trainable = spec.trains == "scales"
    with _not_training(classifiers if affine.trainable else []):
        yield scorer, functools.partial(_pooled, classifier, store)
    affine.trainable = False


SETUPS = {
    "head": _head,
    "adapters": _adapters,
    "everything": _everything,
    "classifiers": _rebalancing,
    "scales": _rebalancing,
}


def _pictures(store: FeatureStore, part: Dataset) -> Stream:
    return Stream(picture_feed(part.files, store.pictures), store.strategy)


def _layer_rates(classifier: Classifier, decay: float) -> dict[int, float]:
    """The share of the rate for each of the trunk's weights, by its `id`."""
    layers = [x for x in classifier.backbone.get_layer("trunk").layers if x.weights]
    blocks = blocks_of(classifier.backbone)
    if blocks:  # The embedding counts as one more.
        depths = np.cumsum([x in blocks or x is layers[0] for x in reversed(layers)])[::-1]
    else:
        depths = np.ceil(np.linspace(CNN_STEPS, 0, len(layers), endpoint=False))
    return {id(w): decay ** int(n) for x, n in zip(layers, depths, strict=True) for w in x.weights}


def _pooled(classifier: Classifier, store: FeatureStore, part: Dataset) -> Stream:
    pooled = store.pooled(part, classifier.pooling)
    is_cached = len(pooled.frozen) == 1
    return pooled.computed_once() if is_cached else pooled


def _run(
    spec: StageSpec,
    model: keras.Model,
    inputs: Callable[[Dataset], Stream],
    objective: Objective,
    rates: dict[int, float],
    dataset: Dataset,
    journal: Journal,
) -> None:
    train, val = dataset.split("train"), dataset.split("val")
    # Each stage has a seed of its own, or it would repeat the batches of the one before.
    sampler = Sampler(train.labels, spec.batch_size, spec.sampler, 3 * spec.seed + spec.number)
    steps, stream = spec.epochs * sampler.steps_per_epoch, inputs(train)
    with stream.strategy.scope():
        optimizer = build_optimizer(spec.optimizer, steps, sampler.steps_per_epoch, rates)
        scale = LossScale() if spec.precision == "mixed_float16" else None
        tracked = set(map(id, journal.weights))
        own = tuple(v for v in model.variables if id(v) not in tracked)
        stage = Stage(spec, stream, sampler, model, objective, optimizer, scale, own)
        optimizer.build(stage.trained)
    validate = _validator(inputs(val).then(model), val.labels) if len(val) else dict
    run_stage(stage, journal, validate)
    optimizer.take_averages()
    journal.workers.share(model.non_trainable_weights)  # Each has its own BatchNorm averages.


def _validator(stream: Stream, labels: np.ndarray) -> Callable[[], dict[str, float]]:
    weights = picture_weights(labels, balanced=True)

    def validate() -> dict[str, float]:
        predicted = np.concatenate([logits.argmax(axis=1) for logits in stream.batches(None)])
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
