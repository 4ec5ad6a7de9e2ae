"""Shows how well cross-validation ranks the automatic recipe's candidates, beside the test split.

python -m experiments.ranking --data=DATA

It takes the flags of `train`, fits every candidate before the cut to a low rank, and keeps nothing.
"""

import itertools
from typing import Any

from bcn_keras.cli import command
from bcn_keras.console import log, table
from bcn_keras.training.settings import TrainSettings

with command.loading_tensorflow():
    import numpy as np
    import scipy.stats

    from bcn_keras.analysis.calibration import picture_weights
    from bcn_keras.data.checking import check_pictures
    from bcn_keras.data.sources import read_index
    from bcn_keras.ops.class_weights import log_prior
    from bcn_keras.training.direct import grid
    from bcn_keras.training.direct.candidates import shares_of
    from bcn_keras.training.direct.design import weighted
    from bcn_keras.training.job import load_backbone
    from bcn_keras.training.planning import plan_for
    from bcn_keras.training.starts import describe, prepare_search
    from bcn_keras.training.strategy import make_strategy


def rank(given: dict[str, Any]) -> None:
    settings = TrainSettings.from_values(given)
    index = check_pictures(read_index(settings.source))
    strategy, test = make_strategy(settings.hardware), index.split("test")
    plan = plan_for(given, index, strategy)
    frozen = load_backbone(plan.settings, strategy)
    search, candidates = prepare_search(frozen, plan, index)
    unseen = search.design.over(frozen.pooled(test, search.design.descriptors.frozen[-1]))
    parts = unseen.load(np.arange(len(test)), unseen.centres)

    trials, results = search.run(candidates, grid.corrections(plan)), []
    for shares, group in itertools.groupby(trials, lambda trial: shares_of(trial.settings)):
        design = weighted(parts, shares)
        for trial in group:
            correction = trial.settings.correction.prior_correction * log_prior(search.counts)
            logits = trial.sharpness * search.fit(trial.settings)(design) - correction
            right = logits.argmax(axis=1) == test.labels
            results.append(picture_weights(test.labels, balanced=True) @ right)

    scores = [trial.brier_score for trial in trials]
    rows = [
        (f"{trial.accuracy:.1%}", f"{result:.1%}", describe(trial))
        for trial, result in sorted(
            zip(trials, results, strict=True), key=lambda r: r[0].brier_score
        )
    ]
    log.info("%s", table([("Folds", "Test", "Candidate"), *rows]))
    log.info("Spearman's rank correlation: %.2f", -scipy.stats.spearmanr(scores, results)[0])


if __name__ == "__main__":
    command.run(rank, TrainSettings, __doc__)
