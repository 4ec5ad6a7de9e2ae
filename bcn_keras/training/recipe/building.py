"""From a recipe to the models that it names."""

import dataclasses

import keras

from bcn_keras.common.seeding import seed_new_layers
from bcn_keras.common.workers import Workers
from bcn_keras.features.store import FeatureStore, TimedEngine
from bcn_keras.models.backbones import build_backbone, join
from bcn_keras.models.backbones.spec import BackboneSpec
from bcn_keras.models.classifier import Classifier
from bcn_keras.runs.stored_run import StoredRun
from bcn_keras.training.recipe.recipe import Recipe


@dataclasses.dataclass(frozen=True)
class Backbones:
    """Opens the feature stores of a job's recipes, and loads each backbone once for all of them.

    Attributes:
        origin: The run whose backbone the job keeps.
        download: Without it, weights that lie on a hub are random.
    """

    workers: Workers = dataclasses.field(default_factory=Workers)
    origin: StoredRun | None = None
    download: bool = True
    built: dict[object, keras.Model] = dataclasses.field(default_factory=dict)
    passes: dict[str, TimedEngine] = dataclasses.field(default_factory=dict)

    def open(self, recipe: Recipe) -> FeatureStore:
        seed_new_layers(recipe.seed)
        with self.workers.strategy.scope():
            if self.origin:
                backbone = self.origin.model.get_layer("backbone")
            else:
                first, *second = (self._backbone(spec, recipe) for spec in recipe.backbones)
                backbone = join(first, *second) if second else first
        seed_new_layers(recipe.seed)  # The head's, whether or not a backbone was built.
        # Whichever step makes the first pass, it caches what any of the heads will read too.
        maps = tuple(sorted({name for each in recipe.variants() for name in each.head.maps()}))
        cached, precision = recipe.features.cache_features, recipe.features.feature_precision
        return FeatureStore(
            backbone, recipe.pictures, self.workers, cached, "plain", maps, precision, self.passes
        )

    def keep_only(self, store: FeatureStore) -> None:
        """Lets go of the weights and the engines of the other backbones."""
        for key in [key for key, built in self.built.items() if built is not store.backbone]:
            del self.built[key]
        store.close_other_passes()

    def _backbone(self, spec: BackboneSpec, recipe: Recipe) -> keras.Model:
        if not self.download and spec.weights.is_remote:
            random = dataclasses.replace(spec.weights, is_random=True)
            spec = dataclasses.replace(spec, weights=random)
        shape = recipe.pictures.image_size, recipe.features.mirror
        if (key := (spec.weights, repr(spec.config), *shape)) not in self.built:
            self.built[key] = build_backbone(spec, *shape)
        return self.built[key]


def build_classifier(recipe: Recipe, store: FeatureStore, num_classes: int) -> Classifier:
    loss = recipe.objective.loss
    with store.workers.strategy.scope():
        return Classifier.build(
            store.backbone, recipe.head, num_classes, loss.ON_COSINES, loss.penalty
        )
