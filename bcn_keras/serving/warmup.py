"""Requests that TF Serving replays while it loads a version, to spare the first client."""

from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import prediction_log_pb2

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
            entry = prediction_log_pb2.PredictionLog()
            entry.predict_log.request.model_spec.signature_name = signature
            entry.predict_log.request.inputs[name].CopyFrom(tf.make_tensor_proto(value))
            writer.write(entry.SerializeToString())
