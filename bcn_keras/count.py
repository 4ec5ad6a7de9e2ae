"""Counts the pictures of each class, and with an audit says how far off that may be.

python -m bcn_keras.count --workdir=runs/photos --images=season --audited=audit.csv --by=folder
"""

from bcn_keras.cli import command
from bcn_keras.season.options import CountOptions

if __name__ == "__main__":
    command.run(command.on_run("count"), CountOptions, __doc__)
