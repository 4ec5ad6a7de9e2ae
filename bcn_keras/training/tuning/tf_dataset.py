"""The `tf.data` batches that `load_dataset` gives for a user's own `model.fit`."""

import dataclasses

import numpy as np
import tensorflow as tf

from bcn_keras.common.console import log
from bcn_keras.common.errors import UserError
from bcn_keras.common.hardware import cores
from bcn_keras.common.workers import Workers
from bcn_keras.dataset.identity import check_pictures, identified, inspect_pictures
from bcn_keras.dataset.splits import Splits
from bcn_keras.dataset.table import Dataset
from bcn_keras.features.pipeline import InputPipeline
from bcn_keras.images.framing import PictureSpec
from bcn_keras.readers.reading import read_dataset
from bcn_keras.training.recipe.options import BatchOptions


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
    pipeline = InputPipeline.of_pictures(
        pictures, spec, Workers(), augmentation=options.augmentation
    )

    def pixels_of(row: int, seed: int) -> np.ndarray:
        augmentation_seed = (options.seed, abs(int(seed))) if is_training else None
        return pipeline.load(row, augmentation_seed)

    @tf.autograph.experimental.do_not_convert
    def load(example: tuple[tf.Tensor, tf.Tensor], seed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        row, label = example
        pixels = tf.cast(tf.numpy_function(pixels_of, (row, seed), tf.uint8), tf.float32)
        return tf.ensure_shape(pixels, (spec.image_size, spec.image_size, 3)), label

    examples = tf.data.Dataset.from_tensor_slices((np.arange(len(pictures)), pictures.labels))
    if is_training:
        examples = examples.shuffle(len(pictures), seed=options.seed)
    seeds = tf.data.Dataset.random(options.seed, rerandomize_each_iteration=True)
    loaded = tf.data.Dataset.zip(examples, seeds).map(load, num_parallel_calls=cores())
    return loaded.batch(options.batch_size).prefetch(2)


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
