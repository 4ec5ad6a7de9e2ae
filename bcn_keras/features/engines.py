"""ONNX Runtime, which runs a frozen model on a CPU faster than TensorFlow, and loads at once.

The Keras model is the truth. Its converted copy is a cache, and is checked against it when made.
"""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from bcn_keras.console import log
from bcn_keras.errors import first_line
from bcn_keras.files import cache_folder, cached_folder, is_intact, remove
from bcn_keras.hardware import in_parallel
from bcn_keras.runtime import load_tensorflow, set_environment

if TYPE_CHECKING:
    import keras

Outputs = dict[str, np.ndarray]
# From single pictures' pixels to each one's outputs, in order.
Engine = Callable[[Iterable[np.ndarray]], Iterator[Outputs]]

VERSION = 1  # Rises when the same model would give another graph.
GRAPH = "model.onnx"
KEPT = 6  # Converted models. Each weighs as much as its original.
WORTH_CONVERTING = 10**6  # Weights.
TOLERANCE = 1e-3  # Of an output's size.


class OnnxEngine:
    """Each core takes a picture of its own, so no core waits for another."""

    def __init__(self, graph: Path) -> None:
        set_environment()
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        self._names = [output.name for output in self._session.get_outputs()]

    def __call__(self, pictures: Iterable[np.ndarray]) -> Iterator[Outputs]:
        return in_parallel(self._answer, pictures)

    def _answer(self, pixels: np.ndarray) -> Outputs:
        batches = self._session.run(None, {"pixels": pixels[None]})
        return {name: batch[0] for name, batch in zip(self._names, batches, strict=True)}


def converted(name: object, model: Callable[[], "keras.Model"], int8: bool) -> OnnxEngine | None:
    """The engine for the model that `name` identifies. `None` where TensorFlow is better."""
    key = hashlib.sha256(repr((VERSION, name, int8)).encode()).hexdigest()[:16]
    with contextlib.suppress(Exception):  # One that is missing or damaged is made again.
        os.utime(folder := cache_folder("engines") / key)
        if is_intact(folder):
            return OnnxEngine(folder / GRAPH)
    source = model()
    if source.count_params() < WORTH_CONVERTING and not int8:
        return None
    try:
        return OnnxEngine(_stored(source, key, int8) / GRAPH)
    except Exception as error:  # The cache may be read-only, and a backbone hold any operator.
        log.info("TensorFlow runs this model, since it was not converted: %s.", first_line(error))
        return None


def _stored(model: "keras.Model", key: str, int8: bool) -> Path:
    folder = cache_folder("engines") / key
    for old in sorted(folder.parent.glob("[!.]*"), key=os.path.getmtime)[: 1 - KEPT]:
        remove(old)
    return cached_folder(folder, lambda draft: _convert(model, draft, int8))


def _convert(model: "keras.Model", folder: Path, int8: bool) -> None:
    load_tensorflow()
    import onnx

    from bcn_keras.models.acceleration import accompanied
    from bcn_keras.models.onnx_graph import to_onnx

    onnx.save(to_onnx(model, int8), folder / GRAPH, save_as_external_data=True, location="weights")
    pixels = np.random.default_rng(0).uniform(0, 255, model.input.shape[1:]).astype(np.float32)
    [outputs] = OnnxEngine(folder / GRAPH)([pixels])
    if int8:  # `pipeline.precision` checks it, on real pictures.
        return
    for name, (expected, _) in model(accompanied(pixels[None]), training=False).items():
        if np.linalg.norm(outputs[name] - expected) > TOLERANCE * np.linalg.norm(expected):
            raise ValueError(f"its {name} differs")
