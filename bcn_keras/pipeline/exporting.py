"""The `export` command's job: write the model, try it, and only then keep it."""

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bcn_keras.console import log
from bcn_keras.data.dataset import Record
from bcn_keras.data.settings import DataSettings
from bcn_keras.data.sources import read_dataset
from bcn_keras.errors import UserError, first_line
from bcn_keras.files import as_json, atomic, size_of, write_json
from bcn_keras.outputs import claimed, replacing
from bcn_keras.pipeline.settings import ExportSettings
from bcn_keras.runs.migrate import own_pictures
from bcn_keras.runs.run import Run
from bcn_keras.serving import description, portable, saved_model, trial

FLAG = "export_dir"
MAX_LOSS = 0.005
# A float32 export gives the model's own answers unless it is broken, which a few pictures show.
PICTURES, PICTURES_FOR_INT8 = 32, 600


class Format(NamedTuple):
    """Its `file`, its writer and reader, the modules that those need, and their `packages`."""

    file: str
    write: Callable[[Run, Path, bool], None]
    open: Callable[[Path], Callable[[np.ndarray], np.ndarray]]
    modules: tuple[str, ...]
    packages: str


FORMATS = {
    "onnx": Format(
        "model.onnx",
        portable.write_onnx,
        portable.open_onnx,
        ("onnx", "onnxruntime", "tf2onnx"),
        "onnx onnxruntime tf2onnx",
    ),
    "litert": Format(
        "model.tflite",
        portable.write_litert,
        portable.open_litert,
        ("ai_edge_litert",),
        "ai-edge-litert",
    ),
}


def export(run: Run, settings: ExportSettings) -> Path:
    """Gives the folder that holds the export."""
    is_portable = settings.format in FORMATS
    default = run.folder / (f"export_{settings.format}" if is_portable else "export")
    folder = Path(settings.export_dir or default).expanduser()
    if folder.is_file():
        raise UserError(f"--export_dir={folder} is a file. Give a folder.")
    examples = _examples(run, settings)
    if is_portable:
        _export_portable(run, folder, settings, examples)
    else:
        with atomic(folder := saved_model.next_version(folder)) as draft:
            saved_model.write(run, draft, settings.top_k)
            tried = trial.try_out(run, saved_model.opened(run, draft), examples, rounds=False)
            # It gets each picture twice.
            tried = tried and tried._replace(seconds_each=tried.seconds_each / 2)
            _judge(tried, draft, settings)
    log.info("Exported to %s", folder)
    return folder


def _export_portable(
    run: Run, folder: Path, settings: ExportSettings, examples: list[Record]
) -> None:
    _require_libraries(settings.format)
    file, write, opened, *_ = FORMATS[settings.format]
    described, target = description.describe(run), folder / file
    beside = folder / description.FILE
    _require_room(target, described)
    with claimed(target, FLAG), replacing(target, beside, flag=FLAG), atomic(target) as draft:
        try:
            write(run, draft, settings.int8)
            scores = opened(draft)
        except (OSError, UserError):
            raise
        except Exception as error:  # A backbone from elsewhere may hold any operator.
            raise UserError(
                f"--format={settings.format} cannot hold this model: {first_line(error)}. "
                "Use --format=saved_model."
            ) from None
        tried = trial.try_out(run, lambda _, x: scores(x[None]).argmax(), examples, rounds=True)
        _judge(tried, draft, settings)
        write_json(beside, described)


def _require_libraries(format_name: str) -> None:
    *_, modules, packages = FORMATS[format_name]
    try:
        for name in modules:
            importlib.import_module(name)
    except ImportError:
        raise UserError(f"--format={format_name} needs: pip install {packages}") from None


def _require_room(target: Path, described: dict[str, object]) -> None:
    """An export replaces an earlier one, but leaves no file beside a description of another."""
    beside = target.with_name(description.FILE)
    others = [path for each in FORMATS.values() if (path := target.with_name(each.file)) != target]
    is_shared = beside.exists() and any(map(Path.exists, others))
    if is_shared and beside.read_text("utf-8", "replace") != as_json(described):
        raise UserError(f"{target.parent} holds another model's export. Give another --export_dir.")


def _examples(run: Run, settings: ExportSettings) -> list[Record]:
    dataset = read_dataset(DataSettings(settings.data)) if settings.data else own_pictures(run)
    known = dataset.relabelled(run.class_names).usable()
    part = known.split(known.reported_split())
    part = part.take(part.seen_by == "") if "" in part.seen_by else part
    return trial.sample(part, PICTURES_FOR_INT8 if settings.int8 else PICTURES)


def _judge(tried: trial.Trial | None, draft: Path, settings: ExportSettings) -> None:
    megabytes = size_of(draft) / 1e6
    if not tried:
        problem = "None of the run's pictures is here to try the export on. Give some as --data."
        if settings.int8 and not settings.force:
            raise UserError(f"{problem} --force keeps it untried.")
        log.warning("%s", problem)
        log.info("The export weighs %.1f MB.", megabytes)
        return
    log.info(
        "The export weighs %.1f MB, and takes %.0f ms for a picture here. On %d pictures it agrees "
        "with the Keras model on %.1f%%, and is right on %.1f%% against that model's %.1f%%.",
        *(megabytes, 1000 * tried.seconds_each, tried.pictures),
        *(100 * x for x in (tried.agreement, tried.accuracy, tried.keras_accuracy)),
    )
    if (loss := round(tried.keras_accuracy - tried.accuracy, 9)) > MAX_LOSS and not settings.force:
        mend = "Leave out --int8, or give --force" if settings.int8 else "Give --force"
        raise UserError(
            f"The export loses {100 * loss:.2f} points of accuracy, and the limit is "
            f"{100 * MAX_LOSS:g}, so it is not kept. {mend} to keep it."
        )
