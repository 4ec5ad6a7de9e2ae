"""The places from which the input pipeline reads pictures: memory, files, or TFDS's shards."""

import abc
import functools
import os
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from bcn_keras.common.hardware import cores
from bcn_keras.common.parallel import FILE_THREADS, for_each_file
from bcn_keras.common.shards import ShardSlice
from bcn_keras.dataset.identity import inspect_pictures
from bcn_keras.dataset.table import Dataset
from bcn_keras.images.augmentation import AugmentationSpec
from bcn_keras.images.decoding import UnreadableError
from bcn_keras.images.encoding import Encoding
from bcn_keras.images.framing import PictureSpec
from bcn_keras.training.input.copies import CopyOrder, CopyRule

# It is the same on every machine, so that a job which moves goes on with the same pixels.
MAX_DECODED_BYTES = 2**30
TENSOR_ALIGNMENT = 64
JPEG_RATIOS = (1, 2, 4, 8)  # A JPEG can be decoded at a size that is so many times smaller.
NOT_IN_A_SHARD = (-1, 0, 0)
CHANGED = "A picture's file has changed since it was checked."
NO_ENCODING = Encoding(1, 1, "", is_lossy=False, landmark="", landmark_distance=0)

Example = dict[str, tf.Tensor]  # One picture's facts, or a batch of them.


class PictureSources(abc.ABC):
    """The pictures of a dataset, as a graph reads them.

    Attributes:
        problems: Why a picture cannot be read any more, by its row. Such a row must not be drawn.
    """

    def __init__(self, columns: dict[str, Any], problems: dict[int, str]) -> None:
        with tf.device("CPU"):
            self._columns = {name: tf.constant(column) for name, column in columns.items()}
        self.problems = problems

    def look_up(self, rows: tf.Tensor) -> Example:
        """Returns the facts of some pictures.

        Among them are each one's `size`, as (height, width), and whether it `is_framed` already.
        """
        return {name: tf.gather(column, rows) for name, column in self._columns.items()}

    @abc.abstractmethod
    def plan_decoding(self, batch: Example, max_ratios: tf.Tensor) -> Example:
        """Returns what `decode` needs of a batch of facts, each of which has gained a `window`.

        Args:
            batch: A window is (top, left, height, width).
            max_ratios: For each picture, how many times smaller its window may be decoded.
        """

    def read(self, examples: tf.data.Dataset) -> tf.data.Dataset:
        """Adds to each example whatever has to come from a disk."""
        return examples

    @abc.abstractmethod
    def decode(self, example: Example, is_exact: bool) -> tf.Tensor:
        """Returns the bytes of a picture's window. If `is_exact`, they are those of Pillow."""


class PicturesInMemory(PictureSources):
    """A small set, which is decoded once."""

    def __init__(self, pictures: Dataset, sizes: np.ndarray, rule: CopyRule) -> None:
        ends = np.cumsum(3 * sizes.prod(axis=1))
        starts = np.append(0, ends[:-1])
        pixels = _aligned_bytes(ends[-1])
        problems = {}
        orders = list(map(CopyOrder, pictures.records(), map(tuple, sizes.tolist())))
        for row, copy in enumerate(rule.make(orders)):
            if isinstance(copy, np.ndarray):
                pixels[starts[row] : ends[row]] = copy.ravel()
            else:
                problems[row] = str(copy)
        is_framed = np.full(len(sizes), rule.is_framed)
        super().__init__({"size": sizes, "is_framed": is_framed, "start": starts}, problems)
        self._pixels = tf.experimental.dlpack.from_dlpack(pixels.__dlpack__())  # With no copy.

    def plan_decoding(self, batch: Example, max_ratios: tf.Tensor) -> Example:
        """Returns where each window's lines lie in memory, and its columns in them."""
        top, left, height, width = tf.unstack(batch["window"], axis=1)
        line_width = batch["size"][:, 1]
        first = tf.cast(batch["start"], tf.int32) + 3 * line_width * top
        place = [first, first + 3 * line_width * height, line_width, left, left + width]
        return {"place": tf.stack(place, axis=1)}

    def decode(self, example: Example, is_exact: bool) -> tf.Tensor:
        """Returns the bytes of a picture's window, which are always those of Pillow."""
        first, last, line_width, left, right = tf.unstack(example["place"])
        return tf.reshape(self._pixels[first:last], (-1, line_width, 3))[:, left:right]


def _aligned_bytes(count: int) -> np.ndarray:
    """Returns zeros at an address that TensorFlow accepts for a tensor."""
    spare = np.zeros(count + TENSOR_ALIGNMENT, np.uint8)
    return spare[-spare.ctypes.data % TENSOR_ALIGNMENT :][:count]


class _FileFacts(NamedTuple):
    """The file that a picture is read from: its own, a shard, or a copy in the cache.

    Attributes:
        shard_slice: The numbers of its `ShardSlice`, or `NOT_IN_A_SHARD`.
        landmark: As in `Encoding`. A copy has none.
    """

    path: bytes
    size: tuple[int, int]
    is_png: bool
    is_framed: bool = False
    shard_slice: tuple[int, ...] = NOT_IN_A_SHARD
    landmark: bytes = b""
    landmark_distance: int = 0


class PictureFiles(PictureSources):
    """A large set, whose files are read and decoded at each use."""

    def __init__(self, files: list[_FileFacts], problems: dict[int, str]) -> None:
        columns: dict[str, Any] = dict(
            zip(_FileFacts._fields, zip(*files, strict=True), strict=True)
        )
        columns["size"] = np.array(columns["size"], np.int32)
        columns["shard_slice"] = np.array(columns["shard_slice"], np.int64)
        self._has_shards = bool((columns["shard_slice"][:, 0] >= 0).any())
        if not self._has_shards:
            del columns["shard_slice"]
        super().__init__(columns, problems)

    def plan_decoding(self, batch: Example, max_ratios: tf.Tensor) -> Example:
        """Returns each picture's file, its decoder, and its window at that decoder's scale."""
        is_allowed = max_ratios[:, None] >= JPEG_RATIOS[1:]
        levels = tf.math.count_nonzero(is_allowed & ~batch["is_png"][:, None], 1, dtype=tf.int32)
        scaled = batch["window"] // tf.gather(JPEG_RATIOS, levels)[:, None]
        of_file = batch.keys() & {"path", "shard_slice", "landmark", "landmark_distance"}
        return {name: batch[name] for name in of_file} | {
            "decoder": tf.where(batch["is_png"], len(JPEG_RATIOS), levels),
            "window": tf.maximum(scaled, [0, 0, 1, 1]),
        }

    def read(self, examples: tf.data.Dataset) -> tf.data.Dataset:
        """Adds each file's `contents`. It fails at one that has gone, or holds another picture."""

        @tf.autograph.experimental.do_not_convert
        def with_contents(example: Example) -> Example:
            contents = self._read_contents(example.pop("path"), example.pop("shard_slice", None))
            landmark = example.pop("landmark")
            start = -example.pop("landmark_distance")
            is_same = tf.strings.substr(contents, start, tf.strings.length(landmark)) == landmark
            with tf.control_dependencies([tf.raw_ops.Assert(condition=is_same, data=[CHANGED])]):
                return example | {"contents": tf.identity(contents)}

        return examples.map(with_contents, num_parallel_calls=files_at_once())

    def decode(self, example: Example, is_exact: bool) -> tf.Tensor:
        """Returns the bytes of a picture's window. Of a JPEG it decodes no more, unless exact."""
        contents, window = example["contents"], example["window"]

        def cut_out(picture: tf.Tensor) -> tf.Tensor:
            top, left, height, width = tf.unstack(window)
            return tf.slice(picture, (top, left, 0), (height, width, 3))

        def decode_jpeg(ratio: int) -> tf.Tensor:
            settings = {"channels": 3, "ratio": ratio, "dct_method": "INTEGER_ACCURATE"}
            if is_exact:  # The colours at a window's edge depend on the pixels beyond it.
                return cut_out(tf.io.decode_jpeg(contents, **settings))
            return tf.io.decode_and_crop_jpeg(contents, window, **settings)

        def decode_png() -> tf.Tensor:
            return cut_out(tf.io.decode_png(contents, channels=3))

        jpeg_decoders = [functools.partial(decode_jpeg, ratio) for ratio in JPEG_RATIOS]
        return tf.switch_case(example["decoder"], [*jpeg_decoders, decode_png])

    def _read_contents(self, path: tf.Tensor, shard_slice: tf.Tensor | None) -> tf.Tensor:
        if shard_slice is None:
            return tf.io.read_file(path)
        record_offset, start, length = tf.unstack(shard_slice)

        def from_shard() -> tf.Tensor:
            from_offset = tf.raw_ops.TFRecordDatasetV2(
                filenames=[path], compression_type="", buffer_size=0, byte_offsets=[record_offset]
            )
            records = tf.data.experimental.from_variant(from_offset, tf.TensorSpec((), tf.string))
            return tf.strings.substr(records.take(1).get_single_element(), start, length)

        return tf.cond(record_offset >= 0, from_shard, lambda: tf.io.read_file(path))


def files_at_once() -> int:
    """Returns how many files are read at once, to hide the delay of a network's file system."""
    return cores() + min(cores(), FILE_THREADS)


def open_sources(
    pictures: Dataset,
    spec: PictureSpec,
    augmenting: AugmentationSpec,
    copied_afresh: Collection[int] = (),
) -> PictureSources:
    """Decodes a small set into memory. Of a large one, it copies the pictures that need it.

    Args:
        pictures: The labelled pictures.
        spec: How they are framed.
        augmenting: How they will be cropped, which decides how many pixels a copy needs.
        copied_afresh: Rows that get a new copy in any case, since reading them has failed.
    """
    if not all(pictures.encodings[pictures.problems == ""]):  # A table of records has lost them.
        pictures = inspect_pictures(pictures)
    encodings = [encoding or NO_ENCODING for encoding in pictures.encodings]
    rule = CopyRule.of(spec, augmenting)
    sizes = np.array([(encoding.height, encoding.width) for encoding in encodings], np.int32)
    copy_sizes = rule.sizes_of_copies(sizes)
    if 3 * copy_sizes.prod(axis=1).sum() <= MAX_DECODED_BYTES:
        return PicturesInMemory(pictures, copy_sizes, rule)

    problems = {row: problem for row, problem in enumerate(pictures.problems) if problem}
    needs_copy = np.array([not encoding.codec for encoding in encodings])
    if rule.shrinks:
        needs_copy |= (copy_sizes < sizes).any(axis=1)
    needs_copy[list(copied_afresh)] = True
    needs_copy[list(problems)] = False

    files = list(map(_facts_of_original, pictures.paths, encodings))
    folder = rule.folder()
    orders = {}
    for row in np.flatnonzero(needs_copy).tolist():
        picture = pictures.record(row)
        path = f"{folder}/{picture.key[:2]}/{picture.key}{rule.suffix(encodings[row].is_lossy)}"
        size = tuple(copy_sizes[row].tolist())
        orders[row] = CopyOrder(picture, size, path)
        files[row] = _FileFacts(os.fsencode(path), size, path.endswith(".png"), rule.is_framed)
    return PictureFiles(files, problems | _write_missing_copies(orders, rule, copied_afresh))


def _facts_of_original(path: str, encoding: Encoding) -> _FileFacts:
    in_shard = ShardSlice.parse(path)
    return _FileFacts(
        path=os.fsencode(os.path.abspath(in_shard.shard if in_shard else path)),
        size=(encoding.height, encoding.width),
        is_png=encoding.codec == "png",
        shard_slice=in_shard[1:] if in_shard else NOT_IN_A_SHARD,
        landmark=bytes.fromhex(encoding.landmark),
        landmark_distance=encoding.landmark_distance,
    )


def _write_missing_copies(
    orders: dict[int, CopyOrder], rule: CopyRule, afresh: Collection[int]
) -> dict[int, str]:
    """Makes the copies that the cache lacks, and returns the problem of each row that fails."""
    exist = for_each_file(os.path.isfile, [order.file for order in orders.values()])
    rows = [row for row, exists in zip(orders, exist, strict=True) if row in afresh or not exists]
    results = rule.make([orders[row] for row in rows])
    return {
        row: str(result)
        for row, result in zip(rows, results, strict=True)
        if isinstance(result, UnreadableError)
    }
