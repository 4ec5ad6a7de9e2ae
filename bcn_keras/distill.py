"""Trains a small, fast network to answer as a run does, and writes it as a run of its own.

python -m bcn_keras.distill --workdir=runs/photos --output=runs/small --unlabelled=season
"""

from bcn_keras.cli import command
from bcn_keras.jobs.options import DistillOptions

if __name__ == "__main__":
    command.run(command.on_run("distill"), DistillOptions, __doc__)
