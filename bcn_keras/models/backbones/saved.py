"""Loading of this package's own backbones from a Keras file that a script or a run saved."""

import contextlib
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

import h5py
import keras

from bcn_keras.common.errors import UserError
from bcn_keras.models.backbones.transformer import resample_positions
from bcn_keras.models.backbones.weights import Weights

WEIGHTS_IN_ARCHIVE = "model.weights.h5"


def holds_trunk(weights: Weights) -> bool:
    """Returns whether `weights` is a Keras file of such a backbone, or of a model around one."""
    if not weights.is_keras_file:
        return False
    with _open_weights(weights) as file:
        return bool(_trunk_paths(file))


def fill_trunk(trunk: keras.Model, weights: Weights) -> None:
    """Loads the file's first backbone into `trunk`. It may have had another input size.

    Raises:
        UserError: If the file holds another architecture.
    """
    with _open_weights(weights) as file, tempfile.TemporaryDirectory() as folder:
        trunk_path = Path(folder, WEIGHTS_IN_ARCHIVE)
        with h5py.File(trunk_path, "w") as trunk_file:
            for name, part in file[min(_trunk_paths(file), key=len)].items():
                file.copy(part, trunk_file, name)
            _fit_positions(trunk_file, trunk)
            num_values = _count_values(trunk_file)
        problem = f"--weights={weights.source} holds another backbone. Give its name as --backbone."
        if num_values != trunk.count_params():  # Keras would take a deeper one's first blocks.
            raise UserError(problem)
        try:
            trunk.load_weights(trunk_path)
        except ValueError:
            raise UserError(problem) from None


@contextlib.contextmanager
def _open_weights(weights: Weights) -> Iterator[h5py.File]:
    """Opens an HDF5 file of weights, or the one inside a `.keras` archive."""
    path = Path(weights.source).expanduser()
    with tempfile.TemporaryDirectory() as folder:
        if path.suffix == ".keras":
            with zipfile.ZipFile(path) as archive:
                path = Path(archive.extract(WEIGHTS_IN_ARCHIVE, folder))
        with h5py.File(path) as file:
            yield file


def _all_nodes(file: h5py.File) -> list[h5py.Group | h5py.Dataset]:
    nodes: list[h5py.Group | h5py.Dataset] = []
    file.visititems(lambda _, node: nodes.append(node))
    return nodes


def _trunk_paths(file: h5py.File) -> list[str]:
    """Returns the path in the file of every model that is named `trunk`.

    Keras keeps a layer's name on the group of its variables, which is a child of the layer's.
    """
    return [node.parent.name for node in _all_nodes(file) if node.attrs.get("name") == "trunk"]


def _count_values(file: h5py.File) -> int:
    return sum(node.size for node in _all_nodes(file) if isinstance(node, h5py.Dataset))


def _fit_positions(file: h5py.File, trunk: keras.Model) -> None:
    """Resamples a transformer's position embedding in `file` to the input size of `trunk`.

    It is the one weight whose shape follows the input's.
    """
    path = "layers/patch_embedding/vars/1"
    embeddings = [weight for weight in trunk.weights if weight.name == "positions"]
    if not embeddings or path not in file:
        return
    stored = file[path][()]
    num_patches = embeddings[0].shape[0]
    if len(stored) != num_patches:
        del file[path]
        file[path] = resample_positions(stored, num_patches)
