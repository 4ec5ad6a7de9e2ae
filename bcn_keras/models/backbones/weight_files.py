"""Weights as timm and transformers publish them: `config.json` beside `model.safetensors`."""

import json
import math
from pathlib import Path
from typing import Any

import keras
import numpy as np
import safetensors

from bcn_keras.models.backbones.trunk import Trunk

TENSORS = "model.safetensors"


def find_file(source: str, name: str) -> Path | None:
    """The file of that name in a folder or behind a handle, downloaded if need be."""
    # KerasHub has no public way to ask a preset for one file.
    from keras_hub.src.utils.preset_utils import get_file

    if Path(source).is_file():
        return Path(source) if Path(source).suffix == Path(name).suffix else None
    try:
        return Path(get_file(source, name))
    except FileNotFoundError:
        return None


def read_json(source: str, name: str) -> dict[str, Any]:
    path = find_file(source, name)
    return json.loads(path.read_text(encoding="utf-8")) if path else {}


def read_tensors(source: str, prefix: str = "") -> dict[str, np.ndarray]:
    """The tensors whose names start with `prefix`, with kernels in Keras's layout."""
    path = find_file(source, TENSORS)
    if path is None:
        return {}
    with safetensors.safe_open(path, "np") as file:
        names = [name for name in list(file.keys()) if name.startswith(prefix)]
        tensors = {name: file.get_tensor(name) for name in names}
    return {name: t.transpose(2, 3, 1, 0) if t.ndim == 4 else t for name, t in tensors.items()}


def check_depth(model: keras.Model, source: str) -> None:
    """Refuses a deeper network's file, of which a loader would quietly take the first blocks."""
    path = find_file(source, TENSORS)
    if path is None:
        return
    with safetensors.safe_open(path, "np") as file:
        names = [name for name in list(file.keys()) if not name.startswith("pre_logits")]
        shapes = [file.get_slice(name).get_shape() for name in names]
    theirs = sum(math.prod(shape) for shape in shapes if len(shape) == 4)
    if theirs != sum(math.prod(w.shape) for w in model.weights if len(w.shape) == 4):
        raise ValueError("they belong to another architecture")


def with_normalization(model: keras.Model, source: str) -> Trunk:
    """Takes the mean and deviation published with the weights, or else ImageNet's."""
    config = read_json(source, "config.json")
    if "mean" in (timm := config.get("pretrained_cfg", {})):
        return Trunk.standardizing(model, timm["mean"], timm["std"])
    if "registered_name" in config and (converter := read_json(source, "image_converter.json")):
        options = converter["config"]
        return Trunk(model, options.get("scale") or 1.0, options.get("offset") or 0.0)
    if "model_type" in config and "image_mean" in (
        processor := read_json(source, "preprocessor_config.json")
    ):
        return Trunk.standardizing(model, processor["image_mean"], processor["image_std"])
    return Trunk.standardizing(model)
