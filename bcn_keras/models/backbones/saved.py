"""This package's own backbones, as a user's script or a run has saved them."""

import contextlib
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

import h5py
import keras

from bcn_keras.common.errors import UserError
from bcn_keras.models.backbones.transformer import resampled
from bcn_keras.models.backbones.weights import Weights

IN_ARCHIVE = "model.weights.h5"


def holds_trunk(weights: Weights) -> bool:
    """Whether it is a Keras file of such a backbone, or of any model around one."""
    if not weights.is_keras_file:
        return False
    with _opened(weights) as file:
        return bool(_trunks(file))


def fill_trunk(trunk: keras.Model, weights: Weights) -> None:
    """From the first backbone in the file, which may have had another input size."""
    with _opened(weights) as file, tempfile.TemporaryDirectory() as folder:
        with h5py.File(alone := Path(folder, IN_ARCHIVE), "w") as own:
            for name, part in file[min(_trunks(file), key=len)].items():
                file.copy(part, own, name)
            _fit_positions(own, trunk)
            values = _count(own)
        problem = f"--weights={weights.source} holds another backbone. Give its name as --backbone."
        if values != trunk.count_params():  # Keras would take a deeper one's first blocks.
            raise UserError(problem)
        try:
            trunk.load_weights(alone)
        except ValueError:
            raise UserError(problem) from None


@contextlib.contextmanager
def _opened(weights: Weights) -> Iterator[h5py.File]:
    path = Path(weights.source).expanduser()
    with tempfile.TemporaryDirectory() as folder:
        if path.suffix == ".keras":
            with zipfile.ZipFile(path) as archive:
                path = Path(archive.extract(IN_ARCHIVE, folder))
        with h5py.File(path) as file:
            yield file


def _nodes(file: h5py.File) -> list[h5py.Group | h5py.Dataset]:
    nodes: list[h5py.Group | h5py.Dataset] = []
    file.visititems(lambda _, node: nodes.append(node))
    return nodes


def _trunks(file: h5py.File) -> list[str]:
    """Keras keeps a layer's name on the group of its own variables."""
    return [node.parent.name for node in _nodes(file) if node.attrs.get("name") == "trunk"]


def _count(file: h5py.File) -> int:
    return sum(node.size for node in _nodes(file) if isinstance(node, h5py.Dataset))


def _fit_positions(file: h5py.File, trunk: keras.Model) -> None:
    """A transformer's position embedding is the one weight whose shape follows the input's."""
    place, own = (
        "layers/patch_embedding/vars/1",
        [w for w in trunk.weights if w.name == "positions"],
    )
    if own and place in file and len(stored := file[place][()]) != own[0].shape[0]:
        del file[place]
        file[place] = resampled(stored, own[0].shape[0])
