"""Runs a command: parses its flags, sets up its log and signals, and reports its errors."""

import logging
import os
import signal
import sys
from collections.abc import Callable
from typing import Any

import bcn_keras
from bcn_keras.cli import flags
from bcn_keras.common.console import log
from bcn_keras.common.errors import UserError, as_user_errors
from bcn_keras.common.options import Options


def run(
    main: Callable[[dict[str, Any]], object], options: type[Options], summary: str | None
) -> None:
    """Calls `main` with the flags that were given. A user's mistake ends in one line."""
    if {"--help", "-h", "--helpshort", "--helpfull"} & set(sys.argv[1:]):
        print(flags.help_text(options, summary or ""))
        return
    # `bazel run` starts a program in its own tree, and says here where the user stood.
    os.chdir(os.environ.get("BUILD_WORKING_DIRECTORY", "."))
    try:
        given = flags.parse(options, sys.argv[1:])
        options.of(given)  # Refuses a bad value before the slow imports.
        _log_to_terminal()
        _stop_on_signals()
        os.environ["KERAS_BACKEND"] = "tensorflow"
        with as_user_errors():
            main(given)
    except UserError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        print("Stopped. Run the same command to finish.", file=sys.stderr)
        sys.exit(130)


def on_run(method: str) -> Callable[[dict[str, Any]], object]:
    """Makes a `main` that opens `--workdir` and calls the run's `method` with the other flags."""

    def main(given: dict[str, Any]) -> object:
        opened_run = bcn_keras.open_run(given.pop("workdir", ""))
        return getattr(opened_run, method)(**given)

    return main


def _stop_on_signals() -> None:
    signal.signal(signal.SIGTERM, _stop)
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # A background job ignores it.
        signal.signal(signal.SIGINT, _stop)


def _stop(*_: object) -> None:
    """Raises `KeyboardInterrupt`, but only for the first signal.

    An interrupted wait for the engines' threads would end in a crash.
    """
    signal.signal(signal.SIGTERM, lambda *_: None)  # `timeout` sends it twice.
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A second Ctrl-C ends it at once.
    raise KeyboardInterrupt


def _log_to_terminal() -> None:
    """Sends the package's warnings to the standard error, and its other messages to the output."""
    results = logging.StreamHandler(sys.stdout)
    warnings = logging.StreamHandler(sys.stderr)
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    results.addFilter(lambda record: record.levelno < logging.WARNING)
    warnings.setLevel(logging.WARNING)
    warnings.setFormatter(logging.Formatter("Warning: %(message)s"))
    log.handlers = [results, warnings]
    log.propagate = False
    log.setLevel(logging.INFO)
