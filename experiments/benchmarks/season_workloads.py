"""What `season.py` measures on cached vectors. Each takes the data's folder and a set's name.

python -m experiments.benchmarks.season_workloads counts FOLDER satellite
"""

import dataclasses
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple, Self

from bcn_keras.common.runtime import loading_tensorflow
from experiments.benchmarks.timing import serve

with loading_tensorflow():
    import numpy as np
    from scipy.special import softmax
    from sklearn.metrics import balanced_accuracy_score, roc_auc_score

    from bcn_keras.dataset.directions import centred_directions
    from bcn_keras.dataset.identity import check_pictures
    from bcn_keras.dataset.table import Dataset, picture_weights, rows_by_class
    from bcn_keras.inference.trade_off import NEVER, precision_curve
    from bcn_keras.jobs.from_names import LOGIT_SCALE
    from bcn_keras.readers.options import DataOptions
    from bcn_keras.readers.reading import read_dataset
    from bcn_keras.season import count_estimates
    from bcn_keras.season.counting import TOP_K
    from bcn_keras.season.review import CHOICES_PER_CARD
    from bcn_keras.season.review_order import Unreviewed, review_order
    from bcn_keras.training.probe.place_test import most_harmful_column
    from experiments.benchmarks.cached import Cached

DINO, SIGLIP = {"backbone": "dinov2_small"}, {"backbone": "siglip2_base", "framing": "stretch"}
# Each set's long tail, where its other pictures are, and what sees them.
SETS: dict[str, tuple[DataOptions, str, dict[str, Any]]] = {
    "satellite": (
        DataOptions("satellite/long_tail.csv"),
        "satellite/pool.csv",
        DINO | {"image_size": 112},
    ),
    "cars": (DataOptions("cars/long_tail.csv"), "cars/all.csv", SIGLIP),
    "plankton": (
        DataOptions("plankton/long_tail.csv"),
        "plankton/large.csv",
        DINO | {"image_size": 112, "framing": "pad"},
    ),
    "grocery": (DataOptions("grocery/long_tail.csv"), "grocery", DINO),
    "grocery with names": (DataOptions("grocery/long_tail.csv"), "grocery", SIGLIP),
    "birds": (DataOptions("birds", imbalance_ratio=10), "birds", DINO),
}
PRECISION, RESAMPLES = 0.95, 50
DRAWS, AUDITED, SITES = 300, 100, 4
RARE_SHARE, RANDOM_COLUMNS = 0.03, 200
ROUNDS, PER_ROUND, AT_RANDOM, SEEDS, TILES = 4, 25, 300, 5, 24
SMALL_RUNS, SMALL_CLASSES, SMALL_EACH = 30, 14, 5
BROAD_LABELS = 400


class Rows(NamedTuple):
    """A set's long tail to `train` on, its `unused` training pictures, and its `test` split."""

    cached: Cached
    train: np.ndarray
    unused: np.ndarray
    test: np.ndarray

    @classmethod
    def of(cls, data: str, name: str, thinning: int = 1) -> Self:
        """Only one of every `thinning` test pictures is kept."""
        tail, rest, flags = SETS[name]
        own, more = (
            read_dataset(dataclasses.replace(x, data=str(Path(data, x.data))))
            for x in (tail, DataOptions(rest))
        )
        paths = {*own.paths}
        others = [x for x in more.split("train").records() if x.path not in paths]
        records = own.split("train").records() + own.split("test").records()[::thinning] + others
        dataset = check_pictures(Dataset.from_records(records)).usable()
        is_own, is_test = np.array([x in paths for x in dataset.paths]), dataset.splits == "test"
        masks = is_own & ~is_test, ~is_own, is_test
        return cls(Cached.seen_by(flags, dataset), *map(np.flatnonzero, masks))

    @property
    def labels(self) -> np.ndarray:
        return self.cached.dataset.labels


def sure(data: str, name: str) -> dict[str, float]:
    """Each resample draws a long tail of the same sizes from all the training pictures."""
    rows, figures = Rows.of(data, name), defaultdict(list)
    labels, every = rows.labels, np.append(rows.train, rows.unused)
    sizes = np.bincount(labels[rows.train])
    for seed in range(RESAMPLES):
        rng = np.random.default_rng(seed)
        classes = (every[own] for own in rows_by_class(labels[every]))
        train = np.concatenate([rng.permutation(x)[: sizes[labels[x[0]]]] for x in classes])
        asked = np.append(rows.test, np.setdiff1d(every, train))
        answers = rows.cached.answers(np.sort(train), asked, seed)
        (logits, novel, _), held = answers.evidence, answers.trade_off
        scores = np.where(novel, -1, softmax(logits, axis=1).max(axis=1))
        right, is_test = logits.argmax(axis=1) == labels[asked], np.isin(asked, rows.test)
        on_test = is_test / is_test.sum()
        on_others = np.append(0 * rows.test, picture_weights(labels[asked[~is_test]], True))
        curve = precision_curve(held.scores[:, 0], held.right[:, 0], held.weights, held.units)
        for rule, lowest in {
            "Bound": held.thresholds(PRECISION).unsure_below,
            "No bound": curve.scores[curve.precisions >= PRECISION].min(initial=NEVER),
        }.items():
            is_sure = scores >= lowest
            for where, weights in {"test": on_test, "unused": on_others}.items():
                is_kept = weights @ (is_sure & right) >= PRECISION * (weights @ is_sure) - 1e-9
                figures[f"{rule}: runs that reach it, {where} pictures"].append(is_kept)
            figures[f"{rule}: runs sure of nothing"].append(not is_sure[is_test].any())
            figures[f"{rule}: coverage"].append(on_test @ is_sure)
        figures["Accuracy"].append(on_test @ right)
    return _means(figures)


def counts(data: str, name: str) -> dict[str, float]:
    """The error is the share of the pictures that is counted under the wrong class."""
    rows = Rows.of(data, name)
    logits = rows.cached.answers(rows.train, rows.unused).evidence.logits
    return count_figures(logits, rows.labels[rows.unused], np.bincount(rows.labels[rows.train]))


def count_figures(
    logits: np.ndarray, labels: np.ndarray, trained_on: np.ndarray
) -> dict[str, float]:
    """Audits a season many times: as it is, less some classes, and dealt to made-up sites."""
    figures, rng = defaultdict(list), np.random.default_rng(0)
    every, classes = softmax(logits.astype(float), axis=1), len(trained_on)

    def audited(prefix: str, kept: np.ndarray, parts: np.ndarray, skips: bool = False) -> None:
        truths, best = labels[kept], np.argsort(-every[kept], axis=1)[:, :TOP_K]
        scores, total = np.take_along_axis(every[kept], best, axis=1), len(truths)
        is_audited = rng.permutation(total) < AUDITED
        # The worst that a person can do is to give up on just the model's mistakes.
        is_told = is_audited & ~(skips & (best[:, 0] != truths))
        given = np.where(is_told, truths, count_estimates.UNLABELLED)
        weights, sites = is_audited * total / AUDITED, parts.max() + 1
        season = count_estimates.Season(best, scores, given, weights, parts, trained_on, sites)
        true = season.totals(np.arange(total), truths[:, None], 1)
        alone = season.totals(np.flatnonzero(is_audited), truths[is_audited, None], total / AUDITED)
        _, found = count_estimates.estimate_counts(season)
        assert found.low is not None
        assert found.high is not None
        ways = {"the plain tally": found.predicted, "the labels alone": alone, "count": found.count}
        for way, counted in ways.items():
            figures[f"{prefix}error of {way}"].append(np.abs(counted - true).sum() / 2 / total)
        holds, shares = (found.low <= true) & (true <= found.high), true / true.sum(axis=1)[:, None]
        kinds = {"all": true >= 0, "absent": true == 0, "common": shares >= RARE_SHARE}
        for kind, is_such in (kinds | {"rare": (true > 0) & (shares < RARE_SHARE)}).items():
            figures[f"{prefix}intervals that hold, {kind}"] += holds[is_such].tolist()
        figures[f"{prefix}width of the intervals"].append(np.sum(found.high - found.low) / total)

    whole, one_part = np.ones(len(labels), bool), np.zeros(len(labels), int)
    for _ in range(DRAWS):
        audited("", whole, one_part)
    for _ in range(DRAWS // 5):
        shares = rng.dirichlet(np.ones(SITES), classes)  # Each site has a mix of its own.
        audited(f"At {SITES} sites, ", whole, rng.multinomial(1, shares[labels]).argmax(axis=1))
        kept = np.isin(labels, rng.permutation(classes)[classes // 3 :])
        audited("Less a third of the classes, ", kept, one_part[kept])
        kept = np.isin(labels, rng.choice(labels, SITES))
        audited("One class at each site, ", kept, np.unique(labels[kept], return_inverse=True)[1])
        audited("Mistakes untold, ", whole, one_part, skips=True)
    return _means({key: values or [np.nan] for key, values in figures.items()})


def random_columns(data: str, name: str) -> dict[str, float]:
    """How often a column of random values is taken for one that matters."""
    rows, rng, alarms = Rows.of(data, name), np.random.default_rng(0), []
    pictures, vectors = rows.cached.dataset.take(rows.train), rows.cached.vectors[rows.train]
    for seed in range(RANDOM_COLUMNS):
        shares = rng.dirichlet(np.full(rng.choice([2, 3, 5, 10, 30]), 2))
        values = rng.choice(len(shares), len(pictures), p=shares).astype(str).astype(object)
        alarms.append(bool(most_harmful_column({"random": values}, pictures, vectors, seed)))
    return _means({"A random column is blamed": alarms})


def from_names(data: str, name: str) -> dict[str, float]:
    """Balanced test accuracy. The true labels of the training pictures stand in for the person."""
    rows, figures = Rows.of(data, name, thinning=3 if "grocery" in name else 1), defaultdict(list)
    cached, labels, test = rows.cached, rows.labels, rows.test
    assert cached.names is not None
    by_names = LOGIT_SCALE * cached.vectors @ cached.names.T

    def accuracy(train: np.ndarray, seed: int) -> float:
        logits = cached.answers(train, test, seed, all_classes=True).evidence.logits
        return balanced_accuracy_score(labels[test], logits.argmax(axis=1))

    for seed in range(SEEDS):
        every = np.random.default_rng(seed).permutation(np.append(rows.train, rows.unused))
        pool = every[: len(every) * 4 // 5]
        figures["The names alone"].append(
            balanced_accuracy_score(labels[test], by_names[test].argmax(axis=1))
        )
        for count in (ROUNDS * PER_ROUND, AT_RANDOM):
            figures[f"{count} random labels"].append(accuracy(pool[:count], seed))
        for way in (_one_by_one, _in_the_grid):
            train = pool[:0]
            for _ in range(ROUNDS):
                left = np.setdiff1d(pool, train)
                train = np.append(
                    train,
                    left[way(_pool(cached, train, left, by_names, seed), labels, train, left)],
                )
            words = way.__name__.replace("_", " ")
            figures[f"{ROUNDS * PER_ROUND} decisions{words}"].append(accuracy(train, seed))
    return _means(figures)


def _pool(
    cached: Cached, train: np.ndarray, left: np.ndarray, by_names: np.ndarray, seed: int
) -> Unreviewed:
    logits, novel = by_names[left], np.zeros(len(left), bool)
    directions = centred_directions(cached.vectors[left])
    if len(train):
        (logits, novel, _), _, directions, *_ = cached.answers(train, left, seed, all_classes=True)
    best = np.argsort(-logits, axis=1)[:, :CHOICES_PER_CARD]
    return Unreviewed(
        directions, best, np.take_along_axis(softmax(logits, axis=1), best, axis=1), novel
    )


def _one_by_one(
    pool: Unreviewed, labels: np.ndarray, train: np.ndarray, left: np.ndarray
) -> list[int]:
    return review_order(pool, np.bincount(labels[train], minlength=labels.max() + 1), PER_ROUND, 0)[
        0
    ]


def _in_the_grid(
    pool: Unreviewed, labels: np.ndarray, train: np.ndarray, left: np.ndarray
) -> list[int]:
    """It takes the first screen of each class, the smallest first. To untick is a decision too."""
    counts, accepted, spent = np.bincount(labels[train], minlength=labels.max() + 1), [], 0
    for label in np.argsort(counts, kind="stable"):
        own = np.flatnonzero((pool.classes[:, 0] == label) & ~pool.novel)
        shown = own[np.argsort(-pool.scores[own, 0])][:TILES]
        right = shown[labels[left[shown]] == label]
        if (spent := spent + bool(len(shown)) + len(shown) - len(right)) > PER_ROUND:
            break
        accepted += right.tolist()
    return accepted


def small_runs(data: str, name: str) -> dict[str, float]:
    """A few classes with their first few pictures. The test pictures of all others are new."""
    rows, figures = Rows.of(data, name), defaultdict(list)
    labels, every = rows.labels, np.sort(np.append(rows.train, rows.unused))
    classes = [every[own[:SMALL_EACH]] for own in rows_by_class(labels[every])]
    for seed in range(SMALL_RUNS):
        chosen = np.random.default_rng(seed).permutation(len(classes))[:SMALL_CLASSES]
        train = np.sort(np.concatenate([classes[i] for i in chosen]))
        answers = rows.cached.answers(train, rows.test, seed)
        (logits, novel, _), is_new = answers.evidence, ~np.isin(labels[rows.test], labels[train])
        lowest = answers.trade_off.thresholds(PRECISION).unsure_below
        is_sure = (softmax(logits, axis=1).max(axis=1) >= lowest) & ~novel
        figures["AUROC"].append(roc_auc_score(is_new, answers.novelty))
        figures["Known pictures kept"].append(1 - novel[~is_new].mean())
        figures["New classes caught"].append(novel[is_new].mean())
        figures["What the report expects"].append(answers.caught)
        figures["New classes called sure"].append(is_sure[is_new].mean())
    return _means(figures) | {"Kept in the worst run": float(min(figures["Known pictures kept"]))}


def broad_classes(data: str, name: str) -> dict[str, float]:
    """Deals a set's kinds to two classes, and asks about the other small set's test pictures."""
    rows, figures = Rows.of(data, name), defaultdict(list)
    other = Rows.of(data, "satellite" if name == "plankton" else "plankton")
    vectors = np.concatenate([rows.cached.vectors, other.cached.vectors[other.test]])
    foreign = np.arange(len(rows.labels), len(vectors))
    for seed in range(SMALL_RUNS):
        rng = np.random.default_rng(seed)
        halves = (rng.permutation(rows.labels.max() + 1) % 2)[rows.labels]
        dataset = dataclasses.replace(rows.cached.dataset, labels=halves)
        cached = dataclasses.replace(rows.cached, dataset=dataset, parts={"vector": vectors})
        train = np.sort(rng.permutation(np.append(rows.train, rows.unused))[:BROAD_LABELS])
        novel = cached.answers(train, np.append(rows.test, foreign), seed).evidence.novel
        figures["Known pictures kept"].append(1 - novel[: len(rows.test)].mean())
        figures["Another kind caught"].append(novel[len(rows.test) :].mean())
    return _means(figures)


def _means(figures: dict[str, list]) -> dict[str, float]:
    return {key: float(np.mean(values)) for key, values in figures.items()}


if __name__ == "__main__":
    serve(sure, counts, random_columns, from_names, small_runs, broad_classes)
