"""The chain of tf.data steps from the rows of each batch to its augmented pixels.

No Python runs for a picture. Every random choice follows from the batch's seed and the picture's
slot in it, so neither a restart nor the number of replicas changes what the model sees.
"""

import dataclasses
import functools
from collections.abc import Callable

import tensorflow as tf

from bcn_keras.common.hardware import cores
from bcn_keras.images.augmentation import PADDING_FRACTION, AugmentationSpec
from bcn_keras.images.framing import PictureSpec
from bcn_keras.images.graph_framing import resize_as_pillow, square_in_graph
from bcn_keras.training.input.distortions import erase_at_random, rand_augment
from bcn_keras.training.input.sources import Example, PictureSources, files_at_once
from bcn_keras.training.input.windows import draw_windows

# Bilinear sampling is fastest. Where a picture shrinks by more than this, it would be sharper than
# at prediction, so the mean of each area is taken. Crops of random size vary in sharpness anyway,
# and for them it is enough that no pixel is skipped.
MAX_BILINEAR_SHRINKING = 1.4
MAX_BILINEAR_SHRINKING_OF_RESIZED_CROPS = 2.0
TENSORFLOWS_FILTERS = {"bicubic": "bicubic", "lanczos": "lanczos3"}

# These steps have no Python control flow to convert, and converting takes seconds.
as_written = tf.autograph.experimental.do_not_convert


@dataclasses.dataclass(frozen=True)
class PicturePipeline:
    """Reads, crops, augments and batches pictures.

    Attributes:
        slots: The part of each batch that this worker loads.
    """

    sources: PictureSources
    spec: PictureSpec
    augmenting: AugmentationSpec
    slots: slice = dataclasses.field(default_factory=lambda: slice(None))

    def batches(
        self, draws: tf.data.Dataset, batch_size: int, drop_remainder: bool
    ) -> tf.data.Dataset:
        """Returns batches of (pixels as bytes, rows).

        Args:
            draws: The rows of each whole batch, with a seed of two integers.
            batch_size: The size of the resulting batches, which may divide those that are drawn.
            drop_remainder: Whether to leave out a smaller batch at the end.
        """
        options = tf.data.Options()
        # A thread that waits for a file must not keep a core from decoding.
        options.threading.private_threadpool_size = cores() + files_at_once()
        options.threading.max_intra_op_parallelism = 1
        return (
            draws.map(as_written(lambda rows, seed: self._plan(rows, seed)))
            .unbatch()
            .apply(self.sources.read)
            .map(as_written(lambda example: self._load(example)), num_parallel_calls=4 * cores())
            .batch(batch_size, drop_remainder)
            .with_options(options)
        )

    @property
    def _is_exact(self) -> bool:
        """Whether the pixels must be those that `predict` would see."""
        return self.augmenting.augmentation == "none"

    @property
    def _padding(self) -> int:
        return round(PADDING_FRACTION * self.spec.image_size)

    def _plan(self, rows: tf.Tensor, seed: tf.Tensor) -> Example:
        """Makes a whole batch's random choices at once, and returns this worker's examples."""
        window_seed, flip_seed, picture_seed, shift_seed = tf.unstack(tf.random.split(seed, 4))
        batch = self.sources.look_up(rows)
        sizes = batch["size"]
        drawn = draw_windows(sizes, self.spec, self.augmenting.augmentation, window_seed)
        whole = tf.concat([tf.zeros_like(sizes), sizes], axis=1)
        batch["window"] = tf.where(batch["is_framed"][:, None], whole, drawn)

        examples = self.sources.plan_decoding(batch, self._max_ratios(batch["window"][:, 2:]))
        examples["row"] = rows
        examples["flips"] = tf.random.stateless_uniform((tf.size(rows), 3), flip_seed) < 0.5
        if self.augmenting.augmentation == "pad_crop":
            shape, limit = (tf.size(rows), 2), 2 * self._padding + 1
            examples["corner"] = tf.random.stateless_uniform(shape, shift_seed, 0, limit, tf.int32)
        if self.augmenting.rand_augment or self.augmenting.random_erasing:
            examples["seed"] = tf.random.split(picture_seed, tf.size(rows))
        return {name: column[self.slots] for name, column in examples.items()}

    def _max_ratios(self, extents: tf.Tensor) -> tf.Tensor:
        """Returns how many times each window can shrink, and still have the model's pixels."""
        if self._is_exact:
            return tf.ones_like(extents[:, 0])
        deciding_side = tf.reduce_max if self.spec.framing == "pad" else tf.reduce_min
        return deciding_side(extents, axis=1) // self.spec.image_size

    def _load(self, example: Example) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns one picture's augmented pixels, and its row."""
        augmenting = self.augmenting
        pixels = self._square(self.sources.decode(example, self._is_exact))
        if augmenting.augmentation == "pad_crop":
            padded = tf.pad(pixels, [[self._padding] * 2, [self._padding] * 2, [0, 0]])
            pixels = tf.slice(padded, tf.concat([example["corner"], [0]], 0), pixels.shape)
        is_mirrored, is_upside_down, is_transposed = tf.unstack(example["flips"])
        if augmenting.augmentation != "none":
            pixels = _changed_if(is_mirrored, lambda picture: tf.reverse(picture, [1]), pixels)
        if augmenting.augmentation == "turn":  # The three flips make all turns and their mirrors.
            pixels = _changed_if(is_upside_down, lambda picture: tf.reverse(picture, [0]), pixels)
            pixels = _changed_if(is_transposed, tf.image.transpose, pixels)
        if augmenting.rand_augment:
            pixels = rand_augment(pixels, augmenting.rand_augment, example["seed"])
        if augmenting.random_erasing:
            seed = tf.random.fold_in(example["seed"], tf.constant(1, tf.int64))
            pixels = erase_at_random(pixels, augmenting.random_erasing, seed)
        return pixels, example["row"]

    def _square(self, window: tf.Tensor) -> tf.Tensor:
        """Returns a window's pixels as the model's square, in bytes."""
        size = self.spec.image_size
        exactly = functools.partial(resize_as_pillow, self.spec.resampling)
        resize = exactly if self._is_exact else self._resize_quickly

        def resized(pixels: tf.Tensor) -> tf.Tensor:
            return tf.cast(square_in_graph(pixels[None], self.spec, resize)[0] + 0.5, tf.uint8)

        has_other_size = tf.reduce_any(tf.shape(window)[:2] != size)
        return tf.ensure_shape(_changed_if(has_other_size, resized, window), (size, size, 3))

    def _resize_quickly(self, pictures: tf.Tensor, extent: tf.Tensor) -> tf.Tensor:
        """Resizes nearly as Pillow's filter does, in a fifth of `antialias=True`'s time."""
        shape = tf.shape(pictures)[1:3]

        def bilinear(source: tf.Tensor) -> tf.Tensor:
            return tf.raw_ops.ResizeBilinear(images=source, size=extent, half_pixel_centers=True)

        def by_area() -> tf.Tensor:
            return bilinear(tf.raw_ops.ResizeArea(images=pictures, size=tf.minimum(shape, extent)))

        limit = MAX_BILINEAR_SHRINKING
        if self.augmenting.augmentation == "resized_crop":
            limit = MAX_BILINEAR_SHRINKING_OF_RESIZED_CROPS

        def shrunk() -> tf.Tensor:
            shrinks_much = tf.reduce_any(shape / extent > limit)
            return tf.cond(shrinks_much, by_area, lambda: bilinear(pictures))

        def enlarged() -> tf.Tensor:
            method = TENSORFLOWS_FILTERS[self.spec.resampling]
            return tf.clip_by_value(
                tf.image.resize(pictures, extent, method, antialias=True), 0, 255
            )

        if self.spec.resampling == "bilinear":
            return shrunk()
        # The filters differ most where they enlarge, so there it must be the run's own.
        return tf.cond(tf.reduce_any(shape < extent), enlarged, shrunk)


def _changed_if(
    condition: tf.Tensor, change: Callable[[tf.Tensor], tf.Tensor], pixels: tf.Tensor
) -> tf.Tensor:
    return tf.cond(condition, lambda: change(pixels), lambda: pixels)
