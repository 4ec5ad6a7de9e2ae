"""Loads a feature store's pictures as the `Examples` that the search works on."""

import dataclasses

import numpy as np

from bcn_keras.common.batches import in_batches
from bcn_keras.common.console import caveat
from bcn_keras.dataset.directions import unit_vectors
from bcn_keras.dataset.splits import FOLDS, Splits
from bcn_keras.dataset.table import Dataset
from bcn_keras.features.names import class_vectors
from bcn_keras.features.store import FeatureStore
from bcn_keras.models.backbones import SECOND_TOKEN
from bcn_keras.models.backbones.weights import UnavailableError
from bcn_keras.models.heads import LowRank
from bcn_keras.training.probe.design import DescriptorReader, Design
from bcn_keras.training.probe.examples import Examples, NameVectors
from bcn_keras.training.probe.symmetry import RARE_CLASS_VIEWS
from bcn_keras.training.recipe.building import build_classifier
from bcn_keras.training.recipe.recipe import Recipe

PICTURES_READ_AT_ONCE = 16


def find_folds(recipe: Recipe, store: FeatureStore, train: Dataset) -> np.ndarray:
    """Returns each picture's fold. Near-duplicates and the pictures of a group share one."""
    return fold_numbers(recipe, Splits.of(train, store.vectors(train), FOLDS))


def fold_numbers(recipe: Recipe, splits: Splits) -> np.ndarray:
    """Deals the units of `splits` to the folds.

    If some classes are known by their names alone, the same share of the others each lie wholly
    in one fold, so that they are tested as if they had no pictures.
    """
    if recipe.relies_on_names:
        splits = splits.with_whole_classes(recipe.named_share)
    return splits.folds(FOLDS, recipe.seed)


def load_examples(
    recipe: Recipe, store: FeatureStore, train: Dataset, folds: np.ndarray
) -> Examples:
    """Loads every descriptor that any of the recipe's candidates reads, in the given `folds`."""
    widest = _widest(recipe)
    reduced_dim = widest.head.reduced_dim if isinstance(widest.head, LowRank) else 0
    read = descriptor_reader(widest, store, train)
    design = Design.fit(read, len(train), reduced_dim, recipe.seed)
    names = _name_vectors(recipe, store, train)
    return Examples.load(design, train.labels, folds, train.counts(), names, recipe.seed)


def load_views(
    examples: Examples, recipe: Recipe, store: FeatureStore, train: Dataset, rows: np.ndarray
) -> Examples:
    """Returns the `examples` with the turned and mirrored views of some `rows` added."""
    widest = _widest(recipe)
    names = list(examples.loaded.parts)
    views = []
    for view in RARE_CLASS_VIEWS:
        read = descriptor_reader(widest, store.in_view(view), train.take(rows))
        views.append(examples.design.reading(read).load(np.arange(len(rows)), names))
    parts = {name: np.concatenate([view[name] for view in views]) for name in names}
    return examples.with_views(np.tile(rows, len(RARE_CLASS_VIEWS)), parts)


def descriptor_reader(recipe: Recipe, store: FeatureStore, pictures: Dataset) -> DescriptorReader:
    """Returns a reader of the descriptors that the recipe's head pools from the pictures."""
    pipeline = store.through(pictures, build_classifier(recipe, store, num_classes=2).pooling)
    return lambda rows: in_batches(pipeline.outputs(rows=rows), PICTURES_READ_AT_ONCE)


def text_tokens(recipe: Recipe, store: FeatureStore, pictures: Dataset) -> np.ndarray:
    """Returns the pictures' unit vectors that can be compared with the classes' names."""
    name = SECOND_TOKEN if len(recipe.backbones) > 1 else "token"
    return unit_vectors(store.vectors(pictures, name))


def _widest(recipe: Recipe) -> Recipe:
    """Returns the recipe with a head that pools all that any of its candidates does."""
    candidates = recipe.candidates
    widest = recipe.solved_by(max(candidates, key=lambda candidate: len(candidate.head.shares())))
    block_share = max(candidate.head.block_share for candidate in candidates)
    head = type(widest.head).of(widest.head.values() | {"block_share": block_share})
    return dataclasses.replace(widest, head=head)


def _name_vectors(recipe: Recipe, store: FeatureStore, train: Dataset) -> NameVectors | None:
    """Embeds the classes' names, if any candidate uses them and the text encoder can be had."""
    weights = {weight for candidate in recipe.candidates for weight in candidate.names_weights}
    if not any(weights):
        return None
    try:
        classes = class_vectors(recipe.backbones[-1], train.class_names, train.descriptions)
    except UnavailableError as error:
        if 0 not in weights:  # The user has asked for the names.
            raise
        if recipe.open_choices.backbone:
            raise error.for_automatic_choice() from None
        caveat(f"The class names are not used. {error.problem}")
        return None
    return NameVectors(text_tokens(recipe, store, train), classes)
