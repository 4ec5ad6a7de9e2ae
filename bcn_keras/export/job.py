"""The `export` command's job: write the model, try it, and only then keep it."""

import importlib
import importlib.util
from pathlib import Path

import numpy as np

from bcn_keras.common.console import log
from bcn_keras.common.errors import UserError, first_line
from bcn_keras.common.files import as_json, atomic, write_json, write_text
from bcn_keras.common.outputs import claimed, replacing
from bcn_keras.export import companions
from bcn_keras.export.options import ExportOptions
from bcn_keras.export.portable import FORMATS
from bcn_keras.export.saved_model import next_version, open_saved_model, write_saved_model
from bcn_keras.export.trial import check_export
from bcn_keras.export.verdicts import DESCRIPTION_FILE, describe_export
from bcn_keras.images.framing import framed
from bcn_keras.runs import archive
from bcn_keras.runs.stored_run import StoredRun

FOLDER_FLAG = "export_dir"


def export_run(run: StoredRun, options: ExportOptions) -> Path:
    """Exports a run's model, checks the export, and returns its folder or its archive."""
    default = "export" if options.format == "saved_model" else f"export_{options.format}"
    target = Path(options.export_dir or run.output_folder / default).expanduser()
    if options.format == "run":
        target = _export_archive(run, target)
    elif target.is_file():
        raise UserError(f"--export_dir={target} is a file. Give a folder.")
    elif options.format in FORMATS:
        _export_portable(run, target, options)
    else:
        target = _export_saved_model(run, target, options)
    metrics = run.metrics
    if metrics["num_images"]:
        log.info(
            "The run's own balanced accuracy is %.1f%%, on %s pictures (%s). Its card says more.",
            100 * metrics["balanced_accuracy"],
            f"{metrics['num_images']:,}",
            metrics["split"],
        )
    log.info("Exported to %s", target)
    return target


def _export_archive(run: StoredRun, target: Path) -> Path:
    """Writes the run as the .zip file `target`, or into that folder with its card beside it."""
    is_folder = not archive.is_archive(str(target))
    if is_folder and target.is_file():
        raise UserError(f"--export_dir={target} is a file. Give a folder, or a name with .zip.")
    file = target / archive.ARCHIVE if is_folder else target
    card = companions.archive_card(run)
    with claimed(file, FOLDER_FLAG), replacing(file, flag=FOLDER_FLAG), atomic(file) as draft:
        archive.write(draft, run.folder, run.record, run.dataset(), card)
        archive.check(draft)
    if is_folder:
        companions.write_unless_edited(target, {archive.CARD: card})
    return file


def _export_saved_model(run: StoredRun, export_dir: Path, options: ExportOptions) -> Path:
    """Writes a SavedModel as the next version in `export_dir`, and returns that folder."""
    folder = next_version(export_dir)
    with atomic(folder) as draft:
        write_saved_model(run, draft, options.top_k)
        check_export(run, open_saved_model(run, draft), draft, options)
        for name, text in companions.saved_model_files(run).items():
            write_text(draft / name, text)
    return folder


def _export_portable(run: StoredRun, folder: Path, options: ExportOptions) -> None:
    """Writes an ONNX or a LiteRT file into `folder`, with its description beside it."""
    file_format = FORMATS[options.format]
    if not importlib.util.find_spec(file_format.module):
        raise UserError(f"--format={options.format} needs: pip install {file_format.package}")
    described = describe_export(run)
    target = folder / file_format.file
    description_path = folder / DESCRIPTION_FILE
    _require_no_other_model(target, described)
    with (
        claimed(target, FOLDER_FLAG),
        replacing(target, description_path, flag=FOLDER_FLAG),
        atomic(target) as draft,
    ):
        try:
            file_format.write(run, draft, options.int8)
            predict = file_format.open(draft)
            predict(np.zeros((1, *run.model.input.shape[1:]), np.uint8))
        except (OSError, UserError):
            raise
        except Exception as error:  # A backbone from elsewhere may hold any operator.
            raise UserError(
                f"--format={options.format} cannot hold this model: {first_line(error)}. "
                "Use --format=saved_model."
            ) from None
        check_export(
            run, lambda picture: predict(framed(picture, run.pictures)[None]), draft, options
        )
        write_json(description_path, described)
    companions.write_unless_edited(folder, companions.portable_files(run))


def _require_no_other_model(target: Path, described: dict[str, object]) -> None:
    """Refuses a folder that holds another model's export in another format.

    An export may replace an earlier one. But the formats share one description, and no file may
    be left beside the description of another model.
    """
    description_path = target.with_name(DESCRIPTION_FILE)
    exports = [target.with_name(file_format.file) for file_format in FORMATS.values()]
    has_other_format = any(path != target and path.exists() for path in exports)
    is_shared = has_other_format and description_path.exists()
    if is_shared and description_path.read_text("utf-8", "replace") != as_json(described):
        raise UserError(f"{target.parent} holds another model's export. Give another --export_dir.")
