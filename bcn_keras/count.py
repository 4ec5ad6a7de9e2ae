"""Counts the pictures of each class, and with an audit says how far off that may be.

python -m bcn_keras.count --workdir=runs/photos --images=season --audited=audit.csv --by=folder
"""

from bcn_keras.audit.options import CountOptions
from bcn_keras.cli import command

if __name__ == "__main__":
    command.run(command.on_run("count"), CountOptions, __doc__)
