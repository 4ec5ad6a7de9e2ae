"""Scoring a run on labelled pictures, less those that would flatter it."""

import dataclasses
from collections.abc import Callable, Iterable

import numpy as np

from bcn_keras.console import caveat, caveats, some
from bcn_keras.data.dataset import Dataset
from bcn_keras.data.splits import AS_SEEN, Splits
from bcn_keras.data.twins import sketched
from bcn_keras.features.engines import Outputs
from bcn_keras.metrics.scores import Scored
from bcn_keras.runs.judge import Evidence
from bcn_keras.runs.run import Run

OutputsOf = Callable[[Dataset], Iterable[Outputs]]


def score(
    run: Run, split: str, pictures: Dataset, own: Dataset, outputs_of: OutputsOf
) -> Scored | None:
    """`None` if no picture is left. Only the split `train` keeps what the model has learnt from.

    Args:
        run: The model.
        split: What the figures call the pictures.
        pictures: Checked ones, with those that cannot be read.
        own: The run's table.
        outputs_of: Gives each picture's `logits` and `vector`.
    """
    usable, sketches = pictures.usable(), []
    is_seen = np.zeros(len(usable), bool) if split == "train" else _linked(usable, own, split)

    def evidence(outputs: Outputs) -> Evidence:
        sketches.append(sketched(outputs["vector"][None])[0])
        return run.judge.evidence(outputs)

    scored = None
    if len(fresh := usable.take(~is_seen)):
        scored = run.judge.score(split, fresh, map(evidence, outputs_of(fresh)))
        if split != "train" and run.twins:
            is_twin = run.twins.among(fresh, np.stack(sketches))
            scored, is_seen[~is_seen] = scored.take(~is_twin), is_twin
    if split == "train":
        caveat("The model has trained on these pictures, so the figures flatter it.")
    if is_seen.any():
        kind = "" if split == "all" else f" {split}"
        caveat(
            f"{is_seen.sum():,} of the {len(usable):,}{kind} pictures count in no figure, since "
            f"the model has trained on them or on {AS_SEEN}: "
            f"{some(usable.paths[is_seen].tolist())}."
        )
    if scored is None or (scored.labels < 0).all():
        return None
    unreadable = int(np.sum(pictures.labels >= 0)) - len(usable)
    left_out = {"unreadable": unreadable, "seen_in_training": int(is_seen.sum())}
    return dataclasses.replace(scored, left_out=left_out, caveats=caveats())


def _linked(pictures: Dataset, own: Dataset, split: str) -> np.ndarray:
    """Which of `pictures` share a unit with one that the run has used, going by no vectors."""
    splits = Splits.of(own.followed_by(pictures))
    return (splits.leaked() if split == "test" else splits.seen)[len(own) :]
