"""The SavedModel for TF Serving: encoded pictures in, labels and calibrated scores out."""

from pathlib import Path

import tensorflow as tf

from bcn_keras.data.settings import PictureSettings
from bcn_keras.data.transforms import prepare
from bcn_keras.errors import UserError
from bcn_keras.files import atomic
from bcn_keras.models.acceleration import for_inference
from bcn_keras.runs.loading import Run


def export(run: Run, export_dir: Path, top_k: int) -> Path:
    """Writes the next version under `export_dir`. It appears whole, or not at all."""
    if export_dir.is_file():
        raise UserError(f"--export_dir={export_dir} is a file. Give a folder.")
    model, record = for_inference(run.model), run.record

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, "image_bytes")], autograph=False)
    def serve(image_bytes: tf.Tensor) -> dict[str, tf.Tensor]:
        pixels, valid = _prepare_all(image_bytes, run.pictures)
        probabilities = tf.nn.softmax(model(pixels, training=False) / record.temperature)
        scores, classes = tf.math.top_k(probabilities, min(top_k, len(record.class_names)))
        return {
            "labels": tf.where(valid[:, None], tf.gather(record.class_names, classes), ""),
            "scores": tf.where(valid[:, None], scores, 0.0),
            "unsure": ~valid | (scores[:, 0] < record.unsure_below),
            "valid": valid,
        }

    # Only what the graph reads is tracked: Keras's own export stores every weight twice.
    signature = serve.get_concrete_function()
    module = tf.Module()
    module.weights = list(signature.variables)
    versions = [int(path.name) for path in export_dir.glob("*") if path.name.isdecimal()]
    target = export_dir / str(max(versions, default=0) + 1)
    with atomic(target) as draft:
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        tf.saved_model.save(module, str(draft), {"serving_default": signature}, options)
    return target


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
