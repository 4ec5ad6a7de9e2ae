"""Loading TensorFlow quietly."""

import contextlib
import gc
import logging
import os
import tempfile
from collections.abc import Iterator

ENVIRONMENT = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "TF_ENABLE_ONEDNN_OPTS": "1",  # Off by default on AMD, where it is a third faster too.
    "NO_GCE_CHECK": "true",  # Keeps TFDS from asking whether it runs on Google Cloud.
    "HF_HUB_VERBOSITY": "error",
}


@contextlib.contextmanager
def loading_tensorflow() -> Iterator[None]:
    """Imports made inside get this package's defaults, and print nothing unless they fail."""
    for name, value in ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    # TensorFlow's first lines come from C++, before it reads any setting for its logs.
    with tempfile.TemporaryFile() as noise, os.fdopen(os.dup(2), "wb") as terminal:
        os.dup2(noise.fileno(), 2)
        gc.disable()  # The imports make objects that last, so collecting only costs time.
        try:
            yield
        finally:
            gc.freeze()
            gc.enable()
            os.dup2(terminal.fileno(), 2)
    for name in ("tensorflow", "absl"):
        logging.getLogger(name).setLevel(logging.ERROR)
