"""Labels new pictures, and writes a CSV file as it goes.

python -m bcn_keras.predict --workdir=runs/photos --images=new_photos --output=labels.csv
"""

from typing import Any

from bcn_keras.cli import command
from bcn_keras.serving.settings import PredictSettings


def _main(given: dict[str, Any]) -> None:
    with command.loading_tensorflow():
        from bcn_keras.serving.prediction import predict
    predict(PredictSettings.from_values(given))


if __name__ == "__main__":
    command.run(_main, PredictSettings, __doc__)
