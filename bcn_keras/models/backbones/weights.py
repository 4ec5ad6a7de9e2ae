"""A checkpoint's files, in a folder or behind a handle, and the errors of loading them."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import safetensors
from huggingface_hub import errors as hub_errors

from bcn_keras.common.errors import UserError
from bcn_keras.common.hub import HUB, explain_failure, http_status

TENSORS_FILE = "model.safetensors"
HOW_TO_SUPPLY_WEIGHTS = (
    "You can download them on any machine and give --weights=PATH: the model's folder, or its "
    ".safetensors or .weights.h5 file. --weights=none trains from random weights."
)
HOW_TO_SUPPLY_AUTOMATIC_WEIGHTS = (
    "The model may be far less accurate without them, so the job has stopped. Run it again once "
    "they can be downloaded, or give a copy's folder as --second_backbone. To do without, give "
    "--recipe=quick."
)


class UnavailableError(UserError):
    """The error for weights that cannot be loaded.

    Attributes:
        problem: What went wrong, without the advice that follows it in the message.
    """

    def __init__(self, problem: str, advice: str = HOW_TO_SUPPLY_WEIGHTS) -> None:
        super().__init__(f"{problem} {advice}")
        self.problem = problem

    def for_automatic_choice(self) -> "UnavailableError":
        """Returns the error with advice for weights that the recipe chose, and not the user."""
        return UnavailableError(self.problem, HOW_TO_SUPPLY_AUTOMATIC_WEIGHTS)


@dataclasses.dataclass(frozen=True)
class Weights:
    """The place of a checkpoint's files.

    Attributes:
        source: A folder, a handle or one file.
        revision: The commit on Hugging Face's hub, if one is pinned.
        is_random: Whether only the config is read, and the weights start at random.
        megabytes: The size of the download, if it is known.
    """

    source: str
    revision: str | None = None
    is_random: bool = False
    megabytes: int | None = None

    @property
    def is_remote(self) -> bool:
        """True if `source` is no file or folder on this machine."""
        return not Path(self.source).expanduser().exists()

    def megabytes_to_download(self) -> int | None:
        """Returns the size still to download: 0 if none is needed, `None` if it is unknown."""
        repository = self.source.removeprefix(HUB)
        if self.is_random or not self.is_remote:
            return 0
        if not self.source.startswith(HUB):
            return None
        if huggingface_hub.try_to_load_from_cache(repository, TENSORS_FILE, revision=self.revision):
            return 0
        return self.megabytes

    @property
    def is_keras_file(self) -> bool:
        """True if the weights are to be read from a file that Keras saved."""
        return not self.is_random and self.source.endswith((".h5", ".keras"))

    def find(self, name: str) -> Path | None:
        """Returns the checkpoint's file of that name, downloaded if need be, or `None`.

        A `source` that is one file stands for any name with the same suffix.
        """
        path = Path(self.source).expanduser()
        if path.is_file():
            return path if path.suffix == Path(name).suffix else None
        if path.is_dir():
            return path / name if (path / name).is_file() else None
        try:
            if self.source.startswith(HUB):
                repository = self.source.removeprefix(HUB)
                return Path(
                    huggingface_hub.hf_hub_download(repository, name, revision=self.revision)
                )
            # KerasHub has no public way to ask a preset for one file.
            from keras_hub.src.utils.preset_utils import BUILTIN_PRESETS, get_file

            if "://" in self.source or self.source in BUILTIN_PRESETS:
                return Path(get_file(self.source, name))
        except (FileNotFoundError, hub_errors.EntryNotFoundError) as error:
            # Without a network the hub says "not found" too, of a file that may well exist.
            if isinstance(error, hub_errors.LocalEntryNotFoundError) and http_status(error) != 404:
                raise
            return None
        raise FileNotFoundError("no such file or folder")

    def read_json(self, name: str) -> dict[str, Any]:
        """Reads one of the checkpoint's JSON files. A missing one gives an empty dict."""
        path = self.find(name)
        return json.loads(path.read_text(encoding="utf-8")) if path else {}

    def require(self, name: str) -> Path:
        """Returns the file that `find` does, and raises `ValueError` if there is none."""
        path = self.find(name)
        if not path:
            raise ValueError(f"there is no {name}")
        return path

    def tensors(self) -> Any:
        """Opens the safetensors file, for use in a `with` statement."""
        return safetensors.safe_open(self.require(TENSORS_FILE), "np")

    def read_tensors(self, prefix: str = "") -> dict[str, np.ndarray]:
        """Reads the tensors whose names start with `prefix`, and takes it off their names.

        The kernels of convolutions are transposed from PyTorch's layout to Keras's.
        """
        with self.tensors() as file:
            names = [name for name in list(file.keys()) if name.startswith(prefix)]
            tensors = {name.removeprefix(prefix): file.get_tensor(name) for name in names}
        return {
            name: tensor.transpose(2, 3, 1, 0) if tensor.ndim == 4 else tensor
            for name, tensor in tensors.items()
        }

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Turns any failure but a `UserError` into an `UnavailableError` that says why."""
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # Hubs, networks and file formats each fail in their own ways.
            problem = (
                f"The weights could not be loaded from {self.source}: {explain_failure(error)}."
            )
            raise UnavailableError(problem) from None
