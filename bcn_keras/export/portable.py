"""ONNX and LiteRT files: framed pixels in, calibrated scores out, with no need of TensorFlow."""

import contextlib
import io
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
import onnxruntime
import tensorflow as tf

from bcn_keras.common.batches import Arrays
from bcn_keras.common.errors import UserError
from bcn_keras.common.hardware import cores
from bcn_keras.common.runtime import silenced_stderr
from bcn_keras.export.verdicts import deciding_model
from bcn_keras.models.graphs import for_converters, sensitive_kernels
from bcn_keras.models.onnx_graph import to_onnx
from bcn_keras.runs.stored_run import StoredRun

MAX_BYTES = 2**31 - 2**24  # Both formats end at 2 GB.
# Clients may take outputs by position, so those that not every model has go last.
ONNX_OUTPUTS = ("scores", "unsure", "novel", "label")


class PortableFormat(NamedTuple):
    """A format that holds a model in one file.

    Attributes:
        file: The file's name.
        write: Writes a run's model to a path, in int8 if its last argument is true.
        open: Loads such a file as a function from a batch of pixels to its verdicts.
        module: The module that those two need.
        package: The name by which pip installs that module.
    """

    file: str
    write: Callable[[StoredRun, Path, bool], None]
    open: Callable[[Path], Callable[[np.ndarray], Arrays]]
    module: str
    package: str


def write_onnx(run: StoredRun, path: Path, int8: bool) -> None:
    """Writes a run's model as an ONNX file, with most of its weights rounded if `int8`."""
    model = to_onnx(_model_within_size_limit(run, int8), int8, small=int8)
    model.graph.output.sort(key=lambda output: ONNX_OUTPUTS.index(output.name))
    path.write_bytes(model.SerializeToString())


def open_onnx(path: Path) -> Callable[[np.ndarray], Arrays]:
    """Loads an ONNX export as a function from a batch of pixels to its verdicts."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cores()
    options.log_severity_level = 4  # Fatal errors only.
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda pixels: dict(zip(names, session.run(names, {"pixels": pixels}), strict=True))


def write_litert(run: StoredRun, path: Path, int8: bool) -> None:
    """Writes a run's model as a LiteRT file, with most of its weights rounded if `int8`."""
    model = for_converters(_model_within_size_limit(run, int8))
    unrounded = sensitive_kernels(model) if int8 else []

    @tf.function(autograph=False)
    def forward(pixels: tf.Tensor) -> dict[str, tf.Tensor]:
        # The converter rounds every constant kernel. One that seems to depend on the input stays.
        zero = tf.minimum(tf.cast(pixels[0, 0, 0, 0], tf.float32), 0.0)
        with keras.StatelessScope([(kernel, kernel + zero) for kernel in unrounded]):
            return model(pixels, training=False)

    traced = forward.get_concrete_function(tf.TensorSpec(model.input.shape, tf.uint8, "pixels"))
    module = tf.Module()
    module.weights = list(traced.variables)
    converter = tf.lite.TFLiteConverter.from_concrete_functions([traced], module)
    # Weights in int8, and each row of a product's input rounded as it comes, on its own scale.
    converter.optimizations = [tf.lite.Optimize.DEFAULT] if int8 else []
    with silenced_stderr(), contextlib.redirect_stdout(io.StringIO()):
        path.write_bytes(converter.convert())


def open_litert(path: Path) -> Callable[[np.ndarray], Arrays]:
    """Loads a LiteRT export as a function from a batch of pixels to its verdicts."""
    from ai_edge_litert.interpreter import Interpreter

    with silenced_stderr():
        interpreter = Interpreter(model_content=path.read_bytes(), num_threads=cores())
        interpreter.allocate_tensors()
    return lambda pixels: interpreter.get_signature_runner()(pixels=pixels)


def _model_within_size_limit(run: StoredRun, int8: bool) -> keras.Model:
    """Returns the model to export, or raises `UserError` if its file would pass `MAX_BYTES`."""
    bytes_per_weight = 1 if int8 else 4
    if run.model.count_params() * bytes_per_weight > MAX_BYTES:
        raise UserError("This format ends at 2 GB. Give --int8, or --format=saved_model.")
    return deciding_model(run, "uint8")


FORMATS = {
    "onnx": PortableFormat(
        "model.onnx", write_onnx, open_onnx, module="onnxruntime", package="onnxruntime"
    ),
    "litert": PortableFormat(
        "model.tflite", write_litert, open_litert, module="ai_edge_litert", package="ai-edge-litert"
    ),
}
