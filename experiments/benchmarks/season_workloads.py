"""The workloads of `season.py`, which train probes on cached vectors.

python -m experiments.benchmarks.season_workloads counts FOLDER satellite

Each takes the folder of the data sets and a set's name, and returns fractions.
"""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from bcn_keras.common.runtime import loading_tensorflow
from experiments.benchmarks.timing import run_workload

with loading_tensorflow():
    import numpy as np
    from scipy.special import softmax
    from sklearn.metrics import balanced_accuracy_score, roc_auc_score

    from bcn_keras.dataset.directions import centred_directions
    from bcn_keras.dataset.identity import check_pictures
    from bcn_keras.dataset.table import Dataset, picture_weights, rows_by_class
    from bcn_keras.inference.trade_off import NEVER, TradeOff, precision_curve
    from bcn_keras.jobs.from_names import LOGIT_SCALE
    from bcn_keras.readers.options import DataOptions
    from bcn_keras.readers.reading import read_dataset
    from bcn_keras.season import count_estimates
    from bcn_keras.season.counting import TOP_K
    from bcn_keras.season.review import CHOICES_PER_CARD
    from bcn_keras.season.review_order import Unreviewed, review_order
    from bcn_keras.training.probe.place_test import most_harmful_column
    from experiments.benchmarks.cached import Cached


class SetSpec(NamedTuple):
    """The sources of a data set, under the folder of the data sets, and the backbone that sees it.

    Attributes:
        long_tail: Its long-tailed training pictures and its test pictures.
        more_pictures: A source whose training split has the pictures that the long tail leaves out.
        backbone_flags: The flags of the backbone and of its input.
    """

    long_tail: DataOptions
    more_pictures: str
    backbone_flags: dict[str, Any]


DINO = {"backbone": "dinov2_small"}
SIGLIP = {"backbone": "siglip2_base", "framing": "stretch"}
SETS = {
    "satellite": SetSpec(
        DataOptions("satellite/long_tail.csv"), "satellite/pool.csv", DINO | {"image_size": 112}
    ),
    "cars": SetSpec(DataOptions("cars/long_tail.csv"), "cars/all.csv", SIGLIP),
    "plankton": SetSpec(
        DataOptions("plankton/long_tail.csv"),
        "plankton/large.csv",
        DINO | {"image_size": 112, "framing": "pad"},
    ),
    "grocery": SetSpec(DataOptions("grocery/long_tail.csv"), "grocery", DINO),
    "grocery with names": SetSpec(DataOptions("grocery/long_tail.csv"), "grocery", SIGLIP),
    "birds": SetSpec(DataOptions("birds", imbalance_ratio=10), "birds", DINO),
}

TARGET_PRECISION = 0.95
WANTED_RECALLS = (0.8, 0.9, 0.95)
NUM_RESAMPLES = 50

NUM_AUDITS = 300  # Of a season as it is. Each altered season gets a fifth as many.
AUDIT_SIZE = 100
NUM_SITES = 4
MIN_COMMON_SHARE = 0.03  # A class with less of its site's pictures is rare.

NUM_RANDOM_COLUMNS = 200

NUM_REVIEW_SEEDS = 5
NUM_ROUNDS = 4
DECISIONS_PER_ROUND = 25
MANY_RANDOM_LABELS = 300
TILES_PER_SCREEN = 24

NUM_SMALL_RUNS = 30
SMALL_RUN_CLASSES = 14
SMALL_RUN_PICTURES_PER_CLASS = 5
BROAD_CLASS_LABELS = 400


class LoadedSet(NamedTuple):
    """A data set's vectors, and its rows by their use.

    Attributes:
        train: The rows of its long tail.
        unused: The rows of the training pictures that the long tail leaves out.
        test: The rows of its test split.
    """

    cached: Cached
    train: np.ndarray
    unused: np.ndarray
    test: np.ndarray

    @classmethod
    def load(cls, data: str, name: str, test_stride: int = 1) -> Self:
        """Reads the set `name` and computes its vectors. It keeps one test picture in a stride."""
        spec = SETS[name]
        long_tail = _read_under(data, spec.long_tail)
        long_tail_paths = set(long_tail.paths)
        more = _read_under(data, DataOptions(spec.more_pictures)).split("train")
        records = long_tail.split("train").records()
        records += long_tail.split("test").records()[::test_stride]
        records += [record for record in more.records() if record.path not in long_tail_paths]

        dataset = check_pictures(Dataset.from_records(records)).usable()
        is_in_long_tail = np.array([path in long_tail_paths for path in dataset.paths])
        is_test = dataset.splits == "test"
        return cls(
            cached=Cached.seen_by(spec.backbone_flags, dataset),
            train=np.flatnonzero(is_in_long_tail & ~is_test),
            unused=np.flatnonzero(~is_in_long_tail),
            test=np.flatnonzero(is_test),
        )

    @property
    def labels(self) -> np.ndarray:
        """The class of every row."""
        return self.cached.dataset.labels

    @property
    def all_train(self) -> np.ndarray:
        """The rows of all the training pictures: the long tail's, and then the unused ones."""
        return np.append(self.train, self.unused)


def _read_under(data: str, options: DataOptions) -> Dataset:
    """Reads a source whose path is relative to the folder `data`."""
    return read_dataset(dataclasses.replace(options, data=str(Path(data, options.data))))


def _means(trials: Iterable[Mapping[str, Any]]) -> dict[str, float]:
    """Averages each figure over the trials that have it.

    A trial may give a list of values, each of which then counts. The mean of none is NaN.
    """
    values_by_name: dict[str, list[float]] = defaultdict(list)
    for trial in trials:
        for name, value in trial.items():
            values_by_name[name] += value if isinstance(value, list) else [value]
    return {
        name: float(np.mean(values)) if values else np.nan
        for name, values in values_by_name.items()
    }


def sure(data: str, name: str) -> dict[str, float]:
    """Returns how often the sure answers reach the target precision, and how many there are.

    Each trial draws a long tail of the same sizes from all the training pictures.
    """
    loaded = LoadedSet.load(data, name)
    return _means(_sure_trial(loaded, seed) for seed in range(NUM_RESAMPLES))


def _sure_trial(loaded: LoadedSet, seed: int) -> dict[str, float]:
    """Trains on a new long tail, and tries a confidence threshold with and without the bound."""
    train = _resample_long_tail(loaded, seed)
    unused = np.setdiff1d(loaded.all_train, train)
    asked = np.append(loaded.test, unused)
    answers = loaded.cached.answers(train, asked, seed)
    logits = answers.evidence.logits
    # A novel picture is never sure, so it gets a score under every threshold.
    scores = np.where(answers.evidence.novel, -1, softmax(logits, axis=1).max(axis=1))
    is_right = logits.argmax(axis=1) == loaded.labels[asked]

    is_test = np.isin(asked, loaded.test)
    test_weights = is_test / is_test.sum()
    unused_weights = np.append(
        np.zeros(len(loaded.test)), picture_weights(loaded.labels[unused], balanced=True)
    )
    thresholds = {
        "Bound": answers.trade_off.thresholds(TARGET_PRECISION).unsure_below,
        "No bound": _threshold_without_bound(answers.trade_off),
    }
    figures = {}
    for rule, threshold in thresholds.items():
        is_sure = scores >= threshold
        for pictures, weights in {"test": test_weights, "unused": unused_weights}.items():
            # As a product, so that a run with no sure answer counts as reaching the precision.
            needed = TARGET_PRECISION * (weights @ is_sure) - 1e-9
            is_reached = weights @ (is_sure & is_right) >= needed
            figures[f"{rule}: runs that reach it, {pictures} pictures"] = is_reached
        figures[f"{rule}: runs sure of nothing"] = not is_sure[is_test].any()
        figures[f"{rule}: coverage"] = test_weights @ is_sure
    figures["Accuracy"] = test_weights @ is_right
    return figures


def _resample_long_tail(loaded: LoadedSet, seed: int) -> np.ndarray:
    """Draws as many of each class's training pictures as the long tail has, as sorted rows."""
    rng = np.random.default_rng(seed)
    sizes = np.bincount(loaded.labels[loaded.train])
    drawn = []
    for rows in _split_by_class(loaded.all_train, loaded.labels):
        label = loaded.labels[rows[0]]
        drawn.append(rng.permutation(rows)[: sizes[label]])
    return np.sort(np.concatenate(drawn))


def _split_by_class(rows: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    """Divides some rows by their class, given the `labels` of all rows. They keep their order."""
    return [rows[positions] for positions in rows_by_class(labels[rows])]


def _threshold_without_bound(held_out: TradeOff) -> float:
    """Returns the lowest score at which the held-out precision itself reaches the target."""
    curve = precision_curve(
        held_out.scores[:, 0], held_out.right[:, 0], held_out.weights, held_out.units
    )
    return curve.scores[curve.precisions >= TARGET_PRECISION].min(initial=NEVER)


def recall(data: str, name: str) -> dict[str, float]:
    """Returns how often `--min_recall` reaches a recall, and what it costs in false alarms.

    Each trial draws a new long tail, and asks for each class in turn whose held-out pictures are
    enough to prove the recall.
    """
    loaded = LoadedSet.load(data, name)
    return _means(_recall_trial(loaded, seed) for seed in range(NUM_RESAMPLES))


def _recall_trial(loaded: LoadedSet, seed: int) -> dict[str, list[float]]:
    """Trains on a new long tail, and tries the limits on the unused and on the test pictures."""
    train = _resample_long_tail(loaded, seed)
    asked = np.append(loaded.test, np.setdiff1d(loaded.all_train, train))
    answers = loaded.cached.answers(train, asked, seed)
    scores = softmax(answers.evidence.logits, axis=1)
    is_test = np.isin(asked, loaded.test)
    names = loaded.cached.dataset.class_names

    figures = defaultdict(list)
    for wanted, label in itertools.product(WANTED_RECALLS, range(len(names))):
        [limit] = answers.class_scores.limits({names[label]: wanted}, names)
        if limit.proven < wanted:
            continue
        is_best, is_of_class = scores.argmax(axis=1) == label, loaded.labels[asked] == label
        is_found = is_best | (scores[:, label] >= limit.threshold)
        measured = {
            "recall": is_found[is_of_class].mean(),
            "recall without the flag": is_best[is_of_class].mean(),
            "false alarms": is_found[~is_of_class].mean(),
            "false alarms without the flag": is_best[~is_of_class].mean(),
        }
        for pictures, rows in {"test": is_test, "unused": ~is_test}.items():
            if (rows & is_of_class).any():
                is_reached = is_found[rows & is_of_class].mean() >= wanted
                measured[f"runs that reach it, {pictures} pictures"] = is_reached
        for title, value in measured.items():
            figures[f"{wanted:.0%}: {title}"].append(value)
    return figures


def counts(data: str, name: str) -> dict[str, float]:
    """Returns the errors of `count` and its baselines, with the unused pictures as the season."""
    loaded = LoadedSet.load(data, name)
    logits = loaded.cached.answers(loaded.train, loaded.unused).evidence.logits
    trained_on = np.bincount(loaded.labels[loaded.train])
    return count_figures(logits, loaded.labels[loaded.unused], trained_on)


def count_figures(
    logits: np.ndarray, labels: np.ndarray, trained_on: np.ndarray
) -> dict[str, float]:
    """Audits a season many times: as it is, less some classes, and dealt to made-up sites.

    Args:
        logits: The model's calibrated logits for the season's pictures.
        labels: Their true classes.
        trained_on: The number of each class's training pictures.
    """
    rng = np.random.default_rng(0)
    probabilities = softmax(logits.astype(float), axis=1)
    num_classes = len(trained_on)
    trials = []

    def audit(prefix: str, kept: np.ndarray, sites: np.ndarray, skip_wrong: bool = False) -> None:
        """Adds a trial on the `kept` pictures at their `sites`, whose figures get the `prefix`."""
        truths = labels[kept]
        season = _audited_season(probabilities[kept], truths, sites, trained_on, rng, skip_wrong)
        figures = _score_counts(season, truths)
        trials.append({prefix + name: value for name, value in figures.items()})

    everything = np.ones(len(labels), bool)
    one_site = np.zeros(len(labels), int)
    for _ in range(NUM_AUDITS):
        audit("", everything, one_site)
    for _ in range(NUM_AUDITS // 5):
        # Each class is spread over the sites in its own way, so each site has a mix of its own.
        site_shares = rng.dirichlet(np.ones(NUM_SITES), num_classes)
        sites = rng.multinomial(1, site_shares[labels]).argmax(axis=1)
        audit(f"At {NUM_SITES} sites, ", everything, sites)

        kept = np.isin(labels, rng.permutation(num_classes)[num_classes // 3 :])
        audit("Less a third of the classes, ", kept, one_site[kept])

        kept = np.isin(labels, rng.choice(labels, NUM_SITES))
        _, sites = np.unique(labels[kept], return_inverse=True)
        audit("One class at each site, ", kept, sites)

        audit("Mistakes untold, ", everything, one_site, skip_wrong=True)
    return _means(trials)


def _audited_season(
    probabilities: np.ndarray,
    truths: np.ndarray,
    sites: np.ndarray,
    trained_on: np.ndarray,
    rng: np.random.Generator,
    skip_wrong: bool,
) -> count_estimates.Season:
    """Returns a season in which a random sample of the pictures has its true labels.

    With `skip_wrong`, the person cannot tell just those that the model has wrong, which is the
    worst that a person can do.
    """
    best = np.argsort(-probabilities, axis=1)[:, :TOP_K]
    is_audited = rng.permutation(len(truths)) < AUDIT_SIZE
    is_labelled = is_audited
    if skip_wrong:
        is_labelled = is_audited & (best[:, 0] == truths)
    return count_estimates.Season(
        classes=best,
        scores=np.take_along_axis(probabilities, best, axis=1),
        labels=np.where(is_labelled, truths, count_estimates.UNLABELLED),
        weights=np.where(is_audited, len(truths) / AUDIT_SIZE, 0.0),
        parts=sites,
        trained_on=trained_on,
        num_parts=sites.max() + 1,
    )


def _score_counts(season: count_estimates.Season, truths: np.ndarray) -> dict[str, Any]:
    """Compares a season's estimated counts at each site with the true ones.

    Returns:
        The error of each way to count, which is the share of the pictures that it counts under the
        wrong class. Then, for each kind of class, a list of whether each interval holds the true
        count. Last, the intervals' total width as a share of the pictures.
    """
    total = len(truths)
    true_counts = season.totals(np.arange(total), truths[:, None], 1)
    audited = np.flatnonzero(season.weights)
    _, estimates = count_estimates.estimate_counts(season)
    assert estimates.low is not None
    assert estimates.high is not None

    figures = {}
    ways_to_count = {
        "the plain tally": estimates.predicted,
        "the labels alone": season.totals(audited, truths[audited, None], total / AUDIT_SIZE),
        "count": estimates.count,
    }
    for way, counted in ways_to_count.items():
        figures[f"error of {way}"] = np.abs(counted - true_counts).sum() / 2 / total

    holds = (estimates.low <= true_counts) & (true_counts <= estimates.high)
    shares = true_counts / true_counts.sum(axis=1)[:, None]
    kinds = {
        "all": true_counts >= 0,
        "absent": true_counts == 0,
        "common": shares >= MIN_COMMON_SHARE,
        "rare": (true_counts > 0) & (shares < MIN_COMMON_SHARE),
    }
    for kind, is_of_kind in kinds.items():
        figures[f"intervals that hold, {kind}"] = holds[is_of_kind].tolist()
    figures["width of the intervals"] = np.sum(estimates.high - estimates.low) / total
    return figures


def random_columns(data: str, name: str) -> dict[str, float]:
    """Returns how often a column of random values is taken for one that matters."""
    loaded = LoadedSet.load(data, name)
    pictures = loaded.cached.dataset.take(loaded.train)
    vectors = loaded.cached.vectors[loaded.train]
    rng = np.random.default_rng(0)
    false_alarms = []
    for seed in range(NUM_RANDOM_COLUMNS):
        num_values = rng.choice([2, 3, 5, 10, 30])
        shares = rng.dirichlet(np.full(num_values, 2))
        column = rng.choice(len(shares), len(pictures), p=shares).astype(str).astype(object)
        found = most_harmful_column({"random": column}, pictures, vectors, seed)
        false_alarms.append(found is not None)
    return {"A random column is blamed": float(np.mean(false_alarms))}


# Plays a round of a review. It takes the pool, each class's labels so far and the pool's true
# classes, and returns the pool's rows that get their label.
ReviewRound = Callable[[Unreviewed, np.ndarray, np.ndarray], list[int]]


def from_names(data: str, name: str) -> dict[str, float]:
    """Returns the balanced test accuracy of a start from class names, and after some labels.

    The true labels of the training pictures stand in for the person.
    """
    loaded = LoadedSet.load(data, name, test_stride=3 if "grocery" in name else 1)
    assert loaded.cached.name_vectors is not None
    name_logits = LOGIT_SCALE * loaded.cached.vectors @ loaded.cached.name_vectors.T
    return _means(_from_names_trial(loaded, name_logits, seed) for seed in range(NUM_REVIEW_SEEDS))


def _from_names_trial(loaded: LoadedSet, name_logits: np.ndarray, seed: int) -> dict[str, float]:
    """Tries each way to get labels, from a random four fifths of the training pictures."""

    def accuracy(test_logits: np.ndarray) -> float:
        return balanced_accuracy_score(loaded.labels[loaded.test], test_logits.argmax(axis=1))

    def accuracy_after_training(train: np.ndarray) -> float:
        answers = loaded.cached.answers(train, loaded.test, seed, all_classes=True)
        return accuracy(answers.evidence.logits)

    shuffled = np.random.default_rng(seed).permutation(loaded.all_train)
    pool = shuffled[: len(shuffled) * 4 // 5]
    num_decisions = NUM_ROUNDS * DECISIONS_PER_ROUND

    figures = {"The names alone": accuracy(name_logits[loaded.test])}
    for count in (num_decisions, MANY_RANDOM_LABELS):
        figures[f"{count} random labels"] = accuracy_after_training(pool[:count])
    ways = {"one by one": _review_one_by_one, "in the grid": _review_in_the_grid}
    for way, review_round in ways.items():
        labelled = _simulate_review(loaded, pool, name_logits, review_round, seed)
        figures[f"{num_decisions} decisions {way}"] = accuracy_after_training(labelled)
    return figures


def _simulate_review(
    loaded: LoadedSet,
    pool: np.ndarray,
    name_logits: np.ndarray,
    review_round: ReviewRound,
    seed: int,
) -> np.ndarray:
    """Returns the rows of the `pool` that get a label in all the rounds, starting from none."""
    labels = loaded.labels
    labelled = np.empty(0, int)
    for _ in range(NUM_ROUNDS):
        left = np.setdiff1d(pool, labelled)
        unreviewed = _answer_for_review(loaded.cached, labelled, left, name_logits, seed)
        label_counts = np.bincount(labels[labelled], minlength=labels.max() + 1)
        accepted = review_round(unreviewed, label_counts, labels[left])
        labelled = np.append(labelled, left[accepted])
    return labelled


def _answer_for_review(
    cached: Cached, train: np.ndarray, asked: np.ndarray, name_logits: np.ndarray, seed: int
) -> Unreviewed:
    """Answers the `asked` rows by a probe on the `train` rows, or without any by the names."""
    if len(train):
        answers = cached.answers(train, asked, seed, all_classes=True)
        logits = answers.evidence.logits
        novel = answers.evidence.novel
        directions = answers.directions
    else:
        logits = name_logits[asked]
        novel = np.zeros(len(asked), bool)
        directions = centred_directions(cached.vectors[asked])
    best = np.argsort(-logits, axis=1)[:, :CHOICES_PER_CARD]
    scores = np.take_along_axis(softmax(logits, axis=1), best, axis=1)
    return Unreviewed(directions, best, scores, novel)


def _review_one_by_one(pool: Unreviewed, label_counts: np.ndarray, truths: np.ndarray) -> list[int]:
    """Plays a round in which each decision labels the next pick, whatever its class."""
    picked, _ = review_order(pool, label_counts, DECISIONS_PER_ROUND, radius=0)
    return picked


def _review_in_the_grid(
    pool: Unreviewed, label_counts: np.ndarray, truths: np.ndarray
) -> list[int]:
    """Plays a round that accepts the first screen of each class, from the smallest class up.

    To accept a screen is a decision, and so is to untick a wrong picture on it.
    """
    accepted = []
    num_decisions = 0
    for label in np.argsort(label_counts, kind="stable"):
        predicted = np.flatnonzero((pool.classes[:, 0] == label) & ~pool.novel)
        shown = predicted[np.argsort(-pool.scores[predicted, 0])][:TILES_PER_SCREEN]
        if not len(shown):
            continue
        right = shown[truths[shown] == label]
        num_unticked = len(shown) - len(right)
        num_decisions += 1 + num_unticked
        if num_decisions > DECISIONS_PER_ROUND:
            break
        accepted += right.tolist()
    return accepted


def small_runs(data: str, name: str) -> dict[str, float]:
    """Returns how novelty detection does in runs on a few classes with their first few pictures.

    The test pictures of all the other classes are new.
    """
    loaded = LoadedSet.load(data, name)
    trials = [_small_run_trial(loaded, seed) for seed in range(NUM_SMALL_RUNS)]
    worst = min(trial["Known pictures kept"] for trial in trials)
    return _means(trials) | {"Kept in the worst run": float(worst)}


def _small_run_trial(loaded: LoadedSet, seed: int) -> dict[str, Any]:
    """Trains on a few random classes, and scores the novelty test on all the test pictures."""
    classes = _split_by_class(np.sort(loaded.all_train), loaded.labels)
    chosen = np.random.default_rng(seed).permutation(len(classes))[:SMALL_RUN_CLASSES]
    first_pictures = [classes[index][:SMALL_RUN_PICTURES_PER_CLASS] for index in chosen]
    train = np.sort(np.concatenate(first_pictures))

    answers = loaded.cached.answers(train, loaded.test, seed)
    is_novel = answers.evidence.novel
    is_new = ~np.isin(loaded.labels[loaded.test], loaded.labels[train])
    threshold = answers.trade_off.thresholds(TARGET_PRECISION).unsure_below
    is_sure = (softmax(answers.evidence.logits, axis=1).max(axis=1) >= threshold) & ~is_novel
    return {
        "AUROC": roc_auc_score(is_new, answers.novelty),
        "Known pictures kept": 1 - is_novel[~is_new].mean(),
        "New classes caught": is_novel[is_new].mean(),
        "What the report expects": answers.caught,
        "New classes called sure": is_sure[is_new].mean(),
    }


def broad_classes(data: str, name: str) -> dict[str, float]:
    """Returns how novelty detection does when a set's classes are merged into two broad ones.

    The pictures to catch are the test pictures of the other small set, satellite or plankton.
    """
    loaded = LoadedSet.load(data, name)
    other = LoadedSet.load(data, "satellite" if name == "plankton" else "plankton")
    vectors = np.concatenate([loaded.cached.vectors, other.cached.vectors[other.test]])
    foreign = np.arange(len(loaded.labels), len(vectors))
    asked = np.append(loaded.test, foreign)
    trials = []
    for seed in range(NUM_SMALL_RUNS):
        rng = np.random.default_rng(seed)
        broad_class_of = rng.permutation(loaded.labels.max() + 1) % 2
        dataset = dataclasses.replace(loaded.cached.dataset, labels=broad_class_of[loaded.labels])
        cached = dataclasses.replace(loaded.cached, dataset=dataset, parts={"vector": vectors})
        train = np.sort(rng.permutation(loaded.all_train)[:BROAD_CLASS_LABELS])
        is_novel = cached.answers(train, asked, seed).evidence.novel
        trials.append(
            {
                "Known pictures kept": 1 - is_novel[: len(loaded.test)].mean(),
                "Another kind caught": is_novel[len(loaded.test) :].mean(),
            }
        )
    return _means(trials)


if __name__ == "__main__":
    run_workload(sure, recall, counts, random_columns, from_names, small_runs, broad_classes)
