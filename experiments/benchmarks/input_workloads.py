"""Times input pipelines in tf.data with no model: this package's, and a plain one.

Both take random resized crops from a folder of class folders, and mirror half of them.
"""

from pathlib import Path

from bcn_keras.common.runtime import loading_tensorflow
from experiments.benchmarks.timing import IMAGE_SIZE, INPUT_BATCH_SIZE, input_costs, run_workload

with loading_tensorflow():
    import tensorflow as tf

    from bcn_keras.common.workers import Workers
    from bcn_keras.features.pipeline import InputPipeline
    from bcn_keras.images.augmentation import CROP_AREA_RANGE, CROP_ASPECT_RANGE, AugmentationSpec
    from bcn_keras.images.framing import PictureSpec
    from bcn_keras.readers.options import DataOptions
    from bcn_keras.readers.reading import read_dataset
    from bcn_keras.training.input import sources
    from bcn_keras.training.recipe.objective import Objective
    from bcn_keras.training.recipe.stages import FullStage
    from bcn_keras.training.tuning.feed import Feed
    from bcn_keras.training.tuning.sampling import Sampler
    from bcn_keras.training.tuning.step import BatchLoss, Stage

SHRUNK_SIDE = 384


def ours(photos: str, way: str) -> dict[str, float]:
    """Returns the costs of `train`'s batches, from the `files` or from `shrunk` copies."""
    sources.MAX_DECODED_BYTES = 0  # As for a large set, which is not kept in memory.
    pictures, framing = read_dataset(DataOptions(photos)), PictureSpec(IMAGE_SIZE)
    shrink_to = SHRUNK_SIDE if way == "shrunk" else None
    augmenting = AugmentationSpec("resized_crop", shrink_to=shrink_to)
    stage = Stage(
        spec=FullStage(batch_size=INPUT_BATCH_SIZE, augmenting=augmenting),
        pipeline=InputPipeline.of_pictures(pictures, framing, Workers()),
        framing=framing,
        sampler=Sampler(pictures.labels, INPUT_BATCH_SIZE),
        model=None,
        loss=BatchLoss(Objective(), pictures.counts()),
        optimizer=None,
    )
    with Feed(stage, first_step=0) as feed:
        return input_costs(iter(feed.take, None))


def plain(photos: str, way: str) -> dict[str, float]:
    """Returns the costs of the usual ImageNet pipeline, `aliased` or `antialiased`."""

    @tf.autograph.experimental.do_not_convert
    def load(path: tf.Tensor) -> tf.Tensor:
        contents = tf.io.read_file(path)
        start, extent, _ = tf.image.sample_distorted_bounding_box(
            tf.image.extract_jpeg_shape(contents),
            bounding_boxes=[[[0.0, 0.0, 1.0, 1.0]]],
            min_object_covered=0.0,
            aspect_ratio_range=CROP_ASPECT_RANGE,
            area_range=CROP_AREA_RANGE,
        )
        crop = tf.io.decode_and_crop_jpeg(contents, tf.concat([start[:2], extent[:2]], 0), 3)
        square = tf.image.resize(crop, (IMAGE_SIZE, IMAGE_SIZE), antialias=way == "antialiased")
        return tf.image.random_flip_left_right(square)

    paths = tf.data.Dataset.from_tensor_slices(sorted(map(str, Path(photos).glob("*/*"))))
    loaded = paths.shuffle(len(paths), seed=0).repeat().map(load, tf.data.AUTOTUNE)
    return input_costs(iter(loaded.batch(INPUT_BATCH_SIZE).prefetch(2)))


if __name__ == "__main__":
    run_workload(ours, plain)
