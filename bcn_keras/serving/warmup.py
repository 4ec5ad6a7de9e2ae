"""Requests that TF Serving replays while it loads a version, to spare the first client."""

from pathlib import Path

import numpy as np
import tensorflow as tf
from google.protobuf.wrappers_pb2 import BytesValue

FILE = "tf_serving_warmup_requests"


def write_warmup(folder: Path, image_size: int) -> None:
    picture = np.full((image_size, image_size, 3), 128, np.uint8)
    encoded = [encode(picture).numpy() for encode in (tf.io.encode_jpeg, tf.io.encode_png)]
    requests = [
        ("serving_default", "image_bytes", encoded[:1]),
        ("serving_default", "image_bytes", encoded),
        ("serving_pixels", "pixels", picture[None, :16, :16]),
    ]
    with tf.io.TFRecordWriter(str(folder / FILE)) as writer:
        for signature, name, value in requests:
            tensor = tf.make_tensor_proto(value).SerializeToString()
            model_spec = _field(3, signature.encode())
            inputs = _field(1, name.encode()) + _field(2, tensor)
            request = _field(1, model_spec) + _field(2, inputs)
            writer.write(_field(6, _field(1, request)))  # PredictionLog.predict_log.request


def _field(number: int, contents: bytes) -> bytes:
    """A protobuf field that holds bytes or a message, which spares users TF Serving's package."""
    return bytes([number << 3 | 2]) + BytesValue(value=contents).SerializeToString()[1:]
