"""What runs a frozen model. This module needs no TensorFlow until a model does.

On a CPU that is ONNX Runtime, which is faster and loads at once. The Keras model is the truth: its
converted copy lies in the cache, and is checked against it when made.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bcn_keras.common.batches import Arrays, by_name, stacked
from bcn_keras.common.cache import cache_entry, cached_folder, is_intact, make_room
from bcn_keras.common.console import log
from bcn_keras.common.errors import first_line
from bcn_keras.common.hardware import in_parallel
from bcn_keras.common.runtime import Deferred, has_gpu, set_environment

if TYPE_CHECKING:
    import keras

    from bcn_keras.common.workers import Workers

# From single pictures' inputs to each one's outputs, in order.
Engine = Callable[[Iterable[Any]], Iterator[Any]]

keras_engine = Deferred("bcn_keras.features.keras_engine")


DECODED_AHEAD = 64  # Pictures that wait for an engine: a GPU's batch.
VERSION = 1  # Rises when the same model would give another graph.
GRAPH = "model.onnx"
WORTH_CONVERTING = 10**6  # Weights.
TOLERANCE = 1e-3  # Of an output's size.


def answering_dtype(trained_in: str) -> str:
    """Answers are in float32, as the exports' are, unless the user has asked for int8."""
    return "int8" if trained_in == "int8" else "float32"


def open_engine(
    identity: object,
    model: Callable[[], "keras.Model"],
    precision: str = "float32",
    workers: "Workers | None" = None,
    weights: int | None = None,
) -> Engine:
    """The fastest engine here for a model from `pixels`, or from a dict, to a dict.

    Args:
        identity: Names the model's graph and weights in the cache.
        model: Loads it, which a converted copy makes needless.
        precision: What a transformer's blocks compute in.
        workers: The devices of a job.
        weights: For a part of a stored model, how many the whole has, which would have to load.
    """
    model = functools.cache(model)
    # ONNX Runtime is installed for one CPU, and has no bfloat16 there.
    is_plain = not (workers and len(workers.own_replicas) > 1) and precision != "bfloat16"
    if is_plain and not has_gpu():
        if engine := _converted(identity, precision == "int8"):
            return engine
        is_worth_it = precision == "int8" or (weights or model().count_params()) >= WORTH_CONVERTING
        if is_worth_it and (engine := convert(identity, model(), precision == "int8")):
            return engine
    return keras_engine.KerasEngine.folded(model(), precision, workers)


class OnnxEngine:
    """Each core takes a picture of its own, so no core waits for another."""

    def __init__(self, graph: Path) -> None:
        set_environment()
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        self._names = [output.name for output in self._session.get_outputs()]

    def __call__(self, pictures: Iterable[np.ndarray | Arrays]) -> Iterator[Arrays]:
        return in_parallel(self._answer, pictures)

    def _answer(self, row: np.ndarray | Arrays) -> Arrays:
        inputs = {name: np.asarray(x[None], np.float32) for name, x in by_name(row).items()}
        batches = self._session.run(None, inputs)
        return {name: batch[0] for name, batch in zip(self._names, batches, strict=True)}


def is_converted(identity: object, int8: bool) -> bool:
    with contextlib.suppress(OSError):
        return is_intact(_entry(identity, int8))
    return False


def convert(identity: object, model: "keras.Model", int8: bool) -> Engine | None:
    """`None` where TensorFlow is the only way."""
    try:
        make_room(4 * model.count_params())
        folder = cached_folder(_entry(identity, int8), lambda x: _write(model, x, int8))
        return OnnxEngine(folder / GRAPH)
    except Exception as error:  # The cache may be read-only, and a backbone hold any operator.
        log.info("TensorFlow runs this model, since it was not converted: %s.", first_line(error))
        return None


def _converted(identity: object, int8: bool) -> Engine | None:
    with contextlib.suppress(Exception):  # One that is missing or damaged is made again.
        if is_converted(identity, int8):
            return OnnxEngine(_entry(identity, int8) / GRAPH)
    return None


def _entry(identity: object, int8: bool) -> Path:
    return cache_entry("engines", VERSION, identity, int8)


def _write(model: "keras.Model", folder: Path, int8: bool) -> None:
    Deferred("bcn_keras.models.onnx_graph").save_onnx(model, folder / GRAPH, int8)
    rng, inputs = np.random.default_rng(0), by_name(model.input)
    row = {name: rng.uniform(0, 255, x.shape[1:]).astype(np.float32) for name, x in inputs.items()}
    [outputs] = OnnxEngine(folder / GRAPH)([row])
    if int8:  # Training checks it, on real pictures.
        return
    # Twice, since oneDNN can take 100 times as long over a lone picture.
    batch = stacked([row] * 2)
    for name, (expected, _) in model(batch.get("pixels", batch), training=False).items():
        if np.linalg.norm(outputs[name] - expected) > TOLERANCE * np.linalg.norm(expected):
            raise ValueError(f"its {name} differs")
