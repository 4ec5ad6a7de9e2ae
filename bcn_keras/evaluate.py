"""Scores a run on labelled pictures, and writes metrics.json, predictions.csv and report.html.

python -m bcn_keras.evaluate --workdir=runs/photos --data=more_photos --output=evaluation
"""

from typing import Any

from bcn_keras.analysis.settings import EvaluateSettings
from bcn_keras.cli import command


def _main(given: dict[str, Any]) -> None:
    with command.loading_tensorflow():
        from bcn_keras.analysis.evaluation import evaluate
    evaluate(EvaluateSettings.from_values(given))


if __name__ == "__main__":
    command.run(_main, EvaluateSettings, __doc__)
