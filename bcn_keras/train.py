"""Trains a classifier and writes a run folder.

    python -m bcn_keras.train --data=photos --workdir=runs/photos

The defaults below are those of --recipe=none. The automatic recipe replaces some of those that
you do not set, and the run's run.flags lists them.
"""

import bcn_keras
from bcn_keras.cli import command
from bcn_keras.training.recipe.options import TrainOptions

if __name__ == "__main__":
    command.run(lambda given: bcn_keras.fit(**given), TrainOptions, __doc__)
