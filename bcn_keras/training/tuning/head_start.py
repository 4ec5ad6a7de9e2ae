"""A head as it stands before any gradient step: fitted to features, or an old run's."""

import functools
import re
from typing import Any

import keras
import numpy as np

from bcn_keras.common.batches import in_batches
from bcn_keras.common.console import log
from bcn_keras.dataset.table import Dataset, random_rows
from bcn_keras.features.store import FeatureStore
from bcn_keras.layers.fully_connected_pooling import FullyConnectedPooling
from bcn_keras.models.backbones.hub import vgg_dense_weights
from bcn_keras.models.classifier import Classifier
from bcn_keras.runs.stored_run import StoredRun
from bcn_keras.training.recipe.building import build_classifier
from bcn_keras.training.recipe.recipe import Recipe

ADAPTED_ON = 512  # Pictures for a projection or a mixture.
SHORTCUT = re.compile("_0_bn|downsample")  # As KerasHub and timm name its BatchNorm.
CLASS_AXES = {"kernel": 1, "factors": 0, "bias": 0}


def start_head(
    recipe: Recipe, store: FeatureStore, train: Dataset, origin: StoredRun | None
) -> Classifier:
    """A classifier for gradient steps to train, with the head of `origin` where that fits."""
    classifier = build_classifier(recipe, store, len(train.class_names))
    if recipe.full_stage and not recipe.features.is_pretrained:
        silence_residual_branches(classifier)
    if not (origin and _carry_over(origin, classifier, train.class_names)):
        _start_from_data(classifier, recipe, store, train)
    return classifier


def _start_from_data(
    classifier: Classifier, recipe: Recipe, store: FeatureStore, train: Dataset
) -> None:
    """Fits LRBP's projection or the Fisher vector's mixture, behind the gate if there is one."""
    pooling, pool = classifier.pooling, classifier.layer("pool")
    _zero_linear_layers(classifier)
    if isinstance(pool, FullyConnectedPooling):
        weights = vgg_dense_weights(recipe.backbones[0])
        if [w.shape for w in weights] == [tuple(w.shape) for w in pool.weights]:
            pool.set_weights(weights)
        else:
            log.info("No pretrained dense layers fit the fc head, so it starts at random.")
    adapted = [
        (functools.partial(layer.adapt, whiten=recipe.objective.loss.WHITENS), pooling.output[name])
        for name, layer in classifier.low_rank_layers().items()
    ]
    if pool and hasattr(pool, "adapt"):
        adapted.append((pool.adapt, pool.input))
    rows = random_rows(len(train), ADAPTED_ON, recipe.seed)
    for adapt, inputs in adapted:
        front = keras.Model(pooling.input, inputs)
        batches = in_batches(store.read(train.take(rows), pooling.input).outputs("Starting"), 16)
        # As in training, since a new gate's BatchNorm has no averages yet.
        adapt(front({k: batch[k] for k in front.input}, training=True) for batch in batches)


def _zero_linear_layers(classifier: Classifier) -> None:
    """Random weights on large features give sure, wrong answers, whose gradients wreck the rest."""
    for layer in classifier.scorer.layers:
        if isinstance(layer, keras.layers.Dense):
            layer.kernel.assign(np.zeros(layer.kernel.shape))


def silence_residual_branches(classifier: Classifier) -> None:
    """Starts a random ResNet's blocks as identities, or its features blow up at once."""
    layers = classifier.backbone.get_layer("trunk").layers
    added = {id(x) for add in layers if isinstance(add, keras.layers.Add) for x in add.input}
    for layer in layers:
        is_last = isinstance(layer, keras.layers.BatchNormalization) and id(layer.output) in added
        if is_last and not SHORTCUT.search(layer.name):
            layer.gamma.assign(np.zeros(layer.gamma.shape))


def _carry_over(old: StoredRun, new: Classifier, class_names: tuple[str, ...]) -> bool:
    """Copies the head, class by class. Gives False instead if it is of another kind."""
    stored = Classifier.from_model(old.model)
    if _layout(stored) != _layout(new):
        log.info("The head differs from that of the old run, so it starts afresh.")
        return False
    new.pooling.set_weights(stored.pooling.get_weights())
    _, rows, old_rows = np.intersect1d(class_names, old.record.class_names, return_indices=True)
    for before, after in zip(_class_weights(stored), _class_weights(new), strict=True):
        values = before.numpy()
        if (axis := CLASS_AXES.get(after.name)) is not None:
            known, values = values, np.array(after.numpy())
            values.swapaxes(0, axis)[rows] = known.swapaxes(0, axis)[old_rows]
        after.assign(values)
    log.info(
        "%d classes keep their weights, and %d are new.", len(rows), len(class_names) - len(rows)
    )
    return True


def _class_weights(classifier: Classifier) -> list[Any]:
    """The corrections in `affine` belong to the old run's class counts, and stay behind."""
    return [
        w for layer in classifier.scorer.layers if layer.name != "affine" for w in layer.weights
    ]


def _layout(classifier: Classifier) -> list[object]:
    """The head's layers, and its weights' shapes less the number of classes."""
    shapes = [
        [size for axis, size in enumerate(w.shape) if axis != CLASS_AXES.get(w.name)]
        for w in _class_weights(classifier)
    ]
    layers = classifier.pooling.layers + classifier.scorer.layers
    kinds = [(type(layer), layer.name, getattr(layer, "root", None)) for layer in layers]
    return [
        list(classifier.pooling.input),
        kinds,
        shapes,
        [tuple(w.shape) for w in classifier.pooling.weights],
    ]
