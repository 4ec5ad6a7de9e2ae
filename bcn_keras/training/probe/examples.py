"""From a store's features to the arrays that the search works on."""

import dataclasses

import numpy as np

from bcn_keras.common.batches import in_batches
from bcn_keras.common.console import caveat, log
from bcn_keras.dataset.directions import unit_vectors
from bcn_keras.dataset.pool import apart_from
from bcn_keras.dataset.splits import BY_SIZE, FOLDS, Splits
from bcn_keras.dataset.table import Dataset
from bcn_keras.features.engine import answering_dtype
from bcn_keras.features.names import class_vectors
from bcn_keras.features.store import FeatureStore
from bcn_keras.inference.novelty import LabelledVectors, are_unlike
from bcn_keras.models.backbones import SECOND_TOKEN
from bcn_keras.models.backbones.weights import UnavailableError
from bcn_keras.models.classifier import vector_model
from bcn_keras.models.heads import LowRank
from bcn_keras.training.probe.design import DescriptorReader, Design
from bcn_keras.training.probe.search import Examples, Names
from bcn_keras.training.probe.self_training import UnlabelledExamples
from bcn_keras.training.probe.symmetry import OF_RARE
from bcn_keras.training.recipe.building import build_classifier
from bcn_keras.training.recipe.recipe import Recipe

READ_AT_ONCE = 16


def find_folds(recipe: Recipe, store: FeatureStore, train: Dataset) -> np.ndarray:
    return folds_for(recipe, Splits.of(train, store.vectors(train), FOLDS))


def folds_for(recipe: Recipe, splits: Splits) -> np.ndarray:
    """Where classes go by their names alone, as many of the others are tested as if they did."""
    if recipe.relies_on_names:
        splits = splits.with_whole_classes(recipe.named_share)
    return splits.folds(FOLDS, recipe.seed)


def load_examples(
    recipe: Recipe, store: FeatureStore, train: Dataset, folds: np.ndarray
) -> Examples:
    """With all that any of the recipe's candidates reads."""
    widest = _widest(recipe)
    reduced_dim = widest.head.reduced_dim if isinstance(widest.head, LowRank) else 0
    design = Design.fit(reader(widest, store, train), len(train), reduced_dim, recipe.seed)
    names = _names(recipe, store, train)
    return Examples.load(design, train.labels, folds, train.counts(), names, recipe.seed)


def load_views(
    examples: Examples, recipe: Recipe, store: FeatureStore, train: Dataset, rows: np.ndarray
) -> Examples:
    """The `examples`, and the other views of these `rows`."""
    widest, names, loaded = _widest(recipe), examples.loaded.parts, []
    for view in OF_RARE:
        read = reader(widest, dataclasses.replace(store, view=view), train.take(rows))
        loaded.append(examples.design.over(read).load(np.arange(len(rows)), names))
    parts = {name: np.concatenate([each[name] for each in loaded]) for name in names}
    return examples.with_views(np.tile(rows, len(OF_RARE)), parts)


def load_pool(
    examples: Examples, solved: Recipe, store: FeatureStore, dataset: Dataset, pool: Dataset
) -> UnlabelledExamples | None:
    """For one head. Less what shares a unit with a val or test picture, or is of no class."""
    store = dataclasses.replace(store, also=solved.head.maps())
    train, tests = dataset.split("train"), dataset.take(dataset.splits != "train")
    # As they will be scored, so that they pass through the backbone once.
    answering = dataclasses.replace(store, precision=answering_dtype(store.precision))
    if not len(pool := apart_from(pool, tests, store.vectors, answering.vectors)):
        return None
    compared = vector_model(store.backbone)
    known, new = (np.stack(list(store.through(x, compared).outputs())) for x in (train, pool))
    labelled = LabelledVectors(known, train.labels, examples.folds[: len(train)])
    if (is_foreign := store.workers.anywhere(are_unlike(labelled, new))).any():
        log.info("%d unlabelled pictures are left out, as unlike every class.", is_foreign.sum())
    if not len(pool := pool.take(~is_foreign)):
        return None
    pooling = build_classifier(solved, store, num_classes=2).pooling
    design = examples.design.over(reader(solved, store, pool))
    tokens = _text_tokens(solved, store, pool) if examples.names else None
    units = Splits.of(pool, new[~is_foreign], BY_SIZE).units
    return UnlabelledExamples(
        pool, units, design.load(np.arange(len(pool)), pooling.output), tokens
    )


def reader(recipe: Recipe, store: FeatureStore, pictures: Dataset) -> DescriptorReader:
    """Of the descriptors that the recipe's head pools."""
    stream = store.through(pictures, build_classifier(recipe, store, num_classes=2).pooling)
    return lambda rows: in_batches(stream.outputs(None, rows), READ_AT_ONCE)


def _widest(recipe: Recipe) -> Recipe:
    widest = recipe.solved_by(max(recipe.candidates, key=lambda each: len(each.head.shares())))
    block_share = max(each.head.block_share for each in recipe.candidates)
    head = type(widest.head).of(widest.head.values() | {"block_share": block_share})
    return dataclasses.replace(widest, head=head)


def _names(recipe: Recipe, store: FeatureStore, train: Dataset) -> Names | None:
    weights = {w for each in recipe.candidates for w in each.names_weights}
    if not any(weights):
        return None
    try:
        classes = class_vectors(recipe.backbones[-1], train.class_names, train.descriptions)
    except UnavailableError as error:
        if 0 not in weights:
            raise
        if {"backbone", "second_backbone"} <= recipe.auto:
            raise error.in_the_race() from None
        caveat(f"The class names are not used. {error.problem}")
        return None
    return Names(_text_tokens(recipe, store, train), classes)


def _text_tokens(recipe: Recipe, store: FeatureStore, pictures: Dataset) -> np.ndarray:
    """The unit vectors to compare with the names."""
    name = SECOND_TOKEN if len(recipe.backbones) > 1 else "token"
    return unit_vectors(store.vectors(pictures, name))
