"""A data set for a user's own `model.fit`."""

import tensorflow as tf

from bcn_keras.console import log
from bcn_keras.data.checking import check_pictures
from bcn_keras.data.dataset import Dataset
from bcn_keras.data.feeds import picture_feed
from bcn_keras.data.identity import identified
from bcn_keras.data.sources import read_dataset
from bcn_keras.data.splits import Splits
from bcn_keras.errors import UserError
from bcn_keras.pipeline.settings import DatasetSettings


def load(settings: DatasetSettings) -> tf.data.Dataset:
    dataset, is_training = read_dataset(settings.dataset), settings.split == "train"
    if settings.split not in dataset.splits:
        found = ", ".join(sorted(set(dataset.splits)))
        raise UserError(f"The data has no {settings.split} split. It has: {found}.")
    part = check_pictures(dataset.split(settings.split), settings.dataset.strict_pictures).usable()
    if not is_training:
        part = _unleaked(part, Dataset.from_records(identified(dataset.records())))
    feed = picture_feed(part.files, settings.pictures)

    def load_row(row: tuple[tf.Tensor, tf.Tensor], seed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return feed.load(row[0], seed if is_training else None), row[1]

    rows = tf.data.Dataset.from_tensor_slices((feed.keys, part.labels))
    if is_training:
        rows = rows.shuffle(len(part), settings.seed)
    seeds = tf.data.Dataset.random(settings.seed, rerandomize_each_iteration=True).batch(2, True)
    loaded = tf.data.Dataset.zip(rows, seeds).map(
        tf.autograph.experimental.do_not_convert(load_row), tf.data.AUTOTUNE
    )
    batches = loaded.batch(settings.batch_size).prefetch(2)
    batches.class_names = list(dataset.class_names)
    batches.class_counts = (part if is_training else dataset).counts()
    return batches


def _unleaked(part: Dataset, whole: Dataset) -> Dataset:
    """Less the pictures whose unit also lies in a split that is nearer to training."""
    is_leaked = Splits.of(whole.followed_by(part)).leaked()[len(whole) :]
    problem = "copies of training pictures, boxes of the same photos, or in the same groups"
    if is_leaked.all():
        raise UserError(f"All the {part.splits[0]} pictures are {problem}. Split the data again.")
    if is_leaked.any():
        log.warning("Left out %d %s pictures: %s.", is_leaked.sum(), part.splits[0], problem)
    return part.take(~is_leaked)
