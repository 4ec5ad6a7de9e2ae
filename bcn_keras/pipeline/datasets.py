"""A data set for a user's own `model.fit`."""

import tensorflow as tf

from bcn_keras.data.checking import check_pictures
from bcn_keras.data.feeds import picture_feed
from bcn_keras.data.sources import read_index
from bcn_keras.errors import UserError
from bcn_keras.pipeline.settings import DatasetSettings


def load(settings: DatasetSettings) -> tf.data.Dataset:
    index, is_training = read_index(settings.dataset), settings.split == "train"
    if settings.split not in index.splits:
        found = ", ".join(sorted(set(index.splits)))
        raise UserError(f"The data has no {settings.split} split. It has: {found}.")
    part = check_pictures(index.split(settings.split), settings.dataset.strict_pictures)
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
    batches.class_names = list(index.class_names)
    batches.class_counts = (part if is_training else index).counts()
    return batches
