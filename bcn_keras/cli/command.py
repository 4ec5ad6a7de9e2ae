"""Runs a command."""

import contextlib
import gc
import logging
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

from bcn_keras.cli import flags
from bcn_keras.console import log
from bcn_keras.errors import UserError, first_line
from bcn_keras.options import Options

ENVIRONMENT = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "TF_ENABLE_ONEDNN_OPTS": "1",  # Off by default on AMD, where it is a third faster too.
    "NO_GCE_CHECK": "true",  # Keeps TFDS from asking whether it runs on Google Cloud.
    "HF_HUB_VERBOSITY": "error",
}


def run(
    main: Callable[[dict[str, Any]], None], settings: type[Options], summary: str | None
) -> None:
    """Calls `main` with the flags that were given. A user's mistake ends in one line."""
    if {"--help", "-h", "--helpshort", "--helpfull"} & set(sys.argv[1:]):
        print(flags.help_text(settings, summary or ""))
        return
    # `bazel run` starts a program in its own tree, and says here where the user stood.
    os.chdir(os.environ.get("BUILD_WORKING_DIRECTORY", "."))
    try:
        given = flags.parse(settings, sys.argv[1:])
        settings.from_values(given)  # Refuses a bad value before the slow imports.
        _log_to_terminal()
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # Stops as cleanly as Ctrl-C.
        main(given)
    except UserError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        sys.exit(f"Error: {where}{error.strerror or first_line(error)}.")
    except KeyboardInterrupt:
        print("Stopped. Run the same command to finish.", file=sys.stderr)
        sys.exit(130)


@contextlib.contextmanager
def loading_tensorflow() -> Iterator[None]:
    """Imports made inside get this package's defaults, and print nothing unless they fail."""
    for name, value in ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    os.environ["KERAS_BACKEND"] = "tensorflow"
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


def _log_to_terminal() -> None:
    results, warnings = logging.StreamHandler(sys.stdout), logging.StreamHandler(sys.stderr)
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    results.addFilter(lambda record: record.levelno < logging.WARNING)
    warnings.setLevel(logging.WARNING)
    warnings.setFormatter(logging.Formatter("Warning: %(message)s"))
    log.handlers, log.propagate = [results, warnings], False
    log.setLevel(logging.INFO)
