"""The files that go beside an exported model: its card, a client, and any Dockerfile."""

import importlib.resources
import re
from pathlib import Path

from bcn_keras.common.console import log
from bcn_keras.common.files import write_text
from bcn_keras.common.outputs import is_unedited_output, replacing
from bcn_keras.export import clients
from bcn_keras.export.card import HUB_HEADER, model_card
from bcn_keras.runs.archive import ARCHIVE, CARD
from bcn_keras.runs.stored_run import StoredRun

CLIENT = "client.py"
DOCKERFILE = """\
# For an NVIDIA GPU, build with --build-arg TAG=2.21.0-gpu, and run with --gpus all.
ARG TAG=2.21.0
FROM tensorflow/serving:$TAG
COPY . /models/{name}/1
ENV MODEL_NAME={name}
"""
SAVED_MODEL_USAGE = """\
This folder is a SavedModel. To serve it with TF Serving, and to ask it about a photo:

```sh
docker build -t {name} .
docker run --rm -p 8501:8501 {name}
python client.py --url=http://localhost:8501/v1/models/{name} photo.jpg
```

Without `--url`, the client loads the model itself, after `pip install tensorflow`."""
PORTABLE_USAGE = """\
```sh
pip install numpy pillow onnxruntime   # For model.tflite: ai-edge-litert in place of onnxruntime
python client.py photo.jpg
```

The scores depend on how a photo is resized, so prepare it as the client does."""
ARCHIVE_USAGE = f"""\
With bcn_keras installed, give the archive, or its handle `hf://owner/name`, as `--workdir`:

```sh
python -m bcn_keras.predict --workdir={ARCHIVE} --images=photos
```

The archive holds no picture and no path. It has a hash of each training picture, by which
`evaluate` leaves those out."""


def saved_model_files(run: StoredRun) -> dict[str, str]:
    """Returns the text of each file that goes into a SavedModel's folder."""
    # Docker takes few characters in a name.
    name = "-".join(re.findall("[a-z0-9]+", run.name.lower())) or "model"
    return {
        CARD: model_card(run, SAVED_MODEL_USAGE.format(name=name)),
        CLIENT: _client("saved_model"),
        "Dockerfile": DOCKERFILE.format(name=name),
    }


def portable_files(run: StoredRun) -> dict[str, str]:
    """Returns the text of each file that goes beside an ONNX or a LiteRT file."""
    return {CARD: model_card(run, PORTABLE_USAGE), CLIENT: _client("portable")}


def archive_card(run: StoredRun) -> str:
    """Returns the card of a run's archive, which is also its page on the hub."""
    return HUB_HEADER + model_card(run, ARCHIVE_USAGE)


def write_unless_edited(folder: Path, files: dict[str, str]) -> None:
    """Writes each of the `files`, but leaves one that the user has made or changed."""
    for name, text in files.items():
        path = folder / name
        if path.exists() and not (path.is_file() and is_unedited_output(path)):
            log.warning("%s is yours, so it stays. It may not fit this export.", path)
            continue
        with replacing(path):
            write_text(path, text)


def _client(name: str) -> str:
    return (importlib.resources.files(clients) / f"{name}.py").read_text(encoding="utf-8")
