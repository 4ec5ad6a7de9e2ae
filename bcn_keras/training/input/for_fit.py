"""The `tf.data` batches that `load_dataset` gives for a user's own `model.fit`."""

import dataclasses

import numpy as np
import tensorflow as tf

from bcn_keras.common.console import log
from bcn_keras.common.errors import UserError
from bcn_keras.dataset.identity import check_pictures, identified, inspect_pictures
from bcn_keras.dataset.splits import Splits
from bcn_keras.dataset.table import Dataset
from bcn_keras.features.cache import VanishedError
from bcn_keras.images.augmentation import AugmentationSpec
from bcn_keras.images.framing import PictureSpec
from bcn_keras.readers.reading import read_dataset
from bcn_keras.training.input.pipeline import PicturePipeline, as_written
from bcn_keras.training.input.sources import open_sources
from bcn_keras.training.recipe.options import BatchOptions

BATCHES_AHEAD = 2


def load_batches(options: BatchOptions) -> tf.data.Dataset:
    """Returns one split's pixels and labels in batches, shuffled and augmented if it is `train`.

    The result has two more attributes: `class_names`, and the training pictures' `class_counts`.

    Raises:
        UserError: If the data lacks that split, or none of its pictures can be used.
    """
    is_training = options.split == "train"
    dataset = read_dataset(options.dataset, for_training=is_training)
    if options.split not in dataset.splits:
        found = ", ".join(np.unique(dataset.splits))
        raise UserError(f"The data has no {options.split} split. It has: {found}.")
    listed = dataset.split(options.split)
    pictures = check_pictures(listed, options.dataset.strict_pictures).usable()

    spec = options.pictures
    if any(pictures.extents) and not spec.value_range:
        # Deep pictures of every split are scaled by the range of the training pictures.
        value_range = inspect_pictures(dataset.split("train")).value_range()
        spec = dataclasses.replace(spec, value_range=value_range)
    if not is_training:
        pictures = _without_leaks(pictures, Dataset.from_records(identified(dataset.records())))

    batches = _batches_of(pictures, spec, options, is_training)
    batches.class_names = list(dataset.class_names)
    batches.class_counts = pictures.counts() if is_training else dataset.counts()
    return batches


def _batches_of(
    pictures: Dataset, spec: PictureSpec, options: BatchOptions, is_training: bool
) -> tf.data.Dataset:
    """Returns the batches of checked pictures. In training, each epoch has new random draws."""
    batch_size, drop_remainder = options.batch_size, options.drop_remainder
    if drop_remainder and len(pictures) < batch_size:
        raise UserError(
            f"`drop_remainder` leaves no batch of {batch_size} from {len(pictures)} pictures. "
            "Lower `batch_size`."
        )
    augmenting = options.augmenting if is_training else AugmentationSpec(augmentation="none")
    sources = open_sources(pictures, spec, augmenting)
    for row, problem in sources.problems.items():
        raise VanishedError(pictures.paths[row], problem)

    rows = tf.data.Dataset.range(len(pictures))
    if is_training:
        rows = rows.shuffle(len(pictures), seed=options.seed)
    seeds = tf.data.Dataset.random(options.seed, rerandomize_each_iteration=True).batch(2, True)
    draws = tf.data.Dataset.zip(rows.batch(batch_size, drop_remainder), seeds)

    @as_written
    def with_labels(pixels: tf.Tensor, rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.cast(pixels, tf.float32), tf.gather(pictures.labels, rows)

    return (
        PicturePipeline(sources, spec, augmenting)
        .batches(draws, batch_size, drop_remainder)
        .map(with_labels, num_parallel_calls=BATCHES_AHEAD)
        .apply(tf.data.experimental.assert_cardinality(draws.cardinality()))
        .prefetch(BATCHES_AHEAD)
    )


def _without_leaks(pictures: Dataset, whole: Dataset) -> Dataset:
    """Leaves out the val or test pictures whose unit also lies in a split nearer to training."""
    is_leaked = Splits.used_by(whole, pictures, is_test=True)
    split = pictures.splits[0]
    problem = "copies of training pictures, boxes of the same photos, or in the same groups"
    if is_leaked.all():
        raise UserError(f"All the {split} pictures are {problem}. Split the data again.")
    if is_leaked.any():
        log.warning("Left out %d %s pictures: %s.", is_leaked.sum(), split, problem)
    return pictures.take(~is_leaked)
