"""The start of a head before any gradient step: fitted to features, or copied from an old run."""

import re
from collections.abc import Iterator, Sequence

import keras
import numpy as np

from bcn_keras.common.batches import in_batches
from bcn_keras.common.console import log
from bcn_keras.dataset.table import Dataset, random_rows
from bcn_keras.features.store import FeatureStore
from bcn_keras.layers.fully_connected_pooling import FullyConnectedPooling
from bcn_keras.models.backbones.hub import vgg_dense_weights
from bcn_keras.models.classifier import Classifier
from bcn_keras.ops import Tensor
from bcn_keras.runs.stored_run import StoredRun
from bcn_keras.training.recipe.building import build_classifier
from bcn_keras.training.recipe.recipe import Recipe

MAX_PICTURES_FITTED = 512  # For a projection or a mixture.
FITTING_BATCH_SIZE = 16
# Matches the name that KerasHub or timm gives to the BatchNorm of a ResNet's shortcut.
SHORTCUT_NORM = re.compile("_0_bn|downsample")
# The axis that runs over the classes, by the name of a scorer's weight.
CLASS_AXES = {"kernel": 1, "factors": 0, "bias": 0}


def start_head(
    recipe: Recipe, store: FeatureStore, train: Dataset, origin: StoredRun | None
) -> Classifier:
    """Returns a classifier for gradient steps to train, with the head of `origin` if that fits."""
    classifier = build_classifier(recipe, store, len(train.class_names))
    is_from_scratch = recipe.full_stage and not recipe.features.is_pretrained
    if is_from_scratch and recipe.backbones[0].starts_as_identity:
        silence_residual_branches(classifier)
    if origin:
        old_classifier = Classifier.from_model(origin.model)
        if _head_layout(old_classifier) == _head_layout(classifier):
            _copy_head(old_classifier, origin.record.class_names, classifier, train.class_names)
            return classifier
        log.info("The head differs from that of the old run, so it starts afresh.")

    pool = classifier.layer("pool")
    if not isinstance(pool, FullyConnectedPooling) or _load_pretrained_dense_layers(pool, recipe):
        _zero_linear_layers(classifier)
    _fit_to_features(classifier, recipe, store, train)
    return classifier


def silence_residual_branches(classifier: Classifier) -> None:
    """Starts a random ResNet's blocks as identities, or its features would blow up at once."""
    layers = classifier.backbone.get_layer("trunk").layers
    additions = [layer for layer in layers if isinstance(layer, keras.layers.Add)]
    summands = {id(tensor) for addition in additions for tensor in addition.input}
    for layer in layers:
        is_norm = isinstance(layer, keras.layers.BatchNormalization)
        if is_norm and id(layer.output) in summands and not SHORTCUT_NORM.search(layer.name):
            layer.gamma.assign(np.zeros(layer.gamma.shape))


def _zero_linear_layers(classifier: Classifier) -> None:
    """Starts the linear classifiers at zero.

    Random weights on large features give sure, wrong answers, whose gradients wreck the rest. It
    does not suit random dense layers, which would get hardly any gradient through zeros.
    """
    for layer in classifier.scorer.layers:
        if isinstance(layer, keras.layers.Dense):
            layer.kernel.assign(np.zeros(layer.kernel.shape))


def _load_pretrained_dense_layers(pool: FullyConnectedPooling, recipe: Recipe) -> bool:
    """Gives the fc head the weights of VGG's dense layers, and returns whether they fit it."""
    pretrained = vgg_dense_weights(recipe.backbones[0])
    if [array.shape for array in pretrained] != [tuple(weight.shape) for weight in pool.weights]:
        log.info("No pretrained dense layers fit the fc head, so it starts at random.")
        return False
    pool.set_weights(pretrained)
    return True


def _fit_to_features(
    classifier: Classifier, recipe: Recipe, store: FeatureStore, train: Dataset
) -> None:
    """Fits LRBP's projection or the Fisher vector's mixture, behind the gate if there is one."""
    pooling = classifier.pooling
    rows = random_rows(len(train), MAX_PICTURES_FITTED, recipe.seed)

    def batches_at(tensor: keras.KerasTensor) -> Iterator[Tensor]:
        """Returns the values that one of the pooling's tensors takes on the sample."""
        front = keras.Model(pooling.input, tensor)
        features = store.read(train.take(rows), pooling.input).outputs("Starting")
        # As in training, since a new gate's BatchNorm has no averages yet.
        return (
            front({name: batch[name] for name in front.input}, training=True)
            for batch in in_batches(features, FITTING_BATCH_SIZE)
        )

    for name, layer in classifier.low_rank_layers().items():
        layer.adapt(batches_at(pooling.output[name]), whiten=recipe.objective.loss.WHITENS)
    pool = classifier.layer("pool")
    if pool and hasattr(pool, "adapt"):
        pool.adapt(batches_at(pool.input))


def _copy_head(
    old: Classifier, old_names: Sequence[str], new: Classifier, new_names: Sequence[str]
) -> None:
    """Copies a head of the same layout. Classes are matched by name, and new ones stay as built."""
    new.pooling.set_weights(old.pooling.get_weights())
    _, new_rows, old_rows = np.intersect1d(new_names, old_names, return_indices=True)
    for old_weight, new_weight in zip(_scorer_weights(old), _scorer_weights(new), strict=True):
        class_axis = CLASS_AXES.get(new_weight.name)
        if class_axis is None:
            new_weight.assign(old_weight.numpy())
        else:
            values = np.array(new_weight.numpy())
            old_by_class = old_weight.numpy().swapaxes(0, class_axis)
            values.swapaxes(0, class_axis)[new_rows] = old_by_class[old_rows]
            new_weight.assign(values)
    num_kept = len(new_rows)
    log.info("%d classes keep their weights, and %d are new.", num_kept, len(new_names) - num_kept)


def _scorer_weights(classifier: Classifier) -> list[keras.Variable]:
    """Returns the scorer's weights without those of `affine`.

    Its corrections belong to one run's class counts, so they are not copied to another run.
    """
    layers = [layer for layer in classifier.scorer.layers if layer.name != "affine"]
    return [weight for layer in layers for weight in layer.weights]


def _head_layout(classifier: Classifier) -> dict[str, object]:
    """Returns what two heads must share for a copy: all their structure but the class count."""
    scorer_shapes = []
    for weight in _scorer_weights(classifier):
        class_axis = CLASS_AXES.get(weight.name)
        scorer_shapes.append([size for axis, size in enumerate(weight.shape) if axis != class_axis])
    layers = classifier.pooling.layers + classifier.scorer.layers
    return {
        "inputs": list(classifier.pooling.input),
        "layers": [(type(layer), layer.name, getattr(layer, "root", None)) for layer in layers],
        "pooling_shapes": [tuple(weight.shape) for weight in classifier.pooling.weights],
        "scorer_shapes": scorer_shapes,
    }
