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
from bcn_keras.export.decoding import UNREADABLE, decode_in_graph
from bcn_keras.export.verdicts import DESCRIPTION_FILE, deciding_model, describe_export
from bcn_keras.images.framing import PictureSpec
from bcn_keras.images.graph_framing import frame_in_graph
from bcn_keras.models.graphs import for_inference, repeat_lone_picture
from bcn_keras.runs.stored_run import StoredRun

BYTES_INPUT = tf.TensorSpec([None], tf.string, "image_bytes")
PIXELS_INPUT = tf.TensorSpec([None, None, None, 3], tf.uint8, "pixels")
MAX_DECODED_AT_ONCE = 16  # The server has a thread for each core, which may allow fewer.
WARMUP_FILE = "tf_serving_warmup_requests"


def next_version(export_dir: Path) -> Path:
    """Returns the path in `export_dir` that is numbered one above the highest version there."""
    versions = [int(path.name) for path in export_dir.glob("*") if path.name.isdecimal()]
    return export_dir / str(max(versions, default=0) + 1)


def write_saved_model(run: StoredRun, folder: Path, top_k: int) -> None:
    """Writes a run's model to `folder`, with its description and its warm-up requests."""
    signatures = _trace_signatures(run, top_k)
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
    write_json(folder / "assets.extra" / DESCRIPTION_FILE, describe_export(run))
    _write_warmup(folder / "assets.extra", run.pictures.image_size)


def open_saved_model(run: StoredRun, folder: Path) -> Callable[[Image.Image], Arrays]:
    """Loads a SavedModel as a function from one picture to its verdicts, as a batch of one.

    Its `scores` have a column for every class, with NaN for those that the export does not rank.
    """
    loaded = tf.saved_model.load(str(folder))
    class_numbers = {printable(name).encode(): i for i, name in enumerate(run.class_names)}

    def answer(picture: Image.Image) -> Arrays:
        outputs = loaded.signatures["serving_pixels"](
            pixels=repeat_lone_picture(np.asarray(picture)[None])
        )
        verdicts = {name: column.numpy()[:1] for name, column in outputs.items()}
        scores = np.full((1, len(run.class_names)), np.nan)
        classes = [class_numbers[label] for label in verdicts["labels"][0]]
        scores[0, classes] = verdicts["scores"]
        return verdicts | {"scores": scores, "label": np.array(classes[:1])}

    return answer


def _trace_signatures(
    run: StoredRun, top_k: int
) -> dict[str, tf.types.experimental.ConcreteFunction]:
    """Returns the two serving functions: one for encoded files, and one for raw pixels."""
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
        num_spare = tf.where(tf.size(valid) == 0, 1, 0)
        padded = tf.pad(pixels, [[0, num_spare], [0, 0], [0, 0], [0, 0]])
        padded_outputs = model(tf.ensure_shape(padded, pixels.shape), training=False)
        outputs = {name: rows[: tf.size(valid)] for name, rows in padded_outputs.items()}
        ranking = outputs["scores"]
        if "label" in outputs:  # It goes first, whatever its score.
            ranking += 2 * tf.one_hot(outputs["label"], len(names))
        classes = tf.math.top_k(ranking, min(top_k, len(names))).indices
        scores = tf.gather(outputs["scores"], classes, batch_dims=1)
        response = {
            "labels": tf.where(valid[:, None], tf.gather(names, classes), ""),
            "scores": tf.where(valid[:, None], scores, 0.0),
            "unsure": ~valid | outputs["unsure"],
            "valid": valid,
            "note": notes,
        }
        if "novel" in outputs:
            response["novel"] = valid & outputs["novel"]
        return response

    @tf.function(autograph=False)
    def from_bytes(image_bytes: tf.Tensor) -> Arrays:
        pixels, valid, notes = _decode_batch(image_bytes, run.pictures)
        return answer(pixels, valid, notes)

    @tf.function(autograph=False)
    def from_pixels(pixels: tf.Tensor) -> Arrays:
        framed = frame_in_graph(pixels, run.pictures)
        count = tf.shape(pixels)[:1]
        return answer(framed, tf.fill(count, True), tf.fill(count, ""))

    return {
        "serving_default": from_bytes.get_concrete_function(BYTES_INPUT),
        "serving_pixels": from_pixels.get_concrete_function(PIXELS_INPUT),
    }


def _decode_batch(
    image_bytes: tf.Tensor, spec: PictureSpec
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Decodes and frames a batch of files, any of which may be unreadable.

    A graph cannot catch an error, but a dataset can drop the element that raised it.

    Returns:
        For each file: its pixels, which are black if it did not decode; whether it did; its note.
    """

    @tf.autograph.experimental.do_not_convert
    def load(row: tf.Tensor, contents: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        picture, note = decode_in_graph(contents, spec.levels)
        return row, frame_in_graph(picture[None], spec)[0], note

    count = tf.size(image_bytes)
    size = spec.image_size
    pictures = tf.data.Dataset.from_tensor_slices((tf.range(count), image_bytes))
    # A spare element in the last slot keeps the batch from being empty when no picture decodes.
    spare = tf.data.Dataset.from_tensors((count, tf.zeros((size, size, 3)), ""))
    options = tf.data.Options()  # Tuning a pipeline takes longer than one request's decoding.
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    at_once = tf.cast(tf.clip_by_value(count, 1, MAX_DECODED_AT_ONCE), tf.int64)
    loaded = pictures.map(load, num_parallel_calls=at_once)
    decoded = loaded.ignore_errors().concatenate(spare).with_options(options)
    rows, pixels, notes = decoded.batch(tf.cast(count + 1, tf.int64)).get_single_element()

    # Each file's position among the decoded pictures, or -1 if it was dropped.
    positions = tf.scatter_nd(rows[:, None], tf.range(tf.size(rows)) + 1, [count + 1])[:-1] - 1
    valid = positions >= 0
    positions = positions % tf.size(rows)  # A dropped file takes the spare, which is the last.
    return (
        tf.gather(pixels, positions),
        valid,
        tf.where(valid, tf.gather(notes, positions), UNREADABLE),
    )


def _write_warmup(folder: Path, image_size: int) -> None:
    """Writes requests that TF Serving replays as it loads a version, to spare the first client."""
    picture = np.full((image_size, image_size, 3), 128, np.uint8)
    encoded = [encode(picture).numpy() for encode in (tf.io.encode_jpeg, tf.io.encode_png)]
    requests = [
        ("serving_default", "image_bytes", encoded[:1]),
        ("serving_default", "image_bytes", encoded),
        ("serving_pixels", "pixels", picture[None, :16, :16]),
    ]
    with tf.io.TFRecordWriter(str(folder / WARMUP_FILE)) as writer:
        for signature, name, value in requests:
            tensor = tf.make_tensor_proto(value).SerializeToString()
            model_spec = _protobuf_field(3, signature.encode())
            inputs = _protobuf_field(1, name.encode()) + _protobuf_field(2, tensor)
            request = _protobuf_field(1, model_spec) + _protobuf_field(2, inputs)
            # The record is a PredictionLog, whose `predict_log.request` is fields 6 and then 1.
            writer.write(_protobuf_field(6, _protobuf_field(1, request)))


def _protobuf_field(number: int, contents: bytes) -> bytes:
    """Encodes a field that holds bytes or a message, which spares users TF Serving's package."""
    return bytes([number << 3 | 2]) + BytesValue(value=contents).SerializeToString()[1:]
