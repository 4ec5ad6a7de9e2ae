"""`load_dataset`: batches for a user's own `model.fit`."""

import dataclasses

import numpy as np
import tensorflow as tf

from bcn_keras.common.console import log
from bcn_keras.common.errors import UserError
from bcn_keras.common.hardware import cores
from bcn_keras.common.workers import Workers
from bcn_keras.dataset.identity import check_pictures, identified, sort_out
from bcn_keras.dataset.splits import Splits
from bcn_keras.dataset.table import Dataset
from bcn_keras.features.pipeline import InputPipeline
from bcn_keras.readers.reading import read_dataset
from bcn_keras.training.recipe.options import BatchOptions


def load_batches(options: BatchOptions) -> tf.data.Dataset:
    is_training = options.split == "train"
    dataset = read_dataset(options.dataset, for_training=is_training)
    if options.split not in dataset.splits:
        found = ", ".join(np.unique(dataset.splits))
        raise UserError(f"The data has no {options.split} split. It has: {found}.")
    listed = dataset.split(options.split)
    part = check_pictures(listed, options.dataset.strict_pictures).usable()
    spec = options.pictures
    if any(part.extents) and not spec.value_range:
        value_range = sort_out(dataset.split("train")).value_range()
        spec = dataclasses.replace(spec, value_range=value_range)
    if not is_training:
        part = _unleaked(part, Dataset.from_records(identified(dataset.records())))
    stream = InputPipeline.of_pictures(part, spec, Workers(), augmentation=options.augmentation)

    def pixels_of(row: int, seed: int) -> np.ndarray:
        return stream.load(row, (options.seed, abs(int(seed))) if is_training else None)

    @tf.autograph.experimental.do_not_convert
    def load(row: tuple[tf.Tensor, tf.Tensor], seed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        pixels = tf.cast(tf.numpy_function(pixels_of, (row[0], seed), tf.uint8), tf.float32)
        return tf.ensure_shape(pixels, (spec.image_size, spec.image_size, 3)), row[1]

    rows = tf.data.Dataset.from_tensor_slices((np.arange(len(part)), part.labels))
    if is_training:
        rows = rows.shuffle(len(part), options.seed)
    seeds = tf.data.Dataset.random(options.seed, rerandomize_each_iteration=True)
    loaded = tf.data.Dataset.zip(rows, seeds).map(load, cores())
    batches = loaded.batch(options.batch_size).prefetch(2)
    batches.class_names = list(dataset.class_names)
    batches.class_counts = (part if is_training else dataset).counts()
    return batches


def _unleaked(part: Dataset, whole: Dataset) -> Dataset:
    """Less the pictures whose unit also lies in a split that is nearer to training."""
    is_leaked = Splits.used_by(whole, part, is_test=True)
    problem = "copies of training pictures, boxes of the same photos, or in the same groups"
    if is_leaked.all():
        raise UserError(f"All the {part.splits[0]} pictures are {problem}. Split the data again.")
    if is_leaked.any():
        log.warning("Left out %d %s pictures: %s.", is_leaked.sum(), part.splits[0], problem)
    return part.take(~is_leaked)
