"""Prints the flag reference: python -m bcn_keras.cli.reference > docs/flags.md"""

import importlib

from bcn_keras.analysis.settings import EvaluateSettings, ExplainSettings
from bcn_keras.audit.settings import AuditSettings
from bcn_keras.cli import flags
from bcn_keras.options import Options
from bcn_keras.serving.settings import ExportSettings, PredictSettings
from bcn_keras.training.settings import CompressSettings, TrainSettings

COMMANDS: dict[str, type[Options]] = {
    "check_data": AuditSettings,
    "train": TrainSettings,
    "evaluate": EvaluateSettings,
    "predict": PredictSettings,
    "explain": ExplainSettings,
    "compress": CompressSettings,
    "export": ExportSettings,
}
PREFACE = """# Flags

`python -m bcn_keras.cli.reference` makes this page from the code. Every command also takes
`--help` and `--flagfile=FILE`. A flag that is true or false is turned off as `--name=false`."""


def reference() -> str:
    parts, first_use = [PREFACE], dict[str, str]()
    for command, settings in COMMANDS.items():
        summary, _, *notes = str(importlib.import_module(f"bcn_keras.{command}").__doc__).split(
            "\n\n"
        )
        parts += [f"## {command}", summary, *map(str.strip, notes)]
        for title, fields in flags.groups(settings).items():
            if (owner := first_use.setdefault(title, command)) != command:
                parts.append(f"**{title}:** as for [{owner}](#{owner}).")
                continue
            rows = (f"| `--{field.name}` | {flags.describe(field)} |" for field in fields)
            parts.append("\n".join([f"| {title} | |", "|---|---|", *rows]))
    return "\n\n".join(parts)


if __name__ == "__main__":
    print(reference())
