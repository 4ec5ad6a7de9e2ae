"""Chooses and opens the engine that runs a frozen model.

On a CPU that is ONNX Runtime, which is faster than TensorFlow and loads at once. The Keras model is
the truth: its converted copy lies in the cache, and is checked against it when it is made. This
module loads TensorFlow only when a model needs it.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from bcn_keras.common.batches import Arrays, by_name, stacked, unbatched
from bcn_keras.common.cache import cache_entry, cached_folder, is_intact, make_room
from bcn_keras.common.console import log
from bcn_keras.common.errors import first_line
from bcn_keras.common.parallel import MAX_SECONDS_TO_GATHER, in_lists, in_parallel
from bcn_keras.common.runtime import Deferred, has_gpu, set_environment

if TYPE_CHECKING:
    import keras

    from bcn_keras.common.workers import Workers

keras_engine = Deferred("bcn_keras.features.keras_engine")
onnx_graph = Deferred("bcn_keras.models.onnx_graph")

VERSION = 1  # Rises when the same model would give another graph.
GRAPH = "model.onnx"
MIN_WEIGHTS_TO_CONVERT = 10**6
MAX_RELATIVE_ERROR = 1e-3  # Between a converted model's output and the Keras model's.

# A head takes many pictures in a call, so that it reads its weights once for all of them.
MAX_PICTURES_PER_CALL = 64
MAX_VALUES_PER_CALL = 2**19


class Engine(Protocol):
    """Runs a frozen model."""

    def __call__(self, rows: Iterable[Any], names: Collection[str] = ()) -> Iterator[Any]:
        """Yields the outputs for each row of inputs, in order: the named ones, or else all."""


def answering_dtype(training_dtype: str) -> str:
    """Returns the dtype in which a run answers: float32, as exports do, unless it uses int8."""
    return "int8" if training_dtype == "int8" else "float32"


def open_engine(
    identity: object,
    load_model: Callable[[], "keras.Model"],
    dtype: str = "float32",
    workers: "Workers | None" = None,
    num_weights: int | None = None,
) -> Engine:
    """Opens this machine's fastest engine for a model from `pixels`, or from a dict, to a dict.

    Args:
        identity: Names the model's graph and weights in the cache.
        load_model: Returns the Keras model. It is not called if a converted copy is cached.
        dtype: What a transformer's blocks compute in.
        workers: The devices of a job.
        num_weights: If the model is part of a stored one, the number of weights in the whole,
            all of which a conversion would spare later commands from loading.
    """
    load_model = functools.cache(load_model)
    has_replicas = workers is not None and len(workers.local_replicas) > 1
    # ONNX Runtime is installed for one CPU, and has no bfloat16 there.
    if not (has_replicas or dtype == "bfloat16" or has_gpu()):
        is_int8 = dtype == "int8"
        engine = _open_converted(identity, is_int8)
        if engine is None:
            num_weights = num_weights or load_model().count_params()
            if is_int8 or num_weights >= MIN_WEIGHTS_TO_CONVERT:
                engine = convert(identity, load_model(), is_int8)
        if engine is not None:
            return engine
    return keras_engine.KerasEngine.optimised(load_model(), dtype, workers)


class OnnxEngine:
    """The `Engine` on ONNX Runtime. Each core takes pictures of its own, so none waits."""

    def __init__(self, graph: Path) -> None:
        set_environment()
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4  # Fatal errors only.
        self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        self._names = [output.name for output in self._session.get_outputs()]
        shapes = {tensor.name: tensor.shape[1:] for tensor in self._session.get_inputs()}
        self._pictures_per_call = 1
        if "pixels" not in shapes:
            fitting = MAX_VALUES_PER_CALL // sum(map(math.prod, shapes.values()))
            self._pictures_per_call = int(np.clip(fitting, 1, MAX_PICTURES_PER_CALL))

    def __call__(self, rows: Iterable[Any], names: Collection[str] = ()) -> Iterator[Arrays]:
        """Yields the outputs for each row of inputs, in order: the named ones, or else all."""
        run = functools.partial(self._run, names=list(names or self._names))
        batches = in_lists(rows, self._pictures_per_call, MAX_SECONDS_TO_GATHER)
        return itertools.chain.from_iterable(in_parallel(run, batches))

    def _run(self, rows: list[Any], names: list[str]) -> list[Arrays]:
        # A lone row goes through another kernel, which would round differently.
        is_lone_among_batches = len(rows) == 1 and self._pictures_per_call > 1
        batch = by_name(stacked(rows * 2 if is_lone_among_batches else rows))
        inputs = {name: np.asarray(array, np.float32) for name, array in batch.items()}
        outputs = dict(zip(names, self._session.run(names, inputs), strict=True))
        return list(unbatched(outputs))[: len(rows)]


def is_converted(identity: object, int8: bool) -> bool:
    """Returns whether the cache holds an undamaged ONNX copy of the model."""
    with contextlib.suppress(OSError):
        return is_intact(_cache_entry(identity, int8))
    return False


def convert(identity: object, model: "keras.Model", int8: bool) -> Engine | None:
    """Caches an ONNX copy of the model and returns its engine, or `None` if that fails."""
    try:
        make_room(4 * model.count_params())
        write = functools.partial(_write_checked_graph, model, int8=int8)
        return OnnxEngine(cached_folder(_cache_entry(identity, int8), write) / GRAPH)
    except Exception as error:  # The cache may be read-only, and a backbone hold any operator.
        log.info("TensorFlow runs this model, since it was not converted: %s.", first_line(error))
        return None


def _open_converted(identity: object, int8: bool) -> Engine | None:
    with contextlib.suppress(Exception):  # A copy that is missing or damaged is made again.
        if is_converted(identity, int8):
            return OnnxEngine(_cache_entry(identity, int8) / GRAPH)
    return None


def _cache_entry(identity: object, int8: bool) -> Path:
    return cache_entry("engines", VERSION, identity, int8)


def _write_checked_graph(model: "keras.Model", folder: Path, int8: bool) -> None:
    """Writes the model as ONNX, and raises `ValueError` if that answers a random input wrongly."""
    onnx_graph.save_onnx(model, folder / GRAPH, int8)
    rng = np.random.default_rng(0)
    row = {
        name: rng.uniform(0, 255, tensor.shape[1:]).astype(np.float32)
        for name, tensor in by_name(model.input).items()
    }
    [outputs] = OnnxEngine(folder / GRAPH)([row])
    if int8:  # Training checks it, on real pictures.
        return
    # The row goes in twice, since oneDNN can take 100 times as long over a lone picture.
    batch = stacked([row] * 2)
    for name, (expected, _) in model(batch.get("pixels", batch), training=False).items():
        if np.linalg.norm(outputs[name] - expected) > MAX_RELATIVE_ERROR * np.linalg.norm(expected):
            raise ValueError(f"its {name} differs")
