"""Prints the flag reference: python -m bcn_keras.cli.reference > docs/flags.md"""

import importlib

from bcn_keras.cli import flags
from bcn_keras.options import Options
from bcn_keras.pipeline.settings import (
    AuditSettings,
    CacheSettings,
    CompressSettings,
    EvaluateSettings,
    ExplainSettings,
    ExportSettings,
    PredictSettings,
    ReviewSettings,
    ServeSettings,
)
from bcn_keras.recipe.settings import TrainSettings

COMMANDS: dict[str, type[Options]] = {
    "check_data": AuditSettings,
    "train": TrainSettings,
    "evaluate": EvaluateSettings,
    "predict": PredictSettings,
    "review": ReviewSettings,
    "explain": ExplainSettings,
    "compress": CompressSettings,
    "export": ExportSettings,
    "serve": ServeSettings,
    "cache": CacheSettings,
}
PREFACE = """# Flags

`python -m bcn_keras.cli.reference` makes this page from the code. Every command also takes
`--help` and `--flagfile=FILE`. A flag that is true or false is turned off as `--name=false`."""


def summary(command: str) -> list[str]:
    """The paragraphs of its docstring, less the example."""
    first, _, *notes = str(importlib.import_module(f"bcn_keras.{command}").__doc__).split("\n\n")
    return [first, *map(str.strip, notes)]


def reference() -> str:
    parts, first_use = [PREFACE], dict[str, str]()
    for command, settings in COMMANDS.items():
        parts += [f"## {command}", *summary(command)]
        for title, fields in flags.groups(settings).items():
            if (owner := first_use.setdefault(title, command)) != command:
                parts.append(f"**{title}:** as for [{owner}](#{owner}).")
                continue
            rows = (f"| `--{field.name}` | {flags.describe(field)} |" for field in fields)
            parts.append("\n".join([f"| {title} | |", "|---|---|", *rows]))
    return "\n\n".join(parts)


if __name__ == "__main__":
    print(reference())
