"""Runs the probe's search on as many made-up feature vectors as iNaturalist has pictures."""

import dataclasses
import json
import os
from collections.abc import Iterator
from pathlib import Path

from bcn_keras.common.runtime import loading_tensorflow
from experiments.benchmarks.scale import INAT_CLASSES, INAT_PICTURES, class_sizes
from experiments.benchmarks.timing import run_workload

with loading_tensorflow():
    import numpy as np

    from bcn_keras.common.workers import Workers
    from bcn_keras.dataset.splits import FOLDS
    from bcn_keras.models import solvers
    from bcn_keras.models.heads import Token
    from bcn_keras.training.probe.design import Design, Parts
    from bcn_keras.training.probe.examples import Examples
    from bcn_keras.training.probe.fits import fit_all_rows
    from bcn_keras.training.probe.search import choose_winner, cross_validate
    from bcn_keras.training.recipe.recipe import Candidate, Recipe, Ridge

VECTOR_WIDTH = 384
PENALTIES = (0.1, 2.5)


def search(output: str, max_passes: str) -> dict[str, int]:
    """Chooses and fits a ridge regression on one vector a picture.

    Args:
        output: The folder under which the fits are saved, so that a later search goes on from them.
        max_passes: After so many passes over the vectors, the process prints its figures so far and
            ends as if it were killed.

    Returns:
        How many `rows` were read, and how many `classes` the last fits had.
    """
    counts = class_sizes(INAT_PICTURES)
    labels = np.repeat(np.arange(INAT_CLASSES), counts)
    vectors = _made_up_vectors(labels)
    solvers.SECONDS_BETWEEN_SAVES = 1  # These fits take seconds, where real ones take hours.
    figures = {"rows": 0}

    def read(rows: np.ndarray) -> Iterator[Parts]:
        figures["rows"] += len(rows)
        if figures["rows"] > float(max_passes) * INAT_PICTURES:
            print(json.dumps(figures), flush=True)
            os._exit(0)
        yield {"vector": vectors[rows]}

    design = Design.fit(read, INAT_PICTURES, reduced_dim=0, seed=0)
    folds = np.arange(INAT_PICTURES) % FOLDS
    examples = Examples.load(design, labels, folds, counts, names=None, seed=0)
    examples = dataclasses.replace(examples, savepoints=Path(output, "fits"))
    recipe = Recipe(candidates=tuple(map(_ridge_candidate, PENALTIES)))
    winner = choose_winner(cross_validate(recipe, examples), recipe, examples, Workers())
    figures["classes"] = winner.held_out.logits.shape[1]
    fit_all_rows(winner.candidate, examples)
    return figures


def _made_up_vectors(labels: np.ndarray) -> np.ndarray:
    """Draws a noisy vector for each label, around a random mean of its class."""
    rng = np.random.default_rng(0)
    vectors = rng.standard_normal((len(labels), VECTOR_WIDTH), np.float32)
    vectors += 0.3 * rng.standard_normal((INAT_CLASSES, VECTOR_WIDTH), np.float32)[labels]
    return vectors


def _ridge_candidate(l2: float) -> Candidate:
    head = Token()
    return Candidate(head, Ridge(l2), head.shares(), names_weights=(0.0,), flags={})


if __name__ == "__main__":
    run_workload(search)
