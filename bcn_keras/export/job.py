"""The `export` command's job: write the model, try it, and only then keep it."""

import contextlib
import importlib
import importlib.util
import itertools
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bcn_keras.console import log, progress
from bcn_keras.dataset.options import DataOptions
from bcn_keras.dataset.pictures import open_picture
from bcn_keras.dataset.reading import read_dataset
from bcn_keras.dataset.table import Record
from bcn_keras.errors import UserError, first_line
from bcn_keras.export.options import ExportOptions
from bcn_keras.export.portable import FORMATS
from bcn_keras.export.saved_model import next_version, open_saved_model, write_saved_model
from bcn_keras.export.verdicts import DESCRIPTION, description
from bcn_keras.features.keras_engine import KerasEngine
from bcn_keras.files import as_json, atomic, size_of, write_json
from bcn_keras.images.decoding import Image, UnreadableError
from bcn_keras.images.framing import framed
from bcn_keras.inference.run import StoredRun
from bcn_keras.models.graphs import for_inference
from bcn_keras.outputs import claimed, replacing

FLAG = "export_dir"
MAX_LOSS = 0.5  # Points of accuracy.
# A float32 export gives the model's own answers unless it is broken, which a few pictures show.
TRIED, TRIED_FOR_INT8 = 32, 600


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
            _try_out(run, open_saved_model(run, draft), draft, options)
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
            scores = opened(draft)
        except (OSError, UserError):
            raise
        except Exception as error:  # A backbone from elsewhere may hold any operator.
            raise UserError(
                f"--format={options.format} cannot hold this model: {first_line(error)}. "
                "Use --format=saved_model."
            ) from None
        _try_out(run, lambda x: scores(framed(x, run.pictures)[None]).argmax(), draft, options)
        write_json(beside, described)


def _require_room(target: Path, described: dict[str, object]) -> None:
    """An export replaces an earlier one, but leaves no file beside a description of another."""
    beside = target.with_name(DESCRIPTION)
    others = [path for each in FORMATS.values() if (path := target.with_name(each.file)) != target]
    is_shared = beside.exists() and any(map(Path.exists, others))
    if is_shared and beside.read_text("utf-8", "replace") != as_json(described):
        raise UserError(f"{target.parent} holds another model's export. Give another --export_dir.")


def _examples(run: StoredRun, options: ExportOptions) -> list[Record]:
    """Some held-out pictures whose files are there."""
    dataset = read_dataset(DataOptions(options.data)) if options.data else run.dataset()
    known = dataset.relabelled(run.class_names).usable()
    part = known.split(known.reported_split())
    part = part.take(part.seen_by == "") if "" in part.seen_by else part
    rows = np.random.default_rng(0).permutation(len(part))
    present = (part.record(row) for row in rows if os.path.isfile(part.paths[row]))
    return list(itertools.islice(present, TRIED_FOR_INT8 if options.int8 else TRIED))


def _try_out(
    run: StoredRun, answer: Callable[[Image.Image], Any], draft: Path, options: ExportOptions
) -> None:
    """Says how the export does beside the Keras model, and refuses one that has lost accuracy."""
    labels, answers, seconds, examples = [], [], [], _examples(run, options)

    def pixels_once_answered() -> Iterator[np.ndarray]:
        for example in progress("Trying the export", len(examples), iterable=examples):
            with contextlib.suppress(UnreadableError):
                picture = open_picture(example, run.pictures).picture
                start = time.perf_counter()
                answers.append(answer(picture))
                seconds.append(time.perf_counter() - start)
                labels.append(run.class_names.index(example.label))
                yield framed(picture, run.pictures)

    engine = KerasEngine(for_inference(run.model))
    expected = list(map(np.argmax, engine(pixels_once_answered())))
    megabytes = size_of(draft) / 1e6
    if not labels:
        problem = "None of the run's pictures is here to try the export on. Give some as --data."
        if options.int8 and not options.force:
            raise UserError(f"{problem} --force keeps it untried.")
        log.warning("%s", problem)
        log.info("The export weighs %.1f MB.", megabytes)
        return
    pairs = (answers, expected), (answers, labels), (expected, labels)
    agreement, accuracy, own = (100 * np.mean(np.equal(*pair)) for pair in pairs)
    each = np.median(seconds) / (1 if options.format in FORMATS else 2)  # It gets each twice.
    log.info(
        "The export weighs %.1f MB, and takes %.0f ms for a picture here. On %d pictures it agrees "
        "with the Keras model on %.1f%%, and is right on %.1f%% against that model's %.1f%%.",
        *(megabytes, 1000 * each, len(labels), agreement, accuracy, own),
    )
    if (loss := round(own - accuracy, 7)) > MAX_LOSS and not options.force:
        mend = "Leave out --int8, or give --force" if options.int8 else "Give --force"
        raise UserError(
            f"The export loses {loss:.2f} points of accuracy, and the limit is {MAX_LOSS:g}, so it "
            f"is not kept. {mend} to keep it."
        )
