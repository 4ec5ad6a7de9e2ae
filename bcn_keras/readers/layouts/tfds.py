"""The reader for any image classification set of TensorFlow Datasets.

Its pictures stay in its own TFRecord shards. The cache holds an index of where each one lies.
"""

import functools
import itertools
import json
import os
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from bcn_keras.common.cache import cache_entry, read_checked, write_checked
from bcn_keras.common.console import progress
from bcn_keras.common.errors import UserError, first_line
from bcn_keras.common.parallel import in_parallel
from bcn_keras.common.shards import RECORD_FOOTER_BYTES, RECORD_HEADER_BYTES, ShardSlice
from bcn_keras.common.stamps import stamp
from bcn_keras.dataset.table import SPLIT_NAMES, Record

PREFIX = "tfds:"
KNOWN_SIZES = {"cifar10": (10, 50_000), "cifar100": (100, 50_000)}  # For a dry run.
# TFDS reads so many examples from each of so many shards in turn.
EXAMPLES_PER_TURN = 16
SHARDS_INTERLEAVED = 16


class _PreparedSet(NamedTuple):
    """A downloaded set's builder, and the names of the features for the picture and the class."""

    builder: Any
    image_key: str
    label_key: str

    @property
    def class_names(self) -> list[str]:
        """The class names, in the order of the labels' numbers."""
        return list(self.builder.info.features[self.label_key].names)


class _Example(NamedTuple):
    """A picture's place in its shard, and its label. A secret label is -1."""

    picture: ShardSlice
    label: int


def read_tfds(name: str) -> list[Record]:
    """Lists a set's labelled pictures, with paths that lead into its shards.

    Without labelled test pictures, the validation split becomes the test split.
    """
    prepared = _prepare(name)
    class_names = prepared.class_names
    records = []
    for part in filter(SPLIT_NAMES.get, prepared.builder.info.splits):
        for number, (picture, label) in enumerate(_examples(prepared, part)):
            if label >= 0:
                picture_name = f"{part}-{number:07d}"
                path, archive = picture.as_path(picture_name), (PREFIX + name, picture_name)
                records.append(Record(path, class_names[label], SPLIT_NAMES[part], archive=archive))
    if not records:
        raise UserError(f"--data=tfds:{name} has no labelled train, validation or test split.")
    if any(record.split == "test" for record in records):
        return records
    return [
        record._replace(split="test") if record.split == "val" else record for record in records
    ]


def class_order(name: str) -> list[str]:
    """Returns a set's class names in the order of its labels' numbers."""
    return _prepare(name).class_names


def size_if_not_downloaded(data: str) -> tuple[int, int] | None:
    """Returns the classes and training pictures of a `--data` of `KNOWN_SIZES` that is not here."""
    name = data.removeprefix(PREFIX)
    if not (data.startswith(PREFIX) and name in KNOWN_SIZES):
        return None
    return None if _import_tfds().builder(name, try_gcs=False).is_prepared() else KNOWN_SIZES[name]


def _import_tfds() -> ModuleType:
    try:
        import tensorflow_datasets
    except ImportError:
        raise UserError(
            "--data=tfds:NAME needs `pip install tensorflow-datasets importlib_resources`."
        ) from None
    return tensorflow_datasets


def _prepare(name: str) -> _PreparedSet:
    """Downloads a set if need be, and checks that each example has one picture and one class."""
    tfds = _import_tfds()
    try:
        builder = tfds.builder(name, try_gcs=False)
        if not builder.is_prepared():
            config = tfds.download.DownloadConfig(try_download_gcs=False)
            builder.download_and_prepare(download_config=config)
    except Exception as error:  # Builders fail in ways of their own.
        raise UserError(f"--data=tfds:{name} could not be prepared: {first_line(error)}.") from None

    features = builder.info.features
    keys = builder.info.supervised_keys or ("image", "label")
    kinds = (tfds.features.Image, tfds.features.ClassLabel)
    if not all(
        isinstance(key, str) and key in features and isinstance(features[key], kind)
        for key, kind in zip(keys, kinds, strict=False)
    ):
        raise UserError(f"--data=tfds:{name} does not give one picture and one class per example.")
    return _PreparedSet(builder, image_key=keys[0], label_key=keys[1])


def _examples(prepared: _PreparedSet, part: str) -> list[_Example]:
    """Lists a split's examples in TFDS's own order, by which stored runs name them."""
    import tensorflow as tf

    info = prepared.builder.info
    shards = [os.fspath(path) for path in info.splits[part].filepaths]
    indexes = in_parallel(functools.partial(_index_of_shard, prepared), shards)
    by_shard = list(progress(f"Indexing {part}", len(shards), "shards", iterable=indexes))
    examples = list(itertools.chain.from_iterable(by_shard))

    ends = np.cumsum([len(index) for index in by_shard])
    bounds = tf.data.Dataset.from_tensor_slices((np.append(0, ends[:-1]), ends))
    order = bounds.interleave(
        tf.autograph.experimental.do_not_convert(lambda *span: tf.data.Dataset.range(*span)),
        cycle_length=1 if info.disable_shuffling else SHARDS_INTERLEAVED,
        block_length=EXAMPLES_PER_TURN,
    )
    return [examples[row] for rows in order.batch(2**16) for row in rows.numpy()]


def _index_of_shard(prepared: _PreparedSet, shard: str) -> list[_Example]:
    """Returns a shard's examples. It reads the shard only if the cache has no index of it."""
    file = cache_entry("tfds", prepared.builder.data_dir) / stamp(shard).hex()
    stored = read_checked(file)
    if stored:
        rows = json.loads(stored)
    else:
        rows = [(*picture[1:], label) for picture, label in _read_shard(prepared, shard)]
        write_checked(file, json.dumps(rows).encode())
    return [_Example(ShardSlice(shard, *place), label) for *place, label in rows]


def _read_shard(prepared: _PreparedSet, shard: str) -> Iterator[_Example]:
    """Yields a shard's examples.

    Raises:
        UserError: If the shard is missing, damaged, or no local TFRecord file.
    """
    import tensorflow as tf

    offset = 0
    try:
        os.stat(shard)  # TensorFlow would also read a bucket, which Pillow cannot.
        for record in tf.compat.v1.io.tf_record_iterator(shard):
            features = tf.train.Example.FromString(record).features.feature
            [picture] = features[prepared.image_key].bytes_list.value
            [label] = features[prepared.label_key].int64_list.value
            yield _Example(ShardSlice(shard, offset, record.index(picture), len(picture)), label)
            offset += RECORD_HEADER_BYTES + len(record) + RECORD_FOOTER_BYTES
    except (OSError, tf.errors.OpError) as error:
        raise UserError(
            f"{shard} cannot be read as a TFRecord file on a disk: {first_line(error)}. Delete the "
            "set's folder or set TFDS_DATA_DIR to another, and it is prepared again."
        ) from None
