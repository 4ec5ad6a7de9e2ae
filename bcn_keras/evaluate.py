"""Scores a run on labelled pictures, and writes metrics.json, predictions.csv and report.html.

python -m bcn_keras.evaluate --workdir=runs/photos --data=more_photos --output=evaluation
"""

import bcn_keras
from bcn_keras.cli import command
from bcn_keras.reports.options import EvaluateOptions

if __name__ == "__main__":
    command.run(lambda given: bcn_keras.evaluate_run(**given), EvaluateOptions, __doc__)
