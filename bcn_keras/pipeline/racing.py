"""The race: which framing, backbone and size do best on a sample of the training pictures."""

import dataclasses
from typing import Any

import numpy as np

from bcn_keras.backbones.weights import UnavailableError
from bcn_keras.data.dataset import Dataset
from bcn_keras.distribute.workers import Workers
from bcn_keras.metrics.selection import simplest_of_the_best
from bcn_keras.pipeline.building import Stores
from bcn_keras.pipeline.probing import find_folds, load_examples, print_trials, summary
from bcn_keras.probe import search
from bcn_keras.probe.examples import sample
from bcn_keras.probe.trials import Trial
from bcn_keras.recipe.plan import Plan
from bcn_keras.recipe.race import ROUNDS, Entrant

SAMPLE, PER_CLASS = 500, 4


@dataclasses.dataclass
class Race:
    """All entrants are tested on the same folds of the same `pictures`.

    Attributes:
        results: Each entrant's flags and held-out figures, with each round's winner first.
    """

    stores: Stores
    pictures: Dataset
    folds: np.ndarray | None = None
    results: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    def run_round(self, plan: Plan, contest: str) -> Plan:
        tried = [(entrant, each, self._trial(each)) for entrant, each in plan.entrants(contest)]
        ran = [(entrant, each, trial) for entrant, each, trial in tried if trial]
        if not ran:
            return plan
        errors, costs = [trial.errors for *_, trial in ran], [entrant.cost for entrant, *_ in ran]
        weights, workers = ran[0][-1].held_out.weights, Workers(self.stores.strategy)
        ran.insert(
            0, ran.pop(workers.on_chief(lambda: simplest_of_the_best(errors, costs, weights)))
        )
        self._report(contest, [(trial, entrant) for entrant, _, trial in ran], plan.is_balanced)
        return ran[0][1]

    def _trial(self, plan: Plan) -> Trial | None:
        """Its best first-order head. `None` with nothing to hold out."""
        try:
            store = self.stores.open(plan)
        except UnavailableError as error:
            # The first backbone has loaded by the time that a rival does.
            is_rival = "backbone" in plan.raced and self.stores.built
            raise error.in_the_race() if is_rival else error from None
        if self.folds is None:
            self.folds = find_folds(plan, store, self.pictures)
        plan = plan.reading([name for name in store.backbone.output if not name.endswith("map")])
        assert plan.search
        ridge = [each for each in plan.search.candidates if each.solver == "ridge"]
        spec = dataclasses.replace(plan.search, candidates=(*ridge,) or plan.search.candidates)
        trials = search.cross_validate(spec, load_examples(plan, store, self.pictures, self.folds))
        return min(trials, key=lambda trial: trial.brier_score, default=None)

    def _report(self, contest: str, ran: list[tuple[Trial, Entrant]], is_balanced: bool) -> None:
        rows = [(trial, entrant.flags) for trial, entrant in ran]
        self.results += [
            summary(trial) | {"round": contest, "flags": flags} for trial, flags in rows
        ]
        title = f"The race for the {contest}, on {len(self.pictures):,} training pictures."
        print_trials(title, rows, is_balanced)


def race(plan: Plan, stores: Stores, train: Dataset) -> tuple[Plan, list[dict[str, Any]]]:
    """The winner's plan, and how each entrant did."""
    contest = Race(stores, train.take(sample(train.labels, SAMPLE, PER_CLASS, plan.seed)))
    for name in ROUNDS:
        plan = contest.run_round(plan, name)
    return plan, contest.results
