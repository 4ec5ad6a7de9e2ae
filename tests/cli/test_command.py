import signal

import pytest

from tests.helpers import python

STOPPED_TWICE = """
import signal
from bcn_keras.cli import command
from bcn_keras.training.recipe.options import PoolOptions

def main(_):
    try:
        signal.raise_signal(signal.{0})
    finally:
        signal.raise_signal(signal.{0})
        print("tidied up")

signal.signal(signal.SIGINT, signal.{1})
command.run(main, PoolOptions, "")
"""


@pytest.mark.parametrize(
    ("name", "inherited", "status", "output"),
    [
        ("SIGTERM", "default_int_handler", 130, "tidied up\n"),
        ("SIGINT", "default_int_handler", -signal.SIGINT, ""),
        ("SIGINT", "SIG_IGN", 0, "tidied up\n"),
    ],
    ids=["under timeout", "a second Ctrl-C", "in the background"],
)
def test_a_signal_that_comes_twice(name, inherited, status, output):
    result = python("-c", STOPPED_TWICE.format(name, inherited), check=False)
    assert (result.returncode, result.stdout) == (status, output)
    assert "Traceback" not in result.stderr
