"""`--init_from`: a new run that starts from an old one's weights, with any classes added."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from bcn_keras.console import log
from bcn_keras.errors import UserError
from bcn_keras.models.classifier import Classifier
from bcn_keras.models.settings import ModelSettings
from bcn_keras.runs.loading import Run
from bcn_keras.runs.record import RunRecord

FIXED = ("backbone", "mirror", "image_size")  # They are part of the old backbone's graph.
CLASS_AXES = {"kernel": 1, "factors": 0, "bias": 0}


def with_inherited_flags(given: dict[str, Any]) -> dict[str, Any]:
    """The old run's model flags, wherever the user set no other."""
    if not given.get("init_from"):
        return given
    if given.get("weights"):
        raise UserError("--init_from and --weights both name the starting weights. Give one.")
    old = RunRecord.read(Path(given["init_from"]).expanduser(), flag="init_from").flags
    for name in FIXED:
        if given.get(name, old[name]) != old[name]:
            raise UserError(f"--init_from needs the old run's --{name}={old[name]}. Leave it out.")
    names = [field.name for field in dataclasses.fields(ModelSettings)]
    inherited = {*names, "image_size", "crop_fraction"} - {"weights"}
    return {name: value for name, value in old.items() if name in inherited} | given


def carry_over(old: Run, new: Classifier, class_names: tuple[str, ...]) -> bool:
    """Copies the head, class by class. Gives False instead if it is of another kind."""
    source = Classifier.from_model(old.model)
    if _layout(source) != _layout(new):
        log.info("The head differs from that of --init_from, so it starts afresh.")
        return False
    new.pooling.set_weights(source.pooling.get_weights())
    _, rows, old_rows = np.intersect1d(class_names, old.record.class_names, return_indices=True)
    for before, after in zip(_class_weights(source), _class_weights(new), strict=True):
        values = before.numpy()
        if (axis := CLASS_AXES.get(after.name)) is not None:
            known, values = values, np.array(after.numpy())
            values.swapaxes(0, axis)[rows] = known.swapaxes(0, axis)[old_rows]
        after.assign(values)
    log.info(
        "%d classes keep their weights, and %d are new.", len(rows), len(class_names) - len(rows)
    )
    return True


def _class_weights(classifier: Classifier) -> list[Any]:
    """The corrections in `affine` belong to the old run's class counts, and stay behind."""
    return [
        w for layer in classifier.scorer.layers if layer.name != "affine" for w in layer.weights
    ]


def _layout(classifier: Classifier) -> list[object]:
    """The head's layers, and its weights' shapes less the number of classes."""
    shapes = [
        [size for axis, size in enumerate(w.shape) if axis != CLASS_AXES.get(w.name)]
        for w in _class_weights(classifier)
    ]
    layers = classifier.pooling.layers + classifier.scorer.layers
    kinds = [(type(layer), layer.name, getattr(layer, "root", None)) for layer in layers]
    return [
        list(classifier.pooling.input),
        kinds,
        shapes,
        [tuple(w.shape) for w in classifier.pooling.weights],
    ]
