"""The SavedModel for TF Serving: pictures in, labels and calibrated scores out."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow as tf
from google.protobuf.wrappers_pb2 import BytesValue
from PIL import Image

from bcn_keras.common.batches import Arrays
from bcn_keras.common.errors import UserError, first_line
from bcn_keras.common.files import printable, write_json
from bcn_keras.export.decoding import UNREADABLE, decode_in_graph, frame_in_graph
from bcn_keras.export.verdicts import DESCRIPTION, deciding_model, description
from bcn_keras.images.framing import PictureSpec
from bcn_keras.models.graphs import accompanied, for_inference
from bcn_keras.runs.stored_run import StoredRun

BYTES = tf.TensorSpec([None], tf.string, "image_bytes")
PIXELS = tf.TensorSpec([None, None, None, 3], tf.uint8, "pixels")
WARMUP = "tf_serving_warmup_requests"


def next_version(export_dir: Path) -> Path:
    versions = [int(path.name) for path in export_dir.glob("*") if path.name.isdecimal()]
    return export_dir / str(max(versions, default=0) + 1)


def write_saved_model(run: StoredRun, folder: Path, top_k: int) -> None:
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
    write_json(folder / "assets.extra" / DESCRIPTION, description(run))
    _write_warmup(folder / "assets.extra", run.pictures.image_size)


def open_saved_model(run: StoredRun, folder: Path) -> Callable[[Image.Image], Arrays]:
    """From a picture to its verdicts, as a batch. A class that is not ranked has a NaN score."""
    loaded = tf.saved_model.load(str(folder))
    numbers = {printable(name).encode(): i for i, name in enumerate(run.class_names)}

    def answer(picture: Image.Image) -> Arrays:
        outputs = loaded.signatures["serving_pixels"](pixels=accompanied(np.asarray(picture)[None]))
        verdicts = {name: column.numpy()[:1] for name, column in outputs.items()}
        scores = np.full((1, len(run.class_names)), np.nan)
        scores[0, [numbers[label] for label in verdicts["labels"][0]]] = verdicts["scores"]
        return verdicts | {"scores": scores}

    return answer


def _signatures(run: StoredRun, top_k: int) -> dict[str, tf.types.experimental.ConcreteFunction]:
    model = for_inference(deciding_model(run, "float32"))
    names = list(map(printable, run.class_names))
    inputs = [
        tf.TensorSpec(run.model.input.shape),
        tf.TensorSpec([None], tf.bool),
        tf.TensorSpec([None], tf.string),
    ]

    @tf.function(input_signature=inputs, autograph=False)  # One graph for both signatures.
    def answer(pixels: tf.Tensor, valid: tf.Tensor, notes: tf.Tensor) -> Arrays:
        # Not every layer takes an empty batch, so that gets one black picture, and loses it again.
        spare = tf.cast(tf.size(valid) == 0, tf.int32)
        padded = tf.pad(pixels, [[0, spare], [0, 0], [0, 0], [0, 0]])
        whole = model(tf.ensure_shape(padded, pixels.shape), training=False)
        outputs = {name: rows[: tf.size(valid)] for name, rows in whole.items()}
        scores, classes = tf.math.top_k(outputs["scores"], min(top_k, len(names)))
        return {
            "labels": tf.where(valid[:, None], tf.gather(names, classes), ""),
            "scores": tf.where(valid[:, None], scores, 0.0),
            "unsure": ~valid | outputs["unsure"],
            "valid": valid,
            "note": notes,
        } | ({"novel": valid & outputs["novel"]} if "novel" in outputs else {})

    @tf.function(autograph=False)
    def from_bytes(image_bytes: tf.Tensor) -> Arrays:
        return answer(*_decoded(image_bytes, run.pictures))

    @tf.function(autograph=False)
    def from_pixels(pixels: tf.Tensor) -> Arrays:
        framed, count = frame_in_graph(pixels, run.pictures), tf.shape(pixels)[:1]
        return answer(framed, tf.fill(count, True), tf.fill(count, ""))

    return {
        "serving_default": from_bytes.get_concrete_function(BYTES),
        "serving_pixels": from_pixels.get_concrete_function(PIXELS),
    }


def _decoded(image_bytes: tf.Tensor, spec: PictureSpec) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The pixels of every picture, black for those that do not decode, which ones did, and notes.

    A graph cannot catch an error, but a dataset can drop the element that raised it.
    """

    @tf.autograph.experimental.do_not_convert
    def load(row: tf.Tensor, contents: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        picture, note = decode_in_graph(contents, spec.levels)
        return row, frame_in_graph(picture[None], spec)[0], note

    count, size = tf.size(image_bytes), spec.image_size
    pictures = tf.data.Dataset.from_tensor_slices((tf.range(count), image_bytes))
    # A spare element in the last slot keeps the batch from being empty when no picture decodes.
    spare = tf.data.Dataset.from_tensors((count, tf.zeros((size, size, 3)), ""))
    options = tf.data.Options()  # Tuning a pipeline takes longer than one request's decoding.
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    decoded = pictures.map(load).ignore_errors().concatenate(spare).with_options(options)
    rows, pixels, notes = decoded.batch(tf.cast(count + 1, tf.int64)).get_single_element()
    places = tf.scatter_nd(rows[:, None], tf.range(tf.size(rows)) + 1, [count + 1])[:-1] - 1
    valid, places = places >= 0, places % tf.size(rows)  # The others take the spare.
    return tf.gather(pixels, places), valid, tf.where(valid, tf.gather(notes, places), UNREADABLE)


def _write_warmup(folder: Path, image_size: int) -> None:
    """Requests that TF Serving replays while it loads a version, to spare the first client."""
    picture = np.full((image_size, image_size, 3), 128, np.uint8)
    encoded = [encode(picture).numpy() for encode in (tf.io.encode_jpeg, tf.io.encode_png)]
    requests = [
        ("serving_default", "image_bytes", encoded[:1]),
        ("serving_default", "image_bytes", encoded),
        ("serving_pixels", "pixels", picture[None, :16, :16]),
    ]
    with tf.io.TFRecordWriter(str(folder / WARMUP)) as writer:
        for signature, name, value in requests:
            tensor = tf.make_tensor_proto(value).SerializeToString()
            model_spec = _field(3, signature.encode())
            inputs = _field(1, name.encode()) + _field(2, tensor)
            request = _field(1, model_spec) + _field(2, inputs)
            writer.write(_field(6, _field(1, request)))  # PredictionLog.predict_log.request


def _field(number: int, contents: bytes) -> bytes:
    """A protobuf field that holds bytes or a message, which spares users TF Serving's package."""
    return bytes([number << 3 | 2]) + BytesValue(value=contents).SerializeToString()[1:]
