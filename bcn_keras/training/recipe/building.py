"""Builds the backbones and the classifier that a recipe names."""

import dataclasses

import keras

from bcn_keras.common.seeding import seed_new_layers
from bcn_keras.common.workers import Workers
from bcn_keras.features.engine import Engine
from bcn_keras.features.store import FeatureStore
from bcn_keras.models.backbones import build_backbone, join
from bcn_keras.models.backbones.spec import BackboneSpec
from bcn_keras.models.classifier import Classifier
from bcn_keras.runs.stored_run import StoredRun
from bcn_keras.training.recipe.recipe import Recipe


@dataclasses.dataclass(frozen=True)
class Backbones:
    """Opens the feature stores of a job's recipes, and loads each backbone once for all of them.

    Attributes:
        origin: The run of `--init_from` or `--add_to`, whose backbone the job keeps.
        download: Whether to fetch weights that lie on a hub. If not, they are random.
        built: The backbones that are loaded.
        engines: The engines that run them.
    """

    workers: Workers = dataclasses.field(default_factory=Workers)
    origin: StoredRun | None = None
    download: bool = True
    built: dict[object, keras.Model] = dataclasses.field(default_factory=dict)
    engines: dict[str, Engine] = dataclasses.field(default_factory=dict)

    def open(self, recipe: Recipe) -> FeatureStore:
        """Returns the store of the features that the recipe's backbone gives."""
        seed_new_layers(recipe.seed)
        with self.workers.strategy.scope():
            if self.origin:
                backbone = self.origin.model.get_layer("backbone")
            else:
                first, *second = (self._backbone(spec, recipe) for spec in recipe.backbones)
                backbone = join(first, *second) if second else first
        seed_new_layers(recipe.seed)  # For the head, whether or not a backbone was built.
        # Whichever step makes the first pass, it caches what any of the heads will read too.
        maps = {name for variant in recipe.variants() for name in variant.head.maps()}
        return FeatureStore(
            backbone,
            recipe.pictures,
            self.workers,
            use_cache=recipe.features.cache_features,
            extra_maps=tuple(sorted(maps)),
            dtype=recipe.features.feature_precision,
            engines=self.engines,
        )

    def keep_only(self, store: FeatureStore) -> None:
        """Frees the weights and the engines of all backbones but the store's."""
        for key in [key for key, built in self.built.items() if built is not store.backbone]:
            del self.built[key]
        store.close_other_engines()

    def _backbone(self, spec: BackboneSpec, recipe: Recipe) -> keras.Model:
        if not self.download and spec.weights.is_remote:
            spec = spec.with_random_weights()
        image_size, mirror = recipe.pictures.image_size, recipe.features.mirror
        key = spec.weights, repr(spec.config), image_size, mirror
        if key not in self.built:
            self.built[key] = build_backbone(spec, image_size, mirror)
        return self.built[key]


def build_classifier(recipe: Recipe, store: FeatureStore, num_classes: int) -> Classifier:
    """Builds the recipe's head, untrained, on the store's backbone."""
    loss = recipe.objective.loss
    with store.workers.strategy.scope():
        return Classifier.build(
            store.backbone, recipe.head, num_classes, loss.ON_COSINES, loss.penalty
        )
