"""The SavedModel for TF Serving: pictures in, labels and calibrated scores out."""

from pathlib import Path

import numpy as np
import tensorflow as tf
from PIL import Image

from bcn_keras.data.picture_settings import PictureSettings
from bcn_keras.data.transforms import framed, prepare
from bcn_keras.errors import UserError, first_line
from bcn_keras.files import printable, write_json
from bcn_keras.models.acceleration import accompanied, for_inference
from bcn_keras.runs.run import Run
from bcn_keras.serving import description
from bcn_keras.serving.scoring import scoring
from bcn_keras.serving.trial import Answer
from bcn_keras.serving.warmup import write_warmup

Answers = dict[str, tf.Tensor]

BYTES = tf.TensorSpec([None], tf.string, "image_bytes")
PIXELS = tf.TensorSpec([None, None, None, 3], tf.uint8, "pixels")


def next_version(export_dir: Path) -> Path:
    versions = [int(path.name) for path in export_dir.glob("*") if path.name.isdecimal()]
    return export_dir / str(max(versions, default=0) + 1)


def write(run: Run, folder: Path, top_k: int) -> None:
    signatures = _signatures(run, top_k)
    # Only what the graph reads is tracked: Keras's own export stores every weight twice.
    module = tf.Module()
    module.weights = list(signatures["serving_default"].variables)
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    try:
        tf.saved_model.save(module, str(folder), signatures, options)
    except tf.errors.OpError as error:
        raise UserError(
            f"The export cannot be written to {folder.parent}: {first_line(error)}."
        ) from None
    write_json(folder / "assets.extra" / description.FILE, description.describe(run))
    write_warmup(folder / "assets.extra", run.pictures.image_size)


def opened(run: Run, folder: Path) -> Answer:
    loaded, names = tf.saved_model.load(str(folder)), list(map(printable, run.class_names))

    def answer(picture: Image.Image, _: np.ndarray) -> int:
        outputs = loaded.signatures["serving_pixels"](pixels=accompanied(np.asarray(picture)[None]))
        return names.index(outputs["labels"][0, 0].numpy().decode())

    return answer


def _signatures(run: Run, top_k: int) -> dict[str, tf.types.experimental.ConcreteFunction]:
    model, names = for_inference(scoring(run, "float32")), list(map(printable, run.class_names))
    inputs = [tf.TensorSpec(run.model.input.shape), tf.TensorSpec([None], tf.bool)]

    @tf.function(input_signature=inputs, autograph=False)  # One graph for both signatures.
    def answer(pixels: tf.Tensor, valid: tf.Tensor) -> Answers:
        # Not every layer takes an empty batch, so that gets one black picture, and loses it again.
        padded = tf.pad(
            pixels, [[0, tf.cast(tf.size(valid) == 0, tf.int32)], [0, 0], [0, 0], [0, 0]]
        )
        whole = model(tf.ensure_shape(padded, pixels.shape), training=False)
        outputs = {name: rows[: tf.size(valid)] for name, rows in whole.items()}
        scores, classes = tf.math.top_k(outputs["scores"], min(top_k, len(names)))
        return {
            "labels": tf.where(valid[:, None], tf.gather(names, classes), ""),
            "scores": tf.where(valid[:, None], scores, 0.0),
            "unsure": ~valid | outputs["unsure"],
            "valid": valid,
        } | ({"novel": valid & outputs["novel"]} if "novel" in outputs else {})

    @tf.function(autograph=False)
    def from_bytes(image_bytes: tf.Tensor) -> Answers:
        return answer(*_prepare_all(image_bytes, run.pictures))

    @tf.function(autograph=False)
    def from_pixels(pixels: tf.Tensor) -> Answers:
        return answer(framed(pixels, run.pictures), tf.ones(tf.shape(pixels)[:1], tf.bool))

    return {
        "serving_default": from_bytes.get_concrete_function(BYTES),
        "serving_pixels": from_pixels.get_concrete_function(PIXELS),
    }


def _prepare_all(image_bytes: tf.Tensor, settings: PictureSettings) -> tuple[tf.Tensor, tf.Tensor]:
    """The pixels of every picture, black for those that do not decode, and which ones did.

    A graph cannot catch an error, but a dataset can drop the element that raised it.
    """
    count, size = tf.size(image_bytes), settings.image_size
    load = tf.autograph.experimental.do_not_convert(lambda i, c: (i, prepare(c, settings)))
    pictures = tf.data.Dataset.from_tensor_slices((tf.range(count), image_bytes))
    decoded = pictures.map(load).ignore_errors()
    # A spare element in the last slot keeps the batch from being empty when no picture decodes.
    decoded = decoded.concatenate(tf.data.Dataset.from_tensors((count, tf.zeros((size, size, 3)))))
    options = tf.data.Options()  # Tuning a pipeline takes longer than one request's decoding.
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    batch = decoded.batch(tf.cast(count + 1, tf.int64)).with_options(options)
    rows, pixels = batch.get_single_element()
    pixels = tf.scatter_nd(rows[:, None], pixels, (count + 1, size, size, 3))
    valid = tf.scatter_nd(rows[:, None], tf.ones_like(rows), [count + 1]) > 0
    return pixels[:-1], valid[:-1]
