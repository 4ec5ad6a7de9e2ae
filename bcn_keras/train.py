"""Trains a classifier and writes a run folder.

    python -m bcn_keras.train --data=photos --workdir=runs/photos

The defaults below are those of --recipe=none. The automatic recipe replaces some of those that
you do not set, and prints which.
"""

from typing import Any

from bcn_keras.cli import command
from bcn_keras.training.settings import TrainSettings


def _main(given: dict[str, Any]) -> None:
    with command.loading_tensorflow():
        from bcn_keras.training.job import train
    train(given)


if __name__ == "__main__":
    command.run(_main, TrainSettings, __doc__)
