"""The check of an export: its scores, `unsure` and `novel` against the run's own."""

import contextlib
import dataclasses
import itertools
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bcn_keras.common.batches import Arrays, stacked
from bcn_keras.common.console import log, progress
from bcn_keras.common.errors import UserError
from bcn_keras.common.files import size_of
from bcn_keras.dataset.pictures import Picture, open_picture
from bcn_keras.dataset.table import Record
from bcn_keras.export.options import ExportOptions
from bcn_keras.features.keras_engine import KerasEngine
from bcn_keras.images.decoding import Image, UnreadableError
from bcn_keras.images.framing import contrast, framed
from bcn_keras.inference.decision import Decision
from bcn_keras.models.graphs import for_inference
from bcn_keras.readers.rereading import read_for_run
from bcn_keras.runs.stored_run import StoredRun

# A float32 export gives the model's own answers unless it is broken, which a few pictures show.
TRIED, TRIED_FOR_INT8 = 32, 600
ROUNDING = 0.01  # Of a score, and of a picture's novelty.
MAX_LOSS = 0.5  # Points of accuracy.
INT8_SCORES, INT8_FLAGS = 0.05, 0.1  # How far its scores may be off on average, and which share.


class _Tried(NamedTuple):
    """A row for each picture. One that was made up has the label -1."""

    labels: np.ndarray
    exported: Arrays
    outputs: Arrays
    seconds: np.ndarray


def try_out(
    run: StoredRun, answer: Callable[[Image.Image], Arrays], draft: Path, options: ExportOptions
) -> None:
    """Says how the export does beside the Keras model, and refuses one that strays from it."""
    tried = _tried(run, answer, [*_examples(run, options), *_strangers(run)])
    own = run.decision.verdicts(run.decision.evidence(tried.outputs))
    gaps = np.fmax.reduce(np.abs(tried.exported["scores"] - own["scores"]), axis=1)
    strayed = _strayed(run.decision, tried)
    each = np.median(tried.seconds) / (2 if options.format == "saved_model" else 1)  # Sent twice.
    log.info(
        "The export weighs %.1f MB, and takes %.0f ms for a picture here. Its scores are within "
        "%.2g of the Keras model's. Beyond rounding, %s.",
        *(size_of(draft) / 1e6, 1000 * each, gaps.max()),
        " and ".join(f"{name} differs for {x.sum()} of {len(x)}" for name, x in strayed.items()),
    )
    if tried.labels.max() < 0:
        missing = "None of the run's pictures is here to try the export on. Give some as --data."
        if options.int8 and not options.force:
            raise UserError(f"{missing} --force keeps it untried.")
        log.warning("%s", missing)
    faults = list(_faults(gaps, strayed, _loss(tried, own["scores"]), options.int8))
    if faults and not options.force:
        mend = "Leave out --int8, or give --force" if options.int8 else "Give --force"
        raise UserError(
            f"The export is not kept, since it has {', and '.join(faults)}. {mend} to keep it."
        )


def _faults(gaps: np.ndarray, strayed: Arrays, loss: float, int8: bool) -> Iterator[str]:
    gap, limit = (gaps.mean(), INT8_SCORES) if int8 else (gaps.max(), ROUNDING)
    if not gap <= limit:  # Or it is NaN.
        yield f"scores off by {gap:.2g}"
    for name, pictures in strayed.items():
        if pictures.mean() > INT8_FLAGS * int8:
            yield f"another `{name}` for {pictures.mean():.0%} of the pictures"
    if loss > MAX_LOSS:
        yield f"{loss:.2f} points less accuracy, where the limit is {MAX_LOSS:g}"


def _examples(run: StoredRun, options: ExportOptions) -> list[Record]:
    """Some held-out pictures whose files are there."""
    flags, classes = run.record.flags, run.class_names
    dataset = read_for_run(options.data, flags, classes) if options.data else run.dataset()
    known = dataset.relabelled(classes).usable()
    part = known.split(known.reported_split())
    part = part.take(part.seen_by == "") if "" in part.seen_by else part
    rows = np.random.default_rng(0).permutation(len(part))
    present = (part.record(row) for row in rows if os.path.isfile(part.paths[row]))
    return list(itertools.islice(present, TRIED_FOR_INT8 if options.int8 else TRIED))


def _strangers(run: StoredRun) -> list[Image.Image]:
    """A blank frame and noise, since the run's own pictures may hold no novel one."""
    side = round(run.pictures.image_size / run.pictures.crop_fraction)
    noise = np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8)
    return [Image.new("RGB", (side, side), "grey"), Image.fromarray(noise)]


def _tried(
    run: StoredRun, answer: Callable[[Image.Image], Arrays], examples: list[Picture]
) -> _Tried:
    labels, exported, contrasts, seconds = [], [], [], []

    def pixels_once_answered() -> Iterator[np.ndarray]:
        for example in progress("Trying the export", len(examples), iterable=examples):
            with contextlib.suppress(UnreadableError):
                picture = open_picture(example, run.pictures).picture
                start = time.perf_counter()
                exported.append({name: rows[0] for name, rows in answer(picture).items()})
                seconds.append(time.perf_counter() - start)
                is_real = isinstance(example, Record)
                labels.append(run.class_names.index(example.label) if is_real else -1)
                contrasts.append(contrast((pixels := framed(picture, run.pictures))[None])[0])
                yield pixels

    engine = KerasEngine(for_inference(run.answering_model()))
    outputs = stacked(list(engine(pixels_once_answered()))) | {"contrast": np.array(contrasts)}
    return _Tried(np.array(labels), stacked(exported), outputs, np.array(seconds))


def _strayed(decision: Decision, tried: _Tried) -> Arrays:
    """For each flag, the pictures where rounding does not explain the export's.

    A threshold is some held-out picture's own score, so that picture may fall on either side.
    """
    lax, strict = (_stricter(decision, by) for by in (-ROUNDING, ROUNDING))
    least, most = (each.verdicts(each.evidence(tried.outputs)) for each in (lax, strict))
    flags = {name: tried.exported[name] for name in least if name != "scores"}
    return {name: np.where(flag, ~most[name], least[name]) for name, flag in flags.items()}


def _stricter(decision: Decision, by: float) -> Decision:
    thresholds, novelty = decision.thresholds, decision.novelty
    thresholds = thresholds._replace(unsure_below=thresholds.unsure_below + by)
    if novelty:
        novelty = novelty._replace(
            threshold=novelty.threshold - by,
            reach=novelty.reach - by,
            outside_from=novelty.outside_from - by,
            blank_below=novelty.blank_below + 100 * by,  # It counts levels of 255.
        )
    return dataclasses.replace(decision, thresholds=thresholds, novelty=novelty)


def _loss(tried: _Tried, own_scores: np.ndarray) -> float:
    """Gives the points of accuracy that the export lacks.

    Only the difference means anything, since the model may have trained on these pictures.
    """
    if not (is_real := tried.labels >= 0).any():
        return 0
    labels, expected = tried.labels[is_real], own_scores[is_real].argmax(axis=1)
    answers = np.nan_to_num(tried.exported["scores"][is_real]).argmax(axis=1)
    pairs = (answers, expected), (answers, labels), (expected, labels)
    agreement, accuracy, own = (100 * np.mean(np.equal(*pair)) for pair in pairs)
    log.info("On %d pictures it agrees with the Keras model on %.1f%%.", len(labels), agreement)
    return round(own - accuracy, 7)
