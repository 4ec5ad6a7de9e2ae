"""Writes a run's model as a SavedModel for TF Serving, with decoding and resizing inside.

python -m bcn_keras.export --workdir=runs/photos --export_dir=serving/photos
"""

from bcn_keras.cli import command
from bcn_keras.pipeline.settings import ExportSettings

if __name__ == "__main__":
    command.run(command.on_run("export"), ExportSettings, __doc__)
