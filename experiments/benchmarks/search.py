"""The probe's search on as many made-up feature vectors as iNaturalist has pictures."""

import dataclasses
import json
import os
from collections.abc import Iterator
from pathlib import Path

from bcn_keras.common.runtime import loading_tensorflow
from experiments.benchmarks.scale import CLASSES, ROWS, class_sizes
from experiments.benchmarks.timing import serve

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

WIDTH = 384


def search(output: str, passes: str) -> dict[str, int]:
    """Ridge regression on one vector a picture. It dies after so many `passes` over them."""
    rng, counts = np.random.default_rng(0), class_sizes(ROWS)
    labels, figures = np.repeat(np.arange(CLASSES), counts), {"rows": 0}
    vectors = rng.standard_normal((ROWS, WIDTH), np.float32)
    vectors += 0.3 * rng.standard_normal((CLASSES, WIDTH), np.float32)[labels]
    solvers.SECONDS_BETWEEN_SAVES = 1  # These fits take seconds, where real ones take hours.

    def read(rows: np.ndarray) -> Iterator[Parts]:
        figures["rows"] += len(rows)
        if figures["rows"] > float(passes) * ROWS:
            print(json.dumps(figures), flush=True)
            os._exit(0)
        yield {"vector": vectors[rows]}

    design, folds = Design.fit(read, ROWS, 0, 0), np.arange(ROWS) % FOLDS
    examples = Examples.load(design, labels, folds, counts, None, 0)
    examples = dataclasses.replace(examples, savepoints=Path(output, "fits"))
    ridges = (Candidate(Token(), Ridge(l2), Token().shares(), (0.0,), {}) for l2 in (0.1, 2.5))
    recipe = Recipe(candidates=tuple(ridges))
    finalist = choose_winner(cross_validate(recipe, examples), recipe, examples, Workers())
    figures["classes"] = finalist.held_out.logits.shape[1]
    fit_all_rows(finalist.candidate, examples)
    return figures


if __name__ == "__main__":
    serve(search)
