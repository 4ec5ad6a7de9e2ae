"""Draws where in each picture the model finds its answer.

python -m bcn_keras.explain --workdir=runs/photos --images=wren.jpg --output=maps
"""

from typing import Any

from bcn_keras.analysis.settings import ExplainSettings
from bcn_keras.cli import command


def _main(given: dict[str, Any]) -> None:
    with command.loading_tensorflow():
        from bcn_keras.analysis.explanation import explain
    explain(ExplainSettings.from_values(given))


if __name__ == "__main__":
    command.run(_main, ExplainSettings, __doc__)
