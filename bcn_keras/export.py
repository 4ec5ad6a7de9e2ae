"""Writes a run's model as a SavedModel for TF Serving, with decoding and resizing inside.

python -m bcn_keras.export --workdir=runs/photos --export_dir=serving/photos
"""

from pathlib import Path
from typing import Any

from bcn_keras.cli import command
from bcn_keras.console import log
from bcn_keras.serving.settings import ExportSettings


def _main(given: dict[str, Any]) -> None:
    with command.loading_tensorflow():
        from bcn_keras.runs.loading import Run
        from bcn_keras.serving.saved_model import export
    settings = ExportSettings(**given)
    export_dir = Path(settings.export_dir or Path(settings.workdir, "export")).expanduser()
    log.info("Exported to %s", export(Run.open(settings.workdir), export_dir, settings.top_k))


if __name__ == "__main__":
    command.run(_main, ExportSettings, __doc__)
