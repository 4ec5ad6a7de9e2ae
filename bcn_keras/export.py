"""Writes a run's model for TF Serving, ONNX Runtime or LiteRT, and tries it on its pictures.

python -m bcn_keras.export --workdir=runs/photos --export_dir=serving/photos
"""

from bcn_keras.cli import command
from bcn_keras.pipeline.settings import ExportSettings

if __name__ == "__main__":
    command.run(command.on_run("export"), ExportSettings, __doc__)
