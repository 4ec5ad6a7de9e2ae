"""The gradient stages of a recipe, run one after the other.

Each kind of stage has a setup, which freezes what must not train and says what the model reads.
All the kinds then train in the same way.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import keras
import numpy as np

from bcn_keras.common.options import whole_numbers
from bcn_keras.dataset.pool import PseudoLabels
from bcn_keras.dataset.table import Dataset
from bcn_keras.features.pipeline import InputPipeline
from bcn_keras.features.store import FeatureStore
from bcn_keras.models.backbones import SECOND_BACKBONE, SECOND_TOKEN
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
from bcn_keras.training.tuning.blocks import (
    StochasticDepthBlock,
    blocks_of,
    with_adapters,
    with_wrapped_blocks,
)
from bcn_keras.training.tuning.checkpoints import Checkpointer
from bcn_keras.training.tuning.in_training import describe_job
from bcn_keras.training.tuning.loop import run_stage
from bcn_keras.training.tuning.mixed_precision import LossScale, computing_in
from bcn_keras.training.tuning.optimizers import build_optimizer
from bcn_keras.training.tuning.sampling import Sampler
from bcn_keras.training.tuning.step import BatchLoss, Stage
from bcn_keras.training.tuning.validation import Validator, watched_pictures

CNN_DEPTH = 12  # For layer-wise decay, a CNN counts as this many blocks.
SEEDS_PER_JOB = 3  # One for each stage number.


def run_stages(
    recipe: Recipe,
    classifier: Classifier,
    store: FeatureStore,
    dataset: Dataset,
    checkpointer: Checkpointer,
    pseudo_labels: PseudoLabels | None = None,
) -> FeatureStore:
    """Trains `classifier` in place through the recipe's gradient stages.

    The head has had its start. What follows, as far as the recipe has them, is the head stage, then
    adapters or the full stage, and last a stage that rebalances the classifier for the long tail.
    A job that has a checkpoint resumes in that checkpoint's stage.

    Args:
        recipe: The stages and their options.
        classifier: The model to train.
        store: The features of the classifier's backbone.
        dataset: The pictures. It trains on the train split. It scores each epoch on the val
            split, or else on the test split.
        checkpointer: Saves and restores the progress.
        pseudo_labels: Unlabelled pictures to learn from too, with their target probabilities.

    Returns:
        The store for the backbone as it is after the stages.
    """
    train = dataset.split("train")
    class_counts = train.counts()
    if pseudo_labels:
        train = pseudo_labels.after(train)
        class_counts = class_counts + pseudo_labels.probabilities.sum(axis=0)

    # The main stages share one loss, and so its learned Â. Rebalancing takes the default objective.
    with store.workers.strategy.scope():
        losses = {
            objective: BatchLoss(objective, class_counts)
            for objective in (recipe.objective, Objective())
        }
    model = classifier.as_model()
    checkpointer.track(model.variables, losses[recipe.objective].variables)
    if checkpointer.workers.is_chief:
        describe_job(checkpointer.folder, recipe, model, dataset)

    trainer = _StageTrainer(
        recipe=recipe,
        classifier=classifier,
        train=train,
        watched=watched_pictures(dataset),
        pseudo_labels=pseudo_labels,
        losses=losses,
        checkpointer=checkpointer,
    )
    for spec in recipe.stages:
        if not checkpointer.is_past(spec.NUMBER):
            with _set_up(spec, classifier, store, recipe.seed) as setup:
                trainer.run(spec, setup)
        if spec.changes_backbone:
            store = _store_after_tuning(store, classifier, is_last_stage=spec == recipe.stages[-1])
    return store


class StageSetup(NamedTuple):
    """The model that a stage trains, and the way to get its inputs for any pictures."""

    model: keras.Model
    pipeline_for: Callable[[Dataset], InputPipeline]


@dataclasses.dataclass(frozen=True)
class _StageTrainer:
    """Trains one stage at a time, with what all the stages of a job share.

    Attributes:
        train: The labelled training pictures, and then any that have `pseudo_labels`.
        watched: The pictures on which each epoch is scored.
        losses: The loss for each objective that a stage may have.
    """

    recipe: Recipe
    classifier: Classifier
    train: Dataset
    watched: Dataset
    pseudo_labels: PseudoLabels | None
    losses: dict[Objective, BatchLoss]
    checkpointer: Checkpointer

    def run(self, spec: StageSpec, setup: StageSetup) -> None:
        """Trains the setup's model through the stage, or what a checkpoint leaves of it."""
        stage = self._build_stage(spec, setup)
        run_stage(stage, self.checkpointer, self._validator(setup))
        stage.optimizer.take_averages()
        # Each replica has gathered BatchNorm averages of its own.
        self.checkpointer.workers.share(setup.model.non_trainable_weights)

    def _build_stage(self, spec: StageSpec, setup: StageSetup) -> Stage:
        """Returns the stage with its sampler, its inputs, its loss and a new optimiser."""
        # Each stage has a seed of its own, or it would repeat the batches of the one before.
        seed = SEEDS_PER_JOB * self.recipe.seed + spec.NUMBER
        sampler = Sampler(self.train.labels, spec.batch_size, kind=spec.sampler, seed=seed)
        steps = spec.num_epochs * sampler.steps_per_epoch
        pipeline = setup.pipeline_for(self.train)

        tracked = {id(variable) for variable in self.checkpointer.weights}
        temporary = [variable for variable in setup.model.variables if id(variable) not in tracked]
        with pipeline.workers.strategy.scope():
            rate_shares = _layer_rate_shares(self.classifier, spec.layer_decay)
            optimizer = build_optimizer(spec, steps, sampler.steps_per_epoch, rate_shares)
            stage = Stage(
                spec=spec,
                pipeline=pipeline,
                framing=self.recipe.pictures,
                sampler=sampler,
                model=setup.model,
                loss=self.losses[spec.objective],
                optimizer=optimizer,
                may_reweight=isinstance(spec, BackboneStage) or not self.recipe.tunes_backbone,
                loss_scale=LossScale() if spec.precision == "mixed_float16" else None,
                temporary_variables=tuple(temporary),
                pseudo_labels=self.pseudo_labels,
            )
            optimizer.build(stage.trained)
        return stage

    def _validator(self, setup: StageSetup) -> Validator:
        """Returns what scores the setup's model. Its groups go by the labelled pictures alone."""
        num_unlabelled = len(self.pseudo_labels.pictures) if self.pseudo_labels else 0
        return Validator(
            self.watched,
            lambda pictures: setup.pipeline_for(pictures).then(setup.model),
            self.train.take(slice(len(self.train) - num_unlabelled)).counts(),
            sorted(whole_numbers("group_thresholds", self.recipe.group_thresholds)),
        )


def _store_after_tuning(
    store: FeatureStore, classifier: Classifier, is_last_stage: bool
) -> FeatureStore:
    """Returns a store, in float32, for a backbone whose weights a stage has changed."""
    # With the cache, a frozen second backbone need not run again. But a later stage may augment
    # the pictures, which cached features never are.
    has_second_backbone = SECOND_TOKEN in classifier.backbone.output
    use_cache = store.use_cache and has_second_backbone and is_last_stage
    return dataclasses.replace(store, use_cache=use_cache, dtype="float32")


@contextlib.contextmanager
def _set_up(
    spec: StageSpec, classifier: Classifier, store: FeatureStore, seed: int
) -> Iterator[StageSetup]:
    """Holds the classifier in the state that this kind of stage needs, until the block ends."""
    set_up_kind = SETUPS[type(spec)]
    with contextlib.ExitStack() as stack:
        # A setup may make weights, so it begins in the strategy's scope. The steps run outside it.
        with store.workers.strategy.scope():
            setup = stack.enter_context(set_up_kind(spec, classifier, store, seed))
        yield setup


@contextlib.contextmanager
def _set_up_head(
    spec: StageSpec, classifier: Classifier, store: FeatureStore, seed: int
) -> Iterator[StageSetup]:
    """Sets up the head stage, in which the head trains on the frozen backbone's features."""
    if classifier.pooling.trainable_weights:
        feature_names = classifier.pooling.input
        head = chain(classifier.pooling, classifier.scorer)
        yield StageSetup(head, lambda pictures: store.read(pictures, feature_names))
    else:
        # A pooling that learns nothing, and has no dropout, need not run at every step.
        pipeline_for = functools.partial(_pooled_features, classifier, store)
        yield StageSetup(classifier.scorer, pipeline_for)


@contextlib.contextmanager
def _set_up_adapters(
    spec: AdapterStage, classifier: Classifier, store: FeatureStore, seed: int
) -> Iterator[StageSetup]:
    """Sets up LIFT (Shi et al. 2024): adapters and a linear head train, and all else is frozen.

    When the stage has finished, the adapters are merged into the backbone's weights.
    """
    trunk = classifier.backbone.get_layer("trunk")
    frozen_layers = [classifier.backbone, *classifier.low_rank_layers().values()]
    with _frozen(frozen_layers), computing_in(spec.precision, [trunk]):
        model, adapted_blocks = with_adapters(classifier, spec.adapter_rank, seed)
        yield StageSetup(model, store.pixels)
    for block in adapted_blocks:
        block.merge()


@contextlib.contextmanager
def _set_up_full(
    spec: FullStage, classifier: Classifier, store: FeatureStore, seed: int
) -> Iterator[StageSetup]:
    """Sets up the full stage, in which the backbone and the head train together on pixels."""
    frozen_layers = _layers_frozen_in_full_stage(spec, classifier)
    mixed_precision_layers = [classifier.backbone.get_layer("trunk")]
    gate = classifier.layer("gate")
    if gate:
        mixed_precision_layers.append(gate)
    with _frozen(frozen_layers), computing_in(spec.precision, mixed_precision_layers):
        model = for_training(classifier.as_model())
        if spec.stochastic_depth:
            blocks = blocks_of(classifier.backbone)
            skip_rates = np.linspace(0, spec.stochastic_depth, len(blocks))
            skipped_blocks = [
                StochasticDepthBlock(block, skip_rates[number], seed + number)
                for number, block in enumerate(blocks)
            ]
            model = with_wrapped_blocks(model, skipped_blocks)
        yield StageSetup(model, store.pixels)


@contextlib.contextmanager
def _set_up_rebalancing(
    spec: StageSpec, classifier: Classifier, store: FeatureStore, seed: int
) -> Iterator[StageSetup]:
    """Sets up cRT, which trains fresh classifiers, or LWS, a scale per class (Kang et al. 2020)."""
    scorer = classifier.scorer
    affine = scorer.get_layer("affine")
    scoring_layers = [layer for layer in scorer.layers if layer.name in SCORERS.values()]
    if isinstance(spec, ScalingStage):
        affine.trainable = True
        frozen_layers = scoring_layers
    else:
        affine.trainable = False
        frozen_layers = []
        _reset_class_weights(scoring_layers, seed)
    below_scorer = classifier.backbone.trainable_weights + classifier.pooling.trainable_weights
    with _frozen(frozen_layers + below_scorer):
        if spec.changes_backbone:
            yield StageSetup(for_training(classifier.as_model()), store.pixels)
        else:
            yield StageSetup(scorer, functools.partial(_pooled_features, classifier, store))
    affine.trainable = False


SETUPS: dict[type[StageSpec], Callable[..., contextlib.AbstractContextManager[StageSetup]]] = {
    HeadStage: _set_up_head,
    AdapterStage: _set_up_adapters,
    FullStage: _set_up_full,
    RetrainingStage: _set_up_rebalancing,
    ScalingStage: _set_up_rebalancing,
}


def _layers_frozen_in_full_stage(spec: FullStage, classifier: Classifier) -> list[keras.Layer]:
    """Returns the layers of the backbone that even the full stage does not train."""
    trunk = classifier.backbone.get_layer("trunk")
    used = [layer for layer in classifier.layers_below_head() if layer.weights]
    frozen = used[: round(spec.frozen_fraction * len(used))]
    # Layers whose output the head does not read get no gradient.
    frozen += [layer for layer in trunk.layers if layer.weights and layer not in used]
    frozen += [layer for layer in classifier.backbone.layers if layer.name == SECOND_BACKBONE]
    if spec.freeze_batch_norm:
        frozen += [layer for layer in used if isinstance(layer, keras.layers.BatchNormalization)]
    return frozen


def _pooled_features(
    classifier: Classifier, store: FeatureStore, pictures: Dataset
) -> InputPipeline:
    """Returns the pipeline of the scorer's inputs. Cached features are pooled once, if they fit."""
    features = store.read(pictures, classifier.pooling.input)
    pooled = features.then(classifier.pooling)
    return pooled if pooled.decodes else pooled.computed_once()


def _layer_rate_shares(classifier: Classifier, decay: float) -> dict[int, float]:
    """Returns the share of the learning rate for each of the trunk's weights, by its `id`.

    The share is `decay` to the power of the layer's depth, in blocks below the head.
    """
    trunk = classifier.backbone.get_layer("trunk")
    layers = [layer for layer in trunk.layers if layer.weights]
    depths = _depths_below_head(layers, blocks_of(classifier.backbone))
    shares = {}
    for layer, depth in zip(layers, depths, strict=True):
        for weight in layer.weights:
            shares[id(weight)] = decay**depth
    return shares


def _depths_below_head(layers: list[keras.Layer], blocks: Sequence[keras.Layer]) -> list[int]:
    """Returns each layer's depth in blocks. A CNN has no `blocks`, and is divided evenly."""
    if not blocks:
        depths = np.linspace(CNN_DEPTH, 0, len(layers), endpoint=False)
        return np.ceil(depths).astype(int).tolist()
    embedding = layers[0]  # It counts as one more block.
    depth = 0
    from_the_top = []
    for layer in reversed(layers):
        if layer in blocks or layer is embedding:
            depth += 1
        from_the_top.append(depth)
    return from_the_top[::-1]


def _reset_class_weights(scoring_layers: list[keras.Layer], seed: int) -> None:
    """Draws each class's weights afresh, and zeroes its bias. A shared projection stays."""
    rng = np.random.default_rng(seed)
    for layer in scoring_layers:
        for weight in layer.weights:
            if weight.name != "projection":
                deviation = 0 if weight.name == "bias" else 0.01
                weight.assign(rng.normal(0, deviation, weight.shape))


@contextlib.contextmanager
def _frozen(parts: Sequence[keras.Layer | keras.Variable]) -> Iterator[None]:
    """Keeps layers or single weights from training until the block ends, then makes them trainable.

    A BatchNorm's averages still move if only its weights are given.
    """
    for part in parts:
        part.trainable = False
    try:
        yield
    finally:
        for part in parts:
            part.trainable = True
