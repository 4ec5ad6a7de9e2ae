"""The `export` command."""

from bcn_keras import export
from bcn_keras.cli import command
from bcn_keras.export.options import ExportOptions

if __name__ == "__main__":
    command.run(command.on_run("export"), ExportOptions, export.__doc__)
