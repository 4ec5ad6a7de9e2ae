"""Accurate, calibrated, servable classifiers from long-tailed photos."""

import importlib
from typing import Any

__version__ = "0.1.0"
__all__ = ["load_model", "predict_files"]

# Imported on first use, so that the layers work where TensorFlow is not installed.
_HOMES = {"load_model": "bcn_keras.runs.loading", "predict_files": "bcn_keras.serving.prediction"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'bcn_keras' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
