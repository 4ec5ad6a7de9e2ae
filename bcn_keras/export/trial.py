"""The check of an export: its scores, labels, `unsure` and `novel` against the run's own."""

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
MAX_PICTURES_TRIED = 32
MAX_INT8_PICTURES_TRIED = 600
MAX_ROUNDING_ERROR = 0.01  # In a score, and in a picture's novelty.
MAX_ACCURACY_LOSS = 0.5  # In percentage points.
MAX_INT8_MEAN_SCORE_ERROR = 0.05
MAX_INT8_MISMATCH_SHARE = 0.1  # The share of the pictures whose `unsure` or `novel` may differ.


class _ExportComparison(NamedTuple):
    """The results of the export and of the Keras model, with a row for each picture.

    Attributes:
        labels: The number of each picture's class, or -1 for a synthetic picture.
        exported: The export's verdicts.
        keras_outputs: The Keras model's outputs, from which the run makes its verdicts.
        seconds: The time that each call of the export took.
    """

    labels: np.ndarray
    exported: Arrays
    keras_outputs: Arrays
    seconds: np.ndarray


def check_export(
    run: StoredRun, predict: Callable[[Image.Image], Arrays], draft: Path, options: ExportOptions
) -> None:
    """Logs how an export does beside the Keras model, and refuses one that strays from it.

    Args:
        run: The run that was exported.
        predict: The export, as a function from one picture to its verdicts as a batch.
        draft: The export's file or folder.
        options: The command's options.

    Raises:
        UserError: Unless `--force` is given, if the export strays, or if it is int8 and there is
            no real picture to try it on.
    """
    pictures: list[Picture] = [*_held_out_pictures(run, options), *_synthetic_pictures(run)]
    comparison = _run_both(run, predict, pictures)
    verdicts = run.decision.verdicts(run.decision.evidence(comparison.keras_outputs))
    # `fmax` passes over the NaN of a class that a SavedModel does not rank.
    score_errors = np.fmax.reduce(
        np.abs(comparison.exported["scores"] - verdicts["scores"]), axis=1
    )
    mismatches = _flag_mismatches(run.decision, comparison)

    seconds = np.median(comparison.seconds)
    if options.format == "saved_model":  # It is sent each picture twice, as a batch of two.
        seconds /= 2
    counts = [
        f"{name} differs for {mask.sum()} of {len(mask)}" for name, mask in mismatches.items()
    ]
    log.info(
        "The export weighs %.1f MB, and takes %.0f ms for a picture here. Its scores are within "
        "%.2g of the Keras model's. Beyond rounding, %s.",
        size_of(draft) / 1e6,
        1000 * seconds,
        score_errors.max(),
        " and ".join(counts),
    )
    if comparison.labels.max() < 0:
        missing = "None of the run's pictures is here to try the export on. Give some as --data."
        if options.int8 and not options.force:
            raise UserError(f"{missing} --force keeps it untried.")
        log.warning("%s", missing)

    accuracy_loss = _measure_accuracy_loss(comparison, verdicts)
    faults = list(_describe_faults(score_errors, mismatches, accuracy_loss, options.int8))
    if faults and not options.force:
        advice = "Leave out --int8, or give --force" if options.int8 else "Give --force"
        raise UserError(
            f"The export is not kept, since it has {', and '.join(faults)}. {advice} to keep it."
        )


def _describe_faults(
    score_errors: np.ndarray, mismatches: Arrays, accuracy_loss: float, int8: bool
) -> Iterator[str]:
    """Yields a phrase for each limit that the export exceeds."""
    if int8:
        score_error = score_errors.mean()
        max_score_error = MAX_INT8_MEAN_SCORE_ERROR
        max_mismatch_share = MAX_INT8_MISMATCH_SHARE
    else:
        score_error = score_errors.max()
        max_score_error = MAX_ROUNDING_ERROR
        max_mismatch_share = 0.0
    if np.isnan(score_error) or score_error > max_score_error:
        yield f"scores off by {score_error:.2g}"
    for name, mask in mismatches.items():
        if mask.mean() > max_mismatch_share:
            yield f"another `{name}` for {mask.mean():.0%} of the pictures"
    if accuracy_loss > MAX_ACCURACY_LOSS:
        yield f"{accuracy_loss:.2f} points less accuracy, where the limit is {MAX_ACCURACY_LOSS:g}"


def _held_out_pictures(run: StoredRun, options: ExportOptions) -> list[Record]:
    """Returns a sample of the reported split of `--data` or the run's data, whose files exist."""
    if options.data:
        dataset = read_for_run(options.data, run.record.flags, run.class_names)
    else:
        dataset = run.dataset()
    known = dataset.relabelled(run.class_names).usable()
    part = known.split(known.reported_split())
    if "" in part.seen_by:  # Pictures that no model has trained on are preferred.
        part = part.take(part.seen_by == "")
    rows = np.random.default_rng(0).permutation(len(part))
    present = (part.record(row) for row in rows if os.path.isfile(part.paths[row]))
    return list(
        itertools.islice(present, MAX_INT8_PICTURES_TRIED if options.int8 else MAX_PICTURES_TRIED)
    )


def _synthetic_pictures(run: StoredRun) -> list[Image.Image]:
    """Returns a blank frame and noise, since the run's own pictures may hold no novel one."""
    side = round(run.pictures.image_size / run.pictures.crop_fraction)
    noise = np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8)
    return [Image.new("RGB", (side, side), "grey"), Image.fromarray(noise)]


def _run_both(
    run: StoredRun, predict: Callable[[Image.Image], Arrays], examples: list[Picture]
) -> _ExportComparison:
    """Runs the export and the Keras model on each picture that can be read."""
    labels, exported, contrasts, seconds = [], [], [], []

    def run_export_and_yield_pixels() -> Iterator[np.ndarray]:
        """Feeds the Keras model, so that each picture is decoded once and none is kept."""
        for example in progress("Trying the export", len(examples), iterable=examples):
            with contextlib.suppress(UnreadableError):
                picture = open_picture(example, run.pictures).picture
                start = time.perf_counter()
                exported.append({name: rows[0] for name, rows in predict(picture).items()})
                seconds.append(time.perf_counter() - start)
                is_real = isinstance(example, Record)
                labels.append(run.class_names.index(example.label) if is_real else -1)
                pixels = framed(picture, run.pictures)
                contrasts.append(contrast(pixels[None])[0])
                yield pixels

    engine = KerasEngine(for_inference(run.answering_model()))
    keras_outputs = stacked(list(engine(run_export_and_yield_pixels())))
    return _ExportComparison(
        labels=np.array(labels),
        exported=stacked(exported),
        keras_outputs=keras_outputs | {"contrast": np.array(contrasts)},
        seconds=np.array(seconds),
    )


def _flag_mismatches(decision: Decision, comparison: _ExportComparison) -> Arrays:
    """Returns a mask for each flag of where rounding cannot explain the export's.

    The flags are `unsure`, any `novel`, and whether the `label` is a class of `--min_recall`. A
    threshold is some held-out picture's own score, so that picture may fall on either side.
    """
    watched = [decision.class_names.index(limit.name) for limit in decision.recall_limits]

    def flags_of(verdicts: Arrays) -> Arrays:
        flags: Arrays = {name: verdicts[name] for name in ("unsure", "novel") if name in verdicts}
        return flags | {"label": np.isin(verdicts["label"], watched)} if watched else flags

    lax = _stricter(decision, -MAX_ROUNDING_ERROR)
    strict = _stricter(decision, MAX_ROUNDING_ERROR)
    must_flag = flags_of(lax.verdicts(lax.evidence(comparison.keras_outputs)))
    may_flag = flags_of(strict.verdicts(strict.evidence(comparison.keras_outputs)))
    exported = flags_of(comparison.exported)
    return {name: np.where(exported[name], ~may_flag[name], must_flag[name]) for name in must_flag}


def _stricter(decision: Decision, by: float) -> Decision:
    """Returns the decision with every threshold moved by `by`, towards flagging more pictures."""
    thresholds = decision.thresholds._replace(unsure_below=decision.thresholds.unsure_below + by)
    novelty = decision.novelty
    if novelty:
        novelty = novelty._replace(
            threshold=novelty.threshold - by,
            reach=novelty.reach - by,
            outside_from=novelty.outside_from - by,
            blank_below=novelty.blank_below + 100 * by,  # It counts levels of 255.
        )
    limits = [  # By a share of itself, since such a threshold may be tiny.
        limit._replace(threshold=limit.threshold * (1 - by)) for limit in decision.recall_limits
    ]
    return dataclasses.replace(
        decision, thresholds=thresholds, novelty=novelty, recall_limits=limits
    )


def _measure_accuracy_loss(comparison: _ExportComparison, verdicts: Arrays) -> float:
    """Returns the points of accuracy that the export loses, and logs how often the two agree.

    Only the difference means anything, since the model may have trained on these pictures.
    """
    is_real = comparison.labels >= 0
    if not is_real.any():
        return 0
    labels = comparison.labels[is_real]
    keras_predictions = verdicts["scores"][is_real].argmax(axis=1)
    export_predictions = np.nan_to_num(comparison.exported["scores"][is_real]).argmax(axis=1)
    if "label" in verdicts:
        keras_predictions = verdicts["label"][is_real]
        export_predictions = comparison.exported["label"][is_real]
    agreement = 100 * np.mean(export_predictions == keras_predictions)
    log.info("On %d pictures it agrees with the Keras model on %.1f%%.", len(labels), agreement)
    keras_accuracy = 100 * np.mean(keras_predictions == labels)
    export_accuracy = 100 * np.mean(export_predictions == labels)
    return round(keras_accuracy - export_accuracy, 7)
