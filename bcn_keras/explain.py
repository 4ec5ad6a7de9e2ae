"""Draws where in each picture the model finds its answer.

python -m bcn_keras.explain --workdir=runs/photos --images=wren.jpg --output=maps
"""

from bcn_keras.cli import command
from bcn_keras.reports.options import ExplainOptions

if __name__ == "__main__":
    command.run(command.on_run("explain"), ExplainOptions, __doc__)
