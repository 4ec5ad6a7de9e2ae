"""Prints the flag reference: python -m bcn_keras.cli.reference > docs/flags.md"""

import importlib

from bcn_keras.checks.options import CheckOptions
from bcn_keras.cli import flags
from bcn_keras.common.cache import CacheOptions
from bcn_keras.common.options import Options
from bcn_keras.export.options import ExportOptions
from bcn_keras.jobs.options import CompressOptions, DistillOptions
from bcn_keras.reports.options import EvaluateOptions, ExplainOptions
from bcn_keras.season.options import CountOptions, PredictOptions, ReviewOptions
from bcn_keras.server.options import ServeOptions
from bcn_keras.training.recipe.options import TrainOptions

COMMANDS: dict[str, type[Options]] = {
    "check_data": CheckOptions,
    "train": TrainOptions,
    "evaluate": EvaluateOptions,
    "predict": PredictOptions,
    "review": ReviewOptions,
    "count": CountOptions,
    "explain": ExplainOptions,
    "distill": DistillOptions,
    "compress": CompressOptions,
    "export": ExportOptions,
    "serve": ServeOptions,
    "cache": CacheOptions,
}
PREFACE = """# Flags

`python -m bcn_keras.cli.reference` makes this page from the code. Every command also takes
`--help` and `--flagfile=FILE`. A flag that is true or false is turned off as `--name=false`."""


def summary(command: str) -> list[str]:
    """Returns the paragraphs of a command's docstring, less the example."""
    docstring = str(importlib.import_module(f"bcn_keras.{command}").__doc__)
    first, _example, *notes = docstring.split("\n\n")
    return [first, *map(str.strip, notes)]


def reference() -> str:
    """Returns the page in Markdown. Flags that commands share are listed under the first."""
    parts = [PREFACE]
    first_command_with: dict[str, str] = {}
    for command, options in COMMANDS.items():
        parts += [f"## {command}", *summary(command)]
        for title, group in flags.by_title(options).items():
            owner = first_command_with.setdefault(title, command)
            if owner != command:
                parts.append(f"**{title}:** as for [{owner}](#{owner}).")
                continue
            rows = (f"| `--{flag.name}` | {flags.describe_flag(flag)} |" for flag in group)
            parts.append("\n".join([f"| {title} | |", "|---|---|", *rows]))
    return "\n\n".join(parts)


if __name__ == "__main__":
    print(reference())
