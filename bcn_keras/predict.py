"""Labels new pictures, and writes a CSV file as it goes.

python -m bcn_keras.predict --workdir=runs/photos --images=new_photos --output=labels.csv
"""

from bcn_keras.cli import command
from bcn_keras.season.options import PredictOptions

if __name__ == "__main__":
    command.run(command.on_run("write_predictions"), PredictOptions, __doc__)
