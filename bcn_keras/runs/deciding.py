"""Turns a stream of model outputs into predictions, in batches and on all cores."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from bcn_keras.common.parallel import MAX_SECONDS_TO_GATHER, ONE_BLAS_THREAD, in_lists, in_parallel
from bcn_keras.dataset.pictures import Picture, name_of
from bcn_keras.inference.decision import Decision, Prediction
from bcn_keras.runs.model_inputs import PictureOutput

SUBJECTS_PER_BATCH = 128

PictureGroup = Sequence[Picture]  # The one or more pictures of a subject, which get one answer.


def decide(
    subjects: Sequence[PictureGroup],
    outputs: Iterator[PictureOutput],
    decision: Decision,
    top_k: int,
) -> Iterator[Prediction]:
    """Yields one answer for each subject, from the `outputs` of all their pictures in order.

    A subject gets an error only if none of its pictures can be read.
    """
    with_outputs = ((subject, [*itertools.islice(outputs, len(subject))]) for subject in subjects)
    batches = in_lists(with_outputs, SUBJECTS_PER_BATCH, MAX_SECONDS_TO_GATHER)
    # NumPy's own threads would spin between two batches. To limit them takes a few milliseconds.
    with ONE_BLAS_THREAD if len(subjects) > SUBJECTS_PER_BATCH else contextlib.nullcontext():
        for answers in in_parallel(functools.partial(_decide_batch, decision, top_k), batches):
            yield from answers
    next(outputs, None)  # Ends its progress bar, and lets it give its warnings.


def _decide_batch(
    decision: Decision, top_k: int, batch: list[tuple[PictureGroup, list[PictureOutput]]]
) -> list[Prediction]:
    readable = [[output for output in outputs if isinstance(output, dict)] for _, outputs in batch]
    predictions = iter(decision.predictions(list(filter(None, readable)), top_k))
    answers = []
    for (subject, outputs), good_outputs in zip(batch, readable, strict=True):
        answer = next(predictions) if good_outputs else Prediction("", error=str(outputs[0]))
        note = next((output["note"] for output in good_outputs if output["note"]), None)
        answers.append(for_subject(answer, subject, note=note))
    return answers


def for_subject(answer: Prediction, subject: PictureGroup, **fields: Any) -> Prediction:
    """Returns the answer with the path and box of the subject's first picture, and any `fields`."""
    first = subject[0]
    return dataclasses.replace(answer, path=name_of(first), box=getattr(first, "box", ()), **fields)
