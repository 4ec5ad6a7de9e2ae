"""Other libraries' backbones as plain graphs, which open without those libraries' classes."""

import tempfile
from collections import Counter
from pathlib import Path

import keras
import numpy as np


def as_trunk(model: keras.Model) -> keras.Model:
    """The same layers, without VGG's last pooling, and with a CNN's earlier map.

    That is the last tensor at a larger size than the output's, or of a residual network the last
    such one that a shortcut reads. The libraries declare no such output alike for all families,
    and stored runs depend on this choice.
    """
    pools = isinstance(model.layers[-1], keras.layers.MaxPooling2D)
    last = model.layers[-1].input if pools else model.outputs[0]
    trunk = keras.Model(model.inputs[0], last, name="trunk")
    if len(last.shape) != 4:
        return trunk
    tensors = [x for layer in trunk.operations[1:] for x in keras.tree.flatten(layer.input)]
    uses = Counter(map(id, tensors))
    larger = [x for x in tensors if len(x.shape) == 4 and x.shape[1] > last.shape[1]] or [last]
    forks = [x for x in larger if uses[id(x)] > 1]
    return keras.Model(trunk.inputs[0], [last, (forks or larger)[-1]], name="trunk")


def require_storable(trunk: keras.Model) -> None:
    """Raises unless it gives a map or tokens, and the same ones after being saved and loaded."""
    if len(trunk.outputs[0].shape) not in (3, 4):
        raise ValueError("it gives no map")
    with tempfile.TemporaryDirectory() as folder:
        trunk.save(file := Path(folder, "trunk.keras"))
        loaded = keras.saving.load_model(file, safe_mode=True)
    picture = np.random.default_rng(0).normal(size=(1, *trunk.inputs[0].shape[1:]))
    before, after = (keras.tree.flatten(model(picture))[0] for model in (trunk, loaded))
    if not np.allclose(before, after, atol=1e-4):
        raise ValueError("its features change when it is saved")
