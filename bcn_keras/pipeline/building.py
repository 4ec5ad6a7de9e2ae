"""From a plan to the models that it names."""

import dataclasses

import keras
import tensorflow as tf

from bcn_keras.backbones import build_backbone
from bcn_keras.features.store import FeatureStore
from bcn_keras.models.classifier import Classifier
from bcn_keras.recipe.plan import Plan


def open_store(plan: Plan, strategy: tf.distribute.Strategy, download: bool = True) -> FeatureStore:
    """Without `download`, weights that lie on a hub are random."""
    keras.utils.set_random_seed(plan.seed)
    spec, origin = plan.backbone, plan.situation.origin
    if not download and spec.weights.is_remote:
        spec = dataclasses.replace(spec, weights=dataclasses.replace(spec.weights, is_random=True))
    with strategy.scope():
        if origin:
            backbone = origin.model.get_layer("backbone")
        else:
            backbone = build_backbone(spec, plan.pictures.image_size, plan.model.mirror)
    # Whichever step makes the first pass, it caches what the head will read too.
    maps = plan.model.maps.values() if plan.model.reads_maps else ()
    return FeatureStore(backbone, plan.pictures, strategy, plan.cache_features, also=(*maps,))


def build_classifier(plan: Plan, store: FeatureStore, num_classes: int | None = None) -> Classifier:
    loss, num_classes = plan.objective.loss, num_classes or len(plan.situation.counts)
    penalty = plan.objective.hinge_penalty if loss == "hinge" else 0.0
    with store.strategy.scope():
        return Classifier.build(store.backbone, plan.model, num_classes, loss == "ldam", penalty)
