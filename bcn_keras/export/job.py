"""The `export` command's job: write the model, try it, and only then keep it."""

import importlib
import importlib.util
from pathlib import Path

import numpy as np

from bcn_keras.common.console import log
from bcn_keras.common.errors import UserError, first_line
from bcn_keras.common.files import as_json, atomic, write_json
from bcn_keras.common.outputs import claimed, replacing
from bcn_keras.export.options import ExportOptions
from bcn_keras.export.portable import FORMATS
from bcn_keras.export.saved_model import next_version, open_saved_model, write_saved_model
from bcn_keras.export.trial import try_out
from bcn_keras.export.verdicts import DESCRIPTION, description
from bcn_keras.images.framing import framed
from bcn_keras.runs.stored_run import StoredRun

FLAG = "export_dir"


def export_run(run: StoredRun, options: ExportOptions) -> Path:
    """Gives the folder that holds the export."""
    is_portable = options.format in FORMATS
    default = run.folder / (f"export_{options.format}" if is_portable else "export")
    folder = Path(options.export_dir or default).expanduser()
    if folder.is_file():
        raise UserError(f"--export_dir={folder} is a file. Give a folder.")
    if is_portable:
        _export_portable(run, folder, options)
    else:
        with atomic(folder := next_version(folder)) as draft:
            write_saved_model(run, draft, options.top_k)
            try_out(run, open_saved_model(run, draft), draft, options)
    metrics = run.metrics
    if metrics["num_images"]:
        log.info(
            "The run's own balanced accuracy is %.1f%%, on %s pictures (%s). Its report says more.",
            *(100 * metrics["balanced_accuracy"], f"{metrics['num_images']:,}", metrics["split"]),
        )
    log.info("Exported to %s", folder)
    return folder


def _export_portable(run: StoredRun, folder: Path, options: ExportOptions) -> None:
    file, write, opened, module, package = FORMATS[options.format]
    if not importlib.util.find_spec(module):
        raise UserError(f"--format={options.format} needs: pip install {package}")
    described = description(run)
    target = folder / file
    beside = folder / DESCRIPTION
    _require_room(target, described)
    with claimed(target, FLAG), replacing(target, beside, flag=FLAG), atomic(target) as draft:
        try:
            write(run, draft, options.int8)
            verdicts = opened(draft)
            verdicts(np.zeros((1, *run.model.input.shape[1:]), np.uint8))
        except (OSError, UserError):
            raise
        except Exception as error:  # A backbone from elsewhere may hold any operator.
            raise UserError(
                f"--format={options.format} cannot hold this model: {first_line(error)}. "
                "Use --format=saved_model."
            ) from None
        try_out(run, lambda x: verdicts(framed(x, run.pictures)[None]), draft, options)
        write_json(beside, described)


def _require_room(target: Path, described: dict[str, object]) -> None:
    """An export replaces an earlier one, but leaves no file beside a description of another."""
    beside = target.with_name(DESCRIPTION)
    others = [path for each in FORMATS.values() if (path := target.with_name(each.file)) != target]
    is_shared = beside.exists() and any(map(Path.exists, others))
    if is_shared and beside.read_text("utf-8", "replace") != as_json(described):
        raise UserError(f"{target.parent} holds another model's export. Give another --export_dir.")
