"""From a plan to the models that it names."""

import dataclasses

import keras
import tensorflow as tf

from bcn_keras.backbones import build_backbone
from bcn_keras.backbones.joining import join
from bcn_keras.backbones.spec import BackboneSpec
from bcn_keras.features.store import FeatureStore
from bcn_keras.models.classifier import Classifier
from bcn_keras.recipe.plan import Plan


@dataclasses.dataclass(frozen=True)
class Stores:
    """Opens the feature stores of a job's plans, and loads each backbone once for all of them.

    Without `download`, weights that lie on a hub are random.
    """

    strategy: tf.distribute.Strategy
    download: bool = True
    built: dict[object, keras.Model] = dataclasses.field(default_factory=dict)

    def open(self, plan: Plan) -> FeatureStore:
        keras.utils.set_random_seed(plan.seed)
        with self.strategy.scope():
            if origin := plan.situation.origin:
                backbone = origin.model.get_layer("backbone")
            else:
                first, *second = (self._backbone(spec, plan) for spec in plan.backbones)
                backbone = join(first, *second) if second else first
        # Whichever step makes the first pass, it caches what the head will read too.
        maps = (*plan.model.maps.values(),) if plan.model.reads_maps else ()
        return FeatureStore(
            backbone,
            plan.pictures,
            self.strategy,
            plan.cache_features,
            also=maps,
            precision=plan.feature_precision,
        )

    def _backbone(self, spec: BackboneSpec, plan: Plan) -> keras.Model:
        if not self.download and spec.weights.is_remote:
            spec = dataclasses.replace(
                spec, weights=dataclasses.replace(spec.weights, is_random=True)
            )
        shape = plan.pictures.image_size, plan.model.mirror
        if (key := (spec.weights, repr(spec.config), *shape)) not in self.built:
            self.built[key] = build_backbone(spec, *shape)
        return self.built[key]


def build_classifier(plan: Plan, store: FeatureStore, num_classes: int | None = None) -> Classifier:
    loss, num_classes = plan.objective.loss, num_classes or len(plan.situation.counts)
    penalty = plan.objective.hinge_penalty if loss == "hinge" else 0.0
    with store.strategy.scope():
        return Classifier.build(store.backbone, plan.model, num_classes, loss == "ldam", penalty)
