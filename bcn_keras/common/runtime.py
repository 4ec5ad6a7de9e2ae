"""Loads TensorFlow quietly, and only for the jobs that need it."""

import contextlib
import functools
import gc
import importlib
import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

from bcn_keras.common.console import log
from bcn_keras.common.errors import UserError
from bcn_keras.common.hardware import cores, nvidia_gpus

ENVIRONMENT = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "TF_ENABLE_ONEDNN_OPTS": "1",  # Off by default on AMD, where it is a third faster too.
    "NO_GCE_CHECK": "true",  # Keeps TFDS from asking whether it runs on Google Cloud.
    "HF_HUB_VERBOSITY": "error",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",  # Or it takes all of every GPU's memory at once.
    "ORT_DISABLE_TELEMETRY": "1",  # Or ONNX Runtime reports its use to Microsoft.
}


def set_environment() -> None:
    """Sets this package's defaults for the libraries' variables, unless the user has set them."""
    # TensorFlow would start a thread for each of the host's cores, whatever a container's quota.
    for name, value in (ENVIRONMENT | {"TF_NUM_INTRAOP_THREADS": str(cores())}).items():
        os.environ.setdefault(name, value)


@functools.cache
def load_tensorflow() -> None:
    """Loads TensorFlow once. Call it before importing a module that imports Keras or TensorFlow.

    It warns if there is a GPU that TensorFlow cannot use.

    Raises:
        UserError: If Keras has another back end.
    """
    with loading_tensorflow():
        import keras
        import tensorflow as tf

        visible_gpus = tf.config.list_physical_devices("GPU")
    if keras.backend.backend() != "tensorflow":
        raise UserError(
            "Only the layers and losses run on any back end. Set KERAS_BACKEND=tensorflow."
        )
    if not visible_gpus and nvidia_gpus():
        install = f'pip install "tensorflow[and-cuda]=={tf.__version__}"'
        if sys.platform == "win32":
            advice = f"On Windows it has one only inside WSL 2. Install there, and run: {install}"
        else:
            advice = f"Install its CUDA libraries: {install}"
        log.warning(
            "This machine has a GPU (%s), but TensorFlow cannot use it, so the CPU works. %s",
            nvidia_gpus()[0],
            advice,
        )


@contextlib.contextmanager
def loading_tensorflow() -> Iterator[None]:
    """Gives the imports in the block this package's defaults, and hides what they print."""
    set_environment()
    gc.disable()  # The imports make objects that last, so collecting only costs time.
    try:
        with silenced_stderr():
            yield
    finally:
        gc.freeze()
        gc.enable()
    for name in ("tensorflow", "absl"):
        logging.getLogger(name).setLevel(logging.ERROR)


@contextlib.contextmanager
def silenced_stderr() -> Iterator[None]:
    """Drops the standard error, for lines from C++ that no setting turns off."""
    with tempfile.TemporaryFile() as noise, os.fdopen(os.dup(2), "wb") as terminal:
        os.dup2(noise.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(terminal.fileno(), 2)


@contextlib.contextmanager
def in_float32() -> Iterator[None]:
    """Makes the layers built in the block compute in float32, whatever the user's dtype policy."""
    keras = sys.modules.get("keras")
    if keras is None:
        yield
        return
    policy = keras.config.dtype_policy()
    keras.config.set_dtype_policy("float32")
    try:
        yield
    finally:
        keras.config.set_dtype_policy(policy)


class Deferred:
    """A module that is imported, with TensorFlow, on first use. So `--help` need not wait."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        load_tensorflow()
        return getattr(importlib.import_module(self._name), attribute)


def has_gpu() -> bool:
    """Returns whether TensorFlow has a GPU. It is not loaded just to find that there is none."""
    if not (sys.modules.get("tensorflow") or nvidia_gpus()):
        return False
    return bool(Deferred("tensorflow").config.list_logical_devices("GPU"))
